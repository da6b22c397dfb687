// The stream on which collectives run beside a product, and what orders it against the caller's.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>

#include "tilewave/gemm.h"

namespace tilewave::overlap {

// An event can be recorded again as soon as the wait for it has been enqueued.
class Event {
 public:
  Event();
  void record(cudaStream_t stream) const;
  void make_wait(cudaStream_t stream) const;

 private:
  std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> event_;
};

class SideStream {
 public:
  SideStream();

  cudaStream_t get() const { return stream_.get(); }
  void wait_for(cudaStream_t other) const;
  void hold_back(cudaStream_t other) const;

  // Each product gets a new value, so no flag is ever cleared.
  BandSignals new_signals(int bands);

  // It takes no SM. CUDA does not know of this dependency and may put both streams in one queue, so
  // the product must have been enqueued before.
  void wait_for_band(const BandSignals& signals, int band) const;

 private:
  std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> stream_;
  std::unique_ptr<void, cudaError_t (*)(void*)> words_;
  std::uint32_t products_ = 0;
  Event event_;
};

}  // namespace tilewave::overlap
