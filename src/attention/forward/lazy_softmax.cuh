// An OnlineSoftmax with conditional rescaling: a row keeps its old maximum until an entry of P
// would pass 2. Most steps of long rows then need no shuffle and no rescale of O. An entry that is
// over twice all those before it is still exactly 1.
#pragma once

#include <cfloat>
#include <cmath>

#include "attention/common/softmax.cuh"

namespace tilewave::attention {

class LazySoftmax : OnlineSoftmax {
 public:
  using OnlineSoftmax::exponentiate;
  using OnlineSoftmax::largest_score;
  using OnlineSoftmax::total;

  __device__ __forceinline__ explicit LazySoftmax(float factor = 1, float factor_log2 = kLog2e)
      : OnlineSoftmax(factor, factor_log2) {}

  template <int kKeys>
  __device__ __forceinline__ void raise(sm90::Accumulator<kKeys>& scores, Peaks peaks) {
    const auto& own = peaks.of_row;
    has_moved_ = __any_sync(sm90::kAllLanes, own[0] > limit_[0] || own[1] > limit_[1]) != 0;
    if (has_moved_) move_to(own, scores);
  }

  template <int kColumns>
  __device__ __forceinline__ void rescale(sm90::Accumulator<kColumns>& weighted) const {
    if (has_moved_) OnlineSoftmax::rescale(weighted);
  }

 private:
  // A row whose offset passes kLargestSafeOffset gets no limit, so it subtracts here in every step.
  template <int kKeys>
  __device__ __forceinline__ void move_to(const float (&own)[2], sm90::Accumulator<kKeys>& scores) {
    bool subtracts = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A row's maximum moves only if it must, so that its bits do not depend on other rows.
      const float largest = largest_in_row(fmaxf(own[half], largest_[half]));
      raise_largest(half, largest > limit_[half] ? largest : largest_[half]);
      const bool is_unsafe = fabsf(offset_[half]) > kLargestSafeOffset;
      limit_[half] = is_unsafe ? -INFINITY : largest_[half] + __fdividef(1, factor_log2_);
      subtracts |= is_unsafe && own[half] != -INFINITY;
    }
    if (__any_sync(sm90::kAllLanes, subtracts)) {
      subtract_largest(scores);
      limit_[0] = limit_[1] = -INFINITY;
    }
  }

  float limit_[2] = {-INFINITY, -INFINITY};  // The largest score that keeps the old maximum.
  bool has_moved_ = false;
};

}  // namespace tilewave::attention
