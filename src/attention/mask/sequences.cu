// From the ids of a row's sequences to the summary of the mask that keeps them apart. A warpgroup
// takes a run of blocks in one row of blocks, and each of its threads writes its own KeepWords.
#include <cstdint>

#include "attention/mask/dense_mask.cuh"
#include "attention/plan/sequence_blocks.h"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

static_assert(SequenceBlocks::kSlotsPerRow == kSlotsPerRowOfSequences);

struct Params {
  DenseMask mask;
  const std::int64_t* ids;
  int side;  // In blocks.
  int run;   // At most 32.
};

// By symmetry, the rows and the columns may be the queries and the keys, or the reverse.
__device__ __forceinline__ std::uint32_t word_of(const SequenceBlocks& sequences, int row_block,
                                                 int column_block) {
  const Place place = Place::of<Down::kQueries>(
      {0, 0, (row_block * kBlockSide) + (16 * warp_index()), column_block * kBlockSide});
  std::uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    bits |= sequences.id(place.row(i)) == sequences.id(place.column(i)) ? KeepWord::bit(i) : 0;
  }
  return bits;
}

__global__ void __launch_bounds__(kWarpgroupThreads)
    attention_mask_sequences_kernel(Params params) {
  wait_for_previous_kernel();
  const DenseMask& mask = params.mask;
  const int side = params.side, runs = ceil_div(side, params.run);
  const int block_row = static_cast<int>(blockIdx.x) / runs;
  const int first = static_cast<int>(blockIdx.x) % runs * params.run;
  const int batch = block_row / side, query_block = block_row % side;
  const SequenceBlocks sequences{params.ids + (std::int64_t{batch} * mask.q_len), mask.q_len};

  const int key_block = first + lane_index();
  const bool has_block = lane_index() < params.run && key_block < side;
  auto [block, slot] = sequences.at(query_block, smaller(key_block, side - 1));
  slot += batch * side * SequenceBlocks::kSlotsPerRow;
  if (warp_index() == 0 && has_block) {
    mask.blocks[(block_row * side) + key_block] = block;
    mask.slots[(block_row * side) + key_block] = slot;
  }
  std::uint32_t partial = __ballot_sync(kAllLanes, has_block && block == Block::kBits);
  for (; partial != 0; partial &= partial - 1) {
    const int lane = __ffs(static_cast<int>(partial)) - 1;
    const std::int64_t index =
        (std::int64_t{__shfl_sync(kAllLanes, slot, lane)} * kWarpgroupThreads) + threadIdx.x;
    mask.words_by_query[index] = word_of(sequences, query_block, first + lane);
    mask.words_by_key[index] = word_of(sequences, first + lane, query_block);
  }
}

}  // namespace

void launch_sequence_summary(const std::int64_t* ids, int batch, int length,
                             const MaskSummary& summary, cudaStream_t stream) {
  const MaskShape shape{batch, 1, length, length, /*additive=*/false};
  const int side = shape.key_blocks();
  // A run's blocks are written one by one, so it is short unless that makes for very many runs.
  const int run = smaller(ceil_div(side, 32), 32);
  launch(attention_mask_sequences_kernel,
         {.blocks = batch * side * ceil_div(side, run), .threads = kWarpgroupThreads}, stream,
         Params{.mask = DenseMask::of(summary, shape, length, length),
                .ids = ids,
                .side = side,
                .run = run});
}

}  // namespace tilewave::attention
