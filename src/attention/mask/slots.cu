// From the lists of a block-sparse mask to the classes of its 64 x 64 blocks. A block that is
// partly visible gets a slot, in whatever order the warps arrive, and summary.cu settles its class
// later.
#undef NDEBUG
#include <cassert>

#include "attention/mask/dense_mask.cuh"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

constexpr int kWarps = 4;

struct List {
  int batch, heads, rows, capacity;
  const int* counts;
  const int* columns;

  static List of(const BlockList& list) {
    const auto size = [&](int dim) { return static_cast<int>(list.sizes.at(dim)); };
    return {size(0), size(1), size(2), size(3), list.counts, list.columns};
  }
};

// SlotScores, without std::array, which device code cannot index.
struct Scores {
  int queries[kBlockSide], keys[kBlockSide];
  int batch, head, block;
};
static_assert(sizeof(Scores) == sizeof(SlotScores));

struct Params {
  DenseMask mask;
  MaskShape shape;
  List partial, full;
  int block_queries, block_keys;
  Scores* scores;
  int count;
};

// Gives a class to all the blocks of a row that a listed block overlaps.
__device__ __forceinline__ void mark(const Params& params, const List& list, const Corner& corner,
                                     Block* row, Block block) {
  const int last_query = smaller(corner.query + kBlockSide, params.shape.queries) - 1;
  const int end = smaller((last_query / params.block_queries) + 1, list.rows);
  for (int listed = corner.query / params.block_queries; listed < end; ++listed) {
    const int head = (corner.batch % list.batch * list.heads) + (corner.head % list.heads);
    const std::int64_t index = (std::int64_t{head} * list.rows) + listed;
    const int count = smaller(list.counts[index], list.capacity);
    for (int entry = lane_index(); entry < count; entry += 32) {
      const std::int64_t first =
          std::int64_t{list.columns[(index * list.capacity) + entry]} * params.block_keys;
      if (first < 0 || first >= params.shape.keys) continue;
      const int limit = smaller(static_cast<int>(first) + params.block_keys, params.shape.keys);
      for (int at = static_cast<int>(first) / kBlockSide; at * kBlockSide < limit; ++at) {
        row[at] = block;
      }
    }
  }
  __syncwarp();
}

__device__ __forceinline__ void give_slot(const Params& params, const Corner& corner, int block,
                                          int slot) {
  Scores& scores = params.scores[slot];
  for (int at = lane_index(); at < kBlockSide; at += 32) {
    scores.queries[at] = smaller(corner.query + at, params.shape.queries - 1);
    scores.keys[at] = smaller(corner.key + at, params.shape.keys - 1);
  }
  if (lane_index() != 0) return;
  scores.batch = corner.batch;
  scores.head = corner.head;
  scores.block = block + 1;
  params.mask.slots[block] = slot;
}

// A warp takes a row of blocks.
__global__ void __launch_bounds__(32 * kWarps) attention_mask_slots_kernel(Params params) {
  wait_for_previous_kernel();
  const MaskShape& shape = params.shape;
  const int block_row = (static_cast<int>(blockIdx.x) * kWarps) + warp_index();
  if (block_row >= shape.block_rows()) return;
  const int head = block_row / shape.query_blocks(), width = shape.key_blocks();
  const Corner corner{.batch = head / shape.heads,
                      .head = head % shape.heads,
                      .query = block_row % shape.query_blocks() * kBlockSide,
                      .key = 0};
  Block* const row = params.mask.blocks + (block_row * width);
  for (int at = lane_index(); at < width; at += 32) row[at] = Block::kHidden;
  __syncwarp();
  const bool is_aligned = (params.block_queries | params.block_keys) % kBlockSide == 0;
  mark(params, params.full, corner, row, is_aligned ? Block::kKept : Block::kBits);
  mark(params, params.partial, corner, row, Block::kBits);

  int* const taken = &params.scores[params.count].block;
  for (int first = 0; first < width; first += 32) {
    const int own = first + lane_index();
    std::uint32_t partial = __ballot_sync(kAllLanes, own < width && row[own] == Block::kBits);
    if (partial == 0) continue;
    int slot = lane_index() == 0 ? atomicAdd(taken, __popc(partial)) : 0;
    slot = __shfl_sync(kAllLanes, slot, 0);
    assert(slot + __popc(partial) <= params.count && "the mask has gained partial blocks");
    for (; partial != 0; partial &= partial - 1, ++slot) {
      const int at = first + __ffs(static_cast<int>(partial)) - 1;
      give_slot(params, corner.moved_by_keys(at * kBlockSide), (block_row * width) + at, slot);
    }
  }
}

}  // namespace

void launch_slot_assignment(const BlockMask& mask, const MaskSummary& summary, SlotScores* scores,
                            std::int64_t count, cudaStream_t stream) {
  check_cuda(cudaMemsetAsync(scores, 0, (count + 1) * sizeof(SlotScores), stream),
             "cudaMemsetAsync");
  const auto size = [&](int dim) { return static_cast<int>(mask.sizes.at(dim)); };
  const MaskShape shape{size(0), size(1), size(2), size(3), /*additive=*/false};
  launch(attention_mask_slots_kernel,
         {.blocks = static_cast<int>(ceil_div(shape.block_rows(), kWarps)), .threads = 32 * kWarps},
         stream,
         Params{.mask = DenseMask::of(summary, shape, shape.queries, shape.keys),
                .shape = shape,
                .partial = List::of(mask.partial),
                .full = List::of(mask.full),
                .block_queries = static_cast<int>(mask.block_queries),
                .block_keys = static_cast<int>(mask.block_keys),
                .scores = reinterpret_cast<Scores*>(scores),
                .count = static_cast<int>(count)});
}

}  // namespace tilewave::attention
