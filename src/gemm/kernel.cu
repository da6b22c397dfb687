// out = a @ b + bias, by a persistent kernel with one block on each SM.
//
// The two blocks of a cluster compute tiles of 128 rows in the same columns. Each loads its own
// rows of a, and half of their common part of b for both. In a block:
//   - one thread draws tickets and loads 64 terms of the sums at a time into a ring of stages;
//   - two warpgroups multiply, 64 rows each;
//   - two warps store the results and signal finished bands (output.cuh).
// A stage is `filled` when all its bytes are there, and `drained` when both blocks have read it.
#include <cstdint>
#include <type_traits>

#include "gemm/arguments.h"
#include "gemm/kernel.h"
#include "gemm/output.cuh"
#include "gemm/tickets.cuh"
#include "gemm/tuning.h"
#include "runtime/ticket_counter.h"
#include "sm90/global_memory.cuh"
#include "sm90/launch.cuh"
#include "sm90/tensor_map.h"
#include "sm90/wgmma.cuh"

namespace tilewave::gemm_kernel {
namespace {

using sm90::kPanelColumns;

constexpr int kThreads = (1 + kComputingGroups) * sm90::kWarpgroupThreads;
constexpr int kDepth = kPanelColumns;

// A stage's part of one operand: `kExtent` rows of a, or columns of b. `kAlongK` tells whether the
// terms of a sum are adjacent in memory. wgmma can read both forms, so nothing is transposed.
template <class T, int kExtent, bool kAlongK>
struct Slab {
  std::conditional_t<kAlongK, sm90::SharedTile<T, kExtent, kDepth>,
                     sm90::SharedTile<T, kDepth, kExtent>>
      tile;

  // Loads this block's share of what `kBlocks` blocks have in common.
  template <int kBlocks>
  __device__ __forceinline__ void load(const CUtensorMap& source, int origin, int k,
                                       sm90::Barrier& filled) {
    constexpr int kShare = kExtent / kBlocks;
    const int first = kBlocks == 1 ? 0 : sm90::block_in_cluster() * kShare;
#pragma unroll
    for (int box = 0; box < kShare; box += kAlongK ? kShare : kPanelColumns) {
      const int at = origin + first + box;
      sm90::load_box<kBlocks>(tile.elements + ((first + box) * kDepth), source,
                              kAlongK ? sm90::Corner{k, at} : sm90::Corner{at, k}, filled);
    }
  }

  __device__ __forceinline__ auto from(int first) const {
    if constexpr (kAlongK) {
      return sm90::rows_of</*kInCluster=*/true>(tile, first);
    } else {
      return sm90::columns_of</*kInCluster=*/true>(tile, first);
    }
  }
};

template <class Element, int kTileColumns, bool kAAlongK, bool kBAlongK>
struct Config {
  using T = Element;
  using SlabA = Slab<T, kGemmTileRows, kAAlongK>;
  using SlabB = Slab<T, kTileColumns, kBAlongK>;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kStages = kColumns == kWideTileColumns ? 4 : 6;
  static_assert(kStages + 2 <= TicketInbox::kSlots);
};

struct Params {
  CUtensorMap a;
  CUtensorMap b;
  Output out;
  const std::uint32_t* bias_pairs;
  int steps;
  bool leaves_sms;
  TicketSource tickets;
  TileOrder order;
};

template <class C>
struct Shared {
  typename C::SlabA a[C::kStages];
  typename C::SlabB b[C::kStages];
  PieceTile<typename C::T> pieces[kComputingGroups];
  GemmTile tiles[C::kStages];  // Set in a tile's first stage. A negative band ends the work.
  sm90::Pipe<C::kStages> pipe;
  Outbox outboxes[kComputingGroups];
  TicketInbox inbox;
};

template <class C>
__device__ __forceinline__ void load(const Params& params, Shared<C>& shared) {
  sm90::Stage<C::kStages> stage;
  TicketTaker taker(params.tickets, shared.inbox);
  for (int ticket = taker.first(); ticket < params.tickets.tickets; ticket = taker.next(ticket)) {
    const GemmTile tile = params.order.tile(ticket, sm90::block_in_cluster());
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, stage.advance()) {
      if (step == params.steps - 1) taker.draw();
      sm90::Barrier& filled = shared.pipe.claim(stage);
      if (step == 0) shared.tiles[stage.index] = tile;
      filled.arrive_expecting(sizeof(shared.a[0]) + sizeof(shared.b[0]));
      shared.a[stage.index].template load<1>(params.a, tile.a_row, step * kDepth, filled);
      shared.b[stage.index].template load<kGemmClusterBlocks>(
          params.b, tile.column_tile * C::kColumns, step * kDepth, filled);
    }
  }

  sm90::Barrier& filled = shared.pipe.claim(stage);
  shared.tiles[stage.index].band = -1;
  filled.arrive();
  // The block stays until the other's last arrivals have come.
  for (int left = C::kStages - 1; left > 0; --left) {
    stage.advance();
    shared.pipe.claim(stage);
  }
}

template <class T, int kColumns>
__device__ __forceinline__ void add_bias(sm90::Accumulator<kColumns>& sums, const Params& params,
                                         int first_column) {
  const int own = first_column + sm90::fragment_column(sm90::lane_index(), 0);
#pragma unroll
  for (int i = 0; i < sums.kSize; i += 4) {
    const int column = smaller(own + sm90::fragment_column(0, i), params.out.columns - 2);
    const float2 bias = sm90::unpack_pair<T>(params.bias_pairs[column / 2]);
    sums[i] += bias.x;
    sums[i + 1] += bias.y;
    sums[i + 2] += bias.x;
    sums[i + 3] += bias.y;
  }
}

// A warpgroup's finished rows. They stay in registers until the next tile's products are under
// way, so the tensor cores wait only for the rounding.
template <class C>
struct Finished {
  static constexpr int kPieces = C::kColumns / kPieceColumns;
  sm90::PackedTile<typename C::T, C::kColumns> rows{};
  GemmTile tile{.band = -1};
  sm90::Stage<1> turn;

  template <int kPiece>
  __device__ __forceinline__ void hand_over(Shared<C>& shared, int group) {
    if constexpr (kPiece < kPieces) {
      if (tile.band < 0) return;
      const Piece piece{.row = tile.out_row + (group * kPieceRows),
                        .column = (tile.column_tile * C::kColumns) + (kPiece * kPieceColumns),
                        .rows = tile.rows - (group * kPieceRows),
                        .band = tile.band,
                        .ends_tile = kPiece == kPieces - 1};
      shared.outboxes[group].put(turn, piece, [&] {
#pragma unroll
        for (int panel = 0; panel < kPiecePanels; ++panel) {
          sm90::PackedTile<typename C::T, kPanelColumns> part;
#pragma unroll
          for (int r = 0; r < part.kSize; ++r) {
            part.pairs[r] = rows.pairs[(((kPiece * kPiecePanels) + panel) * part.kSize) + r];
          }
          sm90::write_rows(shared.pieces[group], static_cast<int>(threadIdx.x / 32 % 4 * 16),
                           panel * kPanelColumns, part);
        }
      });
    }
  }
};

template <class C>
__device__ __forceinline__ void compute(const Params& params, Shared<C>& shared, int group) {
  // By then the store of the first piece has left the outbox.
  constexpr int kStepsBeforeSecondPiece = 3;
  sm90::Stage<C::kStages> stage;
  sm90::Accumulator<C::kColumns> sums;
  Finished<C> finished;

  const auto left = [&] { return shared.a[stage.index].from(group * kPieceRows); };
  const auto right = [&] { return shared.b[stage.index].from(0); };
  const auto release = [&](int index) {
    sm90::arrive_in_every_block<kGemmClusterBlocks>(shared.pipe.drained[index]);
  };
  const auto add_steps = [&](int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      const int previous = stage.index;
      stage.advance();
      shared.pipe.wait(stage);
      sm90::multiply_add(sums, left(), right());
      sm90::wait_for_products<1>();
      release(previous);
    }
  };

  for (;; stage.advance()) {
    shared.pipe.wait(stage);
    const GemmTile tile = shared.tiles[stage.index];
    if (sm90::uniform(tile.band) < 0) break;

    sm90::multiply(sums, left(), right());
    finished.template hand_over<0>(shared, group);
    add_steps(smaller(params.steps, kStepsBeforeSecondPiece) - 1);
    finished.template hand_over<1>(shared, group);
    add_steps(params.steps - kStepsBeforeSecondPiece);
    sm90::wait_for_products<0>(sums);
    release(stage.index);

    if (params.bias_pairs != nullptr) {
      add_bias<typename C::T>(sums, params, tile.column_tile * C::kColumns);
    }
    finished.rows = sm90::pack<typename C::T>(sums);
    finished.tile = tile;
  }
  finished.template hand_over<0>(shared, group);
  finished.template hand_over<1>(shared, group);
  shared.outboxes[group].put(finished.turn, {.band = -1}, [] {});
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kGemmClusterBlocks)
    multiply_tiles(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= sm90::kMaxSharedBytes);
  auto& shared = sm90::shared_memory<Shared<C>>();
  const int warp = sm90::warp_index();
  if (threadIdx.x == 0) {
    shared.pipe.init(1, kGemmClusterBlocks * kComputingGroups * sm90::kWarpgroupThreads / 32);
    for (Outbox& outbox : shared.outboxes) outbox.init();
    shared.inbox.init();
  } else if (threadIdx.x == 32) {
    sm90::prefetch(params.a);
    sm90::prefetch(params.b);
    sm90::prefetch(params.out.map);
  }
  sm90::publish_barriers_to_cluster();
  // A next kernel that started early would take the SMs that were left free.
  sm90::wait_for_previous_kernel(!params.leaves_sms);

  if (warp < 4) {
    sm90::shrink_registers<40>();
    if (warp == 0) {
      if (sm90::elect_one()) load(params, shared);
    } else if (warp <= kComputingGroups) {
      store_pieces(params.out, params.order, shared.outboxes[warp - 1], shared.pieces[warp - 1]);
    }
  } else {
    sm90::grow_registers<232>();
    compute(params, shared, (warp / 4) - 1);
  }
}

CUtensorMap map_of(const MatrixView& view, int box_lines) {
  return is_stored_by_rows(view)
             ? sm90::make_matrix_map(view.data, view.rows, view.columns, view.row_stride, box_lines)
             : sm90::make_matrix_map(view.data, view.columns, view.rows, view.column_stride,
                                     box_lines);
}

// Calls `function` with `flag` as a type.
template <class Function>
void with_constant(bool flag, Function function) {
  flag ? function(std::true_type{}) : function(std::false_type{});
}

}  // namespace
}  // namespace tilewave::gemm_kernel

namespace tilewave {

void launch_gemm(const GemmJob& job) {
  using namespace gemm_kernel;
  const Product& product = job.product;
  const bool a_along_k = is_stored_by_rows(product.a);
  const bool b_along_k = !is_stored_by_rows(product.b);
  const Params params{
      .a = map_of(product.a, a_along_k ? kGemmTileRows : kDepth),
      .b = map_of(product.b, b_along_k ? job.tile_columns / kGemmClusterBlocks : kDepth),
      .out = {.map = map_of(product.out, kPieceRows),
              .data = static_cast<std::uint16_t*>(product.out.data),
              .row_stride = product.out.row_stride,
              .rows = static_cast<int>(product.out.rows),
              .columns = static_cast<int>(product.out.columns),
              .signals = job.signals,
              .delay_ns = job.store_delay_ns},
      .bias_pairs = static_cast<const std::uint32_t*>(product.bias),
      .steps = static_cast<int>(ceil_div(product.a.columns, kDepth)),
      .leaves_sms = job.leaves_sms,
      .tickets = {.counter = stream_ticket_counter(job.stream),
                  .tickets = job.order.tickets(),
                  .draws_first = job.signals.bands > 0},
      .order = job.order};

  with_constant(product.a.dtype == DType::kFloat16, [&]<bool kHalf>(std::bool_constant<kHalf>) {
    with_constant(job.tile_columns == kWideTileColumns, [&]<bool kWide>(std::bool_constant<kWide>) {
      with_constant(a_along_k, [&]<bool kAAlongK>(std::bool_constant<kAAlongK>) {
        with_constant(b_along_k, [&]<bool kBAlongK>(std::bool_constant<kBAlongK>) {
          using C = Config<std::conditional_t<kHalf, __half, __nv_bfloat16>,
                           kWide ? kWideTileColumns : kNarrowTileColumns, kAAlongK, kBAlongK>;
          sm90::launch(multiply_tiles<C>,
                       {job.clusters * kGemmClusterBlocks, kThreads, sizeof(Shared<C>)}, job.stream,
                       params);
        });
      });
    });
  });
}

}  // namespace tilewave
