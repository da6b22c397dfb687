// A dynamic tile scheduler, for the producer's one thread. `Work` says how many tickets there are,
// and what each stands for: see DenseWork. It has `partial_sums` if tiles may be split along k.
//
// A cluster's first block draws each ticket from a counter in global memory, and sends it to the
// second. So a cluster that has to wait for another kernel's SMs holds up no tile. Without a
// counter, as in a captured graph, each cluster strides through the tickets.
#pragma once

#include "gemm/scheduler/tile_order.h"
#include "sm90/cluster.cuh"
#include "sm90/tiles.cuh"

namespace tilewave::gemm_kernel {

template <class Work>
class DynamicScheduler {
 public:
  static constexpr bool kHasIdleConsumers = Work::kHasIdleConsumers;

  struct Params {
    unsigned* counter;  // May be null.
    Work work;
  };

  // The ring through which tickets reach the second block. No barrier frees a slot: the first
  // block's producer leads by at most the number of stages, and a tile takes at least one stage.
  static constexpr int kSlots = 8;
  static constexpr int kMaxStages = kSlots - 2;
  struct Shared {
    sm90::Barrier filled[kSlots];
    int tickets[kSlots];

    __device__ __forceinline__ void init() {
      for (sm90::Barrier& barrier : filled) barrier.init(1);
    }
  };

  // For a whole consumer that has done `work`: whether it is the one to finish the tile.
  template <int kColumns>
  static __device__ __forceinline__ bool completes(const Params& params, const TileWork& work,
                                                   sm90::Accumulator<kColumns>& accumulator,
                                                   int consumer) {
    if constexpr (requires { params.work.partial_sums; }) {
      const int part = sm90::uniform(work.part);
      return part < 0 || params.work.partial_sums.gather(accumulator, part, consumer);
    } else {
      return true;
    }
  }

  // Whether it does so before its first prefetch().
  static __device__ __forceinline__ bool reads_global_memory(const Params& params) {
    return Work::kReadsTables || params.work.tickets().draws_first;
  }

  __device__ __forceinline__ DynamicScheduler(const Params& params, Shared& shared)
      : params_(params), shared_(shared), tickets_(params.work.tickets()) {
    if (params.counter == nullptr || !tickets_.draws_first) return;
    prefetch();
    advance();
  }

  __device__ __forceinline__ bool has_tile() const { return ticket_ < tickets_.count; }
  __device__ __forceinline__ TileWork work() const {
    return params_.work.work(ticket_, sm90::block_in_cluster());
  }

  // Starts the draw. Call it once before each advance(), early enough to hide the atomic's latency.
  __device__ __forceinline__ void prefetch() {
    if (params_.counter == nullptr || sm90::block_in_cluster() != 0) return;
    drawn_ = atomicInc(params_.counter, tickets_.draws(blocks()) - 1);
  }

  __device__ __forceinline__ void advance() {
    if (params_.counter == nullptr) {
      ticket_ += blocks() / kGemmClusterBlocks;
      return;
    }
    sm90::Barrier& filled = shared_.filled[slot_.index];
    int& sent = shared_.tickets[slot_.index];
    if (sm90::block_in_cluster() == 0) {
      ticket_ = tickets_.of_draw(static_cast<int>(drawn_), blocks());
      sm90::send_to_block(1, sent, ticket_, filled);
    } else {
      filled.arrive_expecting(sizeof(sent));
      filled.wait(slot_.lap);
      ticket_ = sent;
    }
    slot_.advance();
  }

 private:
  static __device__ __forceinline__ int blocks() { return static_cast<int>(gridDim.x); }

  const Params& params_;
  Shared& shared_;
  Tickets tickets_;
  sm90::Stage<kSlots> slot_;
  unsigned drawn_ = 0;
  int ticket_ = static_cast<int>(blockIdx.x) / kGemmClusterBlocks;
};

}  // namespace tilewave::gemm_kernel
