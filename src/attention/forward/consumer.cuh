// The consumer of the forward pass; config.cuh has the barriers. "Weights" are the entries of P.
#pragma once

#include <cmath>
#include <type_traits>

#include "attention/common/softmax.cuh"
#include "attention/forward/config.cuh"
#include "attention/forward/lazy_softmax.cuh"
#include "attention/mask/tile_mask.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention::forward {

// One consumer warpgroup, as seen by one of its threads.
template <class C>
class Consumer {
  using T = typename C::T;
  using Item = ItemOf<C>;
  // Up to a value dim of 128, O's rescale hides between the exponentials, unless a cap's tanh takes
  // those slots. The kernels with every feature have no registers for the lazy softmax.
  static constexpr bool kIsLazy =
      C::kValueDim > (C::kSoftcap ? 64 : 128) && !(C::kDropout && C::kSpans);
  using Softmax = std::conditional_t<kIsLazy, LazySoftmax, OnlineSoftmax>;
  static constexpr bool kIsPaired = C::kBlocks > 1;
  static constexpr int kWords = ceil_div(C::kKeys, 64);
  // Testing K's barrier takes 50 clocks, which are free just before the wait for P V. With three
  // warpgroups there is no such slack, and the widest kernel with every feature would spill.
  static constexpr bool kWaitsEarly =
      C::kWarpgroups == 2 && !(C::kValueDim > 128 && C::kDropout && C::kSpans);

 public:
  __device__ __forceinline__ Consumer(const Params<C>& params, Shared<C>& shared, int warp)
      : params_(params), shared_(shared), warpgroup_(warp / 4), first_row_(16 * warp) {
    if constexpr (C::kDropout) {
      if (params.dropout.is_on()) dropout_ = DropoutPattern(params.dropout);
    }
  }

  __device__ __forceinline__ void run() {
    if (warpgroup_ == C::kWarpgroups - 1) ping_pong_arrive();
    Item item = receive_item();
    if constexpr (C::kTrims) {
      while (item.steps > 0) {
        if (has_rows(item)) {
          work_from(item);
        } else {
          sit_out(item);
          item = receive_item();
        }
      }
    } else if (item.steps > 0) {
      work_from(item);
    }
    if constexpr (kIsPaired) mailbox().close(mail_lap());
  }

 private:
  // Returns with the first item that holds no work for this warpgroup.
  __device__ __forceinline__ void work_from(Item& item) {
    Softmax softmax = softmax_for(item);
    Accumulator<C::kKeys> scores;
    ping_pong_wait();
    if constexpr (kWaitsEarly) shared_.k_pipe.wait(k_stage_);
    start_scores(scores);
    ping_pong_arrive();
    begin_weights<0>(scores, softmax, item, item.steps - 1);
    end_weights(scores, softmax);

    while (true) {
      out_ = {};
#pragma unroll 1
      for (int left = item.steps - 2; left >= 0; --left) {
        start_step(scores);
        begin_weights<1>(scores, softmax, item, left);
        finish_values();
        softmax.rescale(out_);
        end_weights(scores, softmax);
      }

      const Item finished = item;
      item = receive_item();
      if (item.steps == 0 || !has_rows(item)) {
        start_values();
        finish_values();
        epilogue(softmax, finished);
        return;
      }
      Softmax next = softmax_for(item);
      if (starts_narrow(item)) {
        first_step<C::kNarrowKeys>(next, item);
      } else {
        first_step<C::kKeys>(next, item);
      }
      epilogue(softmax, finished);
      softmax = next;
    }
  }

  // An item's first step, on the first `kKeys` of its tile, with the last P V of the item before.
  template <int kKeys>
  __device__ __forceinline__ void first_step(Softmax& softmax, const Item& item) {
    Accumulator<kKeys> scores;
    start_step(scores);
    begin_weights<1>(scores, softmax, item, item.steps - 1);
    finish_values();
    end_weights(scores, softmax);
  }

  // Computes nothing, but arrives at every barrier that the other warpgroups depend on.
  __device__ __forceinline__ void sit_out(const Item& item) {
    shared_.q_pipe.release(q_stage_);
    q_stage_.advance();
#pragma unroll 1
    for (int left = item.steps; left > 0; --left) {
      ping_pong_wait();
      ping_pong_arrive();
      shared_.k_pipe.skip(k_stage_);
      shared_.v_pipe.skip(v_stage_);
    }
  }

  // The parity of the trades so far: there is one for each tile of K, unless sit_out() skips some.
  __device__ __forceinline__ unsigned mail_lap() const {
    static_assert(!kIsPaired || (C::kKvStages == 2 && !C::kTrims));
    return k_stage_.index;
  }

  __device__ __forceinline__ auto& mailbox() const {
    int warp = first_row_ / 16;
    pin_register(warp);  // Or the addresses would hold registers all through the loop.
    return shared_.mail.sums[warp];
  }

  __device__ __forceinline__ bool has_rows(const Item& item) const {
    return !C::kTrims || item.origin.row + (64 * warpgroup_) < params_.shape.q_len;
  }

  __device__ __forceinline__ bool starts_narrow(const Item& item) const {
    const int last_row = smaller(item.origin.row + (64 * warpgroup_) + 64, params_.shape.q_len) - 1;
    const int first_key = (item.steps - 1) * C::kKeys;
    return C::kTrims && params_.shape.key_limit(last_row) - first_key <= C::kNarrowKeys;
  }

  __device__ __forceinline__ void ping_pong_wait() const {
    if constexpr (C::kPingPong) named_barrier_wait<2 * kWarpgroupThreads>(1 + warpgroup_);
  }

  __device__ __forceinline__ void ping_pong_arrive() const {
    const int next = warpgroup_ == C::kWarpgroups - 1 ? 0 : warpgroup_ + 1;
    if constexpr (C::kPingPong) named_barrier_arrive<2 * kWarpgroupThreads>(1 + next);
  }

  // Only what decides a branch has to be uniform.
  static __device__ __forceinline__ SpanInfo receive(SpanInfo sent) {
    sent.lowest_key = uniform(sent.lowest_key);
    sent.first_uncut_key = uniform(sent.first_uncut_key);
    return sent;
  }
  static __device__ __forceinline__ NoSpanInfo receive(NoSpanInfo sent) { return sent; }

  __device__ __forceinline__ Item receive_item() {
    shared_.q_pipe.wait(q_stage_);
    const Item& sent = shared_.item[q_stage_.index];
    const Item item{
        .origin = {uniform(sent.origin.batch), uniform(sent.origin.head), uniform(sent.origin.row)},
        .first_cut_key = uniform(sent.first_cut_key),
        .steps = uniform(sent.steps),
        .has_values = C::kMasks ? uniform(sent.has_values) : 0,
        .span_info = receive(sent.span_info)};
    if constexpr (C::kQInRegisters) q_ = read_rows(shared_.q[q_stage_.index], first_row_);
    return item;
  }

  __device__ __forceinline__ Softmax softmax_for(const Item& item) const {
    return item.has_values ? Softmax() : Softmax(params_.factor, params_.factor_log2);
  }

  template <int kKeys>
  __device__ __forceinline__ void start_scores(Accumulator<kKeys>& scores) {
    if constexpr (!kWaitsEarly) shared_.k_pipe.wait(k_stage_);
    const auto k = rows_of<kIsPaired>(shared_.k[k_stage_.index]);
    if constexpr (C::kQInRegisters) {
      multiply(scores, q_, k);
    } else {
      multiply(scores, rows_of<kIsPaired>(shared_.q[q_stage_.index], 64 * warpgroup_), k);
    }
  }

  __device__ __forceinline__ void start_values() {
    shared_.v_pipe.wait(v_stage_);
    multiply_add(out_, weights_, columns_of<kIsPaired>(shared_.v[v_stage_.index]));
  }

  template <int kKeys>
  __device__ __forceinline__ void start_step(Accumulator<kKeys>& scores) {
    ping_pong_wait();
    start_scores(scores);
    start_values();
    ping_pong_arrive();
  }

  // Waits for S, masks it and updates the row maxima. `left` steps of the item follow this one.
  template <int kStillRunning, int kKeys>
  __device__ __forceinline__ void begin_weights(Accumulator<kKeys>& scores, Softmax& softmax,
                                                const Item& item, int left) {
    Step step{.first_key = left * C::kKeys, .blocks = {}};
    if constexpr (C::kSpans) step.first_key += item.span_info.lowest_key;
    if constexpr (C::kMasks) {
      const Step& sent = shared_.step[k_stage_.index];
      step = {uniform(sent.first_key), {uniform(sent.blocks.bits)}};
    }
    const Corner corner{item.origin.batch, item.origin.head, item.origin.row + first_row_,
                        step.first_key};
    const TileMask<T, Down::kQueries, kKeys, C::kMasks> mask(params_.mask, step.blocks, warpgroup_,
                                                             0, corner);
    if (C::kDropout && params_.dropout.is_on()) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        kept_[word] = dropout_.word<Down::kQueries>(
            params_.dropout,
            corner.moved_by_keys(64 * word).moved_by_queries(item.span_info.span.q.padding));
      }
    }
    wait_for_products<kStillRunning>(scores);
    const unsigned lap = mail_lap();
    shared_.k_pipe.release(k_stage_);
    k_stage_.advance();
    const bool has_done_with_q = left == (C::kQInRegisters ? item.steps - 1 : 0);
    shared_.q_pipe.release(q_stage_, has_done_with_q);
    if (has_done_with_q) q_stage_.advance();
    if constexpr (kIsPaired) {
      auto& own = mailbox();
      own.send(scores, lap);
      own.add_received(scores, lap);
    }

    if (C::kSoftcap && (C::kAlwaysCaps || params_.softcap.is_on)) params_.softcap.squash(scores);
    // Between the tanh instructions, finding the row maxima is free.
    constexpr bool kPeaksEarly = C::kAlwaysCaps;
    Peaks peaks{};
    if constexpr (kPeaksEarly) {
      peaks = Peaks::of(scores);
      pin_registers(peaks.of_row);
    }
    bool is_cut = step.first_key >= item.first_cut_key;
    if constexpr (C::kSpans) is_cut |= step.first_key < item.span_info.first_uncut_key;
    // Most steps need none of this, and each branch that they take costs 1% of the pass.
    if (is_cut || mask.has_effect()) {
      if (params_.scale_first || item.has_values) {
        scale_rows(scores, params_.scale, params_.scale);
        if (C::kBiasStages > 0 && step.blocks.is_in_shared_memory()) {
          add_bias_tile(scores);
        } else {
          mask.add_values(scores);
        }
        if constexpr (C::kAlibi)
          params_.alibi.template add<Down::kQueries>(scores, item.span_info.span, corner);
      }
      mask.hide(scores, -INFINITY);
      if (!C::kMasks || C::kSpans ||
          step.first_key + C::kKeys > params_.shape.key_limit(corner.query)) {
        hide_unseen<Down::kQueries>(scores, visible_range(params_.shape, item.span_info.span),
                                    corner, -INFINITY);
      }
      if constexpr (kPeaksEarly) peaks = Peaks::of(scores);
    }
    softmax.raise(scores, kPeaksEarly ? peaks : Peaks::of(scores));
    if constexpr (kWaitsEarly) shared_.k_pipe.wait(k_stage_);
  }

  template <int kKeys>
  __device__ __forceinline__ void add_bias_tile(Accumulator<kKeys>& scores) {
    shared_.bias_pipe.wait(bias_stage_);
    const auto entries = read_rows(bias_tiles(shared_)[bias_stage_.index], first_row_);
#pragma unroll
    for (int r = 0; r < kKeys / 4; ++r) {
      const float2 terms = unpack_pair<T>(entries.pairs[r]);
      scores[2 * r] = __fadd_rn(scores[2 * r], terms.x);
      scores[(2 * r) + 1] = __fadd_rn(scores[(2 * r) + 1], terms.y);
    }
    shared_.bias_pipe.release(bias_stage_);
    bias_stage_.advance();
  }

  template <int kKeys>
  __device__ __forceinline__ void end_weights(Accumulator<kKeys>& scores, Softmax& softmax) {
    softmax.exponentiate(scores);
    if constexpr (C::kDropout) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) kept_[word].hide_others(scores, 0, 64 * word);
    }
    weights_ = widen<C::kKeys>(pack<T>(scores));
  }

  __device__ __forceinline__ void finish_values() {
    wait_for_products<0>(out_);
    shared_.v_pipe.release(v_stage_);
    v_stage_.advance();
  }

  __device__ __forceinline__ void epilogue(const Softmax& softmax, const Item& item) {
    const auto end_of_row = [&](int half) {
      if constexpr (C::kSpans) {
        return softmax.total(half).end(item.span_info.sink);
      } else {
        return softmax.total(half).end();
      }
    };
    const auto& queries = item.span_info.span.q;
    TileOrigin origin = item.origin;
    origin.row += first_row_;
    const RowEnd upper = end_of_row(0);
    const RowEnd lower = end_of_row(1);
    const float factor = C::kDropout ? params_.dropout.kept_scale : 1;
    scale_rows(out_, factor * upper.factor, factor * lower.factor);
    within(params_.out, queries).store(origin, first_own_column<C::kBlocks>(), pack<T>(out_));
    const int end_row = rank_in_pair<C::kBlocks>() == 0 ? end_of(queries, params_.shape.q_len) : 0;
    store_row_ends(params_.out, origin, end_row, params_.lse, params_.shifts, upper, lower, softmax,
                   params_.scale_first || item.has_values);
  }

  const Params<C>& params_;
  Shared<C>& shared_;
  int warpgroup_;
  int first_row_;  // This warp's, within the tile.
  Stage<C::kQStages> q_stage_;
  Stage<C::kKvStages> k_stage_;
  Stage<C::kKvStages> v_stage_;
  Stage<larger(C::kBiasStages, 1)> bias_stage_;
  DropoutPattern dropout_;
  KeepWord kept_[kWords];
  PackedTile<T, C::kHeadDim> q_;
  PackedTile<T, C::kKeys> weights_;
  Accumulator<C::kValueDim> out_;
};

}  // namespace tilewave::attention::forward
