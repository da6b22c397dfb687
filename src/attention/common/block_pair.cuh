// Head dims over 256. The two blocks of a cluster work on the same item, each on 256 columns of
// every tensor. S and dP are sums over all columns, so each warp trades its partial sums with the
// same warp of the other block. Both then hold the same bits, and take the same softmax.
//
// The receiver acknowledges each message by arriving on a barrier in the sender's block, which must
// not have ended by then. So a sender calls close() last, which waits for any such arrival.
//
// With `kBlocks` of 1, all of this does nothing.
#pragma once

#include "attention/plan/tuning.h"
#include "sm90/cluster.cuh"
#include "sm90/global_memory.cuh"

namespace tilewave::attention {

template <int kBlocks>
__device__ __forceinline__ int rank_in_pair() {
  return kBlocks == 1 ? 0 : sm90::block_in_cluster();
}

template <int kBlocks>
__device__ __forceinline__ int first_own_column() {
  return kColumnsPerBlock * rank_in_pair<kBlocks>();
}

// A source of loads that start at this block's first column.
template <int kBlocks, class Source>
__device__ __forceinline__ sm90::ColumnsFrom<Source> own_columns(const Source& source) {
  return {source, first_own_column<kBlocks>()};
}

// The whole block calls this once its barriers are initialised.
template <int kBlocks>
__device__ __forceinline__ void start_together() {
  kBlocks == 1 ? sm90::publish_barriers() : sm90::publish_barriers_to_cluster();
}

// The first block draws the tickets, and passes each to the second.
class TicketMailbox {
 public:
  __device__ __forceinline__ void init() { pipe_.init(1, 1); }

  // Both producer warps call this, and get the first one's `drawn`.
  __device__ __forceinline__ unsigned share(unsigned drawn, sm90::Stage<1>& stage) {
    if (sm90::block_in_cluster() == 0) {
      sm90::Barrier& filled = pipe_.claim(stage);
      if (sm90::elect_one()) sm90::send_to_block(1, ticket_, static_cast<int>(drawn), filled);
      __syncwarp();
    } else {
      pipe_.filled[0].arrive_expecting_as_warp(sizeof(ticket_));
      pipe_.wait(stage);
      drawn = sm90::uniform(ticket_);
      sm90::arrive_in_block(0, pipe_.drained[0]);
    }
    stage.advance();
    return drawn;
  }

  __device__ __forceinline__ void close(sm90::Stage<1> stage) {
    if (sm90::block_in_cluster() == 0) pipe_.claim(stage);
  }

 private:
  sm90::Pipe<1> pipe_;
  int ticket_;
};

// One warp's end of the trade. `lap` is the parity of the number of its trades so far.
template <int kColumns>
class SumMailbox {
 public:
  __device__ __forceinline__ void init() { pipe_.init(1, 1); }

  __device__ __forceinline__ void send(const sm90::Accumulator<kColumns>& own, unsigned lap) {
    sm90::Barrier& filled = pipe_.claim({0, lap});
#pragma unroll
    for (int i = 0; i < own.kSize; i += 4) {
      sm90::send_to_block(other(), fours_[i / 4][sm90::lane_index()],
                          {own[i], own[i + 1], own[i + 2], own[i + 3]}, filled);
    }
    filled.arrive_expecting_as_warp(sizeof(fours_));
  }

  __device__ __forceinline__ void add_received(sm90::Accumulator<kColumns>& own, unsigned lap) {
    pipe_.wait({0, lap});
#pragma unroll
    for (int i = 0; i < own.kSize; i += 4) {
      const float4 four = fours_[i / 4][sm90::lane_index()];
      own[i] += four.x;
      own[i + 1] += four.y;
      own[i + 2] += four.z;
      own[i + 3] += four.w;
    }
    sm90::arrive_in_block(other(), pipe_.drained[0]);
  }

  __device__ __forceinline__ void close(unsigned lap) { pipe_.claim({0, lap}); }

 private:
  static __device__ __forceinline__ int other() { return sm90::block_in_cluster() ^ 1; }

  float4 fours_[kColumns / 8][32];  // What the other block has sent.
  sm90::Pipe<1> pipe_;              // `drained` tells that the other block's `fours_` are free.
};

// A block's mailboxes, in shared memory.
template <int kBlocks, int kSums, int kColumns>
struct Mailboxes {
  SumMailbox<kColumns> sums[kSums];
  TicketMailbox tickets;

  __device__ __forceinline__ void init() {
    for (auto& each : sums) each.init();
    tickets.init();
  }
  __device__ __forceinline__ unsigned share(unsigned drawn, sm90::Stage<1>& stage) {
    return tickets.share(drawn, stage);
  }
};

template <int kSums, int kColumns>
struct Mailboxes<1, kSums, kColumns> {
  __device__ __forceinline__ void init() {}
  __device__ __forceinline__ unsigned share(unsigned drawn, sm90::Stage<1>& /*stage*/) {
    return drawn;
  }
};

}  // namespace tilewave::attention
