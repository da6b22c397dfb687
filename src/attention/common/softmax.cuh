// The online softmax of a thread's two query rows. A weight is an entry of P.
#pragma once

#include <cfloat>
#include <cmath>
#include <numbers>

#include "sm90/tiles.cuh"

namespace tilewave::attention {

inline constexpr float kLog2e = std::numbers::log2e_v<float>;

// Whether a scale is unfit to be the factor of OnlineSoftmax.
constexpr bool is_extreme(float scale) { return scale < 0x1p-64F || scale > 0x1p64F; }

// What the epilogue needs: exp(logit - largest) times `factor` is the normalised weight.
struct RowEnd {
  float factor;
  float lse;
  float sink_share = 0;

  // Renormalises to a `whole_lse` that may cover more keys, as in ring attention. If the two differ
  // by less than `slack` of their size, they are taken to differ only by rounding.
  __device__ __forceinline__ RowEnd within(float whole_lse, float slack) const {
    const float gap = lse - whole_lse;
    const float share = gap < -slack * fabsf(whole_lse) ? sm90::fast_exp2(gap * kLog2e) : 1;
    return {factor * share, whole_lse, sink_share * share};
  }
};

// A row's sum of exp(logit) is `sum` * exp(`largest`).
struct RowTotal {
  float largest;
  float sum;

  // A NaN stays NaN, as loss scaling relies on that.
  __device__ __forceinline__ float inverse_sum() const { return sum == 0 ? 0 : __fdividef(1, sum); }
  __device__ __forceinline__ float lse() const {
    return fmaf(__log2f(sum), std::numbers::ln2_v<float>, largest);
  }

  __device__ __forceinline__ RowEnd end() const { return {inverse_sum(), lse()}; }

  // The same with a sink, which is one more logit. Minus infinity changes nothing.
  __device__ __forceinline__ RowEnd end(float sink) const {
    const float own = fmaxf(largest, -FLT_MAX);
    const float top = fmaxf(own, sink);
    const float kept = sm90::fast_exp2((own - top) * kLog2e);
    const float of_sink = sm90::fast_exp2((sink - top) * kLog2e);
    const RowTotal all{.largest = top, .sum = fmaf(sum, kept, of_sink)};
    return {kept * all.inverse_sum(), all.lse(), of_sink * all.inverse_sum()};
  }
};

// `sinks` may be null.
__device__ __forceinline__ float sink_of(const float* sinks, int head) {
  return sinks != nullptr ? sinks[head] : -INFINITY;
}

// The largest score of a thread's own columns, in its upper and its lower row.
struct Peaks {
  float of_row[2];

  template <int kKeys>
  static __device__ __forceinline__ Peaks of(const sm90::Accumulator<kKeys>& scores) {
    const auto largest = [&](int half) {
      float even = scores[2 * half];
      float odd = scores[(2 * half) + 1];
#pragma unroll
      for (int i = (2 * half) + 4; i < scores.kSize; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      return fmaxf(even, odd);
    };
    return {largest(0), largest(1)};
  }
};

class OnlineSoftmax {
 public:
  // A logit is a score times `factor`, which must not be extreme.
  __device__ __forceinline__ explicit OnlineSoftmax(float factor = 1, float factor_log2 = kLog2e)
      : factor_(factor), factor_log2_(factor_log2) {}

  // Turns scores into weights, exp(logit - the row's largest so far). What was summed under earlier
  // weights then needs rescale().
  template <bool kAlwaysSubtract = false, int kKeys>
  __device__ __forceinline__ void weigh(sm90::Accumulator<kKeys>& scores) {
    raise<kAlwaysSubtract>(scores, Peaks::of(scores));
    exponentiate(scores);
  }

  // The same in two parts: raise() updates the row maxima, and exponentiate() makes the weights.
  template <bool kAlwaysSubtract = false, int kKeys>
  __device__ __forceinline__ void raise(sm90::Accumulator<kKeys>& scores, Peaks peaks) {
    // Each lane decides from its own scores whether to subtract first, which overlaps the shuffles.
    bool is_huge = kAlwaysSubtract;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own = peaks.of_row[half];
      const float largest = fmaxf(own, largest_[half]);
      is_huge |= own != -INFINITY && fabsf(largest) * factor_log2_ > kLargestSafeOffset;
      raise_largest(half, largest_in_row(largest));
    }
    if (kAlwaysSubtract || __any_sync(sm90::kAllLanes, is_huge)) subtract_largest(scores);
  }

  // The tile has a sum of its own, so that its small weights are not lost in the row's.
  template <int kKeys>
  __device__ __forceinline__ void exponentiate(sm90::Accumulator<kKeys>& scores) {
    float sum[2];
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int half = sm90::fragment_half(i);
      scores[i] = sm90::fast_exp2(fmaf(scores[i], factor_log2_, -offset_[half]));
      sum[half] = i == 2 * half ? scores[i] : sum[half] + scores[i];
    }
    sum_[0] += sum[0];
    sum_[1] += sum[1];
  }

  template <int kColumns>
  __device__ __forceinline__ void rescale(sm90::Accumulator<kColumns>& weighted) const {
    sm90::scale_rows(weighted, correction_[0], correction_[1]);
  }

  // The whole warp calls this after the last tile.
  __device__ __forceinline__ RowTotal total(int half) const {
    float sum = sum_[half];
    sum += __shfl_xor_sync(sm90::kAllLanes, sum, 1);
    sum += __shfl_xor_sync(sm90::kAllLanes, sum, 2);
    return {.largest = largest_[half] * factor_, .sum = sum};
  }

  // Before the factor.
  __device__ __forceinline__ float largest_score(int half) const { return largest_[half]; }

 protected:
  // The exponent is one fused multiply-add, score * factor - offset, which keeps the offset's
  // rounding error. From this offset on that could matter, so the maximum is subtracted first.
  static constexpr float kLargestSafeOffset = 1024;

  static __device__ __forceinline__ float largest_in_row(float of_lane) {
    of_lane = fmaxf(of_lane, __shfl_xor_sync(sm90::kAllLanes, of_lane, 1));
    return fmaxf(of_lane, __shfl_xor_sync(sm90::kAllLanes, of_lane, 2));
  }

  __device__ __forceinline__ void raise_largest(int half, float largest) {
    correction_[half] = sm90::fast_exp2((largest_[half] - largest) * factor_log2_);
    sum_[half] = __fmul_rn(sum_[half], correction_[half]);
    largest_[half] = largest;
    offset_[half] = fmaxf(largest * factor_log2_, -FLT_MAX);
  }

  template <int kKeys>
  __device__ __forceinline__ void subtract_largest(sm90::Accumulator<kKeys>& scores) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] -= largest_[sm90::fragment_half(i)];
    offset_[0] = offset_[1] = 0;
  }

  float factor_;
  float factor_log2_;
  float largest_[2] = {-FLT_MAX, -FLT_MAX};  // Finite, so that hidden scores never give inf - inf.
  float sum_[2] = {0, 0};                    // Of this thread's columns alone.
  float correction_[2] = {0, 0};
  float offset_[2] = {0, 0};  // Of the exponents.
};

}  // namespace tilewave::attention
