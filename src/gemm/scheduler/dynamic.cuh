// How the two blocks of a cluster come by the same tickets.
//
// The first block draws each from a counter, and sends it to the second. A cluster that a foreign
// kernel keeps waiting then holds no tile back. Without a counter, clusters take turns.
#pragma once

#include "gemm/scheduler/tile_order.h"
#include "sm90/cluster.cuh"

namespace tilewave::gemm_kernel {

struct SchedulerParams {
  unsigned* counter;  // May be null.
  int tickets;
  // A draw takes about 1 us, so only a product that signals pays for it on its first tile.
  bool draws_first;
};

// No barrier frees a slot. The first block's producer leads the second's by at most the stages of
// the ring, and a tile takes at least one stage.
struct TicketInbox {
  static constexpr int kSlots = 8;
  sm90::Barrier filled[kSlots];
  int tickets[kSlots];

  __device__ __forceinline__ void init() {
    for (sm90::Barrier& barrier : filled) barrier.init(1);
  }
};

// For the one thread of each block that loads.
class TileScheduler {
 public:
  __device__ __forceinline__ TileScheduler(const SchedulerParams& source, TicketInbox& inbox)
      : source_(source), inbox_(inbox) {}

  __device__ __forceinline__ int first() {
    const int own = static_cast<int>(blockIdx.x) / kGemmClusterBlocks;
    if (source_.counter == nullptr || !source_.draws_first) return own;
    draw();
    return next(own);
  }

  // Precedes next(), by enough to hide the counter's latency. The last draw resets the counter.
  __device__ __forceinline__ void draw() {
    if (source_.counter == nullptr || sm90::block_in_cluster() != 0) return;
    const int draws = source_.tickets + (source_.draws_first ? clusters() : 0);
    drawn_ = atomicInc(source_.counter, draws - 1);
  }

  __device__ __forceinline__ int next(int previous) {
    if (source_.counter == nullptr) return previous + clusters();
    sm90::Barrier& filled = inbox_.filled[slot_.index];
    int& sent = inbox_.tickets[slot_.index];
    int ticket = 0;
    if (sm90::block_in_cluster() == 0) {
      ticket = static_cast<int>(drawn_) + (source_.draws_first ? 0 : clusters());
      sm90::send_to_block(1, sent, ticket, filled);
    } else {
      filled.arrive_expecting(sizeof(sent));
      filled.wait(slot_.lap);
      ticket = sent;
    }
    slot_.advance();
    return ticket;
  }

 private:
  static __device__ __forceinline__ int clusters() {
    return static_cast<int>(gridDim.x) / kGemmClusterBlocks;
  }

  const SchedulerParams& source_;
  TicketInbox& inbox_;
  sm90::Stage<TicketInbox::kSlots> slot_;
  unsigned drawn_ = 0;
};

}  // namespace tilewave::gemm_kernel
