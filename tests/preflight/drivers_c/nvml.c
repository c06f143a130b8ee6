/* Stands in for libnvidia-ml.so.1. The tests hold its layouts to NVIDIA's own binding. */
#define NOT_SUPPORTED 3
#include "script.h"

typedef unsigned long long u64;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } pci_t;
typedef struct { u64 total, free, used; } memory_t;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2_t;
typedef struct { unsigned id, scope; int64_t time, latency; unsigned type, status; u64 value; } field_t;
typedef struct { unsigned char cluster[16]; unsigned status, clique; unsigned char state; } fabric_t;
typedef struct {
    unsigned version;
    unsigned char cluster[16];
    unsigned status, clique;
    unsigned char state;
    unsigned health;
} fabric_v2_t;
typedef struct { unsigned version, channel, tpc; } repair_t;
typedef struct { unsigned version, flag; } unrepairable_t;
typedef struct { unsigned version; u64 counts[11]; unsigned exceeded; } sram_t;

#define NUMBER(name) int name(void *gpu, unsigned *out) { ASK(gpu, 0); *out = n[0]; return 0; }
#define OF_LINK(name) int name(void *gpu, unsigned at, unsigned *out) { ASK(gpu, at); *out = n[0]; return 0; }
#define PAIR(name) int name(void *gpu, unsigned *a, unsigned *b) { ASK(gpu, 0); *a = n[0]; *b = n[1]; return 0; }
#define TEXT(name) \
    int name(void *gpu, char *out, unsigned size) { ASK(gpu, 0); snprintf(out, size, "%s", text); return 0; }

NUMBER(nvmlDeviceGetComputeMode)
NUMBER(nvmlDeviceGetCurrPcieLinkWidth)
NUMBER(nvmlDeviceGetDisplayActive)
NUMBER(nvmlDeviceGetMaxMigDeviceCount)
NUMBER(nvmlDeviceGetNumaNodeId)
NUMBER(nvmlDeviceGetRetiredPagesPendingStatus)
OF_LINK(nvmlDeviceGetNvLinkRemoteDeviceType)
OF_LINK(nvmlDeviceGetNvLinkState)
PAIR(nvmlDeviceGetCudaComputeCapability)
PAIR(nvmlDeviceGetMigMode)
TEXT(nvmlDeviceGetName)
TEXT(nvmlDeviceGetUUID)

const char *nvmlErrorString(int code) {
    switch (code) {
    case 9: return "Driver Not Loaded";
    case 15: return "GPU is lost";
    case 18: return "Driver/library version mismatch";
    default: return "Unknown Error";
    }
}

int nvmlInit_v2(void) { ASK(NO_GPU, 0); return 0; }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *out) { ASK(NO_GPU, 0); *out = n[0]; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned at, void **out) { ASK(HANDLE(at), 0); *out = HANDLE(at); return 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(void *gpu, unsigned at, void **out) {
    ASK(gpu, at);
    *out = HANDLE(n[0]);
    return 0;
}

int nvmlDeviceGetPciInfo_v3(void *gpu, pci_t *out) { ASK(gpu, 0); strcpy(out->bus_id, text); return 0; }

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *gpu, unsigned at, pci_t *out) {
    ASK(gpu, at);
    strcpy(out->bus_id, text);
    return 0;
}

int nvmlDeviceGetTopologyCommonAncestor(void *gpu, void *other, unsigned *out) {
    ASK(gpu, 0);
    *out = n[0];
    return 0;
}

int nvmlDeviceGetMemoryInfo(void *gpu, memory_t *out) {
    ASK(gpu, 0);
    *out = (memory_t){n[0], n[0] - n[1], n[1]};
    return 0;
}

int nvmlDeviceGetMemoryInfo_v2(void *gpu, memory_v2_t *out) {
    if (out->version != (sizeof *out | 2 << 24)) return 25;
    ASK(gpu, 0);
    *out = (memory_v2_t){out->version, n[0], n[2], n[0] - n[1] - n[2], n[1]};
    return 0;
}

/* The argument is the kind of error, then the kind of counter: 10 is uncorrected and volatile. */
int nvmlDeviceGetTotalEccErrors(void *gpu, unsigned kind, unsigned counter, u64 *out) {
    ASK(gpu, 10 * kind + counter);
    *out = n[0];
    return 0;
}

int nvmlDeviceGetRemappedRows(void *gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending,
                              unsigned *failed) {
    ASK(gpu, 0);
    *corrected = n[0], *uncorrected = n[1], *pending = n[2], *failed = n[3];
    return 0;
}

int nvmlDeviceGetRepairStatus(void *gpu, repair_t *out) {
    if (out->version != (sizeof *out | 1 << 24)) return 25;
    ASK(gpu, 0);
    out->channel = n[0], out->tpc = n[1];
    return 0;
}

int nvmlDeviceGetSramEccErrorStatus(void *gpu, sram_t *out) {
    if (out->version != (sizeof *out | 1 << 24)) return 25;
    ASK(gpu, 0);
    out->exceeded = n[0];
    for (int at = 0; at < 11; at++) out->counts[at] = n[1];
    return 0;
}

/* The second number says which word has the flag: 0 as in nvml.h, or 1 as in the Python binding. */
int nvmlDeviceGetUnrepairableMemoryFlag_v1(void *gpu, unsigned *out) { ASK(gpu, 0); out[n[1]] = n[0]; return 0; }

/* As in DCGM's copy of the header. */
int nvmlDeviceGetUnrepairableMemoryFlag(void *gpu, unrepairable_t *out) {
    if (out->version != (sizeof *out | 1 << 24)) return 25;
    ASK(gpu, 0);
    out->flag = n[0];
    return 0;
}

int nvmlDeviceGetRetiredPages(void *gpu, unsigned cause, unsigned *count, u64 *pages) {
    ASK(gpu, cause);
    unsigned room = *count;
    *count = n[0];
    return room < n[0] ? 7 : 0;
}

int nvmlDeviceGetFieldValues(void *gpu, int count, field_t *fields) {
    for (field_t *field = fields; field < fields + count; field++) {
        field->status = ask(gpu, __func__, field->id);
        field->type = 1;
        field->value = field->status ? 0 : n[0];
    }
    return 0;
}

int nvmlDeviceGetGpuFabricInfo(void *gpu, fabric_t *out) {
    ASK(gpu, 0);
    out->state = n[0], out->status = n[1];
    return 0;
}

int nvmlDeviceGetGpuFabricInfoV(void *gpu, fabric_v2_t *out) {
    if (out->version != (sizeof *out | 2 << 24)) return 25;
    ASK(gpu, 0);
    out->state = n[0], out->status = n[1];
    return 0;
}

int nvmlDeviceGetCurrentClocksEventReasons(void *gpu, u64 *out) { ASK(gpu, 0); *out = n[0]; return 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(void *gpu, u64 *out) { ASK(gpu, 0); *out = n[0]; return 0; }
