/* Stands in for libamd_smi, under AMD's own binding. A socket holds one GPU. */
#define NOT_SUPPORTED 2
#define UNEXPECTED_DATA 43
#define BEFORE_LINKS 4528 /* Bytes of the metrics table, in ROCm 7.0. */
#include "script.h"

typedef struct { uint64_t corrected, uncorrected, deferred; } errors_t;
typedef struct { uint64_t address, size; uint32_t status; } page_t;
typedef struct { uint32_t count, status[8]; } links_t;
typedef struct { uint64_t counters[15]; uint8_t prochot, power, socket, regulator, memory; } violations_t;

int amdsmi_init(uint64_t flags) { ASK(NO_GPU, 0); return 0; }

int amdsmi_get_socket_handles(uint32_t *count, void **out) {
    ASK(NO_GPU, 0);
    *count = n[0];
    for (uint32_t at = 0; out && at < *count; at++) out[at] = HANDLE(at);
    return 0;
}

int amdsmi_get_processor_handles(void *socket, uint32_t *count, void **out) {
    *count = 1;
    if (out) *out = socket;
    return 0;
}

int amdsmi_get_gpu_device_bdf(void *gpu, uint64_t *out) { ASK(gpu, 0); *out = n[0]; return 0; }
int amdsmi_get_gpu_vram_usage(void *gpu, uint32_t *out) { ASK(gpu, 0); out[0] = n[0], out[1] = n[1]; return 0; }

int amdsmi_get_gpu_total_ecc_count(void *gpu, errors_t *out) {
    ASK(gpu, 0);
    *out = (errors_t){n[0], n[1], 0};
    return 0;
}

int amdsmi_get_gpu_ecc_count(void *gpu, uint64_t block, errors_t *out) {
    ASK(gpu, block);
    *out = (errors_t){n[0], n[1], 0};
    return 0;
}

/* The script gives the count, and the last page's status. */
int amdsmi_get_gpu_bad_page_info(void *gpu, uint32_t *count, page_t *out) {
    ASK(gpu, 0);
    *count = n[0];
    for (uint32_t at = 0; out && at < *count; at++) out[at] = (page_t){at, 4096, at + 1 == *count ? n[1] : 0};
    return 0;
}

/* The links are those of the call below. The script may grow the table in front of them, as a later release does. */
int amdsmi_get_gpu_metrics_info(void *gpu, char *out) {
    size_t before = BEFORE_LINKS + (ask(gpu, __func__, 0) ? 0 : n[0]);
    int status = ask(gpu, "amdsmi_get_gpu_xgmi_link_status", 0);
    if (status) return status;
    uint16_t *links = (uint16_t *)(out + before);
    memset(out, 0, before);
    for (int at = 0; at < 8; at++) links[at] = text[at] == 'X' ? UINT16_MAX : text[at] == '?' ? 2 : text[at] == 'U';
    return 0;
}

/* As AMD's, it gives only as many links as it sees GPUs, and fails if those are all disabled. */
int amdsmi_get_gpu_xgmi_link_status(void *gpu, links_t *out) {
    amdsmi_get_socket_handles(&out->count, NULL);
    if (out->count > 8) out->count = 8;
    ASK(gpu, 0);
    if (memchr(text, '?', out->count)) return UNEXPECTED_DATA;
    for (uint32_t at = 0; at < out->count; at++) out->status[at] = text[at] == 'D' ? 0 : text[at] == 'U' ? 1 : 2;
    return strspn(text, "X") >= out->count ? NOT_SUPPORTED : 0;
}

int amdsmi_get_violation_status(void *gpu, violations_t *out) {
    ASK(gpu, 0);
    out->prochot = n[0], out->power = n[1], out->socket = n[2], out->memory = n[3];
    return 0;
}
