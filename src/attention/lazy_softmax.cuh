// An OnlineSoftmax whose rows keep their largest logit until a weight in the warp would pass 2.
//
// Most steps of a long row then need no shuffle and no rescale. A weight that dominates its row has
// moved it, and so is still exactly 1.
#pragma once

#include <cfloat>
#include <cmath>

#include "attention/softmax.cuh"

namespace tilewave::attention {

class LazySoftmax : OnlineSoftmax {
 public:
  using OnlineSoftmax::total;

  __device__ __forceinline__ explicit LazySoftmax(float factor = 1, float factor_log2 = kLog2e)
      : OnlineSoftmax(factor, factor_log2) {}

  template <int kKeys>
  __device__ __forceinline__ void weigh(sm90::Accumulator<kKeys>& scores) {
    const float own[2] = {largest_of(scores, 0), largest_of(scores, 1)};
    has_moved_ = __any_sync(sm90::kAllLanes, own[0] > limit_[0] || own[1] > limit_[1]) != 0;
    if (has_moved_) move_to(own, scores);
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int half = sm90::fragment_half(i);
      scores[i] = sm90::fast_exp2(fmaf(scores[i], factor_log2_, -offset_[half]));
      sum_[half] += scores[i];
    }
  }

  template <int kColumns>
  __device__ __forceinline__ void rescale(sm90::Accumulator<kColumns>& weighted) const {
    if (has_moved_) OnlineSoftmax::rescale(weighted);
  }

 private:
  // A row whose offset is unsafe has no limit, so that each of its steps comes here to subtract.
  template <int kKeys>
  __device__ __forceinline__ void move_to(const float (&own)[2], sm90::Accumulator<kKeys>& scores) {
    bool subtracts = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offset_[half] = raise_largest(half, fmaxf(own[half], largest_[half]));
      sum_[half] *= correction_[half];
      const bool is_unsafe = fabsf(offset_[half]) > kLargestSafeOffset;
      limit_[half] = is_unsafe ? -INFINITY : largest_[half] + __fdividef(1, factor_log2_);
      subtracts |= is_unsafe && own[half] != -INFINITY;
    }
    if (__any_sync(sm90::kAllLanes, subtracts)) {
      subtract_largest(scores);
      offset_[0] = offset_[1] = 0;
      limit_[0] = limit_[1] = -INFINITY;
    }
  }

  float limit_[2] = {-INFINITY, -INFINITY};  // The largest score that needs no move.
  float offset_[2] = {0, 0};
  bool has_moved_ = false;
};

}  // namespace tilewave::attention
