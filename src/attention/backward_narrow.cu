// The arithmetic of the backward pass for head dims up to 128; backward.cuh has the rest.
//
// Each warpgroup owns 64 of the item's keys and computes P and dS transposed, 64 queries at a time,
// so that they feed the products for grad_v and grad_k straight from registers. dS also goes
// through shared memory, for the product of backward_grad_q.cuh.
#include "attention/backward_grad_q.cuh"
#include "attention/backward_kernel.cuh"
#include "attention/backward_scores.cuh"
#include "attention/dispatch.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention {
namespace {

using namespace backward;

template <class C>
class Narrow {
  using T = typename C::T;
  using Turns = typename C::Turns;
  static_assert(C::kKeys == 128 && C::kQueries == (C::kHeadDim == 64 ? 128 : 64));

 public:
  static constexpr bool kOwesGradQ = true;
  using Scratch = GradQScratch<C>;

  __device__ __forceinline__ Narrow(const Params<C>& params, Shared<C, Scratch>& shared,
                                    const DropoutPattern& dropout, Turns& turns, int warp)
      : params_(params),
        shared_(shared),
        dropout_(dropout),
        warp_(warp),
        late_(params, shared, turns, warp) {}

  __device__ __forceinline__ void begin(const Stages<C>& stage, bool has_steps) {
    grad_k_ = {};
    grad_v_ = {};
    if constexpr (C::kKvInRegisters) {
      if (has_steps) shared_.v_pipe.wait(stage.v);
      k_ = read_rows(shared_.k[stage.k.index], 16 * warp_);
      v_ = read_rows(shared_.v[stage.v.index], 16 * warp_);
    }
  }

  __device__ __forceinline__ void step(const Stages<C>& stage, const HeldItem<C>& item,
                                       bool is_last) {
    constexpr bool kTwoParts = C::kQueries == 128;
    Step step{};
    PackedTile<T, 64> ds = start_grad_v(stage, item, 0, step);
    const auto start_grad_k = [&](int part) {
      multiply_add(grad_k_, ds, columns_of(shared_.q[stage.q.index]).template terms<64>(part));
      late_.write(part, ds);
    };
    if constexpr (!kTwoParts) shared_.v_pipe.release(stage.v, is_last);
    Accumulator<64> grad_q;
    late_.start(grad_q);
    start_grad_k(0);
    wait_for_products<1>(grad_v_, grad_q);
    if constexpr (!kTwoParts) shared_.grad_out_pipe.release(stage.grad_out);
    late_.template add</*kEndsStep=*/!kTwoParts>(grad_q);

    if constexpr (kTwoParts) {
      ds = start_grad_v(stage, item, 64, step);
      start_grad_k(64);
      late_.end_step();
      shared_.v_pipe.release(stage.v, is_last);
    }
    wait_for_products<0>(grad_v_, grad_k_);
    if constexpr (kTwoParts) shared_.grad_out_pipe.release(stage.grad_out);
    shared_.q_pipe.release(stage.q);
    late_.owe(item, step, stage.k, is_last);
  }

  __device__ __forceinline__ void settle() { late_.settle(); }

  __device__ __forceinline__ void store(const HeldItem<C>& item, float grad_v_factor) {
    TileOrigin keys = item.keys;
    keys.row += 16 * warp_;
    if (params_.owns_keys) {
      if constexpr (C::kDropout) scale_rows(grad_v_, grad_v_factor, grad_v_factor);
      within(params_.grad_v, item.span.k).store(keys, 0, pack<T>(grad_v_));
      scale_rows(grad_k_, params_.scale, params_.scale);
      within(params_.grad_k, item.span.k).store(keys, 0, pack<T>(grad_k_));
    } else {
      params_.v_sums.add(in_sums(keys, item.span.k), 0, grad_v_);
      params_.k_sums.add(in_sums(keys, item.span.k), 0, grad_k_);
    }
  }

 private:
  __device__ __forceinline__ int offset() const { return 64 * (warp_ / 4); }

  // For the 64 queries from `part` on in the tile: starts their share of grad_v, and returns their
  // dS. The first part also receives the step.
  __device__ __forceinline__ PackedTile<T, 64> start_grad_v(const Stages<C>& stage,
                                                            const HeldItem<C>& item, int part,
                                                            Step& step) {
    const auto& q = shared_.q[stage.q.index];
    const auto& grad_out = shared_.grad_out[stage.grad_out.index];
    Accumulator<64> p;
    Accumulator<64> ds;
    if (part == 0) shared_.q_pipe.wait(stage.q);
    if constexpr (C::kKvInRegisters) {
      multiply(p, k_, rows_of(q, part));
      if (part == 0) shared_.grad_out_pipe.wait(stage.grad_out);
      multiply(ds, v_, rows_of(grad_out, part));
    } else {
      multiply(p, rows_of(shared_.k[stage.k.index], offset()), rows_of(q, part));
      shared_.grad_out_pipe.wait(stage.grad_out);
      shared_.v_pipe.wait(stage.v);
      multiply(ds, rows_of(shared_.v[stage.v.index], offset()), rows_of(grad_out, part));
    }

    if (part == 0) step = receive_step(shared_, stage.q);
    const Scores<C, Down::kKeys, 64> scores(params_, dropout_, step, item, part, 16 * warp_);
    scores.finish(
        p, ds, [&] { return ColumnValues::read(shared_.lse_log2[stage.q.index] + part); },
        [&] { return ColumnValues::read(shared_.delta[stage.q.index] + part); }, [] {});
    const PackedTile<T, 64> packed_ds = pack<T>(ds);
    multiply_add(grad_v_, pack<T>(p), columns_of(grad_out).template terms<64>(part));
    return packed_ds;
  }

  const Params<C>& params_;
  Shared<C, Scratch>& shared_;
  const DropoutPattern& dropout_;
  int warp_;
  LateGradQ<C> late_;
  PackedTile<T, C::kHeadDim> k_, v_;  // Unused unless kKvInRegisters.
  Accumulator<C::kHeadDim> grad_k_;
  Accumulator<C::kHeadDim> grad_v_;
};

}  // namespace

void launch_backward_narrow(const Launch& job, const AttentionBackward& call,
                            const BackwardPlan& plan) {
  with_kernel<kBackwardTunings.size()>(call.q.dtype, plan.tuning, [&]<class T, int kRow>() {
    using C = Config<T, kRow>;
    if constexpr (!is_wide(C::kHeadDim)) launch_main<C, Narrow<C>>(job, call, plan);
  });
}

}  // namespace tilewave::attention
