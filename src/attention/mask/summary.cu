// Summarises a dense mask by block, reading it once at its own shape. Bound by memory bandwidth.
//
// The first kernel assumes that the entries of hides() hide their keys, except in blocks of values.
// For finite entries that is right only if their row has an anchor (see kAnchorEntry), so a second
// kernel turns such blocks into kValues in each row of blocks where a query lacks one. A third
// turns the summary of a boolean mask back into the mask.
#include <cstdint>
#include <type_traits>

#include "attention/common/dispatch.cuh"
#include "attention/mask/dense_mask.cuh"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

constexpr int kWarps = 4;

// With one warp for each of so few mask blocks the GPU would wait for memory, so each gets four.
constexpr int kFewBlocks = 32 * kSms;

struct Params {
  DenseMask mask;
  MaskShape shape;
  BlockAnchors* anchors;  // Null for a boolean mask.
  bool has_window;        // Or is causal. An anchor might then be hidden, so none counts.
  // Unless it is null, each block of `mask` is a slot of a block-sparse mask.
  const SlotScores* slots = nullptr;
};

// The ways in which people write "hidden": -1e9 or less, which includes minus infinity and the
// lowest float32 and bfloat16, and the lowest float16, which is also what PyTorch makes of false
// for cuDNN. Both count as the mask's dtype rounds them.
template <class Entry>
__device__ __forceinline__ bool hides(float term) {
  constexpr bool kIsRounded = std::is_same_v<Entry, __nv_bfloat16>;
  return term <= (kIsRounded ? -998'244'352.0F : -1e9F) || term == (kIsRounded ? -65536 : -65504);
}

struct Findings {
  static constexpr unsigned kKept = 1, kHiding = 2, kHidingButFinite = 4, kOther = 8,
                            kNotLowest = 16;

  unsigned kinds = 0;  // Of entries.
  std::uint64_t anchored_rows = 0;

  __device__ __forceinline__ bool has(unsigned kind) const { return (kinds & kind) != 0; }
};

// Which of a block's four strips a warp takes.
struct Share {
  int first;
  int step;
};

// A lane takes two of the block's keys, and has 16 rows of them in flight.
template <class Entry>
__device__ __forceinline__ Findings inspect(const Params& params, const Corner& corner,
                                            Share share) {
  const ScoreStrides& strides = params.mask.strides;
  const auto column = [&](int offset) {
    const int key = smaller(corner.key + offset, params.shape.keys - 1);
    return opaque(strides.at(static_cast<const Entry*>(params.mask.entries),
                             {corner.batch, corner.head, corner.query, key}));
  };
  const Entry* columns[2] = {column(lane_index()), column(32 + lane_index())};
  const int rows = smaller(params.shape.queries - corner.query, kBlockSide);

  Findings found;
  bool kept = false, hiding = false, hiding_but_finite = false, other = false, not_lowest = false;
#pragma unroll 1
  for (int first_row = 16 * share.first; first_row < kBlockSide; first_row += 16 * share.step) {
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
        kept |= term == 0;
        const bool is_hiding = hides<Entry>(term);
        hiding |= is_hiding;
        if constexpr (sizeof(Entry) > 1) {
          hiding_but_finite |= is_hiding && term != -INFINITY;
          not_lowest |= term != lowest_of<Entry>();
          other |= term != 0 && !is_hiding;
          anchored |= term >= kAnchorEntry ? 1U << (i / 2) : 0;
        }
      }
    }
    found.anchored_rows |= std::uint64_t{__reduce_or_sync(kAllLanes, anchored)} << first_row;
    // Once the class is settled only anchors are left to find, and a row usually has one at either
    // end, or at the edge of what is hidden.
    const bool is_at_end = corner.key == 0 || corner.key + kBlockSide >= params.shape.keys;
    if (!is_at_end && __any_sync(kAllLanes, other) && !__any_sync(kAllLanes, hiding)) break;
  }
  found.kinds = __reduce_or_sync(
      kAllLanes, (kept ? Findings::kKept : 0) | (hiding ? Findings::kHiding : 0) |
                     (hiding_but_finite ? Findings::kHidingButFinite : 0) |
                     (other ? Findings::kOther : 0) | (not_lowest ? Findings::kNotLowest : 0));
  return found;
}

__device__ __forceinline__ Findings of_all_warps(Findings own) {
  __shared__ unsigned kinds[kWarps];
  __shared__ std::uint64_t anchored_rows[kWarps];
  if (lane_index() == 0) {
    kinds[threadIdx.x / 32] = own.kinds;
    anchored_rows[threadIdx.x / 32] = own.anchored_rows;
  }
  __syncthreads();
  for (int warp = 0; warp < kWarps; ++warp) {
    own.kinds |= kinds[warp];
    own.anchored_rows |= anchored_rows[warp];
  }
  return own;
}

// The block is still in the cache, so it is simply read again in the order of wgmma's registers.
template <Down kDown, class Entry>
__device__ __forceinline__ void write_words(const DenseMask& mask, std::uint32_t* words,
                                            std::int64_t block, const Corner& corner, Share share) {
  if (words == nullptr) return;
#pragma unroll 1
  for (int warp = share.first; warp < 4; warp += share.step) {
    const Corner strip = kDown == Down::kQueries ? corner.moved_by_queries(16 * warp)
                                                 : corner.moved_by_keys(16 * warp);
    std::uint32_t bits = 0;
    mask.read<kDown, Entry, kBlockSide>(
        corner.batch, corner.head, Place::of<kDown>(strip),
        [&](int i, float term) { bits |= term == 0 ? KeepWord::bit(i) : 0; });
    words[(block * kWarpgroupThreads) + (32 * warp) + lane_index()] = bits;
  }
}

__device__ __forceinline__ Corner corner_of(const MaskShape& shape, int block) {
  const int block_row = block / shape.key_blocks();
  const int head = block_row / shape.query_blocks();
  return {.batch = head / shape.heads,
          .head = head % shape.heads,
          .query = block_row % shape.query_blocks() * kBlockSide,
          .key = block % shape.key_blocks() * kBlockSide};
}

TILEWAVE_HOST_DEVICE constexpr int warps_per_block(const MaskShape& shape) {
  return shape.blocks() <= kFewBlocks ? kWarps : 1;
}

template <class Entry>
__global__ void __launch_bounds__(32 * kWarps) attention_mask_blocks_kernel(Params params) {
  wait_for_previous_kernel();
  const MaskShape& shape = params.shape;
  const int warps = warps_per_block(shape);
  const int warp = (static_cast<int>(blockIdx.x) * kWarps) + warp_index();
  const int index = warp / warps;
  if (index >= shape.blocks()) return;
  const Share share{warp % warps, warps};
  const Corner corner = corner_of(shape, index);
  Findings found = inspect<Entry>(params, corner, share);
  if (warps > 1) found = of_all_warps(found);
  const bool is_finite = found.has(Findings::kHidingButFinite);
  const Block of_values = found.has(Findings::kNotLowest) ? Block::kValues : Block::kLowest;
  Block block = found.has(Findings::kKept) ? Block::kKept : Block::kHidden;
  if (found.has(Findings::kOther) || (is_finite && params.has_window)) {
    block = of_values;
  } else if (found.has(Findings::kKept) && found.has(Findings::kHiding)) {
    block = Block::kBits;
    const DenseMask& mask = params.mask;
    write_words<Down::kQueries, Entry>(mask, mask.words_by_query, index, corner, share);
    write_words<Down::kKeys, Entry>(mask, mask.words_by_key, index, corner, share);
  }
  if (lane_index() != 0 || share.first != 0) return;
  const int place = params.slots != nullptr ? params.slots[index].block - 1 : index;
  if (place >= 0) params.mask.blocks[place] = block;
  if (params.anchors != nullptr) {
    params.anchors[index] = {
        .rows = found.anchored_rows, .needed = is_finite, .otherwise = of_values};
  }
}

// A warp takes a row of blocks.
__global__ void __launch_bounds__(32 * kWarps) attention_mask_anchors_kernel(Params params) {
  wait_for_previous_kernel();
  const int block_row = (static_cast<int>(blockIdx.x) * kWarps) + warp_index();
  if (block_row >= params.shape.block_rows()) return;
  const int first = (block_row * params.shape.key_blocks()) + lane_index();
  const int end = (block_row + 1) * params.shape.key_blocks();

  std::uint64_t rows = 0;
  for (int index = first; index < end; index += 32) rows |= params.anchors[index].rows;
  const std::uint32_t upper = __reduce_or_sync(kAllLanes, static_cast<std::uint32_t>(rows));
  const std::uint32_t lower = __reduce_or_sync(kAllLanes, static_cast<std::uint32_t>(rows >> 32));
  if ((upper & lower) == ~0U) return;
  for (int index = first; index < end; index += 32) {
    const BlockAnchors& anchors = params.anchors[index];
    if (anchors.needed) params.mask.blocks[index] = anchors.otherwise;
  }
}

// A warp takes a block, and writes the mask's entries. Spare warps end at once.
__global__ void __launch_bounds__(32 * kWarps) attention_mask_expand_kernel(Params params) {
  wait_for_previous_kernel();
  const DenseMask& mask = params.mask;
  const int index = (static_cast<int>(blockIdx.x) * kWarps) + warp_index();
  if (index >= params.shape.blocks()) return;
  auto* const entries = static_cast<bool*>(const_cast<void*>(mask.entries));
  Corner corner = corner_of(params.shape, index);
  for (int warp = 0; warp < 4; ++warp, corner.query += 16) {
    const KeepWord word = mask.word<Down::kQueries>(mask.blocks[index], corner);
    const Place place = Place::of<Down::kQueries>(corner);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const Corner score{corner.batch, corner.head, place.row(i), place.column(i)};
      if (score.query < mask.q_len && score.key < mask.kv_len) {
        *mask.strides.at(entries, score) = word.keeps(i);
      }
    }
  }
}

Grid grid_of(std::int64_t warps) {
  return {.blocks = static_cast<int>(ceil_div(warps, kWarps)), .threads = 32 * kWarps};
}

Grid grid_of_blocks(const MaskShape& shape) {
  return grid_of(shape.blocks() * warps_per_block(shape));
}

void launch_with_summary(void (*kernel)(Params), const TensorView& mask, const MaskSummary& summary,
                         cudaStream_t stream) {
  const auto size = [&](int dim) { return static_cast<int>(mask.sizes.at(dim)); };
  const MaskShape shape{size(0), size(1), size(2), size(3), /*additive=*/false};
  if (shape.blocks() == 0) return;
  DenseMask dense = DenseMask::of(summary, shape, shape.queries, shape.keys);
  dense.entries = mask.data;
  dense.strides = ScoreStrides::of(mask);
  launch(kernel, grid_of_blocks(shape), stream, Params{dense, shape, nullptr, false});
}

}  // namespace

void launch_mask_summary(const Launch& job, const MaskPlan& plan) {
  if (!job.request.mask || plan.blocks.bytes == 0) return;
  const Params params{.mask = DenseMask::of(job, plan),
                      .shape = *job.request.mask,
                      .anchors = job.at<BlockAnchors>(plan.anchors),
                      .has_window = job.request.shape.causal || !job.request.window.is_unbounded()};
  const auto summarise = [&]<class Entry>() {
    launch(attention_mask_blocks_kernel<Entry>, grid_of_blocks(params.shape), job.stream, params);
  };
  if (params.shape.additive) {
    with_any_float_type(params.mask.dtype, summarise);
    launch(attention_mask_anchors_kernel, grid_of(params.shape.block_rows()), job.stream, params);
  } else {
    summarise.operator()<std::uint8_t>();
  }
}

void launch_mask_summary(const TensorView& mask, const MaskSummary& summary, cudaStream_t stream) {
  launch_with_summary(attention_mask_blocks_kernel<std::uint8_t>, mask, summary, stream);
}

void launch_slot_summary(const TensorView& visible, std::int64_t first, const SlotScores* scores,
                         const MaskSummary& summary, cudaStream_t stream) {
  const MaskShape shape{static_cast<int>(visible.sizes[0]), 1, kBlockSide, kBlockSide, false};
  const auto count = [&](int dim) { return static_cast<int>(summary.blocks.at(dim)); };
  const MaskShape whole{count(0), count(1), count(2) * kBlockSide, count(3) * kBlockSide, false};
  DenseMask dense = DenseMask::of(summary, whole, kBlockSide, kBlockSide);
  dense.entries = visible.data;
  dense.strides = ScoreStrides::of(visible);
  dense.words_by_query += first * kWarpgroupThreads;
  dense.words_by_key += first * kWarpgroupThreads;
  launch(attention_mask_blocks_kernel<std::uint8_t>, grid_of_blocks(shape), stream,
         Params{dense, shape, nullptr, false, scores + first});
}

void launch_mask_expansion(const TensorView& mask, const MaskSummary& summary,
                           cudaStream_t stream) {
  launch_with_summary(attention_mask_expand_kernel, mask, summary, stream);
}

}  // namespace tilewave::attention
