// Attention in float32, on the split inputs of split.cuh: one kernel, run once for each result. The
// passes, the warp roles and the timeline of a step are in docs/kernels-float32.md.
//
// A block owns 128 rows of the result, and streams the other side of the scores, 64 rows at a time.
// Each side's `first` input (Q or K) makes S, and its `second` (dO or V) makes dP.
//
//   own_filled       guards the block's own rows
//   pipe             guards a ring of the streamed tiles, in the order in which they are used
//   named barriers   ping-pong: one warpgroup's softmax overlaps the other's products
#pragma once

#include "attention/float32/config.cuh"
#include "attention/float32/consumer.cuh"
#include "attention/mask/visible_tiles.cuh"

namespace tilewave::attention::float32 {

template <class C>
__device__ __forceinline__ void load_floats(const Params<C>& params, const Item<C>& item,
                                            TileOrigin streamed, StreamedFloats& floats,
                                            Barrier& filled) {
  const TileOrigin origin = padded(streamed, item.streamed());
  const int groups = item.last_group(params, streamed.row) + 1;
  params.streamed.first_units.load(floats.first_units, origin, groups, filled);
  params.streamed.second_units.load(floats.second_units, origin, groups, filled);
  if constexpr (C::kResult == Result::kGradK)
    params.delta.load(floats.delta, origin, groups, filled);
  if constexpr (!C::kOwnsQueries) {
    params.largest.load(floats.largest, origin, groups, filled);
    params.inverse_sum.load(floats.inverse_sum, origin, groups, filled);
  }
}

// The high rows fill the left half of the tile, and the low rows the right. Each half counts as one
// arrival on `filled`.
template <int kRows, int kColumns, bool kExtras, class AnyRange>
__device__ __forceinline__ void load_split(SharedTile<__half, kRows, kColumns>& tile,
                                           const SplitMaps<kExtras>& maps, AnyRange range,
                                           TileOrigin origin, Barrier& filled) {
  auto* const halves = reinterpret_cast<SharedTile<__half, kRows, kColumns / 2>*>(&tile);
  load_tile(halves[0], within(maps.high, range), origin, filled);
  load_tile(halves[1], within(maps.low, range), origin, filled);
}

template <class C>
__device__ __forceinline__ void produce(const Params<C>& params, const Item<C>& item,
                                        Shared<C>& shared) {
  const TileOrigin own = item.origin(params);
  if (elect_one()) {
    if constexpr (C::kNeedsDp)
      load_split(shared.own[1], params.own.second, item.own(), own, shared.own_filled[1]);
    load_split(shared.own[0], params.own.first, item.own(), own, shared.own_filled[0]);
  }
  Stage<C::kStages> stage;
  int set = 0;
  const auto& side = params.streamed;
  const Candidates<C> candidates(params, item);
  for_each_visible(candidates.count(), candidates, [&](int candidate, TileBlocks blocks) {
    Step step = candidates[candidate];
    step.blocks = blocks;
    const TileOrigin streamed{own.batch, step.head, step.row};
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      Barrier& filled = shared.pipe.claim(stage);
      if (elect_one()) {
        if (tile == 0) {
          shared.step[stage.index] = step;
          load_floats(params, item, streamed, shared.floats[set], filled);
        }
        load_split(shared.ring[stage.index], C::kNeedsDp == (tile == 0) ? side.second : side.first,
                   item.streamed(), streamed, filled);
      }
      __syncwarp();
      stage.advance();
    }
    set = (set + 1) & (C::kFloatSets - 1);
  });
}

template <class C>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    attention_float32_kernel(const __grid_constant__ Params<C> params) {
  static_assert(sizeof(Shared<C>) <= kMaxSharedBytes);
  auto& shared = shared_memory<Shared<C>>();
  if (threadIdx.x == 0) {
    shared.own_filled[0].init(2);
    shared.own_filled[1].init(2);
    shared.pipe.init(2, 8);
  }
  publish_barriers();
  wait_for_previous_kernel();

  const Item<C> item(params);
  if (C::kExtras && uniform(item.work.tiles) == 0) return;
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<C::kExtras ? 40 : 24>();
    if (warp == 0) produce<C>(params, item, shared);
  } else {
    grow_registers<C::kExtras ? 232 : 240>();
    Consumer<C>(params, item, shared, warp - 4).run();
  }
}

}  // namespace tilewave::attention::float32
