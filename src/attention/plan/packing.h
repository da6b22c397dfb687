// How packed sequences become work items. Their lengths are only on the device, so the host plans
// for the most tiles that there can be, and common/packing.cu fills in the tables.
//
// A call's tokens fall into segments: those before the first sequence, each sequence, and those
// after the last. In the outer two no query sees a key, so the kernels write their zeros as usual.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/plan/schedule.h"
#include "attention/plan/span.h"
#include "attention/plan/workspace.h"
#include "runtime/integers.h"

namespace tilewave::attention {

// The rows of one head in a workspace, where each segment starts at a multiple of 16.
TILEWAVE_HOST_DEVICE constexpr int padded_length(int length, int segments) {
  return 16 * (ceil_div(length, 16) + larger(segments - 1, 0));
}

struct Segment {
  Span span;
  // Unless it is 0, it replaces the sinks: minus infinity outside the sequences, and NaN if the
  // lengths are malformed.
  float fixed_sink;
};

struct Lengths {
  const std::int32_t* q_starts;
  const std::int32_t* kv_starts;
  int segments;
  int q_len;
  int kv_len;
  WindowBounds window;

  // For each of the `segments` - 1 entries.
  TILEWAVE_HOST_DEVICE bool is_malformed(int entry) const {
    const auto is_bad = [&](const std::int32_t* starts, int length) {
      return starts[entry] < (entry > 0 ? starts[entry - 1] : 0) || starts[entry] > length;
    };
    return is_bad(q_starts, q_len) || is_bad(kv_starts, kv_len);
  }

  // If any entry is malformed, the last segment takes every token.
  TILEWAVE_HOST_DEVICE Segment segment(int index, bool malformed) const {
    const auto range = [&](const std::int32_t* starts, int length) {
      const auto edge = [&](int before) {
        if (before == segments) return length;
        return before == 0 || malformed ? 0 : starts[before - 1];
      };
      const int begin = edge(index);
      return RowRange{
          .begin = begin, .end = edge(index + 1), .padding = (16 * index) - (begin % 16)};
    };
    const RowRange q = range(q_starts, q_len);
    const RowRange k = range(kv_starts, kv_len);
    if (index > 0 && index < segments - 1) return {.span = Span::of(q, k, window), .fixed_sink = 0};
    return {.span = Span::blind(q, k), .fixed_sink = malformed ? NAN : -INFINITY};
  }
};

// The last of `count` spans whose `start(span)` is at most `place`.
template <class Start>
TILEWAVE_HOST_DEVICE const Span& span_at(const Span* spans, int count, int place, Start start) {
  while (count > 1) {
    const int half = count / 2;
    if (start(spans[half]) <= place) spans += half;
    count -= half;
  }
  return *spans;
}

// An entry of the table that maps tickets to tiles. Each tile of each segment has a slot, and each
// slot stands for one ticket per head. A segment's slots are consecutive and identical, and its
// tickets are ordered by a Schedule of its own.
struct alignas(16) Slot {
  Segment segment;
  int first_slot;
  int tiles;  // 0 in the slots after the last segment's.
  int cohort;
};

// How one kernel divides the segments.
struct Tiling {
  bool by_key;  // Its tiles are of keys, and it streams the queries.
  int tile_rows;
  int slots;  // The most that there can be. 0 if no kernel needs this tiling.
  int heads;
  // `sharing` heads stream the same rows. A cohort takes such sets until they stream `cohort_rows`.
  int sharing;
  int cohort_rows;
  int least_cohort;

  static constexpr int most_slots(int length, int segments, int tile_rows) {
    return (length / tile_rows) + smaller(segments, length);
  }

  TILEWAVE_HOST_DEVICE constexpr int tiles(const Span& span) const {
    return ceil_div((by_key ? span.k : span.q).size(), tile_rows);
  }

  // The rows that a segment's items stream between them.
  TILEWAVE_HOST_DEVICE constexpr int streamed(const Span& span) const {
    return (by_key ? span.q : span.k).size();
  }

  TILEWAVE_HOST_DEVICE constexpr Slot slot(const Segment& segment, int first_slot) const {
    const int runs = smaller(cohort_rows / larger(streamed(segment.span), 1), heads / sharing);
    return {.segment = segment,
            .first_slot = first_slot,
            .tiles = tiles(segment.span),
            .cohort = smaller(larger(larger(runs, 1) * sharing, least_cohort), heads)};
  }
};

// What a ticket stands for.
template <class SpanOrNone>
struct Assignment {
  int head;  // As in Schedule.
  int rank;
  int tiles;  // To this head of this span. 0 if the ticket is past the work.
  float fixed_sink;
  SpanOrNone span;

  TILEWAVE_HOST_DEVICE float sink(float of_head) const {
    return fixed_sink == 0 ? of_head : fixed_sink;
  }
};

// A kernel's view of a call's sequences.
struct Sequences {
  Span whole;         // Unless they are packed.
  const Slot* slots;  // Null unless they are.

  // With packed sequences, `schedule.tiles` is the number of slots.
  template <bool kSpans>
  TILEWAVE_HOST_DEVICE Assignment<SpanIf<kSpans>> assignment(const Schedule& schedule,
                                                             unsigned ticket) const {
    if (ticket >= static_cast<unsigned>(schedule.items())) return {};
    if constexpr (kSpans) {
      Slot slot{.segment = {whole, 0},
                .first_slot = 0,
                .tiles = schedule.tiles,
                .cohort = schedule.cohort};
      if (slots != nullptr) slot = slots[ticket / schedule.heads];
      if (slot.tiles == 0) return {};
      const Schedule own{.heads = schedule.heads,
                         .tiles = slot.tiles,
                         .cohort = slot.cohort,
                         .last_cohort = schedule.last_cohort};
      const auto [head, rank] = own.item(ticket - (slot.first_slot * schedule.heads));
      return {head, rank, slot.tiles, slot.segment.fixed_sink, slot.segment.span};
    } else {
      const auto [head, rank] = schedule.item(ticket);
      return {head, rank, schedule.tiles, 0, {}};
    }
  }
};

// The part of a plan that serves packed sequences.
struct PackingPlan {
  struct Table {
    Tiling tiling;
    Region slots;
  };

  Region spans;  // One for each segment.
  Table by_query, by_key;
};

}  // namespace tilewave::attention
