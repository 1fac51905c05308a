// Kernel launches. A launch's grid and shared memory are checked against the card, and nothing runs.

#include "nullgpu.h"

#include <string.h>

static cudaError_t launch(const char *name, dim3 grid, size_t shared_bytes, cudaStream_t stream) {
    name = name ?: "unknown";
    bool is_empty = grid.x == 0 || grid.y == 0 || grid.z == 0;
    if (is_empty || grid.y > 65535 || grid.z > 65535 || shared_bytes > card.shared_memory_bytes) {
        return reject(cudaErrorInvalidConfiguration, "%.200s has a grid of %ux%ux%u and %zu shared bytes", name,
                      grid.x, grid.y, grid.z, shared_bytes);
    }
    note_kernel(name);
    if (strstr(name, "flash_")) note_attention(false);
    return enqueue(stream, "kernel", "\"name\": \"%.300s\"", name);
}

// libtorch's kernels. Before `main`, each kernel registers its name under its host function's address.

// A hash table with linear probing. libtorch's kernels fill less than a tenth of the slots.
#define SLOTS (1 << 19)
typedef struct {
    const void *function;
    const char *name;
} Registration;
static Registration registrations[SLOTS];

static Registration *registration_of(const void *function) {
    size_t slot = ((size_t)function >> 3) * 2654435761u % SLOTS;
    while (registrations[slot].function && registrations[slot].function != function) slot = (slot + 1) % SLOTS;
    return &registrations[slot];
}

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFunction(void **binary, const char *function, char *device_function, const char *name) {
    *registration_of(function) = (Registration){function, name};
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}

// nvcc turns `kernel<<<grid, block, shared_bytes, stream>>>` into a push, a pop and a launch.
static __thread cudaLaunchConfig_t pending;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    pending = (cudaLaunchConfig_t){
        .gridDim = grid, .blockDim = block, .dynamicSmemBytes = shared_bytes, .stream = stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    *grid = pending.gridDim;
    *block = pending.blockDim;
    *shared_bytes = pending.dynamicSmemBytes;
    *stream = pending.stream;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return launch(registration_of(function)->name, grid, shared_bytes, stream);
}

cudaError_t __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream) {
    return cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    return launch(registration_of(function)->name, config->gridDim, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    attributes->sharedSizeBytes = 0;
    attributes->localSizeBytes = 0;
    attributes->maxThreadsPerBlock = 1024;
    attributes->numRegs = 32;
    attributes->ptxVersion = 10 * card.major;
    attributes->binaryVersion = 10 * card.major;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute, int value) {
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize && (size_t)value > card.shared_memory_bytes) {
        return reject(cudaErrorInvalidValue, "a kernel asks for %d bytes of shared memory", value);
    }
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function, int threads,
                                                          size_t shared_bytes) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

// Kernels that Triton or NVRTC has compiled. A kernel's handle is a pointer to its name.

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ensure_context();
    *module = (CUmodule)image;
    return (CUresult)forbid_in_capture("loading a module");
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    trace("compiled", "\"name\": \"%.300s\"", name);
    *function = (CUfunction)strdup(name);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void **arguments, void **extra) {
    return (CUresult)launch((const char *)function, (dim3){grid_x, grid_y, grid_z}, shared_bytes, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    dim3 grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
    return (CUresult)launch((const char *)function, grid, config->sharedMemBytes, config->hStream);
}
