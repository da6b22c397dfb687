// The arithmetic of the backward pass for head dims up to 128; backward.cuh has the rest.
//
// Each warpgroup owns 64 of the item's keys and computes P and dS transposed, 64 queries at a time,
// so that they feed the products for grad_v and grad_k straight from registers. grad_q sums over
// the keys of both, so dS also goes through shared memory, and each warpgroup then computes a 64x64
// part of grad_q.
//
//   named barrier 1   both halves of dS are written. With two buffers for dS, passing it also shows
//                     that the other warpgroup has done with the buffer that is written next.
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
  struct Scratch {
    SharedTile<T, C::kKeys, C::kQueries> ds[2];
    float4 grad_q[kComputeWarps][16 * 64 / 4];
  };

  __device__ __forceinline__ Narrow(const Params<C>& params, Shared<C, Scratch>& shared,
                                    const DropoutPattern& dropout, Turns& turns, int warp)
      : params_(params), shared_(shared), dropout_(dropout), turns_(turns), warp_(warp) {}

  __device__ __forceinline__ void begin(const Stages<C>& stage, bool has_steps) {
    grad_k_ = {};
    grad_v_ = {};
    if constexpr (C::kKvInRegisters) {
      if (has_steps) shared_.v_pipe.wait(stage.v);
      k_ = read_rows(shared_.k[stage.k.index], 16 * warp_);
      v_ = read_rows(shared_.v[stage.v.index], 16 * warp_);
    }
  }

  __device__ __forceinline__ void step(const Stages<C>& stage, const HeldItem<C>& item) {
    auto& shared_ds = shared_.scratch.ds[ds_stage_];
    ds_stage_ ^= 1;
    Step step{};
    PackedTile<T, 64> ds;
    const auto start_grad_k = [&](int part) {
      multiply_add(grad_k_, ds, columns_of(shared_.q[stage.q.index]).template terms<64>(part));
    };
#pragma unroll
    for (int part = 0; part < C::kQueries; part += 64) {
      ds = start_grad_v(stage, item, part, step);
      write_rows(shared_ds, 16 * warp_, part, ds);
      if (C::kGradQLast) start_grad_k(part);
    }
    publish_shared_writes();
    named_barrier_wait<32 * kComputeWarps>(1);

    // The warpgroups divide whichever side of grad_q's tile is 128 long.
    const int first_query = C::kQueries == 128 ? offset() : 0;
    const int first_column = C::kQueries == 128 ? 0 : offset();
    const TileOrigin queries = in_sums(
        {item.keys.batch, step.head, step.row + first_query + (16 * (warp_ % 4))}, item.span.q);
    Accumulator<64> grad_q;
    multiply(grad_q, columns_of(shared_ds, first_query),
             columns_of(shared_.k[stage.k.index], first_column));
    if constexpr (!C::kGradQLast) start_grad_k(0);
    take_turn<C>(params_, turns_, item, step, warp_);
    if constexpr (C::kGradQLast) {
      wait_for_products<1>(grad_v_, grad_k_);
      shared_.grad_out_pipe.release(stage.grad_out);
      shared_.q_pipe.release(stage.q);
      wait_for_products<0>(grad_q);
      params_.q_sums.add_staged(queries, first_column, grad_q, shared_.scratch.grad_q[warp_]);
    } else {
      static_assert(C::kQueries == 64);
      wait_for_products<1>(grad_v_, grad_q);
      shared_.grad_out_pipe.release(stage.grad_out);
      params_.q_sums.add_staged(queries, first_column, grad_q, shared_.scratch.grad_q[warp_]);
      wait_for_products<0>(grad_k_);
      shared_.q_pipe.release(stage.q);
    }
  }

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
  Turns& turns_;
  int warp_;
  int ds_stage_ = 0;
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
