// The dQ writer: a warp that has TMA add one consumer warpgroup's dQ, from its staging buffer in
// shared memory, to the float32 sums. It spares the warpgroup the waits for the semaphore, for TMA,
// and for the async proxy fence. The warpgroup hands over once in each step and each flush.
//
// In a relay, the first key tile stores its dQ rather than adding it. For the last key tile the
// writer goes the other way: it fetches the sums, and the warpgroup adds them to its own dQ.
//
//   release_pipe   guards the pending releases that both writers send to release_semaphores()
#pragma once

#include "attention/backward/delayed_dq.cuh"
#include "attention/backward/semaphore.cuh"
#include "attention/backward/steps.cuh"

namespace tilewave::attention::backward {

template <class C>
class DqWriter {
 public:
  __device__ __forceinline__ DqWriter(const Params<C>& params, Shared<C, DqScratch<C>>& shared,
                                      int warpgroup)
      : params_(params), shared_(shared), half_{warpgroup} {}

  __device__ __forceinline__ void run() {
    Stage<C::kKStages> keys;
    while (true) {
      const Item<C> item = receive_item(shared_, keys);
      shared_.k_pipe.release(keys);
      keys.advance();
      if (must_flush(item)) {
        const Semaphore acquired = send_pending();
        pending_ = {};
        handover().release({});
        queue_release(acquired, /*is_last=*/item.keys.row < 0);
      }
      if (item.keys.row < 0) return;

      const Candidates<C> candidates{params_, item};
      candidates.for_each_step([&](TileOrigin queries, TileBlocks /*blocks*/) {
        const Target next = target_of(candidates, queries);
        const Semaphore acquired = send_pending();
        const bool ends_relay = candidates.ends_relay(queries);
        const bool fetches = ends_relay && next.earlier_tiles > 0 && next.strips > 0;
        pending_ = ends_relay ? Target{} : next;
        handover().release({}, !fetches);
        queue_release(acquired, /*is_last=*/false);
        if (fetches) fetch(next);
      });
    }
  }

 private:
  // Where a dQ goes in the sums. Each of the four consumer warps has one of its strips.
  struct Target {
    int first_strip = 0;
    int strips = 0;
    int earlier_tiles = 0;
  };

  __device__ __forceinline__ Target target_of(const Candidates<C>& candidates,
                                              TileOrigin queries) const {
    const int earlier_tiles = is_dq_ordered(params_) ? candidates.earlier_tiles(queries) : 0;
    queries.row += half_.first_query();
    return {.first_strip = params_.q_sums.strip(padded(queries, candidates.item.span.q)),
            .strips = smaller(larger(candidates.rows_from(queries) + 15, 0) / 16, 4),
            .earlier_tiles = earlier_tiles};
  }

  __device__ __forceinline__ Pipe<1>& handover() const { return shared_.handover[half_.warpgroup]; }
  __device__ __forceinline__ Sums::Staged* staging() const {
    return shared_.scratch.staging + (4 * half_.warpgroup);
  }

  // TMA may then read and write the part of the sums that the semaphore guards.
  __device__ __forceinline__ void acquire(Semaphore semaphore, int earlier, int seen) const {
    semaphore.acquire(params_.semaphores, earlier, seen);
    if (earlier > 0) fence_global_proxies();
  }

  // Waits for the handover and sends the pending dQ. Returns the semaphore that it has acquired,
  // once the staging buffer is free again.
  __device__ __forceinline__ Semaphore send_pending() {
    const bool has_semaphore = is_dq_ordered(params_) && pending_.strips > 0;
    const Semaphore semaphore =
        has_semaphore ? Semaphore::at(pending_.first_strip, half_.warpgroup) : Semaphore{};
    const int seen = has_semaphore ? semaphore.peek(params_.semaphores) : 0;
    handover().wait(stage_);
    stage_.advance();
    publish_shared_writes();
    shared_.ds_written.arrive_as_warp();
    if constexpr (C::kRelays) {
      params_.q_sums.discard(fetched_.first_strip, fetched_.strips, half_.first_column());
      fetched_ = {};
    }
    if (has_semaphore) acquire(semaphore, pending_.earlier_tiles, seen);
    params_.q_sums.send(pending_.first_strip, pending_.strips, half_.first_column(), staging(),
                        /*replaces=*/C::kRelays && pending_.earlier_tiles == 0);
    return semaphore;
  }

  // Waits for TMA's writes, and passes the semaphore to release_semaphores().
  __device__ __forceinline__ void queue_release(Semaphore acquired, bool is_last) {
    if (!is_dq_ordered(params_)) return;
    wait_for_bulk_writes();
    fence_global_proxies();
    Barrier& filled = shared_.release_pipe.claim(release_stage_);
    shared_.pending_releases[release_stage_.index][half_.warpgroup] = {acquired, is_last};
    filled.arrive_as_warp();
    release_stage_.advance();
  }

  // Returns the staging buffer to the warpgroup with the sums so far in it.
  __device__ __forceinline__ void fetch(const Target& from) {
    const Semaphore semaphore = Semaphore::at(from.first_strip, half_.warpgroup);
    acquire(semaphore, from.earlier_tiles, semaphore.peek(params_.semaphores));
    params_.q_sums.fetch(from.first_strip, from.strips, half_.first_column(), staging(),
                         handover().drained[0]);
    fetched_ = from;
  }

  const Params<C>& params_;
  Shared<C, DqScratch<C>>& shared_;
  DqHalf<C> half_;
  Stage<1> stage_;
  Target pending_;
  Target fetched_;  // Its sums can leave L2 once the next handover shows that they have arrived.
  Stage<kReleaseStages> release_stage_;
};

// Another warp releases the writers' semaphores, as the fence before that takes most of a step.
template <class C>
__device__ __forceinline__ void release_semaphores(const Params<C>& params,
                                                   Shared<C, DqScratch<C>>& shared) {
  Stage<kReleaseStages> stage;
  for (bool is_last = !is_dq_ordered(params); !is_last; stage.advance()) {
    shared.release_pipe.wait(stage);
    const PendingRelease first = shared.pending_releases[stage.index][0];
    const PendingRelease second = shared.pending_releases[stage.index][1];
    shared.release_pipe.release(stage);
    if (first.semaphore.exists() || second.semaphore.exists()) wait_for_writes();
    first.semaphore.release(params.semaphores);
    second.semaphore.release(params.semaphores);
    is_last = first.is_last;
  }
}

}  // namespace tilewave::attention::backward
