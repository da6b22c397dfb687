// The experts' products: the main loop of gemm/kernel.cuh, on tiles that the routing's tables give.
#include <algorithm>
#include <array>
#include <cstdint>

#include "experts/arguments.h"
#include "gemm/epilogue/elementwise.cuh"
#include "gemm/kernel.cuh"
#include "gemm/scheduler/dynamic.cuh"
#include "gemm/variants.cuh"
#include "runtime/current_device.h"
#include "runtime/ticket_counter.h"

namespace tilewave::experts {
namespace {

using namespace gemm_kernel;

static_assert(kBlockRows == kConsumerRows && kBlockRows == kTileK);

constexpr std::array kWidths{kWideTileColumns, 192};

// The width with which `at_once` tiles side by side take least time over these columns.
int width_for(std::int64_t columns, int at_once) {
  return std::ranges::min(kWidths, {}, [&](int width) {
    return ceil_div(columns, at_once * width) * wave_cost(width);
  });
}

// The tiles of rows @ weights.
struct ByRows {
  static constexpr bool kHasIdleConsumers = true;  // In an expert's last tile, half of the time.
  static constexpr bool kReadsTables = true;

  const Group* totals;
  const Group* group_of_tile;
  int column_pairs;
  int steps;

  __device__ __forceinline__ Tickets tickets() const {
    return {.count = totals->first_tile * column_pairs, .draws_first = false};
  }

  __device__ __forceinline__ TileWork work(int ticket, int block) const {
    const Group group = group_of_tile[ticket / column_pairs];
    const auto [row, rows, pair] = PairOfRows::of(ticket, column_pairs, group);
    return {.tile = {row, row, rows, (kGemmClusterBlocks * pair) + block, 0, group.expert},
            .first_step = 0,
            .steps = steps,
            .part = -1};
  }
};

// The tiles of left.T @ right. Each expert's are those of a dense GEMM, whose k is its rows.
struct OverRows {
  static constexpr bool kHasIdleConsumers = false, kReadsTables = true;

  const Group* groups;
  int experts;
  int step_past_the_end;  // It loads as zeros, which is the sum of an expert with no rows.
  TileOrder order;

  __device__ __forceinline__ Tickets tickets() const {
    return {.count = experts * order.tickets(), .draws_first = false};
  }

  __device__ __forceinline__ TileWork work(int ticket, int block) const {
    const Group group = groups[ticket / order.tickets()];
    GemmTile tile = order.tile(ticket % order.tickets(), block);
    tile.matrix = group.expert;
    return {.tile = tile,
            .first_step = group.rows > 0 ? group.first_row / kTileK : step_past_the_end,
            .steps = larger(group.rows / kTileK, 1),
            .part = -1};
  }
};

// The epilogue operation that adds each row's own expert's bias.
struct ExpertBias {
  const void* values;
  const int* expert_of_block;
  int pairs;  // To an expert.

  __device__ __forceinline__ bool is_skipped() const { return values == nullptr; }

  template <class T>
  __device__ __forceinline__ float2 apply(float2 pair, int row, int column) const {
    const std::uint32_t* own =
        sm90::opaque(static_cast<const std::uint32_t*>(values) +
                     (std::int64_t{expert_of_block[row / kBlockRows]} * pairs));
    const float2 bias = sm90::unpack_pair<T>(own[column / 2]);
    return {pair.x + bias.x, pair.y + bias.y};
  }
};

template <class C, class Work, class... Operations>
void launch_grouped(const Operand& a, const Operand& b, const Operand& out, const Work& work,
                    cudaStream_t stream, const Operations&... operations) {
  const int clusters = gemm_clusters(bind_current_device(), /*free_sms=*/0);
  launch<C, DynamicScheduler<Work>, ElementwiseEpilogue<C, NoSignal, Operations...>>(
      {.operands = C::params(a, b),
       .epilogue = {operations..., {}, Output::of(out)},
       .leaves_sms = false,
       .scheduler = {.counter = stream_ticket_counter(stream), .work = work}},
      clusters, stream);
}

MatrixView transposed(const MatrixView& view) {
  return {view.data, view.dtype, view.columns, view.rows, view.column_stride, view.row_stride};
}

}  // namespace
}  // namespace tilewave::experts

void tilewave::grouped_gemm(const MatrixView& rows, const ExpertMatrices& weights, const void* bias,
                            const MatrixView& out, const Routing& routing, cudaStream_t stream) {
  using namespace experts;
  const Tables tables = checked_tables(routing);
  check_rows("rows", rows, tables.rows, rows.columns, rows.dtype);
  check_matrices("weights", weights, rows.columns, rows.dtype);
  check_rows("out", out, tables.rows, weights.first.columns, rows.dtype);
  check_tickets(out.rows, out.columns);
  if (bias != nullptr) check_array("bias", bias, 16);

  const int width = width_for(out.columns, kGemmClusterBlocks);
  const ByRows work{
      .totals = &tables.totals(),
      .group_of_tile = tables.group_of_tile,
      .column_pairs = static_cast<int>(ceil_div(out.columns, kGemmClusterBlocks * width)),
      .steps = static_cast<int>(ceil_div(rows.columns, kTileK))};
  with_tile<kWidths>(rows.dtype, width, [&]<class T, int kColumns>() {
    with_constant(!is_stored_by_rows(weights.first), [&]<bool kKMajor>() {
      launch_grouped<Config<T, kColumns, true, kKMajor, Shares::kA>>(
          {rows}, {weights.first, routing.experts, weights.stride}, {out}, work, stream,
          ExpertBias{bias, tables.expert_of_block, static_cast<int>(out.columns / 2)});
    });
  });
}

void tilewave::grouped_gemm_over_rows(const MatrixView& left, const MatrixView& right,
                                      const ExpertMatrices& out, const Routing& routing,
                                      cudaStream_t stream) {
  using namespace experts;
  const Tables tables = checked_tables(routing);
  check_rows("left", left, tables.rows, left.columns, left.dtype);
  check_rows("right", right, tables.rows, right.columns, left.dtype);
  check_matrices("out", out, left.columns, left.dtype);
  check_rows("out", out.first, left.columns, right.columns, left.dtype);
  check_tickets(routing.experts * ceil_div(left.columns, kBlockRows) * kBlockRows, right.columns);

  const int width = width_for(right.columns, 1);
  const RowRun all{.rows = left.columns};
  const OverRows work{.groups = tables.groups,
                      .experts = tables.experts,
                      .step_past_the_end = tables.rows / kTileK,
                      .order = {{&all, 1},
                                static_cast<int>(ceil_div(right.columns, width)),
                                group_pairs(tables.choices / tables.experts)}};
  with_tile<kWidths>(left.dtype, width, [&]<class T, int kColumns>() {
    launch_grouped<Config<T, kColumns, false, false>>(
        {transposed(left)}, {right}, {out.first, routing.experts, out.stride}, work, stream);
  });
}
