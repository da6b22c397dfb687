// From tokens to their rows, and back. Both are bound by memory bandwidth.
#include "experts/rows.cuh"

namespace tilewave::experts {
namespace {

struct Params {
  Tables tables;
  Rows tokens, rows;
  int columns;

  static Params of(const MatrixView& tokens, const MatrixView& rows, const Routing& routing) {
    const Tables tables = checked_tables(routing);
    check_rows("tokens", tokens, routing.tokens, tokens.columns, tokens.dtype);
    check_rows("rows", rows, tables.rows, tokens.columns, tokens.dtype);
    return {tables, Rows::of(tokens), Rows::of(rows), static_cast<int>(tokens.columns)};
  }
};

__global__ void __launch_bounds__(32 * kRowWarps) experts_gather_kernel(Params params) {
  using T = layers::Half;  // Only its size matters.
  constexpr int kAtOnce = 4;
  sm90::wait_for_previous_kernel();
  const int row = own_row();
  if (row >= params.tables.totals().first_row) return;
  const int choice = params.tables.choice_of_row[row], token = choice / params.tables.top_k;
  for (int first = kLaneColumns * sm90::lane_index(); first < params.columns;
       first += kAtOnce * kWarpColumns) {
    Chunk<T> chunks[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + (i * kWarpColumns);
      if (column < params.columns && choice != kNone)
        chunks[i] = params.tokens.at<T>(token, column);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + (i * kWarpColumns);
      if (column < params.columns) params.rows.at<T>(row, column) = chunks[i];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(32 * kRowWarps) experts_sum_kernel(Params params) {
  constexpr int kAtOnce = 8;
  sm90::wait_for_previous_kernel();
  const int token = own_row(), top_k = params.tables.top_k;
  if (token >= params.tables.choices / top_k) return;
  const int* const rows = params.tables.row_of_choice + (token * top_k);
  for (int column = kLaneColumns * sm90::lane_index(); column < params.columns;
       column += kWarpColumns) {
    Floats sum{};
    for (int first = 0; first < top_k; first += kAtOnce) {
      Chunk<T> chunks[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int row = first + i < top_k ? rows[first + i] : kNone;
        if (row != kNone) chunks[i] = params.rows.at<T>(row, column);
      }
#pragma unroll
      for (const Chunk<T>& chunk : chunks) {
        const Floats terms = chunk.widen();
        sum = layers::floats_of<kLaneColumns>([&](int i) { return sum[i] + terms[i]; });
      }
    }
    params.tokens.at<T>(token, column) = Chunk<T>::round(sum, {});
  }
}

}  // namespace
}  // namespace tilewave::experts

void tilewave::gather_rows(const MatrixView& tokens, const MatrixView& rows, const Routing& routing,
                           cudaStream_t stream) {
  using namespace experts;
  launch_by_rows(experts_gather_kernel, rows.rows, Params::of(tokens, rows, routing), stream);
}

void tilewave::sum_rows(const MatrixView& rows, const MatrixView& tokens, const Routing& routing,
                        cudaStream_t stream) {
  using namespace experts;
  launch_by_rows(rows.dtype == DType::kFloat16 ? experts_sum_kernel<layers::Half>
                                               : experts_sum_kernel<layers::BFloat16>,
                 tokens.rows, Params::of(tokens, rows, routing), stream);
}
