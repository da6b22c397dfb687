#include "experts/arguments.h"

#include "gemm/arguments.h"
#include "gemm/tuning.h"
#include "runtime/addresses.h"
#include "runtime/dtype.h"
#include "runtime/require.h"

namespace tilewave::experts {
namespace {

Tables tables_of_checked_sizes(const Routing& routing) {
  const auto [tokens, top_k, experts, tables] = routing;
  require(experts > 0 && experts <= kMaxExperts, "experts: there are ", experts,
          ", but there must be from 1 to ", kMaxExperts);
  require(tokens > 0 && top_k > 0 && tokens <= kMaxChoices / top_k, "experts: ", tokens,
          " tokens have ", top_k, " choices each, but there must be from 1 to 2^28 in all");
  return Tables::of(routing);
}

void check_matrix(const char* name, const MatrixView& view, std::int64_t rows, DType dtype) {
  require(view.dtype == dtype && element_bytes(dtype) == 2, "experts: ", name, " is ",
          dtype_name(view.dtype), ", but all matrices must be float16, or all bfloat16");
  require(view.rows == rows && view.columns > 0 && view.columns <= kMaxLayerWidth &&
              view.columns % 8 == 0,
          "experts: ", name, " is ", view.rows, " x ", view.columns, ", but must have ", rows,
          " rows, and a multiple of 8 columns from 8 to 2^23");
  require(view.data != nullptr && is_addressable(view), "experts: ", name, " has strides ",
          view.row_stride, " and ", view.column_stride, " at address ", view.data,
          ", but one stride must be 1, and the other and the address multiples of 16 bytes");
}

}  // namespace

Tables checked_tables(const Routing& routing) {
  check_array("tables", routing.tables, 16);
  return tables_of_checked_sizes(routing);
}

void check_rows(const char* name, const MatrixView& view, std::int64_t rows, std::int64_t columns,
                DType dtype) {
  check_matrix(name, view, rows, dtype);
  require(view.columns == columns, "experts: ", name, " has ", view.columns,
          " columns, but must have ", columns);
  require(is_stored_by_rows(view) && (rows == 1 || view.row_stride >= columns), "experts: ", name,
          " has strides ", view.row_stride, " and ", view.column_stride,
          ", but must be stored by rows that do not overlap");
}

void check_matrices(const char* name, const ExpertMatrices& matrices, std::int64_t rows,
                    DType dtype) {
  check_matrix(name, matrices.first, rows, dtype);
  require(matrices.stride > 0 && matrices.stride % 8 == 0 && matrices.stride < (1LL << 39),
          "experts: ", name, " has a stride of ", matrices.stride,
          " between experts, but it must be a positive multiple of 8, under 2^39");
}

void check_array(const char* name, const void* address, int alignment) {
  require(address != nullptr && is_aligned(address, alignment), "experts: ", name, " is ", address,
          ", but must be device memory, aligned to ", alignment, " bytes");
}

void check_tickets(std::int64_t rows, std::int64_t columns) {
  require(ceil_div(rows, kBlockRows) * ceil_div(columns, kNarrowTileColumns) < (1 << 28),
          "experts: a product's result is ", rows, " x ", columns,
          ", which is more than 2^28 tiles");
}

void check(const GatedRows& call, const ExpertGate& gate, const Tables& tables) {
  const MatrixView& hidden = call.hidden;
  check_rows("hidden", hidden, tables.rows, hidden.columns, hidden.dtype);
  check_rows("gate_up", call.gate_up, tables.rows, 2 * hidden.columns, hidden.dtype);
  check_array("weights", call.weights, sizeof(float));
  require(gate.activation <= Activation::kGeluSigmoid, "experts: activation is ",
          static_cast<int>(gate.activation), ", which is no Activation");
  require(gate.limit >= 0, "experts: limit is ", gate.limit, ", but must be 0 or more");
}

}  // namespace tilewave::experts

std::int64_t tilewave::routed_rows(const Routing& routing) {
  return experts::tables_of_checked_sizes(routing).rows;
}

std::int64_t tilewave::routing_words(const Routing& routing) {
  return experts::tables_of_checked_sizes(routing).words;
}
