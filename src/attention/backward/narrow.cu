// The consumer of the backward pass for head dims up to 128; config.cuh has the barriers.
//
// A slab is 128 keys of the item's tile, of which each warpgroup owns 64. It computes P and dS
// transposed, in parts of 64 queries x 64 keys, so that they feed the products for dV and dK
// straight from registers. dS also goes to shared memory, for the dQ of delayed_dq.cuh.
#include "attention/backward/delayed_dq.cuh"
#include "attention/backward/kernel.cuh"
#include "attention/backward/scores.cuh"
#include "attention/common/dispatch.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention {
namespace {

using namespace backward;

template <class C>
class Narrow {
  using T = typename C::T;
  static constexpr int kSlabs = C::kKeys / 128;
  static constexpr bool kTwoParts = kSlabs == 2 || C::kQueries == 128;
  static_assert(kTwoParts == (C::kHeadDim == 64) && (kSlabs == 1 || !C::kVInRegisters));
  static_assert(C::kVInRegisters || !C::kKInRegisters);

 public:
  static constexpr bool kDelaysDq = true;
  using Scratch = DqScratch<C>;

  __device__ __forceinline__ Narrow(const Params<C>& params, Shared<C, Scratch>& shared,
                                    const DropoutPattern& dropout, int warp)
      : params_(params),
        shared_(shared),
        dropout_(dropout),
        warp_(warp),
        delayed_dq_(params, shared, warp) {}

  __device__ __forceinline__ void begin(const Stages<C>& stage, bool has_steps) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) grad_k_[slab] = grad_v_[slab] = {};
    if constexpr (C::kKInRegisters) k_ = read_rows(shared_.k[stage.k.index], 16 * warp_);
    if constexpr (C::kVInRegisters) {
      if (has_steps) shared_.v_pipe.wait(stage.v);
      v_ = read_rows(shared_.v[0], 16 * warp_);
      shared_.v_pipe.release(stage.v, has_steps);
    }
  }

  __device__ __forceinline__ void step(const Stages<C>& stage, const HeldItem<C>& item,
                                       bool is_last) {
    Step step{};
    PackedTile<T, 64> ds = start_grad_v(stage, item, 0, step);
    const auto start_grad_k = [&](int part) {
      multiply_add(grad_k_[slab_of(part)], ds,
                   columns_of(shared_.q[stage.q.index]).template terms<64>(query_of(part)));
    };
    if constexpr (!kTwoParts) shared_.v_pipe.release(stage.v, is_last);
    typename DelayedDq<C>::Part grad_q;
    // With two slabs, there are too few registers to leave dK running into the second part.
    if constexpr (kSlabs == 2) start_grad_k(0);
    delayed_dq_.wait_for_ds();
    // Otherwise ptxas rounds dS only after the next product has begun, and spills.
    constexpr bool kWritesFirst = C::kMasks && !kTwoParts;
    if constexpr (kWritesFirst) delayed_dq_.write(key_of(0), 0, ds);
    delayed_dq_.start(grad_q);
    if constexpr (kSlabs == 1) start_grad_k(0);
    if constexpr (!kWritesFirst) delayed_dq_.write(key_of(0), 0, ds);
    delayed_dq_.claim_staging();
    wait_for_products<kSlabs == 2 ? 0 : 1>(grad_v_[0], grad_q);
    if constexpr (!kTwoParts) shared_.grad_out_pipe.release(stage.grad_out);
    delayed_dq_.template deliver</*kIsLast=*/!kTwoParts>(grad_q);

    if (kSlabs == 2 && 128 + offset() >= step.key_limit) {
      delayed_dq_.write(key_of(1), 0, {});  // No query sees these keys.
      end_step(stage, is_last);
    } else {
      if constexpr (kTwoParts) {
        ds = start_grad_v(stage, item, 1, step);
        start_grad_k(1);
        delayed_dq_.write(key_of(1), query_of(1), ds);
        end_step(stage, is_last);
      }
      wait_for_products<0>(grad_v_[kSlabs - 1], grad_k_[kSlabs - 1]);
    }
    if constexpr (kTwoParts) shared_.grad_out_pipe.release(stage.grad_out);
    shared_.q_pipe.release(stage.q);
    delayed_dq_.defer(item, step, stage.k, is_last);
  }

  __device__ __forceinline__ void flush() { delayed_dq_.flush(); }

  __device__ __forceinline__ void epilogue(const HeldItem<C>& item, float grad_v_factor) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      TileOrigin keys = item.keys;
      keys.row += key_of(slab);
      auto& grad_k = grad_k_[slab];
      auto& grad_v = grad_v_[slab];
      note_overflow(params_, grad_k[0] + grad_k[2]);
      if (params_.owns_keys) {
        if constexpr (C::kDropout) scale_rows(grad_v, grad_v_factor, grad_v_factor);
        within(params_.grad_v, item.span.k).store(keys, 0, pack<T>(grad_v));
        scale_rows(grad_k, params_.scale, params_.scale);
        within(params_.grad_k, item.span.k).store(keys, 0, pack<T>(grad_k));
      } else {
        params_.v_sums.add(in_sums(keys, item.span.k), 0, grad_v);
        params_.k_sums.add(in_sums(keys, item.span.k), 0, grad_k);
      }
    }
  }

 private:
  // For Scores::finish().
  class Values {
    // At head dim 64 this would be 4% slower.
    static constexpr bool kReadsFirst = !kTwoParts && !kReadsLseLate<C>;

   public:
    __device__ __forceinline__ Values(const Shared<C, Scratch>& shared, int stage, int query)
        : shared_(shared), stage_(stage), query_(query) {
      if constexpr (kReadsFirst) lse_log2_ = read(shared.lse_log2);
    }

    __device__ __forceinline__ ColumnValues lse_log2() const {
      return kReadsFirst ? lse_log2_ : read(shared_.lse_log2);
    }
    __device__ __forceinline__ ColumnValues delta() const { return read(shared_.delta); }
    __device__ __forceinline__ ColumnValues largest() const { return read(shared_.largest); }

   private:
    template <class Ring>
    __device__ __forceinline__ ColumnValues read(const Ring& ring) const {
      return ColumnValues::read(ring[stage_] + query_);
    }

    const Shared<C, Scratch>& shared_;
    int stage_;
    int query_;
    ColumnValues lse_log2_{};
  };

  __device__ __forceinline__ int offset() const { return 64 * (warp_ / 4); }

  // Where in the step's tile a part starts, for this warp.
  static __device__ __forceinline__ int slab_of(int part) { return kSlabs == 2 ? part : 0; }
  static __device__ __forceinline__ int query_of(int part) { return kSlabs == 2 ? 0 : 64 * part; }
  __device__ __forceinline__ int key_of(int part) const {
    return (128 * slab_of(part)) + (16 * warp_);
  }

  // After the second part's dS.
  __device__ __forceinline__ void end_step(const Stages<C>& stage, bool is_last) {
    delayed_dq_.hand_over();
    if constexpr (!C::kVInRegisters) shared_.v_pipe.release(stage.v, is_last);
  }

  // Computes a part's P and dS, starts its dV and returns dS. The first part also receives `step`.
  __device__ __forceinline__ PackedTile<T, 64> start_grad_v(const Stages<C>& stage,
                                                            const HeldItem<C>& item, int part,
                                                            Step& step) {
    const auto& q = shared_.q[stage.q.index];
    const auto& grad_out = shared_.grad_out[stage.grad_out.index];
    const int query = query_of(part);
    const int first_key = (128 * slab_of(part)) + offset();
    Accumulator<64> p;
    Accumulator<64> ds;
    // A read of shared memory between two products holds up the second: by 2 to 5% of the pass.
    // Head dim 96 is the exception, and gains 7% if the step is read after its first products.
    constexpr bool kReceivesFirst = C::kHeadDim != 96;
    if (part == 0) shared_.q_pipe.wait(stage.q);
    if (part == 0 && kReceivesFirst) step = receive_step(shared_, stage.q);
    const Values values(shared_, stage.q.index, query);
    if constexpr (C::kKInRegisters) {
      multiply(p, k_, rows_of(q, query));
    } else {
      multiply(p, rows_of(shared_.k[stage.k.index], first_key), rows_of(q, query));
    }
    if constexpr (C::kVInRegisters) {
      if (part == 0) shared_.grad_out_pipe.wait(stage.grad_out);
      multiply(ds, v_, rows_of(grad_out, query));
    } else {
      if (part == 0 || kSlabs == 1) {
        shared_.grad_out_pipe.wait(stage.grad_out);
        shared_.v_pipe.wait(stage.v);
      }
      multiply(ds, rows_of(shared_.v[0], first_key), rows_of(grad_out, query));
    }

    if (part == 0 && !kReceivesFirst) step = receive_step(shared_, stage.q);
    Step own = step;
    if (kSlabs == 2 && key_of(part) + 16 <= step.key_limit) own.flags &= ~Step::kCut;
    const Scores<C, Down::kKeys, 64> scores(params_, dropout_, own, item, query, key_of(part));
    scores.finish(p, ds, OwnProducts<0>(), values, [] {});
    const PackedTile<T, 64> packed_ds = pack<T>(ds);
    multiply_add(grad_v_[slab_of(part)], pack<T>(p),
                 columns_of(grad_out).template terms<64>(query));
    return packed_ds;
  }

  const Params<C>& params_;
  Shared<C, Scratch>& shared_;
  const DropoutPattern& dropout_;
  int warp_;
  DelayedDq<C> delayed_dq_;
  PackedTile<T, C::kHeadDim> k_, v_;  // Unused unless kKInRegisters, kVInRegisters.
  Accumulator<C::kHeadDim> grad_k_[kSlabs];
  Accumulator<C::kHeadDim> grad_v_[kSlabs];
};

}  // namespace

void launch_backward_narrow(const Launch& job, const AttentionBackward& call,
                            const BackwardPlan& plan) {
  with_kernel<kBackwardTunings.size()>(call.q.dtype, plan.tuning, [&]<class T, int kIndex>() {
    using C = Config<T, kIndex>;
    if constexpr (!is_wide(C::kHeadDim)) launch_main<C, Narrow<C>>(job, call, plan);
  });
}

}  // namespace tilewave::attention
