// The null GPU: a CUDA driver and runtime, cuBLAS, cuDNN, NCCL and NVML that launch nothing.
//
// These files define the functions whose results matter, with the signatures of NVIDIA's own
// headers. For every other function that libtorch or Triton uses, build.py generates a stub that
// returns success. `NullGpu` in machine.py sets and describes the environment variables.

#pragma once
#define _GNU_SOURCE

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stddef.h>

#define MIB ((size_t)1 << 20)
#define MAX_GPUS 16

// devices.c

typedef struct {
    const char *id;
    const char *name;
    int major;
    int minor;
    int multiprocessors;
    int threads_per_multiprocessor;
    // The most shared memory that one block may request.
    size_t shared_memory_bytes;
    size_t memory_bytes;
    // The part of `memory_bytes` that a process's CUDA context takes.
    size_t context_bytes;
} Card;

// The kind of card. All of the machine's GPUs are alike.
extern Card card;
// The calling thread's GPU, as an index among the GPUs that are visible to the process.
extern __thread int current_gpu;

// Creates the context of the current GPU, as almost every call of a real runtime does.
void ensure_context(void);
// Whether NULLGPU_FAULT names this fault.
bool has_fault(const char *name);
// Sets the thread's last error, and returns the same error.
cudaError_t fail(cudaError_t error);
// Like `fail`, for a call that a correct program never makes. Also traces and prints the cause.
cudaError_t reject(cudaError_t error, const char *format, ...) __attribute__((format(printf, 2, 3)));

// memory.c

// The GPU that owns the memory at `pointer`, or -1 for host memory.
int gpu_of(const void *pointer);
// Counts `bytes` as used. Returns false, and counts nothing, if the GPU has no room.
bool take_memory(int gpu, size_t bytes);

// streams.c

// Accepts one launch or copy, and traces it. `fields` is a printf format for the event's JSON fields.
cudaError_t enqueue(cudaStream_t stream, const char *event, const char *fields, ...)
    __attribute__((format(printf, 3, 4)));
// Traces that the host would wait for the GPU in `call`.
cudaError_t host_waits(const char *call);
// If this thread is capturing a CUDA graph, rejects `call` and invalidates the capture.
cudaError_t forbid_in_capture(const char *call);
// Traces the bytes that traffic.py has counted for a launch, or adds them to the graph being captured.
void nullgpu_note_traffic(size_t bytes);

// attention.c

// Records which implementation of attention was launched last.
void note_attention(bool is_cudnn);
// At start-up arc-train times cuDNN against FlashAttention. Sleeps if the intended loser ran last.
void pretend_to_finish_attention(void);

// tokens.c

// These two watch for the upload and the kernel with which the sampler draws tokens.
void note_upload(const void *host, size_t bytes);
void note_kernel(const char *name);
// Fills a download with made-up tokens, if the download is the result of the sampler's draw.
void invent_tokens(void *host, size_t bytes);

// trace.c

// Appends `{"event": event, fields}` to this process's trace.
void trace(const char *event, const char *fields, ...) __attribute__((format(printf, 2, 3)));
