// The elementwise work of one backward step: from a warp's S and dP to its P and dS.
#pragma once

#include "attention/backward/config.cuh"
#include "attention/common/softmax.cuh"
#include "attention/mask/tile_mask.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention::backward {

// Waits for S and dP, which were started in that order and before `kLater` other products.
template <int kLater>
struct OwnProducts {
  template <class Tile>
  static __device__ __forceinline__ void wait_for_scores(Tile& s, Tile& /*dp*/) {
    wait_for_products<kLater + 1>(s);
  }
  template <class Tile>
  static __device__ __forceinline__ void wait_for_dp(Tile& dp) {
    wait_for_products<kLater>(dp);
  }
};

// Before the exponentials, a mask's entries or a second slab need the registers that lse takes.
template <class C>
inline constexpr bool kReadsLseLate = C::kMasks || C::kSoftcap || C::kHasAllKeys;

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

  // Turns dP in `ds` into dS, and S in `p` into P after dropout, not yet divided by the probability
  // of keeping. Calls `on_weights()` as soon as that P is ready. `products` waits for each of the
  // two, and `values` has the warp's share of the floats that go with the queries.
  template <class Products, class Values, class OnWeights>
  __device__ __forceinline__ void finish(Accumulator<kColumns>& p, Accumulator<kColumns>& ds,
                                         const Products& products, const Values& values,
                                         OnWeights on_weights) const {
    if constexpr (C::kSoftcap) {
      // There are no registers to keep the tanh beside P, so its derivative goes into dP first.
      const bool is_capped = params_.softcap.is_on;
      products.wait_for_scores(p, ds);
      if (is_capped) params_.softcap.squash(p);
      centre(ds, products, values.delta());
      if (is_capped) Softcap::differentiate(ds, p);
      // A second wait would serialise the products.
      weigh(p, [] {}, values);
      if constexpr (!C::kDropout) on_weights();
    } else {
      weigh(p, [&] { products.wait_for_scores(p, ds); }, values);
      if constexpr (!C::kDropout) on_weights();
      centre(ds, products, values.delta());
    }
#pragma unroll
    for (int i = 0; i < ds.kSize; ++i) ds[i] *= p[i];
    if constexpr (C::kDropout) {
      KeepWord kept = kept_;
      // Otherwise the compiler keeps each bit that centre() tested in a register of its own.
      if constexpr (C::kSoftcap) pin_register(kept.bits);
      kept.hide_others(p, 0);
    }
    if (C::kMasks && rank_in_pair<C::kBlocks>() == 0) {
      params_.mask_gradient.template add<kDown>(ds, params_.shape, corner_);
    }
    if constexpr (C::kDropout) on_weights();
  }

 private:
  // Turns the scores into P.
  template <class Wait, class Values>
  __device__ __forceinline__ void weigh(Accumulator<kColumns>& p, Wait wait,
                                        const Values& values) const {
    static_assert(!C::kCutsFirst || !C::kMasks);
    decltype(values.lse_log2()) lse_log2{};
    if constexpr (!kReadsLseLate<C>) lse_log2 = values.lse_log2();
    wait();
    const bool is_cut = (flags_ & Step::kCut) != 0;
    const bool is_shifted = (flags_ & Step::kShifted) != 0;
    const bool is_scaled =
        (flags_ & Step::kScaled) != 0 || mask_.has_values() || (C::kAlibi && params_.alibi.is_on());
    float factor = params_.factor_log2;
    const auto subtract_largest = [&] {
      const auto largest = values.largest();
#pragma unroll
      for (int i = 0; i < p.kSize; ++i) p[i] -= largest[i];
    };
    if (is_shifted || is_scaled || (C::kCutsFirst && is_cut)) {
      if (is_scaled) {
        scale_rows(p, params_.logit_scale, params_.logit_scale);
        mask_.template add_values<C::kSoftcap ? 16 : 32>(p);
        if constexpr (C::kAlibi) params_.alibi.template add<kDown>(p, span_, corner_);
        if (is_shifted) subtract_largest();
        if constexpr (C::kMasks) {
          factor = kLog2e;
        } else {
          // A constant factor is 1% faster.
          scale_rows(p, params_.inverse_factor, params_.inverse_factor);
        }
      } else if (!C::kCutsFirst || is_shifted) {
        subtract_largest();
      }
      if (C::kCutsFirst && is_cut) cut(p, params_.hidden_score);
    }
    if constexpr (kReadsLseLate<C>) lse_log2 = values.lse_log2();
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
  template <class Products, class Values>
  __device__ __forceinline__ void centre(Accumulator<kColumns>& dp, const Products& products,
                                         const Values& delta) const {
    products.wait_for_dp(dp);
    if constexpr (C::kDropout) kept_.hide_others(dp, 0);
#pragma unroll
    for (int i = 0; i < dp.kSize; ++i) {
      dp[i] = C::kDropout ? fmaf(dp[i], params_.dropout.kept_scale, -delta[i]) : dp[i] - delta[i];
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
