// Device memory, pinned memory and copies.
//
// A device address cannot be read or written, so host code that touches one dies of SIGSEGV. With
// NULLGPU_DATA, each range of device addresses is followed by an accessible range of the same size,
// which holds the device range's bytes.

#include "nullgpu.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MAX_RANGES 8192
#define PINNED (-1)
#define PAGE_BYTES (2 * MIB)
// A real driver returns at once from a copy of pageable memory up to this size. For a larger copy,
// the driver may wait for the stream.
#define INLINE_COPY_BYTES (64 << 10)

typedef struct {
    char *start;
    size_t bytes;
    // The GPU's index, or PINNED for host memory.
    int gpu;
} Range;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Range ranges[MAX_RANGES];
static int range_count;
static size_t used_bytes[MAX_GPUS];

static bool has_data(void) {
    return getenv("NULLGPU_DATA") != NULL;
}

// Address ranges.

static void *add_range(size_t bytes, int gpu) {
    bytes = (bytes / 4096 + 1) * 4096;
    char *start = mmap(NULL, 2 * bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) abort();
    if (gpu == PINNED) {
        mprotect(start, bytes, PROT_READ | PROT_WRITE);
    } else if (has_data()) {
        mprotect(start + bytes, bytes, PROT_READ | PROT_WRITE);
    }

    pthread_mutex_lock(&lock);
    if (range_count == MAX_RANGES) abort();
    ranges[range_count++] = (Range){start, bytes, gpu};
    pthread_mutex_unlock(&lock);
    return start;
}

static void remove_range(const void *start) {
    pthread_mutex_lock(&lock);
    for (int i = 0; i < range_count; i++) {
        if (ranges[i].start != start) continue;
        munmap(ranges[i].start, 2 * ranges[i].bytes);
        ranges[i] = ranges[--range_count];
        break;
    }
    pthread_mutex_unlock(&lock);
}

// The range that contains `pointer`. For the host's pageable memory, the result's `start` is null.
static Range range_of(const void *pointer) {
    Range found = {.gpu = PINNED};
    pthread_mutex_lock(&lock);
    for (int i = 0; i < range_count; i++) {
        if ((size_t)((const char *)pointer - ranges[i].start) < ranges[i].bytes) found = ranges[i];
    }
    pthread_mutex_unlock(&lock);
    return found;
}

int gpu_of(const void *pointer) {
    return range_of(pointer).gpu;
}

// The address at which the host can access the bytes of a device or host pointer. with_data.py also
// calls this function.
void *nullgpu_host_address(const void *pointer) {
    Range range = range_of(pointer);
    return (char *)pointer + (range.gpu == PINNED ? 0 : range.bytes);
}

// Allocation.

bool take_memory(int gpu, size_t bytes) {
    static size_t peak_bytes[MAX_GPUS];
    pthread_mutex_lock(&lock);
    bool has_room = used_bytes[gpu] + bytes <= card.memory_bytes;
    if (has_room) used_bytes[gpu] += bytes;
    if (used_bytes[gpu] > peak_bytes[gpu]) {
        peak_bytes[gpu] = used_bytes[gpu];
        trace("peak", "\"gpu\": %d, \"bytes\": %zu", gpu, peak_bytes[gpu] - card.context_bytes);
    }
    pthread_mutex_unlock(&lock);

    if (!has_room) trace("out_of_memory", "\"gpu\": %d", gpu);
    return has_room;
}

static void give_memory(int gpu, size_t bytes) {
    pthread_mutex_lock(&lock);
    used_bytes[gpu] -= bytes;
    pthread_mutex_unlock(&lock);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    ensure_context();
    *free_bytes = card.memory_bytes - used_bytes[current_gpu];
    *total_bytes = card.memory_bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    ensure_context();
    *pointer = add_range(bytes, current_gpu);
    if (take_memory(current_gpu, range_of(*pointer).bytes)) return cudaSuccess;
    remove_range(*pointer);
    return fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void *pointer) {
    ensure_context();
    if (!pointer) return cudaSuccess;
    Range range = range_of(pointer);
    give_memory(range.gpu, range.bytes);
    remove_range(pointer);
    return host_waits("cudaFree");
}

// libtorch's expandable segments reserve addresses, and create pages as a segment grows.

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t bytes, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    ensure_context();
    *pointer = (CUdeviceptr)add_range(bytes, current_gpu);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t bytes) {
    remove_range((void *)pointer);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    *bytes = PAGE_BYTES;
    return CUDA_SUCCESS;
}

// A page's handle is its size, which is a multiple of PAGE_BYTES, plus the number of its GPU.
CUresult cuMemCreate(CUmemGenericAllocationHandle *page, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    int gpu = properties->location.id;
    *page = bytes + gpu;
    return take_memory(gpu, bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
    int gpu = page % PAGE_BYTES;
    give_memory(gpu, page - gpu);
    return CUDA_SUCCESS;
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    ensure_context();
    trace("pin", "\"bytes\": %zu", bytes);
    *pointer = add_range(bytes, PINNED);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) {
    return cudaHostAlloc(pointer, bytes, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *pointer) {
    remove_range(pointer);
    return cudaSuccess;
}

// Pointer attributes.

static enum cudaMemoryType memory_type(Range range) {
    if (!range.start) return cudaMemoryTypeUnregistered;
    return range.gpu == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    Range range = range_of(pointer);
    attributes->type = memory_type(range);
    attributes->device = range.gpu;
    attributes->devicePointer = (void *)pointer;
    attributes->hostPointer = (void *)pointer;
    return cudaSuccess;
}

// Triton calls this for each pointer argument of a launch, which catches tensors on the wrong device.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    int gpu = gpu_of((void *)pointer);
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        *(int *)value = memory_type(range_of((void *)pointer));
    } else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
        *(CUdeviceptr *)value = gpu == current_gpu ? pointer : 0;
        if (gpu != current_gpu) {
            return (CUresult)reject(cudaErrorInvalidValue, "a launch on GPU %d has a pointer of device %d",
                                    current_gpu, gpu);
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr pointer) {
    for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(values[i], attributes[i], pointer);
    return CUDA_SUCCESS;
}

// Copies.

// Without NULLGPU_DATA, a download gives zeros, or made-up tokens for the sampler. Large pinned
// downloads are skipped: they are offloaded activations, which the host never reads, and zeroing them
// would make the kernel allocate their pages.
static void read_back(void *to, size_t bytes, bool is_pinned) {
    if (is_pinned && bytes > MIB) return;
    memset(to, 0, bytes);
    invent_tokens(to, bytes);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    Range target = range_of(to);
    Range source = range_of(from);
    bool is_upload = source.gpu == PINNED;
    bool is_download = target.gpu == PINNED;
    bool is_pageable = !source.start || !target.start;
    if ((is_upload || is_download) && forbid_in_capture("a copy with the host")) return cudaPeekAtLastError();

    enum cudaStreamCaptureStatus capture;
    cudaStreamIsCapturing(stream, &capture);
    if (has_data()) {
        if (capture == cudaStreamCaptureStatusNone) {
            memmove(nullgpu_host_address(to), nullgpu_host_address(from), bytes);
        }
    } else if (is_download) {
        read_back(to, bytes, !is_pageable);
    } else if (is_upload) {
        note_upload(from, bytes);
    }

    if (is_pageable && (is_download || bytes > INLINE_COPY_BYTES)) host_waits("a copy of pageable memory");
    const char *direction = is_upload ? "upload" : is_download ? "download" : "within";
    return enqueue(stream, "copy", "\"direction\": \"%s\", \"bytes\": %zu, \"pageable\": %s", direction,
                   bytes, is_pageable ? "true" : "false");
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, bytes, kind, NULL) ?: host_waits("cudaMemcpy");
}

cudaError_t cudaMemsetAsync(void *pointer, int value, size_t bytes, cudaStream_t stream) {
    return enqueue(stream, "memset", "\"bytes\": %zu", bytes);
}
