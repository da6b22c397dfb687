// A dense mask as kernels see it: the caller's entries, and the summary of summary.cu.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "attention/common/scores.cuh"
#include "attention/kernels.h"
#include "attention/mask/score_strides.cuh"
#include "attention/plan/mask_blocks.h"
#include "runtime/dtype.h"
#include "sm90/global_memory.cuh"

namespace tilewave::attention {

// What an entry adds to its score. Booleans are read as bytes.
template <class Entry>
__device__ __forceinline__ float term_of(Entry entry) {
  if constexpr (std::is_same_v<Entry, std::uint8_t>) {
    return entry != 0 ? 0 : -INFINITY;
  } else {
    return static_cast<float>(entry);
  }
}

template <class Entry>
__device__ __forceinline__ constexpr float lowest_of() {
  if constexpr (std::is_same_v<Entry, __half>) return -65504;
  return std::is_same_v<Entry, __nv_bfloat16> ? -0x1.FEp127F : -FLT_MAX;
}

struct DenseMask {
  const void* entries;  // Those of a boolean mask are read only to make its summary.
  ScoreStrides strides;
  DType dtype;
  bool in_pairs;  // Each two neighbouring keys' entries are an aligned 32-bit word.
  int q_len;
  int kv_len;
  BlockIndex index;
  Block* blocks;  // Null if the call has no mask. Every block is then kept.
  // For each kBits block, the KeepWord of each thread of a warpgroup. Null unless the plan has it.
  std::uint32_t* words_by_query;
  std::uint32_t* words_by_key;
  int* slots;  // Unless it is null, it says for each kBits block where its words are.

  // A caller's summary holds all the words by query, then all those by key, then the slots if it
  // has any, and then the classes.
  static DenseMask of(const MaskSummary& summary, const MaskShape& shape, int q_len, int kv_len) {
    static_assert(MaskSummary::kBlockSide == kBlockSide &&
                  MaskSummary::kWordsPerBlock > 2 * sm90::kWarpgroupThreads);
    const std::int64_t words = summary.slots.value_or(shape.blocks()) * sm90::kWarpgroupThreads;
    std::uint32_t* const rest = summary.data + (2 * words);
    return {.entries = nullptr,
            .strides = {},
            .dtype = DType::kBool,
            .in_pairs = false,
            .q_len = q_len,
            .kv_len = kv_len,
            .index = BlockIndex::of(shape),
            .blocks = reinterpret_cast<Block*>(summary.slots ? rest + shape.blocks() : rest),
            .words_by_query = summary.data,
            .words_by_key = summary.data + words,
            .slots = summary.slots ? reinterpret_cast<int*>(rest) : nullptr};
  }

  static DenseMask of(const Launch& launch, const MaskPlan& plan) {
    const auto& view = launch.options.mask;
    const auto& shape = launch.request.mask;
    if (const auto& summary = launch.options.mask_summary; summary && shape) {
      return of(*summary, *shape, launch.request.shape.q_len, launch.request.shape.kv_len);
    }
    if (!view || !shape) return {};
    const auto strides = ScoreStrides::of(*view);
    const auto address_bits =
        reinterpret_cast<std::intptr_t>(view->data) | strides.batch | strides.head | strides.query;
    return {
        .entries = view->data,
        .strides = strides,
        .dtype = view->dtype,
        .in_pairs = element_bytes(view->dtype) == 2 && strides.key == 2 && address_bits % 4 == 0,
        .q_len = launch.request.shape.q_len,
        .kv_len = launch.request.shape.kv_len,
        .index = BlockIndex::of(*shape),
        .blocks = launch.at<Block>(plan.blocks),
        .words_by_query = launch.at<std::uint32_t>(plan.words_by_query),
        .words_by_key = launch.at<std::uint32_t>(plan.words_by_key),
        .slots = nullptr};
  }

  // Blocks past the last query or key count as hidden.
  template <int kQueries, int kKeys>
  __device__ __forceinline__ TileBlocks blocks_at(const Corner& tile) const {
    static_assert(kQueries % kBlockSide == 0 && kKeys % kBlockSide == 0);
    if (blocks == nullptr) return {TileBlocks::kAllKept};
    const Block* first = blocks + index(tile.batch, tile.head, tile.query, tile.key);
    TileBlocks found{};
#pragma unroll
    for (int down = 0; down < kQueries / kBlockSide; ++down) {
#pragma unroll
      for (int across = 0; across < kKeys / kBlockSide; ++across) {
        if (tile.query + (kBlockSide * down) < q_len && tile.key + (kBlockSide * across) < kv_len) {
          found.set(down, across, first[(down * index.query_step) + (across * index.key_step)]);
        }
      }
    }
    return found;
  }

  // The scores that a block hides, from the corner's column to the block's end.
  template <Down kDown>
  __device__ __forceinline__ KeepWord word(Block block, const Corner& corner) const {
    if (block != Block::kBits) return {block == Block::kHidden ? 0 : ~0U};
    const std::uint32_t* words = kDown == Down::kQueries ? words_by_query : words_by_key;
    const std::int64_t first = slot_of(index(corner.batch, corner.head, corner.query, corner.key));
    const int thread = (2 * (corner.row<kDown>() & 48)) + sm90::lane_index();
    return {__ldcg(words + (first * sm90::kWarpgroupThreads) + thread) >>
            ((corner.column<kDown>() & 48) / 4)};
  }

  // Calls `visit(index, term)` for a thread's registers in `kColumns` columns. Places past the last
  // query or key repeat it.
  template <Down kDown, class Entry, int kColumns, class Visit>
  __device__ __forceinline__ void read(int batch, int head, const Place& place, Visit visit) const {
    constexpr bool kByQuery = kDown == Down::kQueries;
    const auto row = [&](int half) {
      const int index = smaller(place.rows[half], (kByQuery ? q_len : kv_len) - 1);
      const Corner start{batch, head, kByQuery ? index : 0, kByQuery ? 0 : index};
      return sm90::opaque(strides.at(static_cast<const Entry*>(entries), start));
    };
    const Entry* rows[2] = {row(0), row(1)};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const int column = smaller(place.column(i), (kByQuery ? kv_len : q_len) - 1);
      visit(i, term_of(__ldca(ScoreStrides::step(rows[sm90::fragment_half(i)], column,
                                                 kByQuery ? strides.key : strides.query))));
    }
  }

  // Asks for the cache lines of a warp's 16 queries, if their keys are neighbours in memory.
  template <int kKeys>
  __device__ __forceinline__ void prefetch(const Corner& corner) const {
    const int query = smaller(corner.query + (sm90::lane_index() % 16), q_len - 1);
    const int key = smaller(corner.key + (sm90::lane_index() / 16 * (kKeys / 2)), kv_len - 1);
    sm90::prefetch_line(strides.at(entries, {corner.batch, corner.head, query, key}));
  }

  // Whether read_pairs() can read these scores' entries.
  template <Down kDown, int kColumns>
  __device__ __forceinline__ bool has_pairs(const Corner& corner) const {
    return in_pairs && corner.key + (kDown == Down::kQueries ? kColumns : 16) <= kv_len;
  }

  // With keys down, each 8x8 block comes with queries down, and has yet to be transposed.
  template <Down kDown, class T, int kColumns>
  __device__ __forceinline__ void read_pairs(sm90::PackedTile<T, kColumns>& tile,
                                             const Corner& corner) const {
    constexpr bool kByQuery = kDown == Down::kQueries;
    const Place place = Place::of<Down::kQueries>(corner);
    const auto* first =
        sm90::opaque(strides.at(static_cast<const std::uint32_t*>(entries),
                                {corner.batch, corner.head, 0, place.first_column}));
#pragma unroll
    for (int r = 0; r < tile.kSize; ++r) {
      const int query = smaller(place.rows[0] + (8 * (kByQuery ? r % 2 : r / 2)), q_len - 1);
      tile.pairs[r] = __ldca(ScoreStrides::step(first, query, strides.query) +
                             (4 * (kByQuery ? r / 2 : r % 2)));
    }
  }

  // Adds a kValues block to scaled scores, from the tile's `first_column` on. `T` is q's type. It
  // reads the entries in lots of `kLot` columns.
  template <Down kDown, class T, int kLot, int kColumns>
  __device__ __forceinline__ void add(sm90::Accumulator<kColumns>& tile, const Corner& corner,
                                      int first_column = 0) const {
    // Unrolled, the loads and their addresses would take more registers than some kernels have.
    constexpr int kLots = smaller(kColumns, kBlockSide) / kLot;
    Place place = Place::of<kDown>(corner);
#pragma unroll 1
    for (int lot = 0; lot < kLots; ++lot, place.first_column += kLot) {
      float terms[kLot / 2];
      const auto keep = [&](int i, float term) { terms[i] = term; };
      if (std::is_same_v<T, float> || dtype == DType::kFloat32) {
        read<kDown, float, kLot>(corner.batch, corner.head, place, keep);
      } else {
        read<kDown, T, kLot>(corner.batch, corner.head, place, keep);
      }
#pragma unroll
      for (int i = 0; i < kLots * kLot / 2; ++i) {
        float& score = tile[(first_column / 2) + i];
        if (i / (kLot / 2) == lot) score = __fadd_rn(score, terms[i % (kLot / 2)]);
      }
    }
  }

  // Applies a block of any class to scaled scores, for rows that may be any of the block's queries.
  template <class T, int kColumns>
  __device__ __forceinline__ void apply_to_rows(sm90::Accumulator<kColumns>& tile, Block block,
                                                int batch, int head, const Place& place) const {
    const auto apply = [&](int i, float term) {
      tile[i] = block != Block::kValues && term != 0 ? -INFINITY : __fadd_rn(tile[i], term);
    };
    if (dtype == DType::kBool) {
      word_of_rows(block, batch, head, place).hide_others(tile, -INFINITY);
    } else if (dtype == DType::kFloat32) {
      read<Down::kQueries, float, kColumns>(batch, head, place, apply);
    } else {
      read<Down::kQueries, T, kColumns>(batch, head, place, apply);
    }
  }

 private:
  __device__ __forceinline__ int slot_of(int block) const {
    return slots != nullptr ? __ldcg(slots + block) : block;
  }

  // As word(), but each of the thread's two rows comes from the word of the thread that holds it.
  __device__ __forceinline__ KeepWord word_of_rows(Block block, int batch, int head,
                                                   const Place& place) const {
    if (block != Block::kBits) return {block == Block::kHidden ? 0 : ~0U};
    constexpr std::uint32_t kUpperRow = 0x5555'5555;
    const std::int64_t first = slot_of(index(batch, head, place.rows[0], place.first_column));
    std::uint32_t bits = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = place.rows[half];
      const int thread = (2 * (row & 48)) + (4 * (row & 7)) + (place.first_column % 8 / 2);
      const std::uint32_t word =
          __ldcg(words_by_query + (first * sm90::kWarpgroupThreads) + thread);
      bits |= ((word >> ((row >> 3) & 1)) & kUpperRow) << half;
    }
    return {bits >> ((place.first_column & 48) / 4)};
  }
};

}  // namespace tilewave::attention
