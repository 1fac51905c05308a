// The NVML stand-in, with which torch counts GPUs. NVML is a separate library, and NVIDIA's wheels
// have no header for it.

#include <stdlib.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };

int nvmlInit(void) {
    return SUCCESS;
}

int nvmlInit_v2(void) {
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = atoi(getenv("NULLGPU_COUNT") ?: "1");
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = 13020;
    return SUCCESS;
}

// libtorch looks up the following functions together with the ones above, or while it reports a failed
// allocation.

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **device) {
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) {
    *count = 0;
    return SUCCESS;
}

int nvmlDeviceGetGpuFabricInfoV(void *device, void *info) {
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void *device, unsigned link, void *type) {
    return NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *device, unsigned link, void *info) {
    return NOT_SUPPORTED;
}
