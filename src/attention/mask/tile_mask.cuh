// A dense mask's effect on one warp's scores, in one step of a kernel.
#pragma once

#include "attention/common/scores.cuh"
#include "attention/mask/dense_mask.cuh"

namespace tilewave::attention {

// `T` is q's type.
template <class T, Down kDown, int kColumns, bool kMayHide = true>
class TileMask {
  static constexpr int kBlocks = kMayHide ? ceil_div(kColumns, kBlockSide) : 0;
  static constexpr int kBlockColumns = smaller(kColumns, kBlockSide);
  static_assert(kDown == Down::kQueries || kBlocks <= 1);

 public:
  // The warp's scores start in block (`query_block`, `key_block`) of `tile`. This starts the loads
  // of bits and entries, so it comes before the wait for the scores.
  __device__ __forceinline__ TileMask(const DenseMask& mask, TileBlocks tile, int query_block,
                                      int key_block, const Corner& corner)
      : mask_(mask), corner_(corner) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      blocks_[b] = tile.at(query_block, key_block + b);
      is_lowest_[b] = tile.is_lowest(query_block, key_block + b);
      words_[b] = mask.word<kDown>(blocks_[b], corner_of(b));
    }
    if (kDown == Down::kQueries && has_values() && !is_lowest_[0] && !tile.is_in_shared_memory()) {
      mask.prefetch<kColumns>(corner);
    }
  }

  __device__ __forceinline__ bool has_effect() const {
    bool found = false;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) found |= blocks_[b] != Block::kKept;
    return found;
  }

  __device__ __forceinline__ bool has_values() const {
    bool found = false;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) found |= blocks_[b] == Block::kValues;
    return found;
  }

  // To scores that have been scaled. Fewer columns to a lot take fewer registers.
  template <int kLot = 32>
  __device__ __forceinline__ void add_values(sm90::Accumulator<kColumns>& scores) const {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (is_lowest_[b]) {
        const float lowest = mask_.dtype == DType::kFloat32 ? lowest_of<float>() : lowest_of<T>();
#pragma unroll
        for (int i = b * kBlockSide / 2; i < (b * kBlockSide + kBlockColumns) / 2; ++i) {
          scores[i] = __fadd_rn(scores[i], lowest);
        }
      } else if (has_pairs(b)) {
        add_pairs(scores, b);
      } else if (blocks_[b] == Block::kValues) {
        mask_.add<kDown, T, kLot>(scores, corner_of(b), b * kBlockSide);
      }
    }
  }

  __device__ __forceinline__ void hide(sm90::Accumulator<kColumns>& scores,
                                       float replacement) const {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (blocks_[b] == Block::kHidden || blocks_[b] == Block::kBits) {
        words_[b].hide_others(scores, replacement, b * kBlockSide);
      }
    }
  }

 private:
  __device__ __forceinline__ Corner corner_of(int block) const {
    return corner_.moved_by_keys(block * kBlockSide);
  }

  __device__ __forceinline__ bool has_pairs(int block) const {
    return sizeof(T) == 2 && blocks_[block] == Block::kValues && !is_lowest_[block] &&
           mask_.has_pairs<kDown, kBlockColumns>(corner_of(block));
  }

  __device__ __forceinline__ void add_pairs(sm90::Accumulator<kColumns>& scores, int block) const {
    sm90::PackedTile<T, kBlockColumns> entries;
    mask_.read_pairs<kDown>(entries, corner_of(block));
#pragma unroll
    for (int r = 0; r < kBlockColumns / 4; ++r) {
      const std::uint32_t pair = entries.pairs[r];
      const float2 terms =
          sm90::unpack_pair<T>(kDown == Down::kKeys ? sm90::transpose_block(pair) : pair);
      const int index = (block * kBlockSide / 2) + (2 * r);
      scores[index] = __fadd_rn(scores[index], terms.x);
      scores[index + 1] = __fadd_rn(scores[index + 1], terms.y);
    }
  }

  const DenseMask& mask_;
  Corner corner_;
  Block blocks_[larger(kBlocks, 1)] = {};
  bool is_lowest_[larger(kBlocks, 1)] = {};
  KeepWord words_[larger(kBlocks, 1)] = {};
};

}  // namespace tilewave::attention
