#include "gemm/arguments.h"

#include <cstdint>
#include <limits>

#include "gemm/tuning.h"
#include "runtime/addresses.h"
#include "runtime/dtype.h"
#include "runtime/require.h"

namespace tilewave {
namespace {

constexpr std::int64_t kMaxSize = std::int64_t{1} << 30;
constexpr std::int64_t kMaxStride = std::int64_t{1} << 39;  // TMA's is 2^40 bytes.
constexpr int kAlignment = 8;                               // Elements.

// For so many lines of `length` elements.
bool has_contiguous_lines(std::int64_t lines, std::int64_t line_stride, std::int64_t length,
                          std::int64_t element_stride) {
  return (element_stride == 1 || length <= 1) &&
         (lines <= 1 ||
          (line_stride > 0 && line_stride < kMaxStride && line_stride % kAlignment == 0));
}

// Returns whether it has elements.
bool check_sizes(const char* name, const MatrixView& view) {
  require(view.rows >= 0 && view.columns > 0 && view.rows <= kMaxSize && view.columns <= kMaxSize,
          "gemm: ", name, " is ", view.rows, " x ", view.columns,
          ", but sizes must be from 1 to 2^30");
  require(view.rows == 0 || view.data != nullptr, "gemm: ", name, " has no data");
  return view.rows > 0;
}

void check_matrix(const char* name, const MatrixView& view, DType dtype) {
  require(view.dtype == dtype, "gemm: ", name, " is ", dtype_name(view.dtype), ", but must be ",
          dtype_name(dtype), ", as a is");
  require(!check_sizes(name, view) || is_addressable(view), "gemm: ", name, " has strides ",
          view.row_stride, " and ", view.column_stride, " at address ", view.data,
          ", but one stride must be 1, and the other and the address multiples of 16 bytes");
}

void check_out(const Product& product) {
  const MatrixView& out = product.out;
  const bool is_float = out.dtype == DType::kFloat32;
  require(is_float || out.dtype == product.a.dtype, "gemm: out is ", dtype_name(out.dtype),
          ", but must be float32, or ", dtype_name(product.a.dtype), " as a is");
  check_sizes("out", out);
  require(out.columns == product.b.columns, "gemm: b has ", product.b.columns, " columns and out ",
          out.columns, ", but both must have the same number");
  require((out.column_stride == 1 || out.columns == 1) &&
              (out.rows <= 1 || out.row_stride >= out.columns),
          "gemm: out has strides ", out.row_stride, " and ", out.column_stride,
          ", but must be stored by rows that do not overlap");
  if (is_float) {
    require(out.columns % 2 == 0 && (out.rows <= 1 || out.row_stride % 2 == 0) &&
                is_aligned(out.data, 8),
            "gemm: out is float32 with ", out.columns, " columns and a stride of ", out.row_stride,
            " at address ", out.data, ", but each must be a multiple of 8 bytes");
  } else {
    require(is_aligned(out.data, 2), "gemm: out is at ", out.data, ", but must be aligned");
    require(!product.adds || has_addressable_rows(out), "gemm: out has a stride of ",
            out.row_stride, " at address ", out.data,
            ", but to be added to, it needs multiples of 16 bytes");
  }
}

void check_matrices(const Product& product) {
  const auto& [a, b, out, bias, adds] = product;
  require(a.dtype == DType::kFloat16 || a.dtype == DType::kBFloat16, "gemm: a is ",
          dtype_name(a.dtype), ", but must be float16 or bfloat16");
  check_matrix("a", a, a.dtype);
  check_matrix("b", b, a.dtype);
  require(b.rows == a.columns, "gemm: b has ", b.rows, " rows, but must have as many as a has ",
          "columns, ", a.columns);
  check_out(product);
  require(is_aligned(bias, 16), "gemm: bias is at ", bias, ", but must be aligned to 16 bytes");
  const std::int64_t tiles = ceil_div(out.rows, kGemmTileRows) + kMaxRowRuns + kMaxBands;
  require(tiles * ceil_div(out.columns, kNarrowTileColumns) < std::numeric_limits<int>::max() / 8,
          "gemm: out is ", out.rows, " x ", out.columns, ", which is more than 2^28 tiles");
}

// Returns the number of bands.
int check_runs(const Product& product, std::span<const RowRun> runs) {
  require(runs.size() <= kMaxRowRuns, "gemm: there are ", runs.size(), " runs, but at most ",
          kMaxRowRuns, " are accepted");
  int bands = 0;
  std::int64_t rows = 0;
  for (const RowRun& run : runs) {
    require(run.band >= 0 && run.band < kMaxBands && (run.band == bands || run.band == bands - 1),
            "gemm: a run is in band ", run.band, " after ", bands,
            " bands, but bands must count up from 0 to at most ", kMaxBands - 1);
    require(run.rows > 0 && run.a_row >= 0 && run.a_row <= product.a.rows - run.rows &&
                run.out_row >= 0 && run.out_row <= product.out.rows - run.rows,
            "gemm: a run takes ", run.rows, " rows from row ", run.a_row, " of ", product.a.rows,
            " to row ", run.out_row, " of ", product.out.rows, ", but must lie within both");
    require(is_stored_by_rows(product.a) || run.a_row % kAlignment == 0,
            "gemm: a is stored by columns, so a run must start at a multiple of 8, not at row ",
            run.a_row);
    bands = run.band + 1;
    rows += run.rows;
  }
  require(rows <= product.out.rows, "gemm: the runs have ", rows, " rows, but out has only ",
          product.out.rows);
  return bands;
}

}  // namespace

bool is_stored_by_rows(const MatrixView& view) {
  return has_contiguous_lines(view.rows, view.row_stride, view.columns, view.column_stride);
}

bool is_addressable(const MatrixView& view) {
  return is_aligned(view.data, 16) &&
         (is_stored_by_rows(view) ||
          has_contiguous_lines(view.columns, view.column_stride, view.rows, view.row_stride));
}

bool has_addressable_rows(const MatrixView& view) {
  return is_aligned(view.data, 16) && is_stored_by_rows(view);
}

void check_banded_operands(const Product& product) {
  check_matrices(product);
  const MatrixView& out = product.out;
  require(out.dtype == product.a.dtype && !product.adds,
          "gemm: a product in bands cannot have a float32 out, or add to it");
  require(out.columns % kAlignment == 0 && has_addressable_rows(out), "gemm: out has ", out.columns,
          " columns and a stride of ", out.row_stride, " at address ", out.data,
          ", but for a product in bands, each must be a multiple of 16 bytes");
}

void check_gemm(const Product& product, const GemmOptions& options) {
  is_in_bands(options) ? check_banded_operands(product) : check_matrices(product);
  if (options.runs.empty()) {
    require(product.a.rows > 0 && product.out.rows == product.a.rows, "gemm: a has ",
            product.a.rows, " rows and out ", product.out.rows,
            ", but both must have the same number, from 1");
  }
  const int bands = options.runs.empty() ? 1 : check_runs(product, options.runs);
  const BandSignals& signals = options.signals;
  require(signals.bands >= 0 && signals.bands <= bands, "gemm: ", signals.bands,
          " bands are to be signalled, but there are ", bands);
  require(signals.bands == 0 || (signals.flags != nullptr && signals.counters != nullptr),
          "gemm: bands are to be signalled, but flags or counters are missing");
}

}  // namespace tilewave
