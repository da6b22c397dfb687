// How the pairs of a GEMM's last wave are split along k, where that wave would leave SMs idle.
//
// A part is a pair's sum over a range of k-steps, and has a ticket of its own. The whole pairs come
// first, then every split pair's first part, and so on. So the clusters that run at one time are
// at the same k, and share their operands in L2. The last part may be shorter than the others: a
// cluster that gets such a part goes on to draw more of them.
#pragma once

#include <cstddef>

#include "runtime/integers.h"

namespace tilewave {

struct KSplit {
  static constexpr int kMostPairs = 64;

  int steps;        // Of a whole pair.
  int whole_pairs;  // Those that are not split.
  int pairs = 0;    // Those that are.
  int parts = 1;
  int part_steps = 0;  // Of each part but the last, which takes the rest.

  struct Part {
    int pair;  // Its place in the TileOrder.
    int first_step;
    int steps;
    int index;  // Among all parts, pair by pair. It is negative for a whole pair.
  };

  TILEWAVE_HOST_DEVICE constexpr int tickets() const { return whole_pairs + (pairs * parts); }

  TILEWAVE_HOST_DEVICE constexpr Part part(int ticket) const {
    if (ticket < whole_pairs) return {ticket, 0, steps, -1};
    const int pair = (ticket - whole_pairs) % pairs, own = (ticket - whole_pairs) / pairs;
    const int first = own * part_steps;
    return {.pair = whole_pairs + pair,
            .first_step = first,
            .steps = own == parts - 1 ? steps - first : part_steps,
            .index = (pair * parts) + own};
  }
};

}  // namespace tilewave
