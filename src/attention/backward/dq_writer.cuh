// The warp that takes a computing warpgroup's products for grad_q from shared memory to the sums.
//
// It spares the warpgroup the waits for its turn, for TMA, and for the fence between its writes to
// shared memory and their asynchronous readers. The warpgroup hands over once in each step, and
// once when it settles.
//
// In a relay, the first key tile stores its product rather than adding it. For the last one the
// courier goes the other way: it fetches the sums, and the warpgroup adds them to its product.
#pragma once

#include "attention/backward/delayed_dq.cuh"
#include "attention/backward/semaphore.cuh"
#include "attention/backward/steps.cuh"

namespace tilewave::attention::backward {

template <class C>
class Courier {
 public:
  __device__ __forceinline__ Courier(const Params<C>& params, Shared<C, GradQScratch<C>>& shared,
                                     int warpgroup)
      : params_(params), shared_(shared), half_{warpgroup} {}

  __device__ __forceinline__ void run() {
    Stage<C::kKStages> keys;
    while (true) {
      const Item<C> item = receive_item(shared_, keys);
      shared_.k_pipe.release(keys);
      keys.advance();
      if (must_settle(item)) {
        const Turn had = collect();
        owed_ = {};
        handover().release({});
        post(had, /*is_last=*/item.keys.row < 0);
      }
      if (item.keys.row < 0) return;

      const Candidates<C> candidates{params_, item};
      candidates.for_each_step([&](TileOrigin queries, TileBlocks /*blocks*/) {
        const Parcel next = parcel_of(candidates, queries);
        const Turn had = collect();
        const bool ends_relay = candidates.ends_relay(queries);
        const bool fetches = ends_relay && next.turn > 0 && next.strips > 0;
        owed_ = ends_relay ? Parcel{} : next;
        handover().release({}, !fetches);
        post(had, /*is_last=*/false);
        if (fetches) fetch(next);
      });
    }
  }

 private:
  // Where a product goes. Each of the four warps has one of its strips.
  struct Parcel {
    int first_strip = 0;
    int strips = 0;
    int turn = 0;
  };

  __device__ __forceinline__ Parcel parcel_of(const Candidates<C>& candidates,
                                              TileOrigin queries) const {
    const int turn = takes_turns(params_) ? candidates.earlier_tiles(queries) : 0;
    queries.row += half_.first_query();
    return {.first_strip = params_.q_sums.strip(padded(queries, candidates.item.span.q)),
            .strips = smaller(larger(candidates.rows_from(queries) + 15, 0) / 16, 4),
            .turn = turn};
  }

  __device__ __forceinline__ Pipe<1>& handover() const { return shared_.handover[half_.warpgroup]; }
  __device__ __forceinline__ Sums::Staged* staging() const {
    return shared_.scratch.staging + (4 * half_.warpgroup);
  }

  // TMA may then read and write the turn's part of the sums.
  __device__ __forceinline__ void wait_for(Turn turn, int earlier, int seen) const {
    turn.wait(params_.turns, earlier, seen);
    if (earlier > 0) fence_global_proxies();
  }

  // Waits for the product that is owed, sends it, and returns once its staging is free.
  __device__ __forceinline__ Turn collect() {
    const bool has_turn = takes_turns(params_) && owed_.strips > 0;
    const Turn turn = has_turn ? Turn::at(owed_.first_strip, half_.warpgroup) : Turn{};
    const int seen = has_turn ? turn.look(params_.turns) : 0;
    handover().wait(stage_);
    stage_.advance();
    publish_shared_writes();
    shared_.ds_written.arrive_as_warp();
    if constexpr (C::kRelays) {
      params_.q_sums.discard(spent_.first_strip, spent_.strips, half_.first_column());
      spent_ = {};
    }
    if (has_turn) wait_for(turn, owed_.turn, seen);
    params_.q_sums.send(owed_.first_strip, owed_.strips, half_.first_column(), staging(),
                        /*replaces=*/C::kRelays && owed_.turn == 0);
    return turn;
  }

  // Leaves a turn for pass_turns().
  __device__ __forceinline__ void post(Turn had, bool is_last) {
    if (!takes_turns(params_)) return;
    wait_for_bulk_writes();
    fence_global_proxies();
    Barrier& filled = shared_.receipt_pipe.claim(receipt_);
    shared_.receipts[receipt_.index][half_.warpgroup] = {had, is_last};
    filled.arrive_as_warp();
    receipt_.advance();
  }

  // Gives the staging back with the sums in it.
  __device__ __forceinline__ void fetch(const Parcel& from) {
    const Turn turn = Turn::at(from.first_strip, half_.warpgroup);
    wait_for(turn, from.turn, turn.look(params_.turns));
    params_.q_sums.fetch(from.first_strip, from.strips, half_.first_column(), staging(),
                         handover().drained[0]);
    spent_ = from;
  }

  const Params<C>& params_;
  Shared<C, GradQScratch<C>>& shared_;
  HalfOfGradQ<C> half_;
  Stage<1> stage_;
  Parcel owed_;
  Parcel spent_;  // Fetched, and of no use once the next handover shows that it has arrived.
  Stage<kReceiptStages> receipt_;
};

// One more warp passes the couriers' turns on. Its fence takes most of a step.
template <class C>
__device__ __forceinline__ void pass_turns(const Params<C>& params,
                                           Shared<C, GradQScratch<C>>& shared) {
  Stage<kReceiptStages> stage;
  for (bool is_last = !takes_turns(params); !is_last; stage.advance()) {
    shared.receipt_pipe.wait(stage);
    const Receipt first = shared.receipts[stage.index][0];
    const Receipt second = shared.receipts[stage.index][1];
    shared.receipt_pipe.release(stage);
    if (first.turn.exists() || second.turn.exists()) wait_for_writes();
    first.turn.pass(params.turns);
    second.turn.pass(params.turns);
    is_last = first.is_last;
  }
}

}  // namespace tilewave::attention::backward
