// The product for grad_q in backward_narrow.cu, which runs one step late.
//
// It sums over the keys of both warpgroups, so it needs the dS of both. Waiting for that within the
// step would keep them abreast, and the tensor cores idle while both take their exponentials. A
// step later, the other's half has long been there. The debt runs on across items, and with it the
// hold on the keys.
//
//   ds_written   both halves of a step's dS are written. A warp arrives only once its product for
//                the step before has ended, so this also frees the other buffer of dS.
#pragma once

#include "attention/backward.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention::backward {

template <class C>
struct GradQScratch {
  SharedTile<typename C::T, C::kKeys, C::kQueries> ds[2];
  float4 staging[kComputeWarps][16 * 64 / 4];
};

// Each warpgroup takes a 64x64 part of a step's grad_q: half of whichever side is 128 long.
template <class C>
class LateGradQ {
  static_assert(C::kKStages > 1, "The next item's keys must arrive while these are held.");

 public:
  __device__ __forceinline__ LateGradQ(const Params<C>& params, Shared<C, GradQScratch<C>>& shared,
                                       typename C::Turns& turns, int warp)
      : params_(params), shared_(shared), turns_(turns), warp_(warp) {}

  // Starts what is owed. If nothing is, it runs all the same, as a branch would cost more.
  __device__ __forceinline__ void start(Accumulator<64>& grad_q) const {
    look_at_turn<C>(params_, turns_, strip_, warp_ / 4);
    shared_.ds_written.wait(buffer_ ^ 1);
    multiply(grad_q, columns_of(shared_.scratch.ds[buffer_ ^ 1], first_query()),
             columns_of(shared_.k[k_index_], first_column()));
  }

  // The current step's dS for 64 queries, after start().
  __device__ __forceinline__ void write(int first_query, const PackedTile<typename C::T, 64>& ds) {
    write_rows(shared_.scratch.ds[buffer_], 16 * warp_, first_query, ds);
  }

  // For a product that has ended. With `kEndsStep`, all of the current dS has been written too.
  template <bool kEndsStep>
  __device__ __forceinline__ void add(const Accumulator<64>& grad_q) {
    shared_.k_pipe.drained[k_index_].arrive_as_warp(frees_keys_);
    auto& staging = shared_.scratch.staging[warp_];
    Sums::stage(grad_q, staging);
    if constexpr (kEndsStep) shared_.ds_written.arrive_as_warp();
    take_turn<C>(params_, turns_, strip_, warp_ / 4, turn_);
    params_.q_sums.add_staged(strip_, first_column(), staging);
  }

  // Where add() came before the last of the dS.
  __device__ __forceinline__ void end_step() {
    publish_shared_writes();
    __syncwarp();
    shared_.ds_written.arrive_as_warp();
  }

  // Takes on the step that has just ended.
  __device__ __forceinline__ void owe(const HeldItem<C>& item, const Step& step,
                                      Stage<C::kKStages> keys, bool is_last) {
    buffer_ ^= 1;
    const int row = step.row + first_query() + (16 * (warp_ % 4));
    strip_ = params_.q_sums.strip(in_sums({item.keys.batch, step.head, row}, item.span.q));
    turn_ = step.turn;
    k_index_ = keys.index;
    frees_keys_ = is_last;
  }

  // Pays without a step.
  __device__ __forceinline__ void settle() {
    Accumulator<64> grad_q;
    start(grad_q);
    wait_for_products<0>(grad_q);
    add</*kEndsStep=*/false>(grad_q);
    strip_ = Sums::kNoStrip;
    frees_keys_ = false;
  }

 private:
  __device__ __forceinline__ int first_query() const {
    return C::kQueries == 128 ? 64 * (warp_ / 4) : 0;
  }
  __device__ __forceinline__ int first_column() const {
    return C::kQueries == 128 ? 0 : 64 * (warp_ / 4);
  }

  const Params<C>& params_;
  Shared<C, GradQScratch<C>>& shared_;
  typename C::Turns& turns_;
  int warp_;
  int buffer_ = 0;  // For the current step's dS, and the parity of its phase of `ds_written`.
  int strip_ = Sums::kNoStrip;
  int turn_ = 0;
  int k_index_ = 0;
  bool frees_keys_ = false;
};

}  // namespace tilewave::attention::backward
