// CUDA streams, events and graphs. Work is done as soon as it is queued.

#include "nullgpu.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

struct CUstream_st {
    // The default stream, which is null, has the number 0.
    int number;
    int gpu;
};

struct CUevent_st {
    // The number of the stream that the event was last recorded on.
    int stream;
};

// A graph and its executable are the same object.
struct CUgraph_st {
    size_t nodes;
    // The sum of the graph's `nullgpu_note_traffic`.
    size_t traffic_bytes;
};

// A process captures one graph at a time.
static struct {
    cudaStream_t stream;
    pthread_t thread;
    unsigned long long id;
    cudaGraph_t graph;
    bool is_spoiled;
} capture;

static bool is_default(cudaStream_t stream) {
    return stream == NULL || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

static int number_of(cudaStream_t stream) {
    return is_default(stream) ? 0 : stream->number;
}

static bool is_capturing(cudaStream_t stream) {
    return capture.stream && capture.stream == stream;
}

cudaError_t forbid_in_capture(const char *call) {
    if (!capture.stream || !pthread_equal(capture.thread, pthread_self())) return cudaSuccess;
    capture.is_spoiled = true;
    return reject(cudaErrorStreamCaptureUnsupported, "%s during a capture", call);
}

cudaError_t enqueue(cudaStream_t stream, const char *event, const char *fields, ...) {
    ensure_context();
    if (!is_default(stream) && stream->gpu != current_gpu) {
        return reject(cudaErrorInvalidResourceHandle, "work on GPU %d has a stream of GPU %d", current_gpu,
                      stream->gpu);
    }
    if (is_capturing(stream)) {
        capture.graph->nodes++;
        return cudaSuccess;
    }
    if (forbid_in_capture("work on another stream")) return cudaPeekAtLastError();

    char text[512];
    va_list arguments;
    va_start(arguments, fields);
    vsnprintf(text, sizeof text, fields, arguments);
    va_end(arguments);
    trace(event, "\"gpu\": %d, \"stream\": %d, %s", current_gpu, number_of(stream), text);
    return cudaSuccess;
}

// Streams and events.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    static atomic_int count;
    ensure_context();
    *stream = malloc(sizeof **stream);
    **stream = (struct CUstream_st){.number = ++count, .gpu = current_gpu};
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    *highest = -5;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    ensure_context();
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->stream = number_of(stream);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = 1;
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    trace("stream_waits", "\"stream\": %d, \"awaited\": %d", number_of(stream), event->stream);
    return cudaSuccess;
}

// Calls in which the host waits for the GPU.

cudaError_t host_waits(const char *call) {
    trace("host_waits", "\"call\": \"%s\"", call);
    return forbid_in_capture(call);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return host_waits("cudaStreamSynchronize");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return host_waits("cudaEventSynchronize");
}

cudaError_t cudaDeviceSynchronize(void) {
    ensure_context();
    pretend_to_finish_attention();
    return host_waits("cudaDeviceSynchronize");
}

// Graphs.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (is_default(stream)) return reject(cudaErrorStreamCaptureUnsupported, "a capture on the default stream");
    capture.stream = stream;
    capture.thread = pthread_self();
    capture.id++;
    capture.graph = calloc(1, sizeof *capture.graph);
    capture.is_spoiled = false;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capture.stream = NULL;
    *graph = NULL;
    if (capture.is_spoiled) return fail(cudaErrorStreamCaptureInvalidated);
    trace("graph", "\"nodes\": %zu", capture.graph->nodes);
    *graph = capture.graph;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    if (is_capturing(stream)) {
        *status = capture.is_spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    }
    return cudaSuccess;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return (CUresult)cudaStreamIsCapturing(stream, (enum cudaStreamCaptureStatus *)status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies, const cudaGraphEdgeData **edges,
                                     size_t *dependency_count) {
    if (id) *id = capture.id;
    if (graph) *graph = capture.graph;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = graph->nodes;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    *executable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
    return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    cudaGraph_t graph = (cudaGraph_t)executable;
    if (graph->traffic_bytes) nullgpu_note_traffic(graph->traffic_bytes);
    return enqueue(stream, "replay", "\"nodes\": %zu", graph->nodes);
}

void nullgpu_note_traffic(size_t bytes) {
    if (capture.stream) {
        capture.graph->traffic_bytes += bytes;
    } else {
        trace("traffic", "\"bytes\": %zu", bytes);
    }
}

// For with_data.py, which computes nothing while a graph is captured.
bool nullgpu_is_capturing(void) {
    return capture.stream != NULL;
}
