// The launch of a dense GEMM with any elementwise epilogue.
#pragma once

#include "gemm/epilogue/band_signal.cuh"
#include "gemm/epilogue/elementwise.cuh"
#include "gemm/kernel.cuh"
#include "gemm/plan.h"
#include "gemm/scheduler/dynamic.cuh"
#include "gemm/scheduler/partial_sums.cuh"
#include "gemm/variants.cuh"

namespace tilewave::gemm_kernel {

// The tiles of a dense GEMM, for DynamicScheduler.
struct DenseWork {
  static constexpr bool kHasIdleConsumers = false, kReadsTables = false;

  KSplit split;
  PartialSums partial_sums;
  bool draws_first;
  TileOrder order;

  __device__ __forceinline__ Tickets tickets() const { return {split.tickets(), draws_first}; }

  __device__ __forceinline__ TileWork work(int ticket, int block) const {
    const auto [pair, first_step, steps, part] = split.part(ticket);
    return {order.tile(pair, block), first_step, steps, part};
  }

  __device__ __forceinline__ int tiles_in(int band) const {
    return order.tickets_in(band) * kGemmClusterBlocks;
  }
};

using DenseScheduler = DynamicScheduler<DenseWork>;

inline DenseScheduler::Params schedule_of(const Tiling& tiling, const GemmOptions& options,
                                          cudaStream_t stream) {
  static_assert(1 + (KSplit::kMostPairs * PartialSums::kConsumersOfPair) <= kStreamCounters);
  DenseWork work{tiling.split, {}, /*draws_first=*/options.signals.bands > 0, tiling.order};
  if (options.workspace.data == nullptr || tiling.split.pairs == 0)
    return {stream_ticket_counter(stream), work};
  unsigned* const counters = counters_of_split(tiling, options.workspace, stream);
  work.partial_sums = {
      .sums = static_cast<float4*>(options.workspace.data) + (kGemmCounterBytes / sizeof(float4)),
      .counters = reinterpret_cast<int*>(counters + 1),
      .parts = tiling.split.parts};
  return {counters, work};
}

// As gemm(), with `operations` in place of the bias. Each list of their types compiles 40 kernels:
// two dtypes, five tile widths, and two layouts each of a and b.
template <class... Operations>
void launch_dense(const Product& product, const GemmOptions& options, cudaStream_t stream,
                  const Operations&... operations) {
  const Tiling tiling = checked_tiling(product, options, options.workspace.data != nullptr);
  const auto launch_with = [&]<class C>(C /*config*/) {
    launch<C, DenseScheduler, ElementwiseEpilogue<C, BandSignal, Operations...>>(
        {.operands = C::params({product.a}, {product.b}),
         .epilogue = {operations..., BandSignal::of(options.signals),
                      Output::of({product.out}, product.adds)},
         .leaves_sms = options.free_sms > 0,
         .scheduler = schedule_of(tiling, options, stream)},
        tiling.clusters, stream);
  };
  with_tile<kTileWidths>(product.a.dtype, tiling.columns, [&]<class T, int kColumns>() {
    with_constant(is_stored_by_rows(product.a), [&]<bool kA>() {
      with_constant(!is_stored_by_rows(product.b),
                    [&]<bool kB>() { launch_with(Config<T, kColumns, kA, kB>{}); });
    });
  });
}

}  // namespace tilewave::gemm_kernel
