// The soft cap, logit = cap * tanh(scale * score / cap). Kernels take the tanh in place of the
// score, and from there on the cap serves as their scale: see Launch::logit_scale().
#pragma once

#include "attention/kernels.h"
#include "sm90/tiles.cuh"

namespace tilewave::attention {

struct Softcap {
  bool is_on;
  float gain;  // scale / cap.

  static Softcap of(const Launch& job) {
    const float cap = job.options.softcap;
    return {.is_on = cap != 0, .gain = cap != 0 ? job.scale / cap : 0};
  }

  // The fast tanh is off by 2^-11 of its value at most, as a float16 score would be.
  template <bool kExact = false, int kColumns>
  __device__ __forceinline__ void squash(sm90::Accumulator<kColumns>& scores) const {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores[i] = kExact ? tanhf(scores[i] * gain) : sm90::fast_tanh(scores[i] * gain);
    }
  }

  // Takes a gradient back through the tanh that gave `squashed`.
  template <int kColumns>
  static __device__ __forceinline__ void differentiate(
      sm90::Accumulator<kColumns>& gradient, const sm90::Accumulator<kColumns>& squashed) {
#pragma unroll
    for (int i = 0; i < gradient.kSize; ++i) gradient[i] *= fmaf(-squashed[i], squashed[i], 1);
  }
};

}  // namespace tilewave::attention
