// The GEMM's main loop: persistent and warp-specialised, with one block on each SM and two blocks
// in a cluster. docs/gemm.md has the terms, the warps' roles and the timeline of a tile.
//
// It takes three types. Each has a `Params`, which is its part of the kernel's parameters.
//   C, the config (config.cuh): the tile's size, and how a k-step's operands are loaded.
//   S, the tile scheduler (scheduler/): which tile comes next, and which k-steps of it.
//   E, the epilogue (epilogue/): what becomes of a finished accumulator.
//
// A stage's `filled` barrier opens when all its bytes have arrived. Its `drained` barrier opens
// when the consumers of both blocks have read the stage, since each producer's multicast writes to
// both.
#pragma once

#include "gemm/config.cuh"
#include "sm90/launch.cuh"

namespace tilewave::gemm_kernel {

inline constexpr int kThreads = (1 + kConsumers) * sm90::kWarpgroupThreads;

template <class C, class S, class E>
struct Params {
  typename C::Params operands;
  typename E::Params epilogue;
  bool leaves_sms;  // Whether some SMs are meant to stay free for another stream.
  typename S::Params scheduler;
};

template <class C, class S, class E, int kCount>
struct SharedWithStages {
  static constexpr int kStages = kCount;
  typename C::TileA a[kStages];
  typename C::TileB b[kStages];
  typename E::Buffers buffers;  // Apart from E::Shared, so that its alignment costs no padding.
  TileWork work[kStages];       // Set in a tile's first stage.
  sm90::Pipe<kStages> pipe;
  typename E::Shared epilogue;
  typename S::Shared scheduler;
};

// As many stages as fit beside what the epilogue and the scheduler need.
template <class C, class S, class E, int kStages = sm90::kMaxSharedBytes / C::kStageBytes>
constexpr int most_stages() {
  if constexpr (sizeof(SharedWithStages<C, S, E, kStages>) <= sm90::kMaxSharedBytes) {
    return kStages;
  } else {
    return most_stages<C, S, E, kStages - 1>();
  }
}

template <class C, class S, class E>
struct Shared : SharedWithStages<C, S, E, most_stages<C, S, E>()> {};

template <class C, class S, class E>
__device__ __forceinline__ void produce(const Params<C, S, E>& params, Shared<C, S, E>& shared) {
  constexpr int kStages = Shared<C, S, E>::kStages;
  static_assert(kStages >= 2 && kStages <= S::kMaxStages);
  sm90::Stage<kStages> stage;
  // Placing the first tile takes almost 1 us, in which the previous kernel can drain.
  bool has_waited = S::reads_global_memory(params.scheduler);
  if (has_waited) sm90::wait_for_previous_kernel(/*next_may_start=*/false);
  for (S scheduler(params.scheduler, shared.scheduler); scheduler.has_tile(); scheduler.advance()) {
    const TileWork work = scheduler.work();
    if (!has_waited) {
      shared.work[stage.index] = work;  // Or the compiler could compute it after the wait.
      sm90::wait_for_previous_kernel(/*next_may_start=*/false);
      has_waited = true;
    }
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, stage.advance()) {
      if (step == work.steps - 1) scheduler.prefetch();
      sm90::Barrier& filled = shared.pipe.claim(stage);
      if (step == 0) shared.work[stage.index] = work;
      filled.arrive_expecting(C::kStageBytes);
      C::load(params.operands, work.tile, work.first_step + step, shared.a[stage.index],
              shared.b[stage.index], filled);
    }
  }

  sm90::Barrier& filled = shared.pipe.claim(stage);
  shared.work[stage.index].tile.band = kNoTile;
  filled.arrive();
  // The block must not exit while the other block's consumers may still arrive on its barriers.
  for (int left = kStages - 1; left > 0; --left) {
    stage.advance();
    shared.pipe.claim(stage);
  }
}

template <class C, class S, class E>
__device__ __forceinline__ void consume(const Params<C, S, E>& params, Shared<C, S, E>& shared,
                                        int consumer) {
  sm90::Stage<Shared<C, S, E>::kStages> stage;
  sm90::Accumulator<C::kColumns> accumulator;
  E epilogue(shared.buffers, shared.epilogue, consumer);

  const auto a = [&] { return shared.a[stage.index].from(consumer * kConsumerRows); };
  const auto b = [&] { return shared.b[stage.index].from(0); };
  const auto release = [&](int index) {
    sm90::arrive_in_every_block<kGemmClusterBlocks>(shared.pipe.drained[index]);
  };
  // One k-step's wgmma stay in flight while the stage of the step before is released.
  const auto add_steps = [&](int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      const int previous = stage.index;
      stage.advance();
      shared.pipe.wait(stage);
      sm90::multiply_add(accumulator, a(), b());
      sm90::wait_for_products<1>();
      release(previous);
    }
  };

  for (;; stage.advance()) {
    shared.pipe.wait(stage);
    const TileWork work = shared.work[stage.index];
    if (sm90::uniform(work.tile.band) < 0) break;
    const int steps = sm90::uniform(work.steps);

    if (S::kHasIdleConsumers && sm90::uniform(work.tile.rows) <= consumer * kConsumerRows) {
      // The other consumer then has the tensor cores to itself.
      release(stage.index);
      for (int step = 1; step < steps; ++step) {
        stage.advance();
        shared.pipe.wait(stage);
        release(stage.index);
      }
      continue;
    }

    // The previous tile is written while the tensor cores work on this one.
    sm90::multiply(accumulator, a(), b());
    epilogue.interleave(params.epilogue, steps - 1, add_steps);
    sm90::wait_for_products<0>(accumulator);
    release(stage.index);
    if (S::completes(params.scheduler, work, accumulator, consumer)) {
      epilogue.take(params.epilogue, accumulator, work.tile);
    } else {
      epilogue.take_nothing();
    }
  }
  epilogue.finish(params.epilogue);
}

template <class C, class S, class E>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kGemmClusterBlocks)
    multiply_tiles(const __grid_constant__ Params<C, S, E> params) {
  auto& shared = sm90::shared_memory<Shared<C, S, E>>();
  const int warp = sm90::warp_index();
  if (threadIdx.x == 0) {
    shared.pipe.init(1, kGemmClusterBlocks * kConsumers * sm90::kWarpgroupThreads / 32);
    shared.epilogue.init();
    shared.scheduler.init();
  } else if (threadIdx.x == 32) {
    C::prefetch(params.operands);
    E::prefetch(params.epilogue);
  }
  sm90::publish_barriers_to_cluster();
  // A next kernel that started early would take the SMs that were left free.
  if (warp != 0) sm90::wait_for_previous_kernel(!params.leaves_sms);

  if (warp < 4) {
    sm90::shrink_registers<40>();
    if (warp == 0) {
      if (sm90::elect_one()) produce(params, shared);
    } else if (warp <= kConsumers) {
      E::store(params.epilogue, params.scheduler, shared.buffers, shared.epilogue, warp - 1);
    }
  } else {
    sm90::grow_registers<232>();
    consume(params, shared, (warp / 4) - 1);
  }
}

template <class C, class S, class E>
void launch(const Params<C, S, E>& params, int clusters, cudaStream_t stream) {
  sm90::launch(multiply_tiles<C, S, E>,
               {clusters * kGemmClusterBlocks, kThreads, sizeof(Shared<C, S, E>)}, stream, params);
}

}  // namespace tilewave::gemm_kernel
