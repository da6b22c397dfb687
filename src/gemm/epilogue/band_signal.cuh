// The store warps' hooks that set a band's flag once all its tiles are in global memory.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cuda/atomic>

#include "gemm/config.cuh"
#include "sm90/atomics.cuh"

namespace tilewave::gemm_kernel {

struct BandSignal {
  BandSignals signals;
  unsigned delay_ns;

  // The delay is for tests. A store ends sooner than NCCL can start, which would hide a signal that
  // came too early.
  static BandSignal of(const BandSignals& signals) {
    const bool is_late = signals.bands > 0 && std::getenv("TILEWAVE_LATE_STORES") != nullptr;
    return {signals, is_late ? 100'000U : 0U};
  }

  __device__ __forceinline__ void before_subtile() const {
    if (delay_ns > 0) __nanosleep(delay_ns);
  }

  // The lane that issued the TMA stores calls this, once for each consumer's half of a tile. The
  // counter chains every tile's stores to the thread that completes the band. NCCL's kernels run in
  // another memory synchronisation domain, so the flag needs system scope.
  template <class Schedule>
  __device__ __forceinline__ void after_tile(const Schedule& schedule, int band) const {
    if (band >= signals.bands) return;
    sm90::wait_for_bulk_writes();
    const unsigned total = schedule.work.tiles_in(band) * kConsumers;
    cuda::atomic_ref<std::uint32_t, cuda::thread_scope_device> counter(signals.counters[band]);
    if (counter.fetch_add(1, cuda::memory_order_acq_rel) + 1 != total) return;
    counter.store(0, cuda::memory_order_relaxed);
    cuda::atomic_ref<std::uint32_t, cuda::thread_scope_system>(signals.flags[band])
        .store(signals.value, cuda::memory_order_release);
  }
};

}  // namespace tilewave::gemm_kernel
