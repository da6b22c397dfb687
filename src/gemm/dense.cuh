// The launch of a dense GEMM with any elementwise epilogue.
#pragma once

#include <type_traits>

#include "gemm/epilogue/band_signal.cuh"
#include "gemm/epilogue/elementwise.cuh"
#include "gemm/kernel.cuh"
#include "gemm/scheduler/dynamic.cuh"
#include "gemm/tuning.h"
#include "runtime/current_device.h"
#include "runtime/require.h"
#include "runtime/ticket_counter.h"

namespace tilewave::gemm_kernel {

// Calls `function` with `flag` as a type.
template <class Function>
void with_constant(bool flag, Function function) {
  flag ? function(std::true_type{}) : function(std::false_type{});
}

// As gemm(), with `operations` in place of the bias. Each list of their types compiles 16 kernels:
// two dtypes, two tile widths, and two layouts each of a and b.
template <class... Operations>
void launch_dense(const Product& product, const GemmOptions& options, cudaStream_t stream,
                  const Operations&... operations) {
  check_gemm(product, options);
  const int sms = bind_current_device();
  require(options.free_sms >= 0 && options.free_sms <= sms - kGemmClusterBlocks,
          "gemm: free_sms is ", options.free_sms, ", but must be from 0 to ",
          sms - kGemmClusterBlocks, " on this GPU");
  const Tiling tiling = choose_tiling(product, options.runs, gemm_clusters(sms, options.free_sms));

  const auto launch_with = [&]<class C>(C /*config*/) {
    launch<C, DynamicScheduler, ElementwiseEpilogue<C, BandSignal, Operations...>>(
        {.operands = C::params(product),
         .epilogue = {operations..., BandSignal::of(options.signals), Output::of(product.out)},
         .leaves_sms = options.free_sms > 0,
         .scheduler = {.k_steps = static_cast<int>(ceil_div(product.a.columns, kTileK)),
                       .counter = stream_ticket_counter(stream),
                       .tickets = {.count = tiling.order.tickets(),
                                   .draws_first = options.signals.bands > 0},
                       .order = tiling.order}},
        tiling.clusters, stream);
  };
  with_constant(product.a.dtype == DType::kFloat16, [&]<bool kHalf>(std::bool_constant<kHalf>) {
    with_constant(tiling.columns == kWideTileColumns, [&]<bool kWide>(std::bool_constant<kWide>) {
      with_constant(is_stored_by_rows(product.a), [&]<bool kA>(std::bool_constant<kA>) {
        with_constant(!is_stored_by_rows(product.b), [&]<bool kB>(std::bool_constant<kB>) {
          launch_with(Config<std::conditional_t<kHalf, __half, __nv_bfloat16>,
                             kWide ? kWideTileColumns : kNarrowTileColumns, kA, kB>{});
        });
      });
    });
  });
}

}  // namespace tilewave::gemm_kernel
