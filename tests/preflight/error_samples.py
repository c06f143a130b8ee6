"""For each signature, its owner and the message in the spellings that its programs print."""
# ruff: noqa: E501

NCCL = "pod:41:41 [0] NCCL WARN "
XID = "[ 8123.456789] NVRM: Xid (PCI:0000:9b:00): "
KFD = "Unable to open /dev/kfd read-write: "
NO_FILE = ": cannot open shared object file: No such file or directory"
CUDA = "RuntimeError: CUDA error: "
COUNT = "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error "
HW = "HW Exception by GPU node-2 (Agent handle: 0x1b0fc990) reason :"
AMDGPU = "[  91.20] amdgpu 0000:c3:00.0: amdgpu: "

# fmt: off
_BY_OWNER = {
    "pod": {
        "kfd-missing": [KFD + "No such file or directory", KFD + "Operation not permitted", 'docker: error gathering device information while adding custom device "/dev/kfd": no such file or directory.'],
        "no-user": ["KeyError: 'getpwuid(): uid not found: 1001'"],
        "kfd-denied": [KFD + "Permission denied"],
        "render-denied": ["Failed to open /dev/dri/renderD128: Permission denied"],
        "masks-stack": ["RuntimeError: HIP_VISIBLE_DEVICES contains more devices than ROCR_VISIBLE_DEVICES"],
        "scratch-reclaim": ["[FATAL ERROR]: HSA_NO_SCRATCH_RECLAIM=1 must be set to avoid performance loss"],
        "no-driver": ["RuntimeError: Found no NVIDIA driver on your system.", "ImportError: libcuda.so.1" + NO_FILE],
        "shm": [
            NCCL + "Error while creating shared memory segment /dev/shm/nccl-WU88OE (size 9637888), error: "
            "No space left on device (28)",
            NCCL + "Error: failed to extend /dev/shm/nccl-iYZbWq to 4194660 bytes",
            "RuntimeError: unable to allocate shared memory(shm) for file </torch_1>: No space left on device",
        ],
        "memlock": [
            NCCL + "Call to ibv_create_qp failed",
            NCCL + "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
        ],
        "no-interface": [
            NCCL + "Bootstrap : no socket interface found",
            "RuntimeError: [enforce fail at device.cc:84] ifa != nullptr. Unable to find address for: eth9",
        ],
        "port-in-use": [
            "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network "
            "address. port: 29500, useIpv6: false, code: -98, name: EADDRINUSE",
        ],
        "duplicate-gpu": [
            "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
            NCCL + "Multiple Ranks are using the same GPU/Partition.",
        ],
        "no-gpus": ["RuntimeError: No HIP GPUs are available", "RuntimeError: No CUDA GPUs are available"],
        "allocator-setting": [
            "RuntimeError: Unrecognized CachingAllocator option: expandable_segments",
            "ValueError: CachingAllocator option max_split_size_mb too small, must be >= 20",
            "  what():  Expected 'True' or 'False' at index 2 in ConfigTokenizer but got 'yes'",
        ],
        "memory-limit": ["      Reason:       OOMKilled", "job-x7k   0/1     OOMKilled   0   4m"],
        "podgate-pod": ["FAIL devices  /dev/kfd belongs to group 109. Add 109. [pod spec]"],
        "verdict-pod": ["preflight: FAILED in 0.2 s on host a [pod spec, exit 3]"],
    },
    "image": {
        "device-wheel": ["torch.AcceleratorError: HIP error: device kernel image is invalid", "hipErrorInvalidImage"],
        "rocm-sysdeps": ["ImportError: librocm_sysdeps_liblzma.so.5" + NO_FILE],
        "amdsmi-library": ["KeyError: 'libamd_smi.so'"],
        "amdsmi-unloaded": ["Unable to find libamd_smi.so library try installing amd-smi-lib", "Unable to find amdsmi library try installing amd-smi-lib"],
        "hip-ipc": [NCCL + "hipIpcGetMemHandle failed : invalid argument"],
        "driver-too-old": [
            "RuntimeError: The NVIDIA driver on your system is too old (found version 11040).",
            NCCL + "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'",
        ],
        "cuda-compat": [
            COUNT + "803: system has unsupported display driver / cuda driver combination",
            COUNT + "804: forward compatibility was attempted on non supported HW",
        ],
        "no-kernel-image": [
            "RuntimeError: HIP error: invalid device function",
            '"hipErrorNoBinaryForGpu: Unable to find code object for all current devices!"',
            "rocBLAS error: Cannot read /opt/rocm/lib/rocblas/library/TensileLibrary.dat: Illegal seek for GPU arch : gfx1103",
            "rocBLAS error: Cannot read /opt/rocm/lib/rocblas/library/TensileLibrary.dat: No such file or directory for GPU arch : gfx906",
            CUDA + "no kernel image is available for execution on the device",
        ],
        "cpu-torch": ["AssertionError: Torch not compiled with CUDA enabled"],
        "no-torch": ["ModuleNotFoundError: No module named 'torch'"],
        "mixed-runtimes": [
            "ImportError: /opt/venv/torch/lib/libtorch_cuda.so: undefined symbol: ncclCommRegister",
            "ImportError: /opt/rocm/lib/libamdhip64.so.6: undefined symbol: hsa_amd_enable_logging",
        ],
        "missing-library": [
            "ImportError: libcudnn.so.9" + NO_FILE,
            "rocminfo: error while loading shared libraries: libnuma.so.1" + NO_FILE,
        ],
        "no-compiler": [
            "RuntimeError: Failed to find C compiler. Please specify via CC environment variable.",
            "/tmp/tmpab/main.c:5:10: fatal error: Python.h: No such file or directory",
        ],
        "podgate-image": ["FAIL torch  torch is too old. Install a newer one. [image]"],
        "verdict-image": ["verdict: FAIL, the image is at fault; another node would fail too (exit 3)"],
    },
    "node": {
        "kfd-refused": [KFD + "Cannot allocate memory", KFD + "Bad address"],
        "amdgpu-not-loaded": ["ROCk module is NOT loaded, possibly no GPU devices", "ROCk module is NOT live"],
        "amd-ecc": [HW + "ECC"],
        "amd-ras": [
            AMDGPU + "uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
            AMDGPU + "{1}10 uncorrectable hardware errors detected in umc block",
            AMDGPU + "socket: 0, die: 0, 1 new uncorrectable hardware errors detected in umc block",
        ],
        "nvml-mismatch": ["Failed to initialize NVML: Driver/library version mismatch"],
        "gpu-revoked": ["Failed to initialize NVML: Unknown Error"],
        "nvidia-not-loaded": ["NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."],
        "fabric-manager": [
            COUNT + "802: system not yet initialized",
            "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 2 'out of memory'.",
        ],
        "uvm": ["RuntimeError: CUDA unknown error - this may be due to an incorrectly set up environment"],
        "ecc": [CUDA + "uncorrectable ECC error encountered", "E       " + CUDA + "uncorrectable ECC error encountered"],
        "gpu-lost": ["Unable to determine the device handle for GPU0000:A1:00.0: Unknown Error"],
        "gpu-busy": [
            CUDA + "CUDA-capable device(s) is/are busy or unavailable",
            CUDA + "all CUDA-capable devices are busy or unavailable",
        ],
        "xid-hardware": [XID + "79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.", XID + "48, pid=7", XID + "110, pid=7", "NVRM: Xid (PCI:0000:01:00 GPU-I:05 GPU-CI:00): 95, pid=7"],
        "off-the-bus": ["NVRM: GPU 0000:01:00.0: GPU has fallen off the bus."],
        "podgate-node": ["FAIL health  GPU 0 has 2 uncorrected errors. Drain the node. [node]"],
        "verdict-node": ["shard 2/5: FAIL, the node is at fault; retry elsewhere (exit 75)"],
    },
    "code": {
        "xid-application": [XID + "31, pid=112468, name=python, MMU Fault", XID + "13, Graphics Exception"],
        "gpu-memory-fault": [
            CUDA + "an illegal memory access was encountered",
            "Memory access fault by GPU node-2 (Agent handle: 0x55d0) on address 0x7f00. Reason: Unknown.",
        ],
        "device-assert": ["torch.AcceleratorError: CUDA error: device-side assert triggered"],
        "launch-failure": [CUDA + "unspecified launch failure"],
        "out-of-memory": [
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
            "torch.cuda.OutOfMemoryError: HIP out of memory. Tried to allocate 20.00 MiB.",
            NCCL + "Cuda failure 2 'out of memory'",
        ],
        "collective-mismatch": ["RuntimeError: Detected mismatch between collectives on ranks."],
        "test-assertion": ["E       assert 1 == 2", "E   AssertionError: Tensor-likes are not close!"],
        "test-failed": [
            "FAILED tests/test_a.py::test_b - ValueError: no",
            "tests/test_a.py::test_b[1] FAILED [ 50%]",
            "ERROR tests/test_a.py",
            "FAILED (failures=1)",
        ],
        "python-error": ["TypeError: f() takes 1 positional argument but 2 were given"],
        "exception": ["RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 2x3)"],
        "podgate-code": ["FAIL No test ran. [code]"],
        "verdict-code": ["run: FAIL, the code under test is at fault (exit 1)"],
    },
    "unknown": {
        "kfd-locked": [KFD + "Invalid argument", KFD + "Resource temporarily unavailable"],
        "hip-ipc-pointer": ["[FATAL ERROR]: HIP failure: 'invalid device pointer'"],
        "gpu-hang": [HW + "GPU Hang"],
        "nvlink": [CUDA + "uncorrectable NVLink error detected during the execution"],
        "xid-unclear": [XID + "109, pid=7, name=python, errorString CTX SWITCH TIMEOUT"],
        "unresolved-library": ["ImportError: libmyops.so" + NO_FILE],
        "pod-limit": ["OSError: [Errno 30] Read-only file system: '/root/.triton'", "OSError: [Errno 24] Too many open files"],
        "disk-full": ["OSError: [Errno 28] No space left on device"],
        "download": ["curl: (6) Could not resolve host: example.com"],
        "invalid-device": ["AssertionError: Invalid device id", CUDA + "invalid device ordinal"],
        "gpu-unseen": ["RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.", "RuntimeError: 0 active drivers ([]). There should only be one.", "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!"],
        "gpu-call": [COUNT + "304: OS call failed or operation not supported on this OS", NCCL + "NET/IB : Got completion from peer 192.0.2.2<4711> with status=12", "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", "RuntimeError: NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED", NCCL + "NET/IB: Got completion from peer 192.0.2.2<4711> with status=12", CUDA + "initialization error", "[FATAL ERROR]: HIP failure: 'invalid argument'"],
        "peer-gone": ["RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4"],
        "nccl-cuda-error": ["ncclUnhandledCudaError: Call to CUDA function failed."],
        "nccl-error": ["ncclSystemError: System call (e.g. socket, malloc) or external library call failed"],
        "collective-timeout": [
            "[E ProcessGroupNCCL.cpp:563] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(",
            "[F ProcessGroupNCCL.cpp:1169] [PG 0 Rank 1] ProcessGroupNCCL's watchdog got stuck for 480 seconds",
            "RuntimeError: [unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete",
        ],
        "rendezvous": ["torch.distributed.DistStoreError: Timed out after 301 seconds waiting for clients."],
        "killed": ["  traceback : Signal 9 (SIGKILL) received by PID 412"],
        "crash": ["Fatal Python error: Segmentation fault"],
        "cpp-trace": [
            "C++ CapturedTraceback:",
            "Exception raised from check at /pytorch/c10/core/Scalar.cpp:12 (most recent call first):",
        ],
        "podgate-unknown": ["FAIL collective  Rank 1 gave no answer. Retry. [cause unknown]"],
        "verdict-unknown": ["run: FAIL, the cause is unknown; retry elsewhere (exit 75)"],
    },
}
SAMPLES = [
    (code, owner, line) for owner, codes in _BY_OWNER.items() for code, lines in codes.items() for line in lines
]

NOISE = [
    NCCL + "Could not read node # 3",
    "Could not read node #3",
    ":1:code_object.cpp:1038: 12345 us: register fat binary failed",
    NCCL + "NUMA auto balancing enabled which can lead to variability in the RCCL performance!",
    NCCL + 'Missing "iommu=pt" from kernel command line which can lead to system instablity or hang!',
    NCCL + "HSA_NO_SCRATCH_RECLAIM=1 must be set to avoid performance degradation",
    "pod:41:41 [0] NCCL INFO NET/Plugin: Plugin load returned 2 : libnccl-net.so" + NO_FILE,
]

HEALTHY = [
    *NOISE,
    XID + "63, pid=7, Row Remapper: New row marked for remapping",
    XID + "137, RLW_RXPIPE interrupt",
    AMDGPU + "0 uncorrectable hardware errors detected in umc block",
    AMDGPU + "no uncorrectable hardware errors detected",
    AMDGPU + "3 correctable hardware errors detected in umc block",
    "Failed to open /dev/dri/renderD129: Operation not permitted",
    "ERROR:root:Driver not initialized (amdgpu not found in modules)",
    "E cuda_driver.cc:274] failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected",
    "export HSA_NO_SCRATCH_RECLAIM=1",
    "[W socket.cpp:697] [c10d] The client socket has failed to connect (errno: 99).",
    "image.py:13: UserWarning: Failed to load image Python extension: libjpeg.so.9" + NO_FILE,
    '"OOMKilled": false,',
    "PASS health  8 GPUs, no errors",
    "WARN resources  /dev/shm has 64 MiB free. Give it more. [pod spec]",
    "0 FAILED 12 passed",
]
# fmt: on
