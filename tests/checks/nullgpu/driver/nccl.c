// The NCCL stand-in. A collective checks its buffer's device, moves nothing and waits for no rank.

#include "nullgpu.h"

#include <nccl.h>
#include <stdlib.h>

struct ncclComm {
    int gpu;
    int rank;
    int size;
};

static ncclResult_t collective(const char *name, const void *buffer, ncclComm_t communicator,
                               cudaStream_t stream) {
    if (gpu_of(buffer) != communicator->gpu) {
        reject(cudaErrorInvalidValue, "NCCL on GPU %d has a buffer of device %d", communicator->gpu, gpu_of(buffer));
        return ncclInvalidArgument;
    }
    return enqueue(stream, "collective", "\"name\": \"%s\"", name) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *communicator, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    ensure_context();
    *communicator = malloc(sizeof **communicator);
    **communicator = (struct ncclComm){.gpu = current_gpu, .rank = rank, .size = size};
    return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t communicator, int *size) {
    *size = communicator->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t communicator, int *rank) {
    *rank = communicator->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *error) {
    *error = ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t communicator,
                       cudaStream_t stream) {
    return collective("broadcast", buffer, communicator, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
    return collective("broadcast", to, communicator, stream);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                        int root, ncclComm_t communicator, cudaStream_t stream) {
    return collective("reduce", from, communicator, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
    return collective("all_gather", to, communicator, stream);
}
