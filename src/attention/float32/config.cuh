// What kernel.cuh's producer and consumers share: a block's parameters, shared memory and work.
#pragma once

#include <cstdint>

#include "attention/common/alibi.cuh"
#include "attention/common/dropout.cuh"
#include "attention/common/row_ranges.cuh"
#include "attention/common/rows.cuh"
#include "attention/common/softcap.cuh"
#include "attention/float32/split.cuh"
#include "attention/mask/gradient.cuh"
#include "attention/mask/tile_mask.cuh"
#include "sm90/pipe.cuh"

namespace tilewave::attention::float32 {

using namespace sm90;

constexpr int kOwnRows = Float32Plan::kOwnRows;
constexpr int kStreamedRows = Float32Plan::kStreamedRows;

enum class Result : std::uint8_t { kOut, kGradQ, kGradK, kGradV };

// `kWithExtras` compiles in spans, a soft cap and sinks: see Request::has_extras().
template <Result kWhich, int kDim, bool kWithExtras>
struct Config {
  static constexpr bool kExtras = kWithExtras;
  static constexpr Result kResult = kWhich;
  static constexpr int kHeadDim = kDim;
  static constexpr bool kOwnsQueries = kResult == Result::kOut || kResult == Result::kGradQ;
  static constexpr Down kDown = kOwnsQueries ? Down::kQueries : Down::kKeys;
  static constexpr bool kNeedsDp = kResult == Result::kGradQ || kResult == Result::kGradK;
  static constexpr int kStages = kHeadDim == 128 && kNeedsDp ? 3 : 4;
  // A step's StreamedFloats are in use until its second tile is released, two stages to a step.
  static constexpr int kFloatSets = kStages == 3 ? 2 : 4;
};

// A map for each half, so that TMA pads each with zeros up to the kernel's head dim.
template <bool kExtras>
struct SplitMaps {
  MapFor<kExtras> high, low;
};

template <bool kExtras>
struct Side {
  SplitMaps<kExtras> first, second;
  RowFloats first_units, second_units;
};

// What the passes of a call have in common.
struct Common {
  float* lse;
  const float* saved_lse;
  RowFloats delta, largest, inverse_sum;
  DenseMask mask;
  MaskGradient mask_gradient;
  DropoutParams dropout;
  Shape shape;
  float scale;
  float logit_scale;
  Softcap softcap;
  const float* sinks;
  AlibiBias alibi;
  float* sink_terms;  // Null, or for each row, its sink's weight times delta.
};

template <class C>
struct Params : Common {
  Side<C::kExtras> own, streamed;
  Rows<float> result;
  Schedule schedule;
  Sequences sequences;
};

struct alignas(16) Step {
  int head;  // Of the streamed rows.
  int row;
  TileBlocks blocks;
  int is_cut;  // As in Tiles.
};

// The RowFloats of a step's streamed rows. A read from global memory would stall the consumers,
// since ptxas moves it down to its first use.
struct alignas(16) StreamedFloats {
  using Values = float[kStreamedRows];
  Values first_units, second_units, delta, largest, inverse_sum;
};

template <class C>
struct Shared {
  SharedTile<__half, kOwnRows, 2 * C::kHeadDim> own[C::kNeedsDp ? 2 : 1];
  SharedTile<__half, kStreamedRows, 2 * C::kHeadDim> ring[C::kStages];
  Step step[C::kStages];                 // Comes with the earlier of its two tiles.
  StreamedFloats floats[C::kFloatSets];  // As do these.
  Barrier own_filled[2];
  Pipe<C::kStages> pipe;
};

// What a block takes.
template <class C>
struct Item {
  Assignment<SpanIf<C::kExtras>> work;

  __device__ __forceinline__ explicit Item(const Params<C>& params)
      : work(params.sequences.template assignment<C::kExtras>(params.schedule, blockIdx.x)) {}

  __device__ __forceinline__ auto own() const {
    return C::kOwnsQueries ? work.span.q : work.span.k;
  }
  __device__ __forceinline__ auto streamed() const {
    return C::kOwnsQueries ? work.span.k : work.span.q;
  }

  __device__ __forceinline__ int streamed_end(const Params<C>& params) const {
    return end_of(streamed(), C::kOwnsQueries ? params.shape.kv_len : params.shape.q_len);
  }

  // Of the groups of 16 rows in the streamed tile at `row`, the last that has any of the sequence.
  __device__ __forceinline__ int last_group(const Params<C>& params, int row) const {
    return smaller((streamed_end(params) - 1 - row) >> 4, (kStreamedRows / 16) - 1);
  }

  __device__ __forceinline__ TileOrigin origin(const Params<C>& params, int offset = 0) const {
    const int tile = C::kOwnsQueries ? work.tiles - 1 - work.rank : work.rank;
    return {work.head / params.result.heads, work.head % params.result.heads,
            own().begin + (tile * kOwnRows) + offset};
  }
};

// The first score of a step.
template <class C>
__device__ __forceinline__ Corner corner_of(TileOrigin own, TileOrigin streamed) {
  return C::kOwnsQueries ? Corner{own.batch, own.head, own.row, streamed.row}
                         : Corner{own.batch, streamed.head, streamed.row, own.row};
}

// The streamed tiles that might matter to a block.
template <class C>
struct Candidates {
  const Params<C>& params;
  TileOrigin own;
  int first_row;
  Tiles tiles;

  __device__ __forceinline__ Candidates(const Params<C>& params, const Item<C>& item)
      : params(params), own(item.origin(params)), first_row(item.streamed().begin) {
    const auto& seen = visible_range(params.shape, item.work.span);
    tiles = C::kOwnsQueries ? key_tiles_of(seen, own.row, kOwnRows, kStreamedRows)
                            : query_tiles_of(seen, own.row, kOwnRows, kStreamedRows);
  }

  __device__ __forceinline__ int count() const {
    return tiles.size() * (C::kOwnsQueries ? 1 : params.shape.group());
  }

  __device__ __forceinline__ Step operator[](int candidate) const {
    const int group = params.shape.group();
    const int tile = tiles.begin + (C::kOwnsQueries ? candidate : candidate % tiles.size());
    return {C::kOwnsQueries ? own.head / group : (own.head * group) + (candidate / tiles.size()),
            first_row + (tile * kStreamedRows),
            {},
            tiles.is_cut(tile)};
  }

  __device__ __forceinline__ TileBlocks operator()(int candidate) const {
    constexpr int kQueries = C::kOwnsQueries ? kOwnRows : kStreamedRows;
    const Step step = (*this)[candidate];
    return params.mask.template blocks_at<kQueries, kOwnRows + kStreamedRows - kQueries>(
        corner_of<C>(own, {own.batch, step.head, step.row}));
  }
};

}  // namespace tilewave::attention::float32
