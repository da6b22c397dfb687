// The backward pass's producer warp, and the warps that compute delta for DqMode::kWhole.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/backward/config.cuh"
#include "attention/backward/steps.cuh"
#include "attention/common/softmax.cuh"

namespace tilewave::attention::backward {

// A lane's share of what goes with a tile's queries. TMA cannot load these: they are not aligned to
// 16 bytes unless q_len is a multiple of 4.
template <class C>
class LaneValues {
  static constexpr int kCount = C::kQueries / 32;

 public:
  __device__ __forceinline__ LaneValues(const Params<C>& params, TileOrigin queries, int rows) {
    const std::int64_t first = index_of(params.shape, queries) + lane_index();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool exists = lane_index() + (32 * i) < rows;
      shifts_[i] =
          exists ? RowShift::read(params.shifts + first + (32 * i)) : RowShift::ordinary(INFINITY);
      delta_[i] = exists && !C::kHasAllKeys ? __ldcg(params.delta + first + (32 * i)) : 0;
    }
  }

  // Returns the flags that the step gets from them.
  template <class Scratch>
  __device__ __forceinline__ std::uint32_t store(Shared<C, Scratch>& shared, int stage) const {
    const int first = stored_position(lane_index());
    std::uint32_t flags = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      shared.lse_log2[stage][first + (32 * i)] = shifts_[i].offset_log2();
      if constexpr (!C::kHasAllKeys) shared.delta[stage][first + (32 * i)] = delta_[i];
      flags |= shifts_[i].has_parts() ? Step::kShifted : 0;
    }
    if (__any_sync(kAllLanes, static_cast<int>(flags)) == 0) return 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      shared.largest[stage][first + (32 * i)] = shifts_[i].shift();
      flags |= shifts_[i].is_of_logits() ? Step::kScaled : 0;
    }
    return __reduce_or_sync(kAllLanes, flags);
  }

 private:
  RowShift shifts_[kCount];
  float delta_[kCount];
};

template <class C>
__device__ __forceinline__ Step step_at(const Candidates<C>& candidates, TileOrigin queries,
                                        TileBlocks blocks) {
  const Params<C>& params = candidates.params;
  Step step{queries.head, queries.row, blocks.bits, {0}};
  if (!C::kHasDqWriters && is_dq_ordered(params))
    step.earlier_tiles = candidates.earlier_tiles(queries);
  if constexpr (C::kHasAllKeys) step.key_limit = params.shape.key_limit(queries.row);
  if (candidates.ends_relay(queries)) step.flags |= Step::kLast;
  if (candidates.is_cut(queries)) step.flags |= Step::kCut;
  if (params.scale_first) step.flags |= Step::kScaled;
  return step;
}

// Draws the items, loads their tiles, lse and delta, and describes each step to the consumers.
template <class C, class Scratch>
__device__ __forceinline__ void produce(const Params<C>& params, Shared<C, Scratch>& shared) {
  Stages<C> stage;
  Stage<1> ticket_stage;
  while (true) {
    const auto work =
        draw(params, [&](unsigned drawn) { return shared.mail.share(drawn, ticket_stage); });
    if (work.tiles == 0) break;
    const Item<C> item = item_of<C>(params, work);
    load_next(shared.k, shared.k_pipe, stage.k,
              own_columns<C::kBlocks>(within(params.k, item.span.k)), item.keys,
              [&](int index) { shared.item[index] = item; });
    if constexpr (C::kHasAllKeys) prefetch_tile<C::kHeadDim>(params.v, item.keys);
    if constexpr (C::kVInRegisters) {
      // In load_v(), this would also wait for the first step's LaneValues.
      shared.v_pipe.claim(stage.v);
      wait_for_shared_reads();
    }

    bool is_v_pending = true;  // V is loaded late, since its stage is the last to come free.
    const auto load_v = [&] {
      if (!is_v_pending) return;
      load_next(shared.v, shared.v_pipe, stage.v,
                own_columns<C::kBlocks>(within(params.v, item.span.k)), item.keys);
      is_v_pending = false;
    };
    const Candidates<C> candidates{params, item};
    candidates.for_each_step([&](TileOrigin queries, TileBlocks blocks) {
      Step step = step_at(candidates, queries, blocks);
      // Nothing waits for these until the tiles are on their way.
      const LaneValues<C> values(params, queries, candidates.rows_from(queries));

      const int index = stage.q.index;
      load_next(shared.q, shared.q_pipe, stage.q,
                own_columns<C::kBlocks>(within(params.q, item.span.q)), queries);
      if constexpr (C::kHasAllKeys) {
        auto same_stage = stage.grad_out;
        load_next(shared.scratch.out, shared.grad_out_pipe, same_stage, params.out, queries);
      }
      load_next(shared.grad_out, shared.grad_out_pipe, stage.grad_out,
                own_columns<C::kBlocks>(within(params.grad_out, item.span.q)), queries);
      if constexpr (C::kVInRegisters) load_v();

      step.flags |= values.store(shared, index);
      if (elect_one()) shared.step[index] = step;
      shared.q_pipe.filled[index].arrive_as_warp();
      if constexpr (!C::kVInRegisters) load_v();
    });
  }
  Barrier& k_filled = shared.k_pipe.claim(stage.k);
  if (elect_one()) {
    shared.item[stage.k.index].keys.row = -1;
    k_filled.arrive();
  }
  if constexpr (C::kBlocks > 1) shared.mail.tickets.close(ticket_stage);
}

// Two warps compute delta, each for the 32 rows of O and dO from `first_row` on, a row to a lane.
// No consumer gets the step until they have read those, so they need not release the stage.
template <class C, class Scratch>
__device__ __forceinline__ void find_delta(const Params<C>& params, Shared<C, Scratch>& shared,
                                           int first_row) {
  static_assert(C::kQueries == 64);
  Stages<C> stage;
  const int row = first_row + lane_index();
  while (true) {
    const Item<C> item = receive_item(shared, stage.k);
    if (item.keys.row < 0) return;
    shared.k_pipe.release(stage.k);
    stage.k.advance();

    const Candidates<C> candidates{params, item};
    candidates.for_each_step([&](TileOrigin queries, TileBlocks /*blocks*/) {
      const bool is_inside = row < candidates.rows_from(queries);
      const std::int64_t index = index_of(params.shape, queries) + row;
      const bool has_grad_lse = is_inside && params.grad_lse != nullptr &&
                                !RowShift::read(params.shifts + index).is_empty();
      const float grad_lse = has_grad_lse ? __ldcg(params.grad_lse + index) : 0;
      shared.grad_out_pipe.wait(stage.grad_out);
      const int tile = stage.grad_out.index;
      const float delta =
          dot_of_row(shared.scratch.out[tile], shared.grad_out[tile], row) - grad_lse;
      store_if(is_inside, params.delta + index, delta);

      Barrier& filled = shared.q_pipe.claim(stage.q);
      shared.delta[stage.q.index][stored_position(row)] = delta;
      filled.arrive_as_warp();
      stage.next_step();
    });
  }
}

}  // namespace tilewave::attention::backward
