// Matrix products on Hopper that can tell other streams which rows are finished.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "tilewave/tensor.h"

namespace tilewave {

// A strided matrix in device memory. It owns nothing.
struct MatrixView {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;  // In elements.
  std::int64_t column_stride = 1;
};

// Whether the kernel can read `view` where it lies: one stride is 1, and the other and the address
// are positive multiples of 16 bytes.
bool is_addressable(const MatrixView& view);

// out = a @ b + bias, summed in float32. `a`, `b` and `bias` are all float16 or all bfloat16, and
// the two matrices are addressable. No size is 0 or over 2^30.
//
// `out` is stored by rows, and overlaps no input. It has the same dtype, or is float32 with an even
// n and rows that are aligned to 8 bytes. At 16 bits its rows may start anywhere, but it is faster
// if it is addressable, which it must be for `adds`.
struct Product {
  MatrixView a;  // m x k
  MatrixView b;  // k x n
  MatrixView out;
  // If given: n adjacent elements, and one more if n is odd, aligned to 16 bytes.
  const void* bias = nullptr;
  // The result is rounded to the dtype of `out`, and then added to it. Float32 flushes subnormals.
  bool adds = false;
};

inline constexpr int kMaxBands = 16;
inline constexpr int kMaxRowRuns = 128;
// The largest tile, which one SM computes at a time. These are tuning, and may change.
inline constexpr int kGemmTileRows = 128;
inline constexpr int kWideTileColumns = 256;

// Consecutive rows of `a`, and where their results go. If `a` is stored by columns, `a_row` is a
// multiple of 8. Rows are computed 128 at a time, so other lengths waste some work.
struct RowRun {
  std::int64_t a_row = 0;
  std::int64_t out_row = 0;
  std::int64_t rows = 0;
  int band = 0;
};

// Once band j < `bands` is stored and visible to the whole system, flags[j] is set to `value`,
// which cuStreamWaitValue32 can wait for. Enqueue the product before any such wait. A band may be
// signalled a little ahead of the one before it.
struct BandSignals {
  int bands = 0;
  std::uint32_t* flags = nullptr;
  std::uint32_t* counters = nullptr;  // One for each band. They must be 0, and are left at 0.
  std::uint32_t value = 0;
};

struct GemmOptions {
  // The kernel leaves at least this many SMs to others.
  int free_sms = 0;
  // The rows to compute, band after band from band 0, none empty. By default: all, as one band.
  // These two need an addressable 16-bit `out`, n a multiple of 8, and no `adds`.
  std::span<const RowRun> runs;
  BandSignals signals;
  // Optional. It lets SMs that would be idle take a part of another's sum over k.
  Workspace workspace = {};
};

// What `workspace` must hold on the current device, if it is given. It is 0 unless that would save
// time, and so with runs or signals.
std::size_t workspace_bytes(const Product& product, const GemmOptions& options);

// Enqueues the product on `stream`, on the current device, and never waits for it. Results are the
// same bit for bit on every run, and without a workspace, also with all options.
//
// Throws std::invalid_argument for bad input, and std::runtime_error if CUDA fails or the device is
// not a Hopper GPU.
void gemm(const Product& product, const GemmOptions& options, cudaStream_t stream);

}  // namespace tilewave
