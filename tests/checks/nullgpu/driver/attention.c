// The cuDNN stand-in, and the delay that decides arc-train's start-up timing of cuDNN's attention
// against FlashAttention. cuDNN's front end is compiled into libtorch, so it still checks each graph.

#include "nullgpu.h"

#include <cudnn.h>
#include <stdlib.h>
#include <unistd.h>

// Far longer than the host takes to queue the attention calls that arc-train times.
#define LOSER_MICROSECONDS 100000

static bool has_loser_run;

// cuDNN wins on a Hopper card, and FlashAttention elsewhere.
void note_attention(bool is_cudnn) {
    has_loser_run = is_cudnn != (card.major == 9);
}

void pretend_to_finish_attention(void) {
    if (has_loser_run) usleep(LOSER_MICROSECONDS);
    has_loser_run = false;
}

struct cudnnContext {
    cudaStream_t stream;
};

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    if (has_fault("broken-cudnn")) return CUDNN_STATUS_NOT_INITIALIZED;
    *handle = calloc(1, sizeof **handle);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
    *stream = handle->stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *descriptor) {
    static char nothing;
    if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) trace("cudnn_plan", "\"gpu\": %d", current_gpu);
    *descriptor = &nothing;
    return CUDNN_STATUS_SUCCESS;
}

// Each graph has one engine, which needs no workspace.
cudnnStatus_t cudnnBackendGetAttribute(const cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                       int64_t wanted, int64_t *count, void *values) {
    if (count) *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
    if (values && wanted == 1 && type == CUDNN_TYPE_INT64) *(int64_t *)values = 0;
    if (values && wanted == 1 && type == CUDNN_TYPE_INT32) *(int32_t *)values = 0;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t arguments) {
    note_attention(true);
    cudaError_t error = enqueue(handle->stream, "kernel", "\"name\": \"cudnn_attention\"");
    return error ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}
