// Adds up the parts of a tile that is split along k: see k_split.h.
//
// A consumer that ends its part counts itself. Unless it is the last, it leaves its accumulator in
// the workspace, and counts that too. The last one adds the others' to its own, and runs the
// epilogue. It takes them in the order of k, so the bits do not depend on who that is. It waits
// only for stores that have begun, and so never for a block that has no SM.
#pragma once

#include "gemm/config.cuh"
#include "sm90/atomics.cuh"

namespace tilewave::gemm_kernel {

struct PartialSums {
  static constexpr int kConsumersOfPair = kGemmClusterBlocks * kConsumers;
  // A part adds 1 to its counter when it ends, and this when it has stored its sums.
  static constexpr int kStored = 256;

  float4* sums;
  int* counters;  // One for each consumer of each split pair. They are 0, and are left at 0.
  int parts;

  // A whole consumer calls this. Returns whether its accumulator now holds the sum of all parts.
  template <int kColumns>
  __device__ __forceinline__ bool gather(sm90::Accumulator<kColumns>& accumulator, int part,
                                         int consumer) const {
    constexpr int kFours = sm90::Accumulator<kColumns>::kSize / 4;
    constexpr int kThreads = sm90::kWarpgroupThreads;
    const int thread = static_cast<int>(threadIdx.x) % kThreads, own = part % parts;
    const int in_pair = (sm90::block_in_cluster() * kConsumers) + consumer;
    int* const counter = counters + (part / parts * kConsumersOfPair) + in_pair;
    const auto sums_of = [&](int index) {
      return sums + ((((part - own + index) * kConsumersOfPair) + in_pair) * kFours * kThreads) +
             thread;
    };
    // The barrier also passes on to every thread what the first one has acquired.
    const auto says_first_thread = [&](bool answer) {
      return sm90::uniform<int>(
          sm90::named_barrier_any<kThreads>(1 + consumer, thread == 0 && answer));
    };
    const bool is_last =
        says_first_thread(sm90::exchange_count_if(thread == 0, counter) % kStored == parts - 1);

    // The first two terms have the same sum in either order, so either may stay in registers.
    const bool stays = is_last && own < 2;
    if (!stays) {
      float4* const target = sums_of(own);
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float* four = accumulator.values + (4 * i);
        __stcg(target + (i * kThreads), {four[0], four[1], four[2], four[3]});
      }
    }
    if (!is_last) {
      sm90::named_barrier_wait<kThreads>(1 + consumer);
      sm90::release_count_if(thread == 0, counter, kStored);
      return false;
    }
    sm90::spin_until([&] {
      return says_first_thread(sm90::acquire_count_if(thread == 0, counter) / kStored == parts - 1);
    });
    *counter = 0;

    if (!stays) {
#pragma unroll
      for (float& sum : accumulator.values) sum = -0.0F;  // Unlike 0, it changes no term's sign.
    }
#pragma unroll 1
    for (int index = 0; index < parts; ++index) {
      if (stays && index == own) continue;
      const float4* const source = sums_of(index);
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float4 four = __ldcg(source + (i * kThreads));
        accumulator[4 * i] += four.x;
        accumulator[(4 * i) + 1] += four.y;
        accumulator[(4 * i) + 2] += four.z;
        accumulator[(4 * i) + 3] += four.w;
      }
    }
    return true;
  }
};

}  // namespace tilewave::gemm_kernel
