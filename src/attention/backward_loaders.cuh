// The three warps that feed the backward pass: one each for the tiles, for lse and for delta.
#pragma once

#include <cmath>

#include "attention/backward.cuh"
#include "attention/softmax.cuh"
#include "attention/visible_tiles.cuh"

namespace tilewave::attention::backward {

// The query tiles that might see an item's keys, in the order on which all three warps agree.
template <class C>
struct Candidates {
  const Params<C>& params;
  const Item<C>& item;

  __device__ __forceinline__ int tiles() const { return item.queries.size(); }
  __device__ __forceinline__ int count() const { return tiles() * params.heads_per_item; }

  // Items that take turns start from the last query tile, which all of them have even under a
  // causal mask, and go through the heads there, so that each can follow the one before it by a
  // single step.
  __device__ __forceinline__ bool is_ordered() const {
    return C::kDeterminism && params.turns != nullptr;
  }
  __device__ __forceinline__ unsigned inner_count() const {
    return is_ordered() ? params.heads_per_item : tiles();
  }

  __device__ __forceinline__ int row_of(int tile) const {
    return item.span.q.begin + (tile * C::kQueries);
  }

  __device__ __forceinline__ TileOrigin at(int outer, int inner) const {
    const int tile = is_ordered() ? item.queries.end - 1 - outer : item.queries.begin + inner;
    return {item.keys.batch, item.first_head + (is_ordered() ? inner : outer), row_of(tile)};
  }

  __device__ __forceinline__ TileBlocks blocks_at(TileOrigin queries, int first_key) const {
    if constexpr (C::kMasks) {
      return params.mask.template blocks_at<C::kQueries, C::kKeys>(
          {queries.batch, queries.head, queries.row, first_key});
    } else {
      return {TileBlocks::kAllKept};
    }
  }

  __device__ __forceinline__ TileBlocks operator()(unsigned candidate) const {
    return blocks_at(at(candidate / inner_count(), candidate % inner_count()), item.keys.row);
  }

  __device__ __forceinline__ int rows_from(TileOrigin queries) const {
    return end_of(item.span.q, params.shape.q_len) - queries.row;
  }

  __device__ __forceinline__ bool is_cut(TileOrigin queries) const {
    return queries.row < row_of(item.queries.first_uncut) ||
           (C::kSpans && queries.row >= row_of(item.queries.uncut_limit));
  }

  // How many key tiles before the item's meet these queries.
  __device__ __forceinline__ int earlier_tiles(TileOrigin queries) const {
    const int first =
        key_tiles_of(sight(params.shape, item.span), queries.row, C::kQueries, C::kKeys).begin;
    const int first_key = item.span.k.begin + (first * C::kKeys);
    return count_visible<C::kMasks>((item.keys.row - first_key) / C::kKeys, [&](int tile) {
      return blocks_at(queries, first_key + (tile * C::kKeys));
    });
  }

  // Calls `visit(queries, blocks)` for each of the item's steps.
  template <class Visit>
  __device__ __forceinline__ void for_each_step(Visit visit) const {
    // A division in every step slows the pass by up to 5%.
    int outer = 0;
    unsigned start = 0;
    for_each_visible<C::kMasks>(count(), *this, [&](unsigned candidate, TileBlocks blocks) {
#pragma unroll 1
      for (; candidate - start >= inner_count(); start += inner_count()) ++outer;
      visit(at(outer, static_cast<int>(candidate - start)), blocks);
    });
  }
};

template <class C>
__device__ __forceinline__ Item<C> item_of(const Params<C>& params,
                                           const Assignment<typename C::Span>& work) {
  const int first_key = work.span.k.begin + (work.rank * C::kKeys);
  const unsigned flat_head = work.head * params.heads_per_item;
  const int batch = static_cast<int>(flat_head / params.shape.heads);
  const int first_head = static_cast<int>(flat_head % params.shape.heads);
  Item<C> item{
      .keys = {batch, first_head / params.shape.group(), first_key},
      .first_head = first_head,
      .queries = query_tiles_of(sight(params.shape, work.span), first_key, C::kKeys, C::kQueries),
      .steps = 0,
      .span = work.span};
  const Candidates<C> candidates{params, item};
  item.steps = count_visible<C::kMasks>(candidates.count(), candidates);
  return item;
}

// Draws the items and loads their tiles.
template <class C, class Scratch>
__device__ __forceinline__ void load_tiles(const Params<C>& params, Shared<C, Scratch>& shared) {
  Stages<C> stage;
  while (true) {
    const unsigned ticket = uniform(lane_index() == 0 ? atomicAdd(params.tickets, 1) : 0);
    const auto work = params.sequences.template assignment<C::kSpans>(params.schedule, ticket);
    if (work.tiles == 0) break;
    const Item<C> item = item_of<C>(params, work);
    load_next(shared.k, shared.k_pipe, stage.k, within(params.k, item.span.k), item.keys,
              [&](int index) { shared.item[index] = item; });

    bool owes_v = true;  // Its stage is the last to come free.
    Candidates<C>{params, item}.for_each_step([&](TileOrigin queries, TileBlocks /*blocks*/) {
      load_next(shared.q, shared.q_pipe, stage.q, within(params.q, item.span.q), queries);
      load_next(shared.grad_out, shared.grad_out_pipe, stage.grad_out,
                within(params.grad_out, item.span.q), queries);
      if (owes_v)
        load_next(shared.v, shared.v_pipe, stage.v, within(params.v, item.span.k), item.keys);
      owes_v = false;
    });
  }
  Barrier& k_filled = shared.k_pipe.claim(stage.k);
  if (elect_one()) {
    shared.item[stage.k.index].keys.row = -1;
    k_filled.arrive();
  }
}

// Follows load_tiles(), and adds something to each stage of q. `prepare(candidates, queries,
// blocks, first_row)` reads global memory, where this lane's first row has that index, and returns
// a function that writes to the stage.
template <class C, class Scratch, class Prepare>
__device__ __forceinline__ void follow(const Params<C>& params, Shared<C, Scratch>& shared,
                                       Prepare prepare) {
  Stages<C> stage;
  while (true) {
    const Item<C> item = receive_item(shared, stage.k);
    if (item.keys.row < 0) return;
    shared.k_pipe.release(stage.k);
    stage.k.advance();

    const Candidates<C> candidates{params, item};
    candidates.for_each_step([&](TileOrigin queries, TileBlocks blocks) {
      const std::int64_t head = (queries.batch * params.shape.heads) + queries.head;
      const auto write = prepare(candidates, queries, blocks,
                                 (head * params.shape.q_len) + queries.row + lane_index());
      Barrier& filled = shared.q_pipe.claim(stage.q);
      write(stage.q.index);
      __syncwarp();
      filled.arrive_as_warp();
      stage.q.advance();
    });
  }
}

// A lane's share of the floats that go with a tile's queries. TMA cannot load these: they are not
// aligned to 16 bytes unless q_len is a multiple of 4.
template <int kQueries>
struct LaneValues {
  float values[kQueries / 32];

  __device__ __forceinline__ LaneValues(const float* first, int rows, float padding) {
#pragma unroll
    for (int i = 0; i < kQueries / 32; ++i) {
      values[i] = lane_index() + (32 * i) < rows ? __ldcg(first + (32 * i)) : padding;
    }
  }

  __device__ __forceinline__ void store(float (&stage)[kQueries]) const {
#pragma unroll
    for (int i = 0; i < kQueries / 32; ++i)
      stage[stored_position(lane_index()) + (32 * i)] = values[i];
  }
};

// This warp also says what the step is.
template <class C, class Scratch>
__device__ __forceinline__ void load_lse(const Params<C>& params, Shared<C, Scratch>& shared) {
  follow(
      params, shared,
      [&](const Candidates<C>& candidates, TileOrigin queries, TileBlocks blocks,
          std::int64_t first_row) {
        LaneValues<C::kQueries> lse(params.lse + first_row, candidates.rows_from(queries),
                                    INFINITY);
        Step step{.head = queries.head, .row = queries.row, .flags = blocks.bits, .turn = 0};
        if (C::kDeterminism && params.turns != nullptr) {
          step.turn = candidates.earlier_tiles(queries);
        }
        if (candidates.is_cut(queries)) step.flags |= Step::kCut;

        bool shifted = params.scale_first;
#pragma unroll
        for (int i = 0; i < C::kQueries / 32; ++i) {
          float& value = lse.values[i];
          if (params.shifts.needed(value)) {
            shifted = true;
            value =
                params.shifts[{queries.batch, queries.head, queries.row + lane_index() + (32 * i)}]
                    .sum_log2;
          } else {
            value = value == -INFINITY ? INFINITY : value * kLog2e;  // An empty row has no weights.
          }
        }
        if (__any_sync(kAllLanes, shifted)) step.flags |= Step::kShifted;
        return [&shared, lse, step](int index) {
          lse.store(shared.lse_log2[index]);
          if (elect_one()) shared.step[index] = step;
        };
      });
}

template <class C, class Scratch>
__device__ __forceinline__ void load_delta(const Params<C>& params, Shared<C, Scratch>& shared) {
  follow(params, shared,
         [&](const Candidates<C>& candidates, TileOrigin queries, TileBlocks /*blocks*/,
             std::int64_t first_row) {
           const LaneValues<C::kQueries> delta(params.delta + first_row,
                                               candidates.rows_from(queries), 0);
           return [&shared, delta](int index) { delta.store(shared.delta[index]); };
         });
}

}  // namespace tilewave::attention::backward
