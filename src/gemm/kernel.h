// The launch of the product's kernel, for arguments that have been checked.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/scheduler/tile_order.h"
#include "tilewave/gemm.h"

namespace tilewave {

struct GemmJob {
  Product product;
  BandSignals signals;
  TileOrder order;
  int tile_columns = 0;
  int clusters = 0;  // No more than there are tickets.
  bool leaves_sms = false;
  unsigned store_delay_ns = 0;
  cudaStream_t stream = nullptr;
};

void launch_gemm(const GemmJob& job);

}  // namespace tilewave
