// What route() leaves in device memory, and the order in which a grouped GEMM takes its tiles.
//
// A block is 64 rows of one expert, and a row tile up to two blocks.
#pragma once

#include <cstdint>

#include "runtime/integers.h"
#include "tilewave/experts.h"

namespace tilewave::experts {

inline constexpr int kBlockRows = 64;
inline constexpr int kRouteWarps = 32;  // Each takes a range of the choices.
inline constexpr int kNone = -1;        // The choice of a padding row, or the row of a choice.

// The rows of one expert, with their padding.
struct alignas(16) Group {
  int expert;
  int first_row;
  int rows;
  int first_tile;  // Row tiles are counted across the experts.

  TILEWAVE_HOST_DEVICE constexpr int tiles() const { return ceil_div(rows, kGemmTileRows); }
};

// The group after `before`, for an expert with so many choices.
TILEWAVE_HOST_DEVICE constexpr Group next_group(const Group& before, int choices) {
  return {.expert = before.expert + 1,
          .first_row = before.first_row + before.rows,
          .rows = ceil_div(choices, kBlockRows) * kBlockRows,
          .first_tile = before.first_tile + before.tiles()};
}

struct Tables {
  int choices;
  int top_k;
  int experts;
  int rows;  // The most that there can be.

  int* counts;    // Of each expert's choices.
  Group* groups;  // For each expert. One more has no rows, and so gives the totals.
  Group* group_of_tile;
  int* expert_of_block;
  int* choice_of_row;
  int* row_of_choice;
  int* warp_counts;  // As `counts`, in the range of each of the expert's warps.
  std::int64_t words;

  // For checked sizes. `routing.tables` may be null.
  static Tables of(const Routing& routing) {
    const auto choices = static_cast<int>(routing.tokens * routing.top_k);
    const auto experts = static_cast<int>(routing.experts);
    // Each expert that has a choice may start a block with it.
    const int blocks = smaller(experts, choices) + (larger(choices - experts, 0) / kBlockRows);
    std::int64_t words = 0;
    const auto take = [&](std::int64_t count) {
      words += count;
      return routing.tables == nullptr ? nullptr : routing.tables + (words - count);
    };
    constexpr std::int64_t kGroupWords = sizeof(Group) / sizeof(int);
    return {.choices = choices,
            .top_k = static_cast<int>(routing.top_k),
            .experts = experts,
            .rows = blocks * kBlockRows,
            .counts = take(ceil_div(experts, 4) * kGroupWords),
            .groups = reinterpret_cast<Group*>(take(kGroupWords * (experts + 1))),
            .group_of_tile = reinterpret_cast<Group*>(take(kGroupWords * blocks)),
            .expert_of_block = take(blocks),
            .choice_of_row = take(std::int64_t{blocks} * kBlockRows),
            .row_of_choice = take(choices),
            .warp_counts = take(std::int64_t{experts} * kRouteWarps),
            .words = words};
  }

  TILEWAVE_HOST_DEVICE const Group& totals() const { return groups[experts]; }
};

// A cluster computes two neighbouring tiles of one row tile, and shares their rows. An expert's
// pairs have consecutive tickets. They go column by column through 16 row tiles at a time, so that
// the pairs in flight share their operands in L2.
struct PairOfRows {
  int first_row;
  int rows;
  int column_pair;

  // `group` is that of row tile `ticket / column_pairs`.
  TILEWAVE_HOST_DEVICE static constexpr PairOfRows of(int ticket, int column_pairs,
                                                      const Group& group) {
    constexpr int kHeight = 16;
    const int own = ticket - (group.first_tile * column_pairs);
    const int top = own / (kHeight * column_pairs) * kHeight;
    const int height = smaller(kHeight, group.tiles() - top), place = own - (top * column_pairs);
    const int offset = (top + (place % height)) * kGemmTileRows;
    return {group.first_row + offset, smaller(group.rows - offset, kGemmTileRows), place / height};
  }
};

}  // namespace tilewave::experts
