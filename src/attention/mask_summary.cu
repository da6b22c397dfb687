// Summarises a dense mask by block, reading it once at its own shape. Bound by memory bandwidth.
//
// The first kernel takes entries of kHidingEntry or less to hide their keys, except in blocks of
// values. The second, for additive masks, takes that back for the finite ones in each band that has
// a row with no anchor.
#include <cstdint>

#include "attention/dense_mask.cuh"
#include "attention/dispatch.cuh"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

constexpr int kWarps = 4;

struct Params {
  DenseMask mask;
  MaskShape shape;
  BlockAnchors* anchors;  // Null for a boolean mask.
  bool has_band;          // An anchor might then be hidden, so none counts.
};

struct Findings {
  bool kept = false;
  bool hiding = false;
  bool hiding_but_finite = false;
  bool other = false;
  std::uint64_t anchored_rows = 0;
};

// A lane takes two of the block's keys, and has 16 rows of them in flight.
template <class Entry>
__device__ __forceinline__ Findings inspect(const Params& params, const Corner& corner) {
  const ScoreStrides& strides = params.mask.strides;
  const auto column = [&](int offset) {
    const int key = smaller(corner.key + offset, params.shape.keys - 1);
    return opaque(strides.at(static_cast<const Entry*>(params.mask.entries),
                             {corner.batch, corner.head, corner.query, key}));
  };
  const Entry* columns[2] = {column(lane_index()), column(32 + lane_index())};
  const int rows = smaller(params.shape.queries - corner.query, kBlockSide);

  Findings found;
#pragma unroll 1
  for (int first_row = 0; first_row < kBlockSide; first_row += 16) {
    std::uint32_t anchored = 0xFFFF;  // Rows that do not exist need no anchor.
    if (first_row < rows) {
      Entry entries[16][2];
#pragma unroll
      for (int row = 0; row < 16; ++row) {
        const int index = smaller(first_row + row, rows - 1);
        entries[row][0] = __ldca(ScoreStrides::step(columns[0], index, strides.query));
        entries[row][1] = __ldca(ScoreStrides::step(columns[1], index, strides.query));
      }
      anchored = 0;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float term = term_of(entries[i / 2][i % 2]);
        found.kept |= term == 0;
        found.hiding |= term <= kHidingEntry;
        if constexpr (sizeof(Entry) > 1) {
          found.hiding_but_finite |= term <= kHidingEntry && term != -INFINITY;
          const bool is_plain = term == 0 || term <= kHidingEntry;
          found.other |= !is_plain;
          anchored |= term >= kAnchorEntry ? 1U << (i / 2) : 0;
        }
      }
    }
    found.anchored_rows |= std::uint64_t{__reduce_or_sync(kAllLanes, anchored)} << first_row;
    // Once the class is settled only anchors are left to find, and a row usually has one at either
    // end, or at the edge of what is hidden.
    const bool is_at_end = corner.key == 0 || corner.key + kBlockSide >= params.shape.keys;
    if (!is_at_end && __any_sync(kAllLanes, found.other) && !__any_sync(kAllLanes, found.hiding))
      break;
  }
  const auto any = [](bool flag) { return __any_sync(kAllLanes, flag) != 0; };
  return {.kept = any(found.kept),
          .hiding = any(found.hiding),
          .hiding_but_finite = any(found.hiding_but_finite),
          .other = any(found.other),
          .anchored_rows = found.anchored_rows};
}

// The block is still in the cache, so it is simply read again in the order of wgmma's registers.
template <Down kDown, class Entry>
__device__ __forceinline__ void write_words(const DenseMask& mask, std::uint32_t* words,
                                            std::int64_t block, Corner corner) {
  if (words == nullptr) return;
#pragma unroll 1
  for (int warp = 0; warp < 4; ++warp) {
    std::uint32_t bits = 0;
    mask.read<kDown, Entry, kBlockSide>(
        corner.batch, corner.head, Place::of<kDown>(corner),
        [&](int i, float term) { bits |= term == 0 ? KeepWord::bit(i) : 0; });
    words[(block * kWarpgroupThreads) + (32 * warp) + lane_index()] = bits;
    (kDown == Down::kQueries ? corner.query : corner.key) += 16;
  }
}

// A warp takes a block.
template <class Entry>
__global__ void __launch_bounds__(32 * kWarps) attention_mask_blocks_kernel(Params params) {
  wait_for_previous_kernel();
  const MaskShape& shape = params.shape;
  const int index = (static_cast<int>(blockIdx.x) * kWarps) + warp_index();
  if (index >= shape.blocks()) return;
  const int band = index / shape.key_blocks();
  const int head = band / shape.query_blocks();
  const Corner corner{.batch = head / shape.heads,
                      .head = head % shape.heads,
                      .query = band % shape.query_blocks() * kBlockSide,
                      .key = index % shape.key_blocks() * kBlockSide};

  const Findings found = inspect<Entry>(params, corner);
  Block block = found.kept ? Block::kKept : Block::kHidden;
  if (found.other || (found.hiding_but_finite && params.has_band)) {
    block = Block::kValues;
  } else if (found.kept && found.hiding) {
    block = Block::kBits;
    write_words<Down::kQueries, Entry>(params.mask, params.mask.words_by_query, index, corner);
    write_words<Down::kKeys, Entry>(params.mask, params.mask.words_by_key, index, corner);
  }
  if (lane_index() != 0) return;
  params.mask.blocks[index] = block;
  if (params.anchors != nullptr) {
    params.anchors[index] = {.rows = found.anchored_rows, .needed = found.hiding_but_finite};
  }
}

// A warp takes a band.
__global__ void __launch_bounds__(32 * kWarps) attention_mask_anchors_kernel(Params params) {
  wait_for_previous_kernel();
  const int band = (static_cast<int>(blockIdx.x) * kWarps) + warp_index();
  if (band >= params.shape.bands()) return;
  const int first = (band * params.shape.key_blocks()) + lane_index();
  const int end = (band + 1) * params.shape.key_blocks();

  std::uint64_t rows = 0;
  for (int index = first; index < end; index += 32) rows |= params.anchors[index].rows;
  const std::uint32_t upper = __reduce_or_sync(kAllLanes, static_cast<std::uint32_t>(rows));
  const std::uint32_t lower = __reduce_or_sync(kAllLanes, static_cast<std::uint32_t>(rows >> 32));
  if ((upper & lower) == ~0U) return;
  for (int index = first; index < end; index += 32) {
    if (params.anchors[index].needed) params.mask.blocks[index] = Block::kValues;
  }
}

}  // namespace

void launch_mask_summary(const Launch& job, const MaskPlan& plan) {
  if (!job.request.mask) return;
  const Params params{.mask = DenseMask::of(job, plan),
                      .shape = *job.request.mask,
                      .anchors = job.at<BlockAnchors>(plan.anchors),
                      .has_band = job.request.shape.causal || !job.request.reach.is_endless()};
  const auto grid = [](std::int64_t warps) {
    return Grid{.blocks = static_cast<int>(ceil_div(warps, kWarps)), .threads = 32 * kWarps};
  };
  const auto summarise = [&]<class Entry>() {
    launch(attention_mask_blocks_kernel<Entry>, grid(params.shape.blocks()), job.stream, params);
  };
  if (params.shape.additive) {
    with_any_float_type(params.mask.dtype, summarise);
    launch(attention_mask_anchors_kernel, grid(params.shape.bands()), job.stream, params);
  } else {
    summarise.operator()<std::uint8_t>();
  }
}

}  // namespace tilewave::attention
