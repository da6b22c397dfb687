// The elementwise work of one backward step: from a warp's S and dP to its P and dS.
#pragma once

#include "attention/backward/config.cuh"
#include "attention/common/softmax.cuh"
#include "attention/mask/tile_mask.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention::backward {

template <class C, Down kDown, int kColumns>
class Scores {
  using T = typename C::T;

 public:
  // For the warp's scores from (`query`, `key`) on, counted within the step's tile. This comes
  // before the wait for them, so that its loads and random bits overlap the products.
  __device__ __forceinline__ Scores(const Params<C>& params, const DropoutPattern& dropout,
                                    const Step& step, const HeldItem<C>& item, int query, int key)
      : params_(params),
        span_(item.span),
        flags_(step.flags),
        corner_{item.keys.batch, step.head, step.row + query, item.keys.row + key},
        mask_(params.mask, {step.flags}, query / kBlockSide, key / kBlockSide, corner_) {
    if constexpr (C::kDropout) {
      if (params.dropout.is_on())
        kept_ = dropout.word<kDown, kColumns>(params.dropout,
                                              corner_.moved_by_queries(span_.q.padding));
    }
  }

  // Waits for S in `p` and dP in `ds`, which must be the two newest products, in that order. Turns
  // dP into dS, and S into P after dropout, not yet divided by the probability of keeping. Calls
  // `on_weights()` as soon as that P is ready.
  template <class ReadLse, class ReadDelta, class OnWeights>
  __device__ __forceinline__ void finish(Accumulator<kColumns>& p, Accumulator<kColumns>& ds,
                                         ReadLse read_lse_log2, ReadDelta read_delta,
                                         OnWeights on_weights) const {
    if constexpr (C::kSoftcap) {
      // There are no registers to keep the tanh beside P, so its derivative goes into dP first.
      const bool is_capped = params_.softcap.is_on;
      wait_for_products<1>(p);
      if (is_capped) params_.softcap.squash(p);
      centre(ds, read_delta());
      if (is_capped) Softcap::differentiate(ds, p);
      weigh(p, read_lse_log2);
      if constexpr (!C::kDropout) on_weights();
    } else {
      weigh(p, read_lse_log2);
      if constexpr (!C::kDropout) on_weights();
      centre(ds, read_delta());
    }
#pragma unroll
    for (int i = 0; i < ds.kSize; ++i) ds[i] *= p[i];
    if constexpr (C::kDropout) {
      KeepWord kept = kept_;
      // Otherwise the compiler keeps each bit that centre() tested in a register of its own.
      if constexpr (C::kSoftcap) pin_register(kept.bits);
      kept.hide_others(p, 0);
    }
    if constexpr (C::kMasks) params_.mask_gradient.template add<kDown>(ds, params_.shape, corner_);
    if constexpr (C::kDropout) on_weights();
  }

 private:
  // Turns the scores into P.
  template <class ReadValues>
  __device__ __forceinline__ void weigh(Accumulator<kColumns>& p, ReadValues read_lse_log2) const {
    static_assert(!C::kCutsFirst || !C::kMasks);
    // Before the exponentials, a mask's entries or a second slab need the registers that lse takes.
    constexpr bool kReadsLate = C::kMasks || C::kSoftcap || C::kHasAllKeys;
    decltype(read_lse_log2()) lse_log2{};
    if constexpr (!kReadsLate) lse_log2 = read_lse_log2();
    // With a cap, finish() has waited, and a second wait would serialise the products.
    if constexpr (!C::kSoftcap) wait_for_products<1>(p);
    const bool is_cut = (flags_ & Step::kCut) != 0;
    const bool is_shifted = (flags_ & Step::kShifted) != 0;
    float factor = params_.factor_log2;
    const bool has_alibi = C::kAlibi && params_.alibi.is_on();
    if (is_shifted || mask_.has_values() || has_alibi || (C::kCutsFirst && is_cut)) {
      if (!C::kCutsFirst || is_shifted) {
        scale_rows(p, params_.logit_scale, params_.logit_scale);
        mask_.template add_values<C::kSoftcap ? 16 : 32>(p);
        if constexpr (C::kAlibi) params_.alibi.template add<kDown>(p, span_, corner_);
        if (is_shifted) shift(p);
        if constexpr (C::kMasks) {
          factor = kLog2e;
        } else {
          // A constant factor is 1% faster.
          scale_rows(p, params_.inverse_factor, params_.inverse_factor);
        }
      }
      if constexpr (C::kCutsFirst) cut(p, params_.hidden_score);
    }
    if constexpr (kReadsLate) lse_log2 = read_lse_log2();
#pragma unroll
    for (int i = 0; i < p.kSize; ++i) p[i] = fast_exp2(fmaf(p[i], factor, -lse_log2[i]));
    if (!C::kCutsFirst && (is_cut || mask_.has_effect())) {
      if (is_cut) cut(p, 0);
      mask_.hide(p, 0);
    }
  }

  __device__ __forceinline__ void cut(Accumulator<kColumns>& tile, float replacement) const {
    hide_unseen<kDown>(tile, visible_range(params_.shape, span_), corner_, replacement);
  }

  // Waits for dP, and subtracts delta from what dropout kept of it.
  template <class Values>
  __device__ __forceinline__ void centre(Accumulator<kColumns>& dp, const Values& delta) const {
    wait_for_products<0>(dp);
    if constexpr (C::kDropout) kept_.hide_others(dp, 0);
#pragma unroll
    for (int i = 0; i < dp.kSize; ++i) {
      dp[i] = C::kDropout ? fmaf(dp[i], params_.dropout.kept_scale, -delta[i]) : dp[i] - delta[i];
    }
  }

  // Each lane loads the shifts of one or two of the warp's queries, and shuffles share them out.
  __device__ __forceinline__ void shift(Accumulator<kColumns>& logits) const {
    const auto shift_of = [&](int offset) {
      const TileOrigin row{
          corner_.batch, corner_.head,
          smaller(corner_.query + offset, end_of(span_.q, params_.shape.q_len) - 1)};
      const float lse = params_.lse[params_.shifts.rows.flat_index(row)];
      return load_if(params_.shifts.needed(lse), &params_.shifts[row].shift);
    };
    const Place place = Place::of<kDown>({});
#pragma unroll
    for (int first = 0; first < (kDown == Down::kKeys ? kColumns : 16); first += 32) {
      const float own = shift_of(first + lane_index());
#pragma unroll
      for (int i = 0; i < logits.kSize; ++i) {
        if (kDown == Down::kKeys && i / 16 != first / 32) continue;
        logits[i] -= __shfl_sync(kAllLanes, own, place.query<kDown>(i));
      }
    }
  }

  const Params<C>& params_;
  const typename C::Span& span_;
  std::uint32_t flags_;
  Corner corner_;
  TileMask<T, kDown, kColumns, C::kMasks> mask_;
  KeepWord kept_;
};

}  // namespace tilewave::attention::backward
