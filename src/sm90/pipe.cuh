// The mbarriers that hand a ring of shared-memory stages from a producer to its consumers and back.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "sm90/threads.cuh"

namespace tilewave::sm90 {

template <class Condition>
__device__ __forceinline__ void spin_until(Condition condition) {
#ifdef TILEWAVE_BOUNDED_WAITS
  // A deadlock ends as a failed launch. A printf here would serialise wgmma.
  for (int tries = 0; !condition(); ++tries) {
    if (tries == 1 << 22) __trap();
  }
#else
  while (!condition()) {
  }
#endif
}

// Barriers count warps. One lane arrives for its warp after a __syncwarp(), which orders the other
// lanes' reads and writes before that arrival. compute-sanitizer's racecheck does not follow this
// chain, and reports those accesses as races. In a build for it, every lane arrives.
#ifdef TILEWAVE_RACECHECK
inline constexpr int kArrivalsPerWarp = 32;
#else
inline constexpr int kArrivalsPerWarp = 1;
#endif

struct Barrier {
  std::uint64_t state;

  __device__ __forceinline__ void init(int warps) {
    cuda::ptx::mbarrier_init(&state, warps * kArrivalsPerWarp);
  }

  // One thread arrives for its warp, whose other lanes have nothing to hand over.
  __device__ __forceinline__ void arrive() { cuda::ptx::mbarrier_arrive(&state, kArrivalsPerWarp); }

  // A converged warp arrives. A branch here would cost the callers' loops their uniform registers.
  __device__ __forceinline__ void arrive_as_warp(bool wanted = true) {
    __syncwarp();
    if constexpr (kArrivalsPerWarp > 1) {
      if (wanted) cuda::ptx::mbarrier_arrive(&state);
    } else {
      asm volatile(
          "{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; setp.ne.and.b32 p, %1, 0, p;"
          "@p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(shared_address(&state)),
          "r"(static_cast<int>(wanted))
          : "memory");
    }
  }

  // Keeps the phase open until TMA has delivered this many bytes. CUDA 12's cuda::ptx lacks it.
  __device__ __forceinline__ void expect(std::uint32_t bytes) {
    asm volatile(
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&state)),
        "r"(bytes)
        : "memory");
  }

  // As arrive(), but keeps the phase open until TMA has also delivered this many bytes.
  __device__ __forceinline__ void arrive_expecting(std::uint32_t bytes) {
    if constexpr (kArrivalsPerWarp > 1) cuda::ptx::mbarrier_arrive(&state, kArrivalsPerWarp - 1);
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state, bytes);
  }

  // The same for a converged warp, with no branch.
  __device__ __forceinline__ void arrive_expecting_as_warp(std::uint32_t bytes) {
    if constexpr (kArrivalsPerWarp > 1) {
      if (elect_one()) expect(bytes);
      arrive_as_warp();
    } else {
      asm volatile(
          "{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF;"
          "@p mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; }" ::"r"(shared_address(&state)),
          "r"(bytes)
          : "memory");
    }
  }

  // Returns once the phase of this parity is complete. On a new barrier, parity 1 is.
  __device__ __forceinline__ void wait(std::uint32_t parity) {
    spin_until([&] { return cuda::ptx::mbarrier_try_wait_parity(&state, parity); });
  }
};

// A position in a ring. The producer and each consumer keep their own, across work items.
template <int kStages>
struct Stage {
  int index = 0;
  std::uint32_t lap = 0;  // The phase bit: the parity of the number of laps around the ring.

  __device__ __forceinline__ void advance() {
    if (++index == kStages) {
      index = 0;
      lap ^= 1;
    }
  }
};

template <int kStages>
struct Pipe {
  // Elsewhere these are called the full and the empty barriers.
  Barrier filled[kStages];
  Barrier drained[kStages];

  __device__ __forceinline__ void init(int producer_arrivals, int consumer_warps) {
    for (int index = 0; index < kStages; ++index) {
      filled[index].init(producer_arrivals);
      drained[index].init(consumer_warps);
    }
  }

  // The producer waits until a stage is free, and gets the barrier on which to announce its
  // contents.
  __device__ __forceinline__ Barrier& claim(Stage<kStages> stage) {
    drained[stage.index].wait(stage.lap ^ 1);
    return filled[stage.index];
  }

  __device__ __forceinline__ void wait(Stage<kStages> stage) {
    filled[stage.index].wait(stage.lap);
  }

  // Each consumer warp calls this once its own reads of the stage, and its wgmma's, are complete.
  __device__ __forceinline__ void release(Stage<kStages> stage, bool wanted = true) {
    drained[stage.index].arrive_as_warp(wanted);
  }

  // For a consumer that has no use for the stage. Without the wait it could release it twice in a
  // lap.
  __device__ __forceinline__ void skip(Stage<kStages>& stage) {
    wait(stage);
    release(stage);
    stage.advance();
  }
};

// Follows the initialisation of barriers by one thread; the whole block calls it.
__device__ __forceinline__ void publish_barriers() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  __syncthreads();
}

}  // namespace tilewave::sm90
