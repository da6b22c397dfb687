// The backward pass's items and steps, as the producer, the dQ writers and the delta warps each
// work them out. The consumers are simply told.
#pragma once

#include <cstdint>

#include "attention/backward/config.cuh"
#include "attention/backward/silent_strips.cuh"
#include "attention/mask/visible_tiles.cuh"

namespace tilewave::attention::backward {

// The index of a row's shift and delta.
__device__ __forceinline__ std::int64_t index_of(const Shape& shape, TileOrigin row) {
  const std::int64_t head = (row.batch * shape.heads) + row.head;
  return (head * shape.q_len) + row.row;
}

// The query tiles that might see an item's keys, in the order on which all warps agree.
template <class C>
struct Candidates {
  const Params<C>& params;
  const Item<C>& item;
  bool walks_back = !goes_by_head() && !is_in_odd_wave();

  __device__ __forceinline__ int tiles() const { return item.queries.size(); }
  __device__ __forceinline__ int count() const { return tiles() * params.heads_per_item; }

  __device__ __forceinline__ bool goes_by_head() const {
    return !C::kRelays && params.walk == Walk::kByHead;
  }
  __device__ __forceinline__ bool is_in_odd_wave() const {
    if (C::kRelays || is_wide(C::kHeadDim) || params.walk != Walk::kZigzag) return false;
    const unsigned flat_head = (item.keys.batch * params.shape.heads) + item.first_head;
    const auto head = static_cast<int>(flat_head / params.heads_per_item);
    return params.schedule.wave({head, item.keys.row / C::kKeys}) % 2 != 0;
  }
  __device__ __forceinline__ unsigned inner_count() const {
    return goes_by_head() ? tiles() : params.heads_per_item;
  }

  __device__ __forceinline__ int row_of(int tile) const {
    return item.span.q.begin + (tile * C::kQueries);
  }

  __device__ __forceinline__ TileOrigin at(int outer, int inner) const {
    const int passed = goes_by_head() ? inner : outer;
    const int tile = walks_back ? item.queries.end - 1 - passed : item.queries.begin + passed;
    return {item.keys.batch, item.first_head + (goes_by_head() ? outer : inner), row_of(tile)};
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
    const TileOrigin queries = at(candidate / inner_count(), candidate % inner_count());
    const TileBlocks blocks = blocks_at(queries, item.keys.row);
    // A wide kernel's producer has no registers for the rest.
    if constexpr (!C::kMasks || is_wide(C::kHeadDim)) return blocks;
    const bool is_skipped =
        is_silent<C::kQueries>(params.mask.blocks != nullptr && blocks.bits != 0,
                               params.delta + index_of(params.shape, queries), rows_from(queries));
    return {is_skipped ? 0 : blocks.bits};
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
        key_tiles_of(visible_range(params.shape, item.span), queries.row, C::kQueries, C::kKeys)
            .begin;
    const int first_key = item.span.k.begin + (first * C::kKeys);
    return count_visible<C::kMasks>((item.keys.row - first_key) / C::kKeys, [&](int tile) {
      return blocks_at(queries, first_key + (tile * C::kKeys));
    });
  }

  // Whether this is a relay, and no key tile after the item's meets these queries.
  __device__ __forceinline__ bool ends_relay(TileOrigin queries) const {
    const int last_row = smaller(queries.row + C::kQueries, params.shape.q_len) - 1;
    return C::kRelays && item.keys.row + C::kKeys >= params.shape.key_limit(last_row);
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

// A converged warp draws the next ticket's work, which has no tiles once all is handed out.
// `share` gives both blocks of a pair the first one's ticket.
template <class C, class Share>
__device__ __forceinline__ Assignment<typename C::Span> draw(const Params<C>& params, Share share) {
  const Schedule& schedule = params.schedule;
  while (true) {
    const bool draws = lane_index() == 0 && rank_in_pair<C::kBlocks>() == 0;
    const unsigned ticket = share(uniform(draws ? atomicAdd(params.tickets, 1) : 0));
    if (!C::kRelays || params.stagger.lag == 0) {
      return params.sequences.template assignment<C::kSpans>(schedule, ticket);
    }
    if (ticket >= params.stagger.tickets(schedule)) return {};
    const auto [head, rank] = params.stagger.item(schedule, ticket);
    if (head >= 0 && head < schedule.heads) return {head, rank, schedule.tiles, 0, {}};
  }
}

template <class C>
__device__ __forceinline__ Item<C> item_of(const Params<C>& params,
                                           const Assignment<typename C::Span>& work) {
  const int first_key = work.span.k.begin + (work.rank * C::kKeys);
  const unsigned flat_head = work.head * params.heads_per_item;
  const int batch = static_cast<int>(flat_head / params.shape.heads);
  const int first_head = static_cast<int>(flat_head % params.shape.heads);
  Item<C> item{.keys = {batch, first_head / params.shape.group(), first_key},
               .first_head = first_head,
               .queries = query_tiles_of(visible_range(params.shape, work.span), first_key,
                                         C::kKeys, C::kQueries),
               .steps = 0,
               .span = work.span};
  const Candidates<C> candidates{params, item};
  item.steps = count_visible<C::kMasks>(candidates.count(), candidates);
  return item;
}

}  // namespace tilewave::attention::backward
