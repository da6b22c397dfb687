#include <cstddef>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "runtime/cuda_check.h"
#include "runtime/ticket_counter.h"

namespace tilewave {
namespace {

constexpr std::size_t kSlots = 1024;
__device__ unsigned stream_counters[kSlots];

std::optional<std::size_t> slot_of(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &capture), "cudaStreamIsCapturing");
  if (capture != cudaStreamCaptureStatusNone) return std::nullopt;

  // Unlike its handle, a stream's id is never reused.
  unsigned long long id = 0;
  check_cuda(cudaStreamGetId(stream, &id), "cudaStreamGetId");

  static std::mutex mutex;
  static std::unordered_map<unsigned long long, std::size_t> slots;
  const std::scoped_lock lock(mutex);
  if (const auto found = slots.find(id); found != slots.end()) return found->second;
  if (slots.size() == kSlots) return std::nullopt;
  return slots.emplace(id, slots.size()).first->second;
}

}  // namespace

unsigned* stream_ticket_counter(cudaStream_t stream) {
  const std::optional<std::size_t> slot = slot_of(stream);
  if (!slot) return nullptr;
  void* counters = nullptr;
  check_cuda(cudaGetSymbolAddress(&counters, stream_counters), "cudaGetSymbolAddress");
  return static_cast<unsigned*>(counters) + *slot;
}

unsigned* zeroed_ticket_counter(cudaStream_t stream, unsigned* spare) {
  if (unsigned* counter = stream_ticket_counter(stream)) return counter;
  check_cuda(cudaMemsetAsync(spare, 0, sizeof(unsigned), stream), "cudaMemsetAsync");
  return spare;
}

}  // namespace tilewave
