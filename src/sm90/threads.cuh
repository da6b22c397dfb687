// Warps and warpgroups: who a thread is, what it may use, and how it meets others.
#pragma once

#include <cstdint>

namespace tilewave::sm90 {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Returns a value that all lanes share in a form that the compiler knows to be shared, so that it
// can keep it, and the wgmma descriptors derived from it, in uniform registers.
template <class Int>
__device__ __forceinline__ Int uniform(Int value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// Keeps the compiler from moving any use of these registers across this point.
template <class Int>
__device__ __forceinline__ void pin_register(Int& value) {
  asm volatile("" : "+r"(value));
}
__device__ __forceinline__ void pin_registers(float (&pair)[2]) {
  asm volatile("" : "+f"(pair[0]), "+f"(pair[1]));
}

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % 32); }
__device__ __forceinline__ int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }

// True in one lane of a converged warp, and always the same one.
__device__ __forceinline__ bool elect_one() {
  std::uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// A whole warpgroup gives registers to the block's pool, or waits to take them from it.
template <int kPerThread>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kPerThread));
}
template <int kPerThread>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kPerThread));
}

// Named barriers 1 to 15. `kThreads` counts those who wait and those who only arrive.
template <int kThreads>
__device__ __forceinline__ void named_barrier_wait(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}
template <int kThreads>
__device__ __forceinline__ void named_barrier_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}
// Waits, and returns whether `flag` is set in any of the threads.
template <int kThreads>
__device__ __forceinline__ bool named_barrier_any(int id, bool flag) {
  int any = 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; bar.red.or.pred p, %1, %3, p; selp.b32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(id), "r"(static_cast<int>(flag)), "n"(kThreads)
      : "memory");
  return any != 0;
}

// Programmatic dependent launch lets a kernel start while the one before it drains. Every thread
// calls this before it touches global memory, and none uses __ldg, which may be moved above it.
__device__ __forceinline__ void wait_for_previous_kernel(bool next_may_start = true) {
  if (next_may_start) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The kernel's dynamic shared memory, as one struct.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace tilewave::sm90
