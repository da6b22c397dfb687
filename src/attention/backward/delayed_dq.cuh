// The product dQ = dS K of narrow.cu, which is delayed by one step.
//
// It sums over the keys of both warpgroups, so it needs the dS of both. Waiting for that within the
// step would put them in lockstep, and the tensor cores would idle while both take their
// exponentials. One step later, the other's half has long been written. An item's last dQ is
// computed in the next item's first step, so its K stays in shared memory until then.
//
//   ds_written   both halves of a step's dS are written, and fenced. A warpgroup arrives, or has
//                its dQ writer arrive, only once its dQ of the step before has ended, so this
//                also frees the other buffer of dS.
//   handover     guards the staging buffer between a warpgroup and its dQ writer
#pragma once

#include "attention/backward/config.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention::backward {

template <class C, bool kHasDqWriters = C::kHasDqWriters>
struct DqScratch {
  SharedTile<typename C::T, C::kKeys, C::kQueries> ds[2];
  Sums::Staged staging[kConsumerWarps];
};

template <class C>
struct DqScratch<C, false> {
  SharedTile<typename C::T, C::kKeys, C::kQueries> ds[2];
  SharedTile<typename C::T, C::kQueries, C::kHeadDim> out[C::kGradOutStages];  // For delta.
};

// Each warpgroup computes half of a step's dQ: half of the queries if there are 128, or else half
// of the columns.
template <class C>
struct DqHalf {
  static constexpr int kColumns = C::kHeadDim == 64 && C::kQueries == 64 ? 32 : 64;

  int warpgroup;

  __device__ __forceinline__ int first_query() const {
    return C::kQueries == 128 ? 64 * warpgroup : 0;
  }
  __device__ __forceinline__ int first_column() const {
    return C::kQueries == 128 ? 0 : kColumns * warpgroup;
  }
};

template <class C>
class DelayedDq {
  static_assert(C::kKStages > 1, "The next item's keys must arrive while these are held.");

 public:
  using Part = Accumulator<DqHalf<C>::kColumns>;

  __device__ __forceinline__ DelayedDq(const Params<C>& params, Shared<C, DqScratch<C>>& shared,
                                       int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // Comes before start() and write().
  __device__ __forceinline__ void wait_for_ds() const { shared_.ds_written.wait(buffer_ ^ 1); }

  // Starts the previous step's dQ. If there is none it runs anyway, as a branch would cost more.
  __device__ __forceinline__ void start(Part& grad_q) const {
    multiply(grad_q, columns_of(shared_.scratch.ds[buffer_ ^ 1], half().first_query()),
             columns_of(shared_.k[k_index_], half().first_column()));
  }

  // A warp's dS of the current step for 64 queries.
  __device__ __forceinline__ void write(int first_key, int first_query,
                                        const PackedTile<typename C::T, 64>& ds) {
    write_rows(shared_.scratch.ds[buffer_], first_key, first_query, ds);
  }

  // Comes before deliver(), and best while the product still runs.
  __device__ __forceinline__ void claim_staging() {
    if constexpr (C::kHasDqWriters) shared_.handover[warp_ / 4].claim({0, buffer_});
  }

  // Stages a finished dQ for the dQ writer, or stores it to grad_q if it is the final sum. With
  // `kIsLast`, all of this step's dS has been written, so this also calls hand_over().
  template <bool kIsLast>
  __device__ __forceinline__ void deliver(Part& grad_q) {
    shared_.k_pipe.drained[k_index_].arrive_as_warp(frees_keys_);
    if constexpr (C::kHasDqWriters) {
      auto& staging = shared_.scratch.staging[warp_];
      if (!C::kRelays || role_ == Role::kAdds) {
        Sums::stage(grad_q, staging);
        if constexpr (kIsLast) hand_over();
        return;
      }
      if (role_ == Role::kEnds) Sums::add_staged_to(grad_q, staging);
      if constexpr (kIsLast) hand_over();
    }
    scale_rows(grad_q, params_.scale, params_.scale);
    params_.grad_q.store(origin_, half().first_column(), pack<typename C::T>(grad_q));
  }

  // Announces that this warp's dS is written and its dQ delivered.
  __device__ __forceinline__ void hand_over() {
    if constexpr (C::kHasDqWriters) {
      shared_.handover[warp_ / 4].filled[0].arrive_as_warp();
    } else {
      publish_shared_writes();
      shared_.ds_written.arrive_as_warp();
    }
  }

  // Records the step that has just ended, whose dQ the next start() computes.
  __device__ __forceinline__ void defer(const HeldItem<C>& item, const Step& step,
                                        Stage<C::kKStages> keys, bool is_last) {
    buffer_ ^= 1;
    origin_ = {item.keys.batch, step.head, step.row + half().first_query() + (16 * (warp_ % 4))};
    role_ = item.keys.row == 0 ? Role::kIsAlone : Role::kEnds;
    if ((step.flags & Step::kLast) == 0) role_ = Role::kAdds;
    k_index_ = keys.index;
    frees_keys_ = is_last;
  }

  // Computes the delayed dQ when no step follows.
  __device__ __forceinline__ void flush() {
    Part grad_q;
    wait_for_ds();
    start(grad_q);
    claim_staging();
    wait_for_products<0>(grad_q);
    deliver</*kIsLast=*/false>(grad_q);
    hand_over();
    buffer_ ^= 1;
    origin_.row = Sums::kNoRow;
    role_ = Role::kAdds;
    frees_keys_ = false;
  }

 private:
  // In a relay, whether this dQ is one of the terms, the last term, or the only one.
  enum class Role : int { kAdds, kEnds, kIsAlone };  // NOLINT(performance-enum-size): a register.

  __device__ __forceinline__ DqHalf<C> half() const { return {warp_ / 4}; }

  const Params<C>& params_;
  Shared<C, DqScratch<C>>& shared_;
  int warp_;
  std::uint32_t buffer_ = 0;  // For the current step's dS, and the parity of its barriers' phases.
  TileOrigin origin_{0, 0, Sums::kNoRow};
  Role role_ = Role::kAdds;
  int k_index_ = 0;
  bool frees_keys_ = false;
};

}  // namespace tilewave::attention::backward
