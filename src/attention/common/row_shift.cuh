// A row's log-sum-exp in two parts, from which P can be recovered however large the logits are.
//
// In a huge lse, the log of the row's sum has been rounded away: under a mask of the lowest float,
// lse equals every logit. For such a row P = exp(logit - largest logit) / sum.
#pragma once

#include <cmath>

#include "attention/common/softmax.cuh"

namespace tilewave::attention {

// Rounding a huge logit changes its weight, so the backward pass must subtract as the forward pass
// did: the largest score from the scores, or if those were scaled first, the largest logit from the
// logits. The rows of an aligned tile of 128 queries all do the same.
struct alignas(8) RowShift {
  float largest;
  float signed_sum_log2;  // Its sign is set if `largest` is a logit.

  static __device__ __forceinline__ RowShift of(float largest, bool is_logit, RowEnd end) {
    // A row without weights has the lowest float, and subtracting that might overflow.
    return {end.factor == 0 ? 0 : largest, copysignf(__log2f(end.factor), is_logit ? -1.0F : 1.0F)};
  }

  __device__ __forceinline__ bool is_of_logits() const { return signbit(signed_sum_log2); }
  __device__ __forceinline__ float sum_log2() const { return fabsf(signed_sum_log2); }
};

}  // namespace tilewave::attention
