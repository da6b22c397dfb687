#include "overlap/side_stream.h"

#include <cudaTypedefs.h>

#include "runtime/cuda_check.h"
#include "runtime/driver.h"

namespace tilewave::overlap {

Event::Event() : event_(nullptr, cudaEventDestroy) {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  event_.reset(event);
}

void Event::record(cudaStream_t stream) const {
  check_cuda(cudaEventRecord(event_.get(), stream), "cudaEventRecord");
}

void Event::make_wait(cudaStream_t stream) const {
  check_cuda(cudaStreamWaitEvent(stream, event_.get()), "cudaStreamWaitEvent");
}

SideStream::SideStream() : stream_(nullptr, cudaStreamDestroy), words_(nullptr, cudaFree) {
  int highest = 0;
  check_cuda(cudaDeviceGetStreamPriorityRange(nullptr, &highest),
             "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
             "cudaStreamCreateWithPriority");
  stream_.reset(stream);

  constexpr std::size_t kBytes = sizeof(std::uint32_t) * 2 * kMaxBands;
  void* words = nullptr;
  check_cuda(cudaMalloc(&words, kBytes), "cudaMalloc");
  words_.reset(words);
  check_cuda(cudaMemsetAsync(words, 0, kBytes, stream), "cudaMemsetAsync");
  check_cuda(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

void SideStream::wait_for(cudaStream_t other) const {
  event_.record(other);
  event_.make_wait(get());
}

void SideStream::hold_back(cudaStream_t other) const {
  event_.record(get());
  event_.make_wait(other);
}

BandSignals SideStream::new_signals(int bands) {
  auto* words = static_cast<std::uint32_t*>(words_.get());
  return {.bands = bands, .flags = words, .counters = words + kMaxBands, .value = ++products_};
}

void SideStream::wait_for_band(const BandSignals& signals, int band) const {
  static const auto wait = driver_function<PFN_cuStreamWaitValue32_v11070>("cuStreamWaitValue32");
  check_driver(wait(get(), reinterpret_cast<CUdeviceptr>(signals.flags + band), signals.value,
                    CU_STREAM_WAIT_VALUE_EQ),
               "cuStreamWaitValue32");
}

}  // namespace tilewave::overlap
