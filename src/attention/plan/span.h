// A span is one sequence's query and key rows, and the window of keys that each query sees. Rows
// count from the start of the view. A call that is not packed has one span for the whole batch.
#pragma once

#include <type_traits>

#include "attention/plan/shape.h"
#include "runtime/integers.h"

namespace tilewave::attention {

// Keeps sums of rows and diagonals within an int.
inline constexpr int kLongestSpan = 1 << 29;
inline constexpr int kUnbounded = 2 * kLongestSpan;

// How far a query sees on either side of its diagonal.
struct WindowBounds {
  int left = kUnbounded;
  int right = kUnbounded;
  bool bottom_right = false;

  constexpr bool is_unbounded() const { return left == kUnbounded && right == kUnbounded; }
};

// A sequence's queries or its keys.
struct RowRange {
  int begin;
  int end;
  // What to add to its rows in a workspace, where each sequence starts at a multiple of 16.
  int padding;

  TILEWAVE_HOST_DEVICE constexpr int size() const { return end - begin; }
};

struct Span {
  RowRange q, k;
  int low, high;  // Query i sees the keys of `k` from i + low to i + high.

  TILEWAVE_HOST_DEVICE static constexpr Span of(RowRange q, RowRange k, WindowBounds window) {
    const int diagonal = window.bottom_right ? k.end - q.end : k.begin - q.begin;
    return {.q = q,
            .k = k,
            .low = larger(diagonal - window.left, k.begin - q.end),
            .high = smaller(diagonal + window.right, k.end - q.begin)};
  }

  // One in which no query sees a key.
  TILEWAVE_HOST_DEVICE static constexpr Span blind(RowRange q, RowRange k) {
    return {.q = q, .k = k, .low = k.end - q.begin, .high = k.end - q.begin};
  }

  // Query `row` sees the keys from the first of these up to the second.
  TILEWAVE_HOST_DEVICE constexpr int first_key(int row) const { return larger(row + low, k.begin); }
  TILEWAVE_HOST_DEVICE constexpr int key_limit(int row) const {
    return smaller(row + high + 1, k.end);
  }

  // Likewise the queries that see `key`.
  TILEWAVE_HOST_DEVICE constexpr int first_query(int key) const {
    return key < k.end ? larger(key - high, q.begin) : q.end;
  }
  TILEWAVE_HOST_DEVICE constexpr int query_limit(int key) const {
    return smaller(key - low + 1, q.end);
  }
};

// Stands for the span in kernels without kWithSpans, where the Shape holds all that is needed.
struct NoSpan {
  struct AllRows {
    static constexpr int begin = 0;    // NOLINT(readability-identifier-naming)
    static constexpr int padding = 0;  // NOLINT(readability-identifier-naming)
  };
  [[no_unique_address]] AllRows q, k;
};

template <bool kSpans>
using SpanIf = std::conditional_t<kSpans, Span, NoSpan>;

// As in shape.h, with tiles counted from the span's first key. If none is seen, the range is the
// empty one past the last key.
TILEWAVE_HOST_DEVICE constexpr Tiles key_tiles_of(const Span& span, int first_row, int rows,
                                                  int tile_keys) {
  const int last_row = smaller(first_row + rows, span.q.end) - 1;
  const int first = span.first_key(first_row) - span.k.begin;
  const int limit = span.key_limit(last_row) - span.k.begin;
  if (first >= limit) return Tiles::none_at(ceil_div(span.k.size(), tile_keys));
  return {.begin = first / tile_keys,
          .end = ceil_div(limit, tile_keys),
          .first_uncut = ceil_div(span.first_key(last_row) - span.k.begin, tile_keys),
          .uncut_limit = larger(span.key_limit(first_row) - span.k.begin, 0) / tile_keys};
}

// Likewise, from the span's first query.
TILEWAVE_HOST_DEVICE constexpr Tiles query_tiles_of(const Span& span, int first_key, int keys,
                                                    int tile_queries) {
  const int last_key = smaller(first_key + keys, span.k.end) - 1;
  const int first = span.first_query(first_key) - span.q.begin;
  const int limit = span.query_limit(last_key) - span.q.begin;
  if (first >= limit) return Tiles::none_at(ceil_div(span.q.size(), tile_queries));
  const int end = ceil_div(limit, tile_queries);
  const int shared_limit = larger(span.query_limit(first_key) - span.q.begin, 0);
  return {
      .begin = first / tile_queries,
      .end = end,
      .first_uncut = ceil_div(span.first_query(first_key + keys - 1) - span.q.begin, tile_queries),
      .uncut_limit = shared_limit == span.q.size() ? end : shared_limit / tile_queries};
}

// Whichever of the two defines each query's visible range of keys. Neither is ever a temporary.
// NOLINTBEGIN(bugprone-return-const-ref-from-parameter)
TILEWAVE_HOST_DEVICE constexpr const Span& visible_range(const Shape& /*shape*/, const Span& span) {
  return span;
}
TILEWAVE_HOST_DEVICE constexpr const Shape& visible_range(const Shape& shape, NoSpan /*span*/) {
  return shape;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

// Where a range ends, in a view of `length` rows.
TILEWAVE_HOST_DEVICE constexpr int end_of(const RowRange& range, int /*length*/) {
  return range.end;
}
TILEWAVE_HOST_DEVICE constexpr int end_of(NoSpan::AllRows /*range*/, int length) { return length; }

}  // namespace tilewave::attention
