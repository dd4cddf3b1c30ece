// The part of the CUDA runtime that torch calls. Device memory is host memory, and copies are real.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstring>
#include <mutex>
#include <vector>

#include "device.h"

namespace {

constexpr int DEVICES = 8;
constexpr size_t DEVICE_BYTES = 80ul << 30;

thread_local int current_device = 0;
auto& event_mutex = *new std::mutex;

// An event is the place in a stream at which it was last recorded.
device::Mark mark_of(cudaEvent_t event) {
  std::lock_guard lock(event_mutex);
  return *reinterpret_cast<device::Mark*>(event);
}

cudaError_t status_of(device::Mark mark) {
  return device::is_reached(mark) ? cudaSuccess : cudaErrorNotReady;
}

template <typename Target, typename Value>
cudaError_t answer(Target* target, Value value) {
  if (target) *target = value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, DEVICES); }
cudaError_t cudaGetDevice(int* index) { return answer(index, current_device); }
cudaError_t cudaSetDevice(int index) { return answer(&current_device, index); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 1); }
cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) { return answer(can_access, 0); }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 1);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, "stand-in");
  properties->major = 9;
  properties->totalGlobalMem = DEVICE_BYTES;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = 1024;
    properties->maxGridSize[axis] = 65535;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  device::block_until_idle();
  return cudaSuccess;
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = DEVICE_BYTES;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return answer(pointer, mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0));
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return cudaMalloc(pointer, bytes); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  return answer(attributes, cudaPointerAttributes{});
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice) {
    // The caller may reuse its buffer as soon as this returns.
    auto first = static_cast<const char*>(from);
    std::vector<char> staged(first, first + bytes);
    device::enqueue(stream, [to, staged] {
      memcpy(to, staged.data(), staged.size());
      return true;
    });
    return cudaSuccess;
  }
  device::enqueue(stream, [=] {
    memmove(to, from, bytes);
    return true;
  });
  return kind == cudaMemcpyDeviceToHost ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  device::enqueue(stream, [=] {
    memset(to, value, bytes);
    return true;
  });
  return cudaSuccess;
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  answer(lowest, 0);
  return answer(highest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, reinterpret_cast<cudaStream_t>(new char));  // only the address matters
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  answer(id, 0);
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return status_of(device::end_of(stream)); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  device::block_until(device::end_of(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  device::enqueue_wait(stream, mark_of(event));
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, reinterpret_cast<cudaEvent_t>(new device::Mark));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  device::Mark mark = device::end_of(stream);
  std::lock_guard lock(event_mutex);
  return answer(reinterpret_cast<device::Mark*>(event), mark);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return status_of(mark_of(event)); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  device::block_until(mark_of(event));
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return answer(milliseconds, 1); }

}  // extern "C"
