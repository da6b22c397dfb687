#include "tilewave/gemm.h"

#include <algorithm>
#include <cstdlib>

#include "gemm/arguments.h"
#include "gemm/kernel.h"
#include "gemm/tuning.h"
#include "runtime/current_device.h"
#include "runtime/require.h"

namespace tilewave {
namespace {

// For tests. A store ends sooner than NCCL can start, which would hide a signal that came first.
unsigned store_delay_ns() { return std::getenv("TILEWAVE_LATE_STORES") != nullptr ? 100'000 : 0; }

}  // namespace

void gemm(const Product& product, const GemmOptions& options, cudaStream_t stream) {
  check_gemm(product, options);
  const int sms = bind_current_device();
  require(options.free_sms >= 0 && options.free_sms <= sms - kGemmClusterBlocks,
          "gemm: free_sms is ", options.free_sms, ", but must be from 0 to ",
          sms - kGemmClusterBlocks, " on this GPU");

  const RowRun all{.rows = product.a.rows};
  GemmJob job{.product = product,
              .signals = options.signals,
              .order = {options.runs.empty() ? std::span(&all, 1) : options.runs, 1,
                        group_pairs(product.a.columns)},
              .leaves_sms = options.free_sms > 0,
              .store_delay_ns = options.signals.bands > 0 ? store_delay_ns() : 0,
              .stream = stream};
  const int pair_rows = job.order.tickets();
  const int clusters = gemm_clusters(sms, options.free_sms);
  job.tile_columns = choose_tile_columns(pair_rows, product.b.columns, clusters);
  job.order.column_tiles = static_cast<int>(ceil_div(product.b.columns, job.tile_columns));
  job.clusters = std::min(clusters, job.order.tickets());
  launch_gemm(job);
}

}  // namespace tilewave
