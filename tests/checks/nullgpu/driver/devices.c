// The cards that can be imitated, their properties and CUDA contexts, and error reporting.

#include "nullgpu.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DRIVER_VERSION 13020
#define OLD_DRIVER_VERSION 12080

// The columns are the fields of `Card` in nullgpu.h.
static const Card CARDS[] = {
    {"h100", "Null H100", 9, 0, 132, 2048, 232448, 81079 * MIB, 520 * MIB},
    {"h200", "Null H200", 9, 0, 132, 2048, 232448, 143167 * MIB, 520 * MIB},
    {"a100", "Null A100", 8, 0, 108, 2048, 166912, 81152 * MIB, 520 * MIB},
    {"l4", "Null L4", 8, 9, 58, 1536, 101376, 22563 * MIB, 190 * MIB},
};

Card card;
__thread int current_gpu;
static __thread cudaError_t last_error;
static atomic_bool has_context[MAX_GPUS];

__attribute__((constructor)) static void choose_card(void) {
    card = CARDS[0];
    for (size_t i = 0; i < sizeof CARDS / sizeof *CARDS; i++) {
        if (strcmp(CARDS[i].id, getenv("NULLGPU_CARD") ?: "") == 0) card = CARDS[i];
    }
    const char *mib = getenv("NULLGPU_MIB");
    if (mib) card.memory_bytes = atol(mib) * MIB;
}

static int visible_gpus(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return atoi(getenv("NULLGPU_COUNT") ?: "1");

    // Count the entries of the comma-separated list.
    int count = *visible != '\0';
    for (; *visible; visible++) count += *visible == ',';
    return count;
}

bool has_fault(const char *name) {
    return strcmp(getenv("NULLGPU_FAULT") ?: "", name) == 0;
}

// Contexts.

void ensure_context(void) {
    if (atomic_exchange(&has_context[current_gpu], true)) return;
    trace("context", "\"gpu\": %d", current_gpu);
    take_memory(current_gpu, card.context_bytes);
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = has_fault("old-driver") ? 0 : visible_gpus();
    if (has_fault("old-driver")) return fail(cudaErrorInsufficientDriver);
    return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *gpu) {
    *gpu = current_gpu;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
    if (gpu < 0 || gpu >= visible_gpus()) return fail(cudaErrorInvalidDevice);
    current_gpu = gpu;
    ensure_context();
    return cudaSuccess;
}

CUresult cuDeviceGetCount(int *count) {
    *count = visible_gpus();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int gpu) {
    *device = gpu;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    return cuDeviceGet(device, current_gpu);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)&has_context[current_gpu];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context[device];
    return CUDA_SUCCESS;
}

// Errors.

cudaError_t fail(cudaError_t error) {
    return last_error = error;
}

cudaError_t reject(cudaError_t error, const char *format, ...) {
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);

    fprintf(stderr, "nullgpu: %s\n", cause);
    trace("rejected", "\"cause\": \"%s\"", cause);
    return fail(error);
}

cudaError_t cudaPeekAtLastError(void) {
    return last_error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorStreamCaptureUnsupported: return "not permitted while capturing";
    case cudaErrorStreamCaptureInvalidated: return "an earlier error spoiled the capture";
    default: return "the null GPU rejected the call";
    }
}

const char *cudaGetErrorName(cudaError_t error) {
    return "nullGpuError";
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = cudaGetErrorString((cudaError_t)error);
    return CUDA_SUCCESS;
}

// Versions and properties.

cudaError_t cudaDriverGetVersion(int *version) {
    *version = has_fault("old-driver") ? OLD_DRIVER_VERSION : DRIVER_VERSION;
    return cudaSuccess;
}

CUresult cuDriverGetVersion(int *version) {
    return (CUresult)cudaDriverGetVersion(version);
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) {
    *properties = (struct cudaDeviceProp){
        .uuid.bytes = {gpu},
        .major = card.major,
        .minor = card.minor,
        .totalGlobalMem = card.memory_bytes,
        .multiProcessorCount = card.multiprocessors,
        .maxThreadsPerMultiProcessor = card.threads_per_multiprocessor,
        .maxBlocksPerMultiProcessor = 24,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = card.shared_memory_bytes,
        .sharedMemPerMultiprocessor = card.shared_memory_bytes + 1024,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .l2CacheSize = 50 * MIB,
        .unifiedAddressing = 1,
    };
    strcpy(properties->name, card.name);
    return cudaSuccess;
}

static int attribute_of(const struct cudaDeviceProp *gpu, CUdevice_attribute attribute) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return gpu->major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return gpu->minor;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return gpu->multiProcessorCount;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return gpu->warpSize;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return gpu->maxGridSize[0];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return gpu->maxGridSize[1];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return gpu->maxGridSize[2];
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return gpu->maxThreadsPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return gpu->maxThreadsPerMultiProcessor;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return gpu->regsPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return gpu->regsPerMultiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return gpu->sharedMemPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return gpu->sharedMemPerBlockOptin;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return gpu->sharedMemPerMultiprocessor;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return true;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return true;
    default: return 0;
    }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    struct cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties, device);
    *value = attribute_of(&properties, attribute);
    return CUDA_SUCCESS;
}

// The runtime numbers its attributes as the driver does.
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int gpu) {
    return (cudaError_t)cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, gpu);
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int gpu, int peer) {
    *can_access = false;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int gpu) {
    snprintf(id, size, "0000:%02x:00.0", gpu);
    return cudaSuccess;
}

// libtorch looks up most of the driver's functions by name. Unknown names get a stub that succeeds.

static CUresult succeed(void) {
    return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, name) ?: (void *)succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
