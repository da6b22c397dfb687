// A fixed order for the additions to a part of the sums: its counter says whose turn it is.
//
// A warp only ever waits for items with earlier tickets, which running blocks have drawn, and it
// passes its own turn on before it waits. So there is no deadlock, however few blocks run.
#pragma once

#include "sm90/atomics.cuh"
#include "sm90/pipe.cuh"

namespace tilewave::attention {

// Additions and counters both live in L2, so an addition that has arrived there is ahead of all
// that follow the count. TMA says when its additions have; a fence on top of that costs 10% of the
// pass.
template <bool kAddsByTma>
class Turns {
 public:
  // Starts reading the counter. The longer this comes before take(), the less that waits for L2.
  // One lane reads: if all did, ptxas would wait at once, to move the value to a uniform register.
  __device__ __forceinline__ void look(bool wanted, const int* counter) {
    seen_ = sm90::read_count_if(wanted && sm90::lane_index() == 0, counter);
  }

  // Returns once `turn` others have added theirs. The turn before this one is passed on only now,
  // when its additions have long been done and waiting for them costs nothing.
  __device__ __forceinline__ void take(int* counters, unsigned index, int turn) {
    const int* counter = counters + index;
    pass(counters);
    if (sm90::uniform(seen_) != turn) {
      sm90::spin_until([&] { return sm90::uniform(sm90::read_count(counter)) == turn; });
    }
    held_ = index;
  }

  __device__ __forceinline__ void pass(int* counters) {
    if (held_ == kNone) return;
    kAddsByTma ? sm90::wait_for_bulk_writes() : sm90::wait_for_writes();
    __syncwarp();
    sm90::count_up_as_warp(counters + held_);
    held_ = kNone;
  }

 private:
  static constexpr unsigned kNone = ~0U;

  unsigned held_ = kNone;
  int seen_ = 0;
};

}  // namespace tilewave::attention
