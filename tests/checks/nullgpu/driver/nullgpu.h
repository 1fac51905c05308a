// The null GPU: a CUDA driver and runtime, cuBLAS, cuDNN, NCCL and NVML that launch nothing.
//
// These files define the functions whose results matter, with the signatures of NVIDIA's own
// headers. build.py adds every other function that libtorch or Triton names, as one that returns
// success. The environment variables are set and described by `NullGpu` in machine.py.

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
    // The most that one block may ask for.
    size_t shared_memory_bytes;
    size_t memory_bytes;
    // What a process's context takes of that memory.
    size_t context_bytes;
} Card;

// The model of all the machine's GPUs.
extern Card card;
// The calling thread's GPU, counted among those that the process sees.
extern __thread int current_gpu;

// Creates the context of the current GPU, as almost every call of a real runtime does.
void ensure_context(void);
bool has_fault(const char *name);
// Sets the thread's last error, and returns it.
cudaError_t fail(cudaError_t error);
// The same for a call that a correct program never makes. It is traced and printed.
cudaError_t reject(cudaError_t error, const char *format, ...) __attribute__((format(printf, 2, 3)));

// memory.c

// The GPU whose memory that is, or -1 for the host's.
int gpu_of(const void *pointer);
// Counts so many bytes as used, and says whether the GPU had room for them.
bool take_memory(int gpu, size_t bytes);

// streams.c

// Accepts one piece of work. `fields` is the rest of its line in the trace.
cudaError_t enqueue(cudaStream_t stream, const char *event, const char *fields, ...)
    __attribute__((format(printf, 3, 4)));
// Notes that the host would wait for the GPU here.
cudaError_t host_waits(const char *call);
// Fails, and spoils the graph, if this thread is capturing one.
cudaError_t forbid_in_capture(const char *call);

// attention.c

void note_attention(bool is_cudnn);
// Takes longer after the attention that is to lose arc-train's timing at start-up.
void pretend_to_finish_attention(void);

// tokens.c

void note_upload(const void *host, size_t bytes);
void note_kernel(const char *name);
// Overwrites a result that is read back, if it is the sampler's.
void invent_tokens(void *host, size_t bytes);

// trace.c

// Appends `{"event": event, fields}` to this process's trace.
void trace(const char *event, const char *fields, ...) __attribute__((format(printf, 2, 3)));
