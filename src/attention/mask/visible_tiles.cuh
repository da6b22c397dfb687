// Walks over the tiles that a mask does not hide.
#pragma once

#include <cstdint>

#include "attention/plan/mask_blocks.h"
#include "sm90/threads.cuh"

namespace tilewave::attention {

// A converged warp walks candidate tiles 0 to `count` - 1, looking up 32 at a time, and calls
// `visit(candidate, blocks)` for each that is not all hidden.
template <bool kMayHide = true, class BlocksOf, class Visit>
__device__ __forceinline__ void for_each_visible(int count, BlocksOf blocks_of, Visit visit) {
  if constexpr (kMayHide) {
#pragma unroll 1
    for (int first = 0; first < count; first += 32) {
      const int own = first + sm90::lane_index();
      const std::uint32_t found = blocks_of(smaller(own, count - 1)).bits;
      std::uint32_t visible = __ballot_sync(sm90::kAllLanes, own < count && found != 0);
#pragma unroll 1
      for (; visible != 0; visible &= visible - 1) {
        const int lane = __ffs(static_cast<int>(visible)) - 1;
        visit(first + lane, TileBlocks{__shfl_sync(sm90::kAllLanes, found, lane)});
      }
    }
  } else {
#pragma unroll 1
    for (int candidate = 0; candidate < count; ++candidate) {
      visit(candidate, TileBlocks{TileBlocks::kAllKept});
    }
  }
}

// How many that would visit.
template <bool kMayHide = true, class BlocksOf>
__device__ __forceinline__ int count_visible(int count, BlocksOf blocks_of) {
  if constexpr (kMayHide) {
    unsigned visible = 0;
#pragma unroll 1
    for (int own = sm90::lane_index(); own < count; own += 32) {
      visible += blocks_of(own).bits != 0 ? 1 : 0;
    }
    return static_cast<int>(__reduce_add_sync(sm90::kAllLanes, visible));
  } else {
    return count;
  }
}

}  // namespace tilewave::attention
