// What the backward pass recovers a row's P from: its lse, or if that is huge, the two parts of it.
//
// In a huge lse, the log of the row's sum has been rounded away: under a mask of the lowest float,
// lse equals every logit. For such a row P = exp(logit - largest logit) / sum.
#pragma once

#include <cuda_fp16.h>

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "attention/common/rows.cuh"
#include "attention/common/softmax.cuh"
#include "attention/kernels.h"

namespace tilewave::attention {

// Rounding a huge logit changes its weight, so the backward pass must subtract as the forward pass
// did: the largest score from the scores, or if those were scaled first, the largest logit from the
// logits. The rows of an aligned tile of kTileQueries all do the same.
struct alignas(8) RowShift {
  static constexpr int kTileQueries = 128;

  float largest;          // In an ordinary row, its lse.
  float signed_sum_log2;  // Its sign is set if `largest` is a logit. NaN in an ordinary row.

  // Below the limit, the rounding of lse changes P by less than P's own rounding to `T` does.
  template <class T>
  static __device__ __forceinline__ bool is_huge(float lse) {
    return fabsf(lse) > (std::is_same_v<T, __half> ? 512 : 4096) && fabsf(lse) <= FLT_MAX;
  }

  static __device__ __forceinline__ RowShift ordinary(float lse) { return {lse, NAN}; }

  template <class T>
  static __device__ __forceinline__ RowShift of(float largest, bool is_logit, RowEnd end) {
    // A row without weights has the lowest float, and subtracting that might overflow.
    const RowShift parts{end.factor == 0 ? 0 : largest,
                         copysignf(__log2f(end.factor), is_logit ? -1.0F : 1.0F)};
    const bool has_parts = is_huge<T>(end.lse);
    return {has_parts ? parts.largest : end.lse, has_parts ? parts.signed_sum_log2 : NAN};
  }

  static __device__ __forceinline__ RowShift read(const RowShift* source) {
    const float2 pair = __ldcg(reinterpret_cast<const float2*>(source));
    return {pair.x, pair.y};
  }

  __device__ __forceinline__ bool has_parts() const { return !isnan(signed_sum_log2); }
  __device__ __forceinline__ bool is_empty() const { return largest == -INFINITY; }
  __device__ __forceinline__ bool is_of_logits() const {
    return has_parts() && signbit(signed_sum_log2);
  }

  // Whether it has the parts of this lse, which was rounded by the forward pass, and perhaps on
  // FlexAttention's way to base 2 and back. The cap keeps the logits of other keys, which a merged
  // lse may cover, from overflowing P.
  __device__ __forceinline__ bool adds_up_to(float lse, float scale) const {
    const float logit = is_of_logits() ? largest : __fmul_rn(largest, scale);
    const float log_of_sum = fabsf(signed_sum_log2) * std::numbers::ln2_v<float>;
    return fabsf(logit - lse + log_of_sum) <= 0x1.2p-23F * fabsf(lse) &&
           fabsf(logit + log_of_sum - lse) <= 0.25F;
  }

  // P is exp2((score or logit - shift()) * its factor - offset_log2()).
  __device__ __forceinline__ float shift() const { return has_parts() ? largest : 0; }
  __device__ __forceinline__ float offset_log2() const {
    const float of_lse = is_empty() ? INFINITY : largest * kLog2e;
    return has_parts() ? fabsf(signed_sum_log2) : of_lse;
  }
};

static_assert(sizeof(RowShift) == sizeof(*AttentionForward::lse_parts));  // Which holds them.

// The forward pass's, or else those that preprocess makes.
inline RowShift* shifts_of(const Launch& job, const AttentionBackward& call,
                           const BackwardPlan& plan) {
  return job.request.has_lse_parts
             ? reinterpret_cast<RowShift*>(const_cast<std::uint64_t*>(call.lse_parts))
             : job.at<RowShift>(plan.shifts);
}

// A warp stores the `lse` and the shifts of its 16 rows up to `end_row`. Of a row's four lanes,
// two store the two rows' lse, and two their shifts. `shifts` may be null.
template <class T, class Softmax>
__device__ __forceinline__ void store_row_ends(const Rows<T>& out, sm90::TileOrigin strip,
                                               int end_row, float* lse, RowShift* shifts,
                                               RowEnd upper, RowEnd lower, const Softmax& softmax,
                                               bool is_of_logits) {
  const int lane = sm90::lane_index();
  const bool is_lower = lane % 2 != 0;
  const bool stores_lse = lane % 4 < 2;
  strip.row += sm90::fragment_row(lane, lane % 2);
  const std::int64_t index = out.flat_index(strip);
  const RowEnd end{is_lower ? lower.factor : upper.factor, is_lower ? lower.lse : upper.lse};
  sm90::store_if(strip.row < end_row && stores_lse, lse + index, end.lse);
  const RowShift shift = RowShift::of<T>(
      is_lower ? softmax.largest_score(1) : softmax.largest_score(0), is_of_logits, end);
  sm90::store_if(strip.row < end_row && !stores_lse && shifts != nullptr, &shifts[index].largest,
                 shift.largest, shift.signed_sum_log2);
}

}  // namespace tilewave::attention
