// Keeps loads, stores and sums within one sequence. Each function has a form that does nothing, for
// kernels without spans.
#pragma once

#include <type_traits>

#include "attention/common/rows.cuh"
#include "attention/common/sums.cuh"
#include "attention/kernels.h"
#include "attention/plan/packing.h"
#include "attention/plan/span.h"
#include "sm90/global_memory.cuh"

namespace tilewave::attention {

template <bool kSpans>
using MapFor = std::conditional_t<kSpans, sm90::RaggedMap, sm90::TensorMap>;

template <bool kSpans>
MapFor<kSpans> map_of(const Launch& job, const TensorView& view, int tile_rows) {
  if constexpr (kSpans) {
    return sm90::make_ragged_map(view, tile_rows, job.request.is_packed());
  } else {
    return sm90::make_tensor_map(view, tile_rows);
  }
}

// A source of loads that reads as 0 past the range.
__device__ __forceinline__ sm90::RowsBefore within(const sm90::RaggedMap& map, RowRange range) {
  return {map, range.end};
}
__device__ __forceinline__ const sm90::TensorMap& within(const sm90::TensorMap& map,
                                                         NoSpan::AllRows /*range*/) {
  return map;  // NOLINT(bugprone-return-const-ref-from-parameter): a kernel's parameter.
}

// A target for store() that takes nothing past the range.
template <class T, class AnyRange>
__device__ __forceinline__ Rows<T> within(Rows<T> rows, AnyRange range) {
  rows.length = end_of(range, rows.length);
  return rows;
}

// Where a strip of 16 rows lies in a workspace.
template <class AnyRange>
__device__ __forceinline__ sm90::TileOrigin padded(sm90::TileOrigin strip, AnyRange range) {
  strip.row += range.padding;
  return strip;
}

// The same, but a strip past the range lies past the workspace, where Sums ignores it.
__device__ __forceinline__ sm90::TileOrigin in_sums(sm90::TileOrigin strip, RowRange range) {
  strip.row = sm90::uniform(strip.row < range.end ? strip.row + range.padding : Sums::kNoRow);
  return strip;
}
__device__ __forceinline__ sm90::TileOrigin in_sums(sm90::TileOrigin strip,
                                                    NoSpan::AllRows /*range*/) {
  return strip;
}

// All the strips of a view in a workspace, for kernels that give a warp to each.
struct Strips {
  const Span* spans;  // Null unless the sequences are packed.
  int segments;
  bool of_keys;
  int length;
  int heads;
  int per_head;
  int count;

  struct Strip {
    sm90::TileOrigin origin;  // In the view. It may be past the range.
    RowRange range;
  };

  static Strips of(const Launch& job, const PackingPlan& plan, const TensorView& view,
                   bool of_keys) {
    const auto [batch, heads, length, columns] = view.sizes;
    const int per_head = padded_length(static_cast<int>(length), job.request.segments) / 16;
    return {.spans = job.at<Span>(plan.spans),
            .segments = job.request.segments,
            .of_keys = of_keys,
            .length = static_cast<int>(length),
            .heads = static_cast<int>(heads),
            .per_head = per_head,
            .count = static_cast<int>(batch * heads * per_head)};
  }

  // Heads vary fastest, so neighbouring strips are neighbours in memory when tokens come first.
  __device__ __forceinline__ Strip operator[](int index) const {
    const int row = index / heads % per_head * 16;
    RowRange range{.begin = 0, .end = length, .padding = 0};
    if (spans != nullptr) {
      const auto side = [&](const Span& span) -> const RowRange& {
        return of_keys ? span.k : span.q;
      };
      range = side(span_at(spans, segments, row, [&](const Span& span) {
        return side(span).begin + side(span).padding;
      }));
    }
    return {{index / heads / per_head, index % heads, row - range.padding}, range};
  }
};

}  // namespace tilewave::attention
