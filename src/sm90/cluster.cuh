// What the blocks of a cluster do to each other's shared memory.
//
// A block must not end while another may still write to it, or arrive on one of its mbarriers. So
// it waits on those mbarriers. A relaxed barrier.cluster does not order arrivals in flight.
#pragma once

#include <cstdint>

#include "sm90/pipe.cuh"

namespace tilewave::sm90 {

__device__ __forceinline__ int block_in_cluster() {
  int rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Where the same variable lies in another block.
__device__ __forceinline__ std::uint32_t address_in_block(const void* variable, int block) {
  std::uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(variable)), "r"(block));
  return address;
}

// publish_barriers(), for barriers that other blocks use too.
__device__ __forceinline__ void publish_barriers_to_cluster() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

namespace detail {

__device__ __forceinline__ void arrive_if_below(int lanes, int block, Barrier& barrier) {
  asm volatile(
      "{ .reg .pred p; setp.lt.s32 p, %1, %2; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
      :
      : "r"(address_in_block(&barrier, block)), "r"(lane_index()), "r"(lanes)
      : "memory");
}

}  // namespace detail

// A converged warp arrives once on this barrier in one block, when its reads of shared memory are
// done. Without the fence, the arrival can overtake them.
__device__ __forceinline__ void arrive_in_block(int block, Barrier& barrier) {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  __syncwarp();
  detail::arrive_if_below(kArrivalsPerWarp, block, barrier);
}

// A converged warp arrives in each block, for a stage that its wgmma have read.
template <int kBlocks>
__device__ __forceinline__ void arrive_in_every_block(Barrier& barrier) {
  if constexpr (kArrivalsPerWarp > 1) {
    for (int block = 0; block < kBlocks; ++block) arrive_in_block(block, barrier);
  } else {
    __syncwarp();
    detail::arrive_if_below(kBlocks, lane_index() % kBlocks, barrier);
  }
}

// One thread writes another block's `slot`, as some of the bytes that its `filled` expects.
__device__ __forceinline__ void send_to_block(int block, int& slot, int value, Barrier& filled) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          address_in_block(&slot, block)),
      "r"(value), "r"(address_in_block(&filled, block))
      : "memory");
}
__device__ __forceinline__ void send_to_block(int block, float4& slot, float4 value,
                                              Barrier& filled) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address_in_block(&slot, block)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(address_in_block(&filled, block))
      : "memory");
}

}  // namespace tilewave::sm90
