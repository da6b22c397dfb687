// The semaphores of ordered dQ accumulation. Each counts the key tiles that have added to one part
// of the sums, and a tile may add once the count equals the number of tiles before it.
//
// An item waits only for items with earlier tickets, which running blocks have drawn, and it
// releases the semaphores that it holds meanwhile. So there is no deadlock, however few blocks run.
#pragma once

#include "sm90/atomics.cuh"
#include "sm90/pipe.cuh"

namespace tilewave::attention {

// The semaphore of one consumer warpgroup's part of a strip of dQ, or none.
struct Semaphore {
  static constexpr unsigned kNone = ~0U;

  unsigned index = kNone;

  static __device__ __forceinline__ Semaphore at(int strip, int warpgroup) {
    return {(2U * strip) + warpgroup};
  }

  __device__ __forceinline__ bool exists() const { return index != kNone; }

  // Starts reading the count. The longer this comes before acquire(), the less that waits for L2.
  // One lane reads: if all did, ptxas would wait at once, to move the value to a uniform register.
  __device__ __forceinline__ int peek(const int* counters) const {
    return sm90::read_count_if(sm90::lane_index() == 0, counters + index);
  }

  // A converged warp returns once `earlier` others have added theirs, and may then add to the sums.
  // Before TMA does, the lane that issues it needs fence_global_proxies() too. The poll is relaxed
  // and one fence follows it, since acquiring in every read costs 5% of the pass.
  __device__ __forceinline__ void acquire(const int* counters, int earlier, int seen) const {
    if (earlier == 0) return;
    if (sm90::uniform(seen) != earlier) {
      sm90::spin_until(
          [&] { return sm90::uniform(sm90::read_count(counters + index)) == earlier; });
    }
    sm90::acquire_writes();
    __syncwarp();  // Only lane 0's read counted, and this passes on what it has acquired.
  }

  // Needs wait_for_writes() first: even writes that TMA has called done can land after the count.
  __device__ __forceinline__ void release(int* counters) const {
    if (exists()) sm90::count_up_as_warp(counters + index);
  }
};

}  // namespace tilewave::attention
