// Counts the pairs that a mask's summary and a window let through. A warpgroup takes a run of
// blocks in one row of blocks, and each of its threads counts the bits of its own KeepWords.
#include <cstdint>

#include "attention/mask/dense_mask.cuh"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

constexpr int kRunBlocks = 16;

struct Params {
  DenseMask mask;
  Span span;
  int heads;
  int query_blocks;
  int runs;  // In a row of blocks.
  unsigned long long* count;
};

__device__ __forceinline__ int pairs_in(const Span& span, KeepWord word, const Corner& corner) {
  const int last_query = corner.query + 15;
  if (last_query < span.q.end && span.first_key(last_query) <= corner.key &&
      corner.key + kBlockSide <= span.key_limit(corner.query)) {
    return __popc(word.bits);
  }
  const Place place = Place::of<Down::kQueries>(corner);
  int pairs = 0;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int query = place.row(i), key = place.column(i);
    const bool is_in_window =
        query < span.q.end && key >= span.first_key(query) && key < span.key_limit(query);
    pairs += is_in_window && word.keeps(i) ? 1 : 0;
  }
  return pairs;
}

__global__ void __launch_bounds__(kWarpgroupThreads) attention_mask_count_kernel(Params params) {
  wait_for_previous_kernel();
  const DenseMask& mask = params.mask;
  const int run = static_cast<int>(blockIdx.x), block_row = run / params.runs;
  const int head = block_row / params.query_blocks;
  Corner corner{.batch = head / params.heads,
                .head = head % params.heads,
                .query = (block_row % params.query_blocks * kBlockSide) + (16 * warp_index()),
                .key = run % params.runs * kRunBlocks * kBlockSide};
  const int end = smaller(corner.key + (kRunBlocks * kBlockSide), mask.kv_len);
  int pairs = 0;
  for (; corner.key < end; corner.key += kBlockSide) {
    const Block block =
        mask.blocks[mask.index(corner.batch, corner.head, corner.query, corner.key)];
    if (block == Block::kHidden) continue;
    pairs += pairs_in(params.span, mask.word<Down::kQueries>(block, corner), corner);
  }
  const auto of_warp = static_cast<unsigned long long>(__reduce_add_sync(kAllLanes, pairs));
  if (lane_index() == 0 && of_warp != 0) atomicAdd(params.count, of_warp);
}

}  // namespace

void launch_pair_count(const MaskSummary& summary, const MaskShape& shape, const Span& span,
                       std::int64_t* count, cudaStream_t stream) {
  const int query_blocks = ceil_div(span.q.end, kBlockSide);
  const int runs = ceil_div(span.k.end, kRunBlocks * kBlockSide);
  launch(attention_mask_count_kernel,
         {.blocks = shape.batch * shape.heads * query_blocks * runs, .threads = kWarpgroupThreads},
         stream,
         Params{.mask = DenseMask::of(summary, shape, span.q.end, span.k.end),
                .span = span,
                .heads = shape.heads,
                .query_blocks = query_blocks,
                .runs = runs,
                .count = reinterpret_cast<unsigned long long*>(count)});
}

}  // namespace tilewave::attention
