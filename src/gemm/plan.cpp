#include "gemm/plan.h"

#include "gemm/arguments.h"
#include "runtime/addresses.h"
#include "runtime/current_device.h"
#include "runtime/require.h"

namespace tilewave {

std::size_t workspace_bytes(const Tiling& tiling) {
  return tiling.split.pairs == 0 ? 0 : kGemmCounterBytes + tiling.partial_sum_bytes();
}

Tiling checked_tiling(const Product& product, const GemmOptions& options, bool has_workspace) {
  check_gemm(product, options);
  const int sms = bind_current_device();
  require(options.free_sms >= 0 && options.free_sms <= sms - kGemmClusterBlocks,
          "gemm: free_sms is ", options.free_sms, ", but must be from 0 to ",
          sms - kGemmClusterBlocks, " on this GPU");
  return choose_tiling(product, options.runs, gemm_clusters(sms, options.free_sms),
                       has_workspace && !is_in_bands(options));
}

unsigned* counters_of_split(const Tiling& tiling, Workspace workspace, cudaStream_t stream) {
  require(workspace.bytes >= workspace_bytes(tiling) && is_aligned(workspace.data, 16),
          "gemm: workspace has ", workspace.bytes, " bytes at ", workspace.data,
          ", but this call needs ", workspace_bytes(tiling), ", aligned to 16");
  return zeroed_ticket_counter(stream, static_cast<unsigned*>(workspace.data), kStreamCounters);
}

std::size_t workspace_bytes(const Product& product, const GemmOptions& options) {
  return workspace_bytes(checked_tiling(product, options, /*has_workspace=*/true));
}

}  // namespace tilewave
