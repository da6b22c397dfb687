// Sums in global memory: their additions, stores and loads, and the counters that order those.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "sm90/pipe.cuh"

namespace tilewave::sm90 {

__device__ __forceinline__ void atomic_add(float4* sum, float4 term) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sum), "f"(term.x), "f"(term.y),
               "f"(term.z), "f"(term.w)
               : "memory");
}

__device__ __forceinline__ void atomic_add_if(bool wanted, float* sum, float term) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.f32 [%1], %2; }"
               :
               : "r"(static_cast<int>(wanted)), "l"(sum), "f"(term)
               : "memory");
}
__device__ __forceinline__ void atomic_add_if(bool wanted, float* sums, float first, float second) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.v2.f32 [%1], {%2, %3}; }"
               :
               : "r"(static_cast<int>(wanted)), "l"(sums), "f"(first), "f"(second)
               : "memory");
}
__device__ __forceinline__ void atomic_add_if(bool wanted, double* sum, double term) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.f64 [%1], %2; }"
               :
               : "r"(static_cast<int>(wanted)), "l"(sum), "d"(term)
               : "memory");
}
__device__ __forceinline__ void atomic_add_if(bool wanted, std::int64_t* sum, std::int64_t term) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.u64 [%1], %2; }"
               :
               : "r"(static_cast<int>(wanted)), "l"(sum), "l"(term)
               : "memory");
}

// Magnitudes are ordered as their bits are, with NaN above them all.
__device__ __forceinline__ void atomic_largest_magnitude_if(bool wanted, float* largest,
                                                            float term) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.max.u32 [%1], %2; }"
               :
               : "r"(static_cast<int>(wanted)), "l"(largest),
                 "r"(__float_as_uint(term) & 0x7FFFFFFF)
               : "memory");
}

// One thread has TMA add an array in shared memory to one in global memory, atomically.
__device__ __forceinline__ void bulk_add(float4* sums, const float4* terms, int count) {
  cuda::ptx::cp_reduce_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared,
                                  cuda::ptx::op_add, &sums->x, &terms->x, count * sizeof(float4));
  cuda::ptx::cp_async_bulk_commit_group();
}

// The same, in place of what is there.
__device__ __forceinline__ void bulk_store(float4* sums, const float4* terms, int count) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, sums, terms,
                           count * sizeof(float4));
  cuda::ptx::cp_async_bulk_commit_group();
}

// The other way round. Its bytes count on `filled`.
__device__ __forceinline__ void bulk_load(float4* target, const float4* sums, int count,
                                          Barrier& filled) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global, target, sums,
                           count * sizeof(float4), &filled.state);
}

// Returns once this thread's bulk additions and stores have read their terms, which are then free.
__device__ __forceinline__ void wait_for_bulk_reads() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
}

// Returns once they are also visible to this thread, though not yet to other blocks.
__device__ __forceinline__ void wait_for_bulk_writes() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
}

// A converged warp counts up by one. This orders nothing.
__device__ __forceinline__ void count_up_as_warp(int* counter) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p red.relaxed.gpu.global.add.s32 [%0], 1; }" ::
          "l"(counter)
      : "memory");
}

// Returns once this thread's ordinary writes and additions have reached L2, and with them those
// that a barrier has shown it: TMA's too, after wait_for_bulk_writes() and fence_global_proxies().
__device__ __forceinline__ void wait_for_writes() {
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// Follows a read of a counter. This thread then sees all that came before the count was raised.
__device__ __forceinline__ void acquire_writes() {
  asm volatile("fence.acquire.gpu;" ::: "memory");
}

// Orders this thread's ordinary accesses to global memory with those of TMA.
__device__ __forceinline__ void fence_global_proxies() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
}

// This orders nothing without acquire_writes().
__device__ __forceinline__ int read_count(const int* counter) {
  int count = 0;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// The same under a predicate, which leaves 0 where it is false.
__device__ __forceinline__ int read_count_if(bool wanted, const int* counter) {
  int count = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.relaxed.gpu.global.s32 %0, [%2]; }"
               : "+r"(count)
               : "r"(static_cast<int>(wanted)), "l"(counter)
               : "memory");
  return count;
}

// Raises the count that it returns by one. This orders nothing.
__device__ __forceinline__ int exchange_count_if(bool wanted, int* counter) {
  int count = 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p atom.relaxed.gpu.global.add.s32 %0, [%2], 1; }"
      : "+r"(count)
      : "r"(static_cast<int>(wanted)), "l"(counter)
      : "memory");
  return count;
}

// Adds to a count, and releases the writes that this thread has made or seen.
__device__ __forceinline__ void release_count_if(bool wanted, int* counter, int amount) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.release.gpu.global.add.s32 [%1], %2; }"
               :
               : "r"(static_cast<int>(wanted)), "l"(counter), "r"(amount)
               : "memory");
}

// Reads a count. This thread then sees all that was released with it.
__device__ __forceinline__ int acquire_count_if(bool wanted, const int* counter) {
  int count = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.acquire.gpu.global.s32 %0, [%2]; }"
               : "+r"(count)
               : "r"(static_cast<int>(wanted)), "l"(counter)
               : "memory");
  return count;
}

}  // namespace tilewave::sm90
