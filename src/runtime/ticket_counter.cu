#include <cstddef>
#include <mutex>
#include <unordered_map>

#include "runtime/cuda_check.h"
#include "runtime/ticket_counter.h"

namespace tilewave {
namespace {

constexpr std::size_t kSlots = 1024;
__device__ unsigned stream_counters[kSlots * kStreamCounters];

}  // namespace

unsigned* stream_ticket_counter(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &capture), "cudaStreamIsCapturing");
  if (capture != cudaStreamCaptureStatusNone) return nullptr;

  // Unlike its handle, a stream's id is never reused.
  unsigned long long id = 0;
  check_cuda(cudaStreamGetId(stream, &id), "cudaStreamGetId");

  static std::mutex mutex;
  static std::unordered_map<unsigned long long, unsigned*> counters;
  const std::scoped_lock lock(mutex);
  if (const auto found = counters.find(id); found != counters.end()) return found->second;
  if (counters.size() == kSlots) return nullptr;
  void* first = nullptr;
  check_cuda(cudaGetSymbolAddress(&first, stream_counters), "cudaGetSymbolAddress");
  return counters.emplace(id, static_cast<unsigned*>(first) + (counters.size() * kStreamCounters))
      .first->second;
}

unsigned* zeroed_ticket_counter(cudaStream_t stream, unsigned* spare, int count) {
  if (unsigned* counter = stream_ticket_counter(stream)) return counter;
  check_cuda(cudaMemsetAsync(spare, 0, count * sizeof(unsigned), stream), "cudaMemsetAsync");
  return spare;
}

}  // namespace tilewave
