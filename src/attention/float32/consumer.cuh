// The consumer of kernel.cuh.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/common/softmax.cuh"
#include "attention/float32/config.cuh"
#include "attention/mask/visible_tiles.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention::float32 {

// One consumer warpgroup, as seen by one of its threads.
template <class C>
class Consumer {
  static constexpr int kDim = C::kHeadDim;
  using Tile = Accumulator<kStreamedRows>;

 public:
  __device__ __forceinline__ Consumer(const Params<C>& params, const Item<C>& item,
                                      Shared<C>& shared, int warp)
      : params_(params),
        item_(item),
        shared_(shared),
        warpgroup_(warp / 4),
        own_(item.origin(params, 16 * warp)),
        own_first_units_(own_values(params.own.first_units)) {
    if (params.dropout.is_on()) dropout_ = DropoutPattern(params.dropout);
    if constexpr (C::kNeedsDp) own_second_units_ = own_values(params.own.second_units);
    if constexpr (C::kResult == Result::kGradQ) own_delta_ = own_values(params.delta);
  }

  __device__ __forceinline__ void run() {
    if (warpgroup_ == 1) named_barrier_arrive<2 * kWarpgroupThreads>(1);
    const Candidates<C> candidates(params_, item_);
    const int steps = count_visible(candidates.count(), candidates);
    if constexpr (C::kNeedsDp) shared_.own_filled[1].wait(0);
    shared_.own_filled[0].wait(0);
#pragma unroll 1
    for (int done = 0; done < steps; ++done) step(shared_.floats[done & (C::kFloatSets - 1)]);
    epilogue();
  }

 private:
  __device__ __forceinline__ int own_end() const {
    return end_of(item_.own(), C::kOwnsQueries ? params_.shape.q_len : params_.shape.kv_len);
  }

  __device__ __forceinline__ RowValues own_values(const RowFloats& floats) const {
    return floats.rows(padded(own_, item_.own()), own_end() + item_.own().padding);
  }
  __device__ __forceinline__ ColumnValues streamed_values(const float* floats,
                                                          TileOrigin streamed) const {
    return ColumnValues::read(floats, item_.last_group(params_, streamed.row));
  }

  __device__ __forceinline__ void step(const StreamedFloats& floats) {
    Tile weights;
    Tile dp;
    Stage<C::kStages> earlier = stage_;
    stage_.advance();
    if constexpr (C::kNeedsDp) start_scores(dp, 1, earlier);
    start_scores(weights, 0, C::kNeedsDp ? stage_ : earlier);

    const Step sent = shared_.step[earlier.index];
    const TileOrigin streamed{own_.batch, uniform(sent.head), uniform(sent.row)};
    const TileBlocks blocks{uniform(sent.blocks.bits)};
    const bool is_cut = uniform(sent.is_cut) != 0;
    const Corner corner = corner_of<C>(own_, streamed);
    const TileMask<float, C::kDown, kStreamedRows> mask(params_.mask, blocks,
                                                        C::kOwnsQueries ? warpgroup_ : 0,
                                                        C::kOwnsQueries ? 0 : warpgroup_, corner);
    KeepWord kept;
    if (params_.dropout.is_on())
      kept = dropout_.word<C::kDown>(params_.dropout,
                                     corner.moved_by_queries(item_.work.span.q.padding));
    const ColumnValues second_units = streamed_values(floats.second_units, streamed);
    if constexpr (C::kNeedsDp) {
      const auto delta = delta_of(floats, streamed);
      wait_for_products<1>(dp);
      shared_.pipe.release(earlier);
      if (params_.dropout.is_on()) kept.hide_others(dp, 0);
#pragma unroll
      for (int i = 0; i < dp.kSize; ++i) {
        const float unit = own_second_units_[i] * second_units[i];
        dp[i] = fmaf(dp[i] * unit, params_.dropout.kept_scale, -delta[i]);
      }
    }

    const ColumnValues first_units = streamed_values(floats.first_units, streamed);
    wait_for_products<0>(weights);
    if constexpr (!C::kNeedsDp) shared_.pipe.release(earlier);
    named_barrier_wait<2 * kWarpgroupThreads>(1 + warpgroup_);
#pragma unroll
    for (int i = 0; i < weights.kSize; ++i) weights[i] *= own_first_units_[i] * first_units[i];
    if (C::kExtras && params_.softcap.is_on) {
      params_.softcap.template squash</*kExact=*/true>(weights);
      if constexpr (C::kNeedsDp) Softcap::differentiate(dp, weights);
    }
    scale_rows(weights, params_.logit_scale, params_.logit_scale);
    mask.add_values(weights);
    if constexpr (C::kExtras)
      params_.alibi.template add<C::kDown>(weights, item_.work.span, corner);
    mask.hide(weights, -INFINITY);
    if (is_cut)
      hide_unseen<C::kDown>(weights, visible_range(params_.shape, item_.work.span), corner,
                            -INFINITY);
    weigh(weights, floats, streamed);

    if constexpr (C::kNeedsDp) {
#pragma unroll
      for (int i = 0; i < dp.kSize; ++i) weights[i] *= dp[i];
      if constexpr (!C::kOwnsQueries) {
        params_.mask_gradient.template add<C::kDown>(weights, params_.shape, corner);
      }
    } else if (params_.dropout.is_on()) {
      kept.hide_others(weights, 0);
    }
    if constexpr (C::kOwnsQueries) softmax_.rescale(result_);
    add_product(weights, C::kNeedsDp ? first_units : second_units, streamed.row);
  }

  // The low parts of the queries' side go first, so that scores round alike in every pass.
  __device__ __forceinline__ void start_scores(Tile& scores, int which, Stage<C::kStages> stage) {
    // Hidden from the compiler, which would otherwise keep all 16 descriptors in registers.
    const auto own = rows_of(shared_.own[which], uniform(64 * warpgroup_));
    const auto streamed = rows_of(shared_.ring[stage.index]);
    constexpr int kOwnFirst = C::kOwnsQueries ? kDim : 0;
    shared_.pipe.wait(stage);
    multiply_three(scores, own.template terms<kDim>(kOwnFirst),
                   streamed.template terms<kDim>(kDim - kOwnFirst),
                   own.template terms<kDim>(kDim - kOwnFirst),
                   streamed.template terms<kDim>(kOwnFirst), own.template terms<kDim>(0),
                   streamed.template terms<kDim>(0));
  }

  __device__ __forceinline__ auto delta_of(const StreamedFloats& floats,
                                           TileOrigin streamed) const {
    if constexpr (C::kOwnsQueries) {
      return own_delta_;
    } else {
      return streamed_values(floats.delta, streamed);
    }
  }

  __device__ __forceinline__ void weigh(Tile& logits, const StreamedFloats& floats,
                                        TileOrigin streamed) {
    if constexpr (C::kOwnsQueries) {
      softmax_.weigh</*kAlwaysSubtract=*/true>(logits);
    } else {
      const ColumnValues largest = streamed_values(floats.largest, streamed);
      const ColumnValues inverse_sum = streamed_values(floats.inverse_sum, streamed);
#pragma unroll
      for (int i = 0; i < logits.kSize; ++i) {
        logits[i] = fast_exp2((logits[i] - largest[i]) * kLog2e) * inverse_sum[i];
      }
    }
  }

  // Adds weights * the current streamed tile, whose rows have `units`, to the result. Tensor cores
  // round their sums toward zero, so the product starts from 0 and is added afterwards.
  __device__ __forceinline__ void add_product(Tile& weights, const ColumnValues& units,
                                              int first_row) {
#pragma unroll
    for (int i = 0; i < weights.kSize; ++i) weights[i] *= units[i];
    const int rows = item_.streamed_end(params_) - first_row;
    if (rows < kStreamedRows) {
      cut_row<Hide::kFromCut>(weights, 0, rows, 0);
      cut_row<Hide::kFromCut>(weights, 1, rows, 0);
    }

    const Unit own_units[2] = {unit_of_row(weights, 0), unit_of_row(weights, 1)};
    scale_rows(weights, own_units[0].inverse, own_units[1].inverse);
    PackedTile<__half, kStreamedRows> high;
    PackedTile<__half, kStreamedRows> low;
#pragma unroll
    for (int r = 0; r < high.kSize; ++r) {
      const auto pair = SplitPair::of(weights[2 * r], weights[(2 * r) + 1]);
      high.pairs[r] = pair.high;
      low.pairs[r] = pair.low;
    }

    Accumulator<kDim> product;
    const auto& tile = shared_.ring[stage_.index];
    shared_.pipe.wait(stage_);
    multiply_three(product, low, columns_of(tile), high, columns_of(tile, kDim), high,
                   columns_of(tile));
    named_barrier_arrive<2 * kWarpgroupThreads>(2 - warpgroup_);
    wait_for_products<0>(product);
    shared_.pipe.release(stage_);
    stage_.advance();
#pragma unroll
    for (int i = 0; i < product.kSize; ++i) {
      result_[i] = fmaf(product[i], own_units[fragment_half(i)].value, result_[i]);
    }
  }

  static __device__ __forceinline__ Unit unit_of_row(const Tile& weights, int half) {
    float largest = 0;
#pragma unroll
    for (int i = 2 * half; i < weights.kSize; i += 4) {
      largest = fmaxf(largest, fmaxf(fabsf(weights[i]), fabsf(weights[i + 1])));
    }
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    return Unit::of(__float_as_uint(largest));
  }

  __device__ __forceinline__ void epilogue() {
    const float factor = C::kNeedsDp ? params_.scale : params_.dropout.kept_scale;
    float factors[2] = {factor, factor};
    if constexpr (C::kOwnsQueries) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const RowTotal total = softmax_.total(half);
        const TileOrigin row{own_.batch, own_.head, own_.row + fragment_row(lane_index(), half)};
        const int end = own_end();
        const bool exists = row.row < end;
        RowEnd ending = total.end();
        if constexpr (C::kExtras) {
          // Malformed lengths make the output NaN, but no gradient.
          const float sink = item_.work.sink(sink_of(params_.sinks, row.head));
          const bool counts = C::kResult == Result::kOut || !isnan(item_.work.fixed_sink);
          ending = total.end(counts ? sink : -INFINITY);
        }
        if constexpr (C::kResult == Result::kOut) {
          store_if(exists, params_.lse + params_.result.flat_index(row), ending.lse);
        } else {
          constexpr float kSlack = 0x1p-21F;
          const TileOrigin inside{row.batch, row.head, smaller(row.row, end - 1)};
          const std::int64_t index = params_.result.flat_index(inside);
          ending = ending.within(params_.saved_lse[index], kSlack);
          store_if(C::kExtras && exists && params_.sink_terms != nullptr,
                   params_.sink_terms + index,
                   ending.sink_share == 0 ? 0 : ending.sink_share * own_delta_.halves[half]);
          const bool has_group = own_.row < end;  // The next passes read whole groups of 16.
          store_if(has_group, params_.largest.at(padded(row, item_.own())), total.largest);
          store_if(has_group, params_.inverse_sum.at(padded(row, item_.own())), ending.factor);
        }
        factors[half] *= ending.factor;
      }
    }
    scale_rows(result_, factors[0], factors[1]);
    within(params_.result, item_.own()).store(own_, 0, result_);
  }

  const Params<C>& params_;
  const Item<C>& item_;
  Shared<C>& shared_;
  int warpgroup_;
  TileOrigin own_;  // This warp's rows.
  RowValues own_first_units_;
  RowValues own_second_units_{};
  RowValues own_delta_{};
  DropoutPattern dropout_;
  Stage<C::kStages> stage_;
  OnlineSoftmax softmax_;
  Accumulator<kDim> result_{};
};

}  // namespace tilewave::attention::float32
