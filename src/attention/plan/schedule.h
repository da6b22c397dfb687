// The tile scheduler: the order in which a persistent kernel's blocks take their work.
//
// An item is one tile of one head; heads are counted across the batch. A block gets its next item
// by incrementing a global counter, and the number that it draws is a ticket. So a block that
// starts late, because another kernel holds its SM, simply takes fewer items.
//
// A cohort is a set of heads whose items have consecutive tickets, so that they run at the same
// time and share their streamed tiles in L2. Within a cohort, tickets go by rank. Kernels give rank
// 0 to a head's longest tile, so that the short items come last and fill the gaps.
#pragma once

#include "runtime/integers.h"

namespace tilewave::attention {

// Plans are made for an H100 SXM, so that the size of a workspace does not depend on the device.
inline constexpr int kSms = 132;

struct Schedule {
  int heads;
  int tiles;            // To a head.
  int cohort;           // Heads to a cohort. The first cohort takes the remainder.
  int last_cohort = 0;  // The heads of a last one, if that has a size of its own.

  struct Item {
    int head;
    int rank;
  };

  TILEWAVE_HOST_DEVICE constexpr int items() const { return heads * tiles; }

  TILEWAVE_HOST_DEVICE constexpr Item item(unsigned ticket) const {
    const unsigned regular = heads - last_cohort;
    const unsigned remainder = regular % cohort;
    unsigned first_head = 0;
    unsigned members = remainder;
    if (ticket >= regular * tiles) {
      members = last_cohort;
      first_head = regular;
    } else if (ticket >= remainder * tiles) {
      members = cohort;
      first_head = remainder + ((ticket - remainder * tiles) / (members * tiles) * members);
    }
    const unsigned position = ticket - (first_head * tiles);
    return {.head = static_cast<int>(first_head + (position % members)),
            .rank = static_cast<int>(position / members)};
  }

  // A wave is one item for each SM. This counts the waves before a rank in its cohort, and takes
  // the first cohort to be full.
  TILEWAVE_HOST_DEVICE constexpr int wave(Item item) const {
    return item.rank * (item.head < heads - last_cohort ? cohort : last_cohort) / kSms;
  }

  // Every block draws until it gets a ticket past the items. Wrapping to 0 after this one therefore
  // leaves the counter ready for the next launch.
  TILEWAVE_HOST_DEVICE constexpr unsigned last_ticket(unsigned blocks) const {
    return items() + blocks - 1;
  }
};

// Another order, for a short relay, in which each item should run a few steps behind the item of
// the rank before it. Tickets cycle through the ranks, each `lag` heads behind the one before. That
// mixes long and short items evenly, so the time between two ranks of a head stays constant.
struct Stagger {
  int lag = 0;  // 0 for no stagger.

  TILEWAVE_HOST_DEVICE constexpr unsigned tickets(const Schedule& schedule) const {
    return (schedule.heads + (lag * (schedule.tiles - 1))) * schedule.tiles;
  }

  // Near either end some tickets are blank: their head does not exist.
  TILEWAVE_HOST_DEVICE constexpr Schedule::Item item(const Schedule& schedule,
                                                     unsigned ticket) const {
    const auto rank = static_cast<int>(ticket % schedule.tiles);
    return {.head = static_cast<int>(ticket / schedule.tiles) - (rank * lag), .rank = rank};
  }
};

}  // namespace tilewave::attention
