// The producer of the forward pass: one warp that draws the items and loads their tiles.
#pragma once

#include "attention/common/softmax.cuh"
#include "attention/forward/config.cuh"
#include "attention/mask/visible_tiles.cuh"

namespace tilewave::attention::forward {

template <class C>
__device__ __forceinline__ void produce(const Params<C>& params, Shared<C>& shared) {
  Stage<C::kQStages> q_stage;
  Stage<C::kKvStages> k_stage;
  Stage<C::kKvStages> v_stage;
  Stage<larger(C::kBiasStages, 1)> bias_stage;
  Stage<1> ticket_stage;
  unsigned ticket = 0;  // In lane 0.
  const auto draw = [&] {
    const unsigned last = params.schedule.last_ticket(gridDim.x / C::kBlocks);
    if (lane_index() == 0 && rank_in_pair<C::kBlocks>() == 0)
      ticket = atomicInc(params.tickets, last);
  };

  // Loads go in the order in which their stages come free: V stays one tile behind K, and Q follows
  // its item's first K. If Q came first, it would hold up all loads while it waits for its stage,
  // which costs items of one step 12% on an H200.
  TileOrigin pending_v{.batch = -1, .head = 0, .row = 0};
  decltype(SpanIf<C::kSpans>::k) pending_range{};
  const auto load_v = [&] {
    if (pending_v.batch < 0) return;
    load_next(shared.v, shared.v_pipe, v_stage,
              own_columns<C::kBlocks>(within(params.v, pending_range)), pending_v);
  };
  draw();
  while (true) {
    const auto work = params.sequences.template assignment<C::kSpans>(
        params.schedule, shared.mail.share(uniform(ticket), ticket_stage));
    if (work.tiles == 0) break;
    const auto& span = work.span;
    const TileOrigin origin{work.head / params.shape.heads, work.head % params.shape.heads,
                            span.q.begin + ((work.tiles - 1 - work.rank) * C::kQueries)};
    const int kv_head = origin.head / params.shape.group();
    Tiles tiles =
        key_tiles_of(visible_range(params.shape, span), origin.row, C::kQueries, C::kKeys);
    // Queries that see no key still take one step, so that the consumers write their zeros.
    if (C::kSpans && tiles.size() == 0) ++tiles.end;
    const auto key_of = [&](int tile) { return span.k.begin + (tile * C::kKeys); };
    const auto first_key = [&](int candidate) { return key_of(tiles.end - 1 - candidate); };

    int visible = 1;
    bool has_values = false;
    const auto blocks_of = [&](auto candidate) {
      TileBlocks blocks = params.mask.template blocks_at<C::kQueries, C::kKeys>(
          {origin.batch, origin.head, origin.row, first_key(candidate)});
      // So do those from which the mask hides everything.
      if (visible == 0 && candidate == 0) blocks.bits = TileBlocks::kHiddenButVisited;
      has_values |= blocks.has_values();
      return blocks;
    };
    visible = count_visible<C::kMasks>(tiles.size(), blocks_of);
    has_values = C::kMasks && __any_sync(kAllLanes, has_values);
    ItemOf<C> item{
        .origin = origin,
        .first_cut_key = params.scale_first || has_values ? 0 : key_of(tiles.uncut_limit),
        .steps = larger(visible, 1),
        .has_values = has_values,
        .span_info = {}};
    if constexpr (C::kSpans) {
      item.span_info = {.span = span,
                        .lowest_key = key_of(tiles.begin),
                        .first_uncut_key = key_of(tiles.first_uncut),
                        .sink = work.sink(sink_of(params.sinks, origin.head))};
    }

    int left = item.steps;
    for_each_visible<C::kMasks>(tiles.size(), blocks_of, [&](int candidate, TileBlocks blocks) {
      if (--left == 0) draw();  // No sooner, or this block would hoard the long items.
      const bool loads_bias =
          C::kBiasStages > 0 && params.loads_bias && blocks.has_unknown_values();
      if (loads_bias) blocks.bits |= TileBlocks::kInSharedMemory;
      const TileOrigin keys{origin.batch, kv_head, first_key(candidate)};
      load_next(shared.k, shared.k_pipe, k_stage, own_columns<C::kBlocks>(within(params.k, span.k)),
                keys, [&](int index) {
                  if constexpr (C::kMasks) shared.step[index] = {keys.row, blocks};
                });
      load_v();
      pending_v = keys;
      pending_range = span.k;
      if (left == item.steps - 1) {
        load_next(shared.q, shared.q_pipe, q_stage,
                  own_columns<C::kBlocks>(within(params.q, span.q)), origin,
                  [&](int index) { shared.item[index] = item; });
      }
      if constexpr (C::kBiasStages > 0) {
        if (loads_bias) {
          load_next(bias_tiles(shared), shared.bias_pipe, bias_stage,
                    ColumnsFrom<TensorMap>{params.bias, keys.row}, origin,
                    [](int /*index*/) { wait_for_shared_reads(); });
        }
      }
    });
  }
  shared.k_pipe.claim(k_stage).arrive_as_warp();  // Consumers may wait for K before the item.
  load_v();
  Barrier& filled = shared.q_pipe.claim(q_stage);
  if (elect_one()) {
    shared.item[q_stage.index].steps = 0;
    filled.arrive();
  }
  if constexpr (C::kBlocks > 1) shared.mail.tickets.close(ticket_stage);
}

}  // namespace tilewave::attention::forward
