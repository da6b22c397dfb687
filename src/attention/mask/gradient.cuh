// The gradient of an additive mask is dS, summed over the dimensions that it is broadcast along.
//
// Kernels add dS to it atomically. If the order of those additions must not matter, the backward
// pass runs twice: first to leave each entry's largest term in the gradient, then to add 64-bit
// integers, in a unit that follows from that term. A unit from a bound on all of dS would save a
// pass, but one outlier in v or grad_out, even a hidden one, would round the gradient away.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/common/scores.cuh"
#include "attention/kernels.h"
#include "attention/mask/score_strides.cuh"
#include "sm90/atomics.cuh"

namespace tilewave::attention {

struct MaskGradient {
  MaskSums kind;
  float* result;
  void* wide_sums;  // Of doubles or integers, laid out as the result is.
  ScoreStrides strides;
  int term_bits;  // An integer term has this many, so that no sum overflows.

  static MaskGradient of(const Launch& launch, const AttentionBackward& call,
                         const MaskGradientPlan& plan) {
    if (!call.grad_mask || plan.kind == MaskSums::kNone) return {};
    return {.kind = plan.kind,
            .result = static_cast<float*>(call.grad_mask->data),
            .wide_sums = launch.at<void>(plan.wide_sums),
            .strides = ScoreStrides::of(*call.grad_mask),
            .term_bits = 61 - std::ilogb(plan.terms_per_entry)};
  }

  // What an entry's terms are multiplied by to make integers: a power of two.
  __device__ __forceinline__ double integer_factor(float largest_term) const {
    const int largest_bits = (__float_as_int(largest_term) >> 23) - 126;
    return __hiloint2double((1023 + term_bits - largest_bits) << 20, 0);
  }

  template <Down kDown, int kColumns>
  __device__ __forceinline__ void add(const sm90::Accumulator<kColumns>& ds, const Shape& shape,
                                      const Corner& corner) const {
    if (kind == MaskSums::kNone) return;
    Place place = Place::of<kDown>(corner);
    // The additions set the pace, so the loop stays rolled and picks its registers by selects.
#pragma unroll 1
    for (int group = 0; group < kColumns / 8; ++group, place.first_column += 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float term = ds[i];
#pragma unroll
        for (int other = 1; other < kColumns / 8; ++other) {
          term = other == group ? ds[(4 * other) + i] : term;
        }
        const Corner score{corner.batch, corner.head, place.query<kDown>(i), place.key<kDown>(i)};
        add_term(score.query < shape.q_len && score.key < shape.kv_len && term != 0,
                 strides.at(result, score), term);
      }
    }
  }

 private:
  __device__ __forceinline__ void add_term(bool wanted, float* entry, float term) const {
    if (kind == MaskSums::kFloat) {
      sm90::atomic_add_if(wanted, entry, term);
    } else if (kind == MaskSums::kDouble) {
      sm90::atomic_add_if(wanted, static_cast<double*>(wide_sums) + (entry - result), term);
    } else if (kind == MaskSums::kLargest) {
      sm90::atomic_largest_magnitude_if(wanted, entry, term);
    } else {
      const double factor = integer_factor(__ldcg(wanted ? entry : result));
      sm90::atomic_add_if(wanted, static_cast<std::int64_t*>(wide_sums) + (entry - result),
                          __double2ll_rn(term * factor));
    }
  }
};

}  // namespace tilewave::attention
