// out = a @ b + bias, by a persistent kernel with one block on each SM.
//
// The two blocks of a cluster compute tiles of 128 rows in the same columns. Each loads its own
// rows of a, and half of their common part of b for both. In a block:
//   - the producer draws tickets and loads 64 terms of the sums at a time into a ring of stages;
//   - two consumer warpgroups multiply, 64 rows each;
//   - two warps store the results and signal finished bands (epilogue/store.cuh).
// A stage is `filled` when all its bytes are there, and `drained` when both blocks have read it.
#include <cstdint>
#include <type_traits>

#include "gemm/arguments.h"
#include "gemm/epilogue/store.cuh"
#include "gemm/kernel.h"
#include "gemm/scheduler/dynamic.cuh"
#include "gemm/tuning.h"
#include "runtime/ticket_counter.h"
#include "sm90/global_memory.cuh"
#include "sm90/launch.cuh"
#include "sm90/tensor_map.h"
#include "sm90/wgmma.cuh"

namespace tilewave::gemm_kernel {
namespace {

using sm90::kPanelColumns;

constexpr int kThreads = (1 + kConsumers) * sm90::kWarpgroupThreads;
constexpr int kTileK = kPanelColumns;

// A stage's part of one operand: `kExtent` rows of a, or columns of b. `kAlongK` tells whether the
// terms of a sum are adjacent in memory. wgmma can read both forms, so nothing is transposed.
template <class T, int kExtent, bool kAlongK>
struct OperandTile {
  std::conditional_t<kAlongK, sm90::SharedTile<T, kExtent, kTileK>,
                     sm90::SharedTile<T, kTileK, kExtent>>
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
      sm90::load_box<kBlocks>(tile.elements + ((first + box) * kTileK), source,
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
  using TileA = OperandTile<T, kGemmTileRows, kAAlongK>;
  using TileB = OperandTile<T, kTileColumns, kBAlongK>;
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
  SchedulerParams tickets;
  TileOrder order;
};

template <class C>
struct Shared {
  typename C::TileA a[C::kStages];
  typename C::TileB b[C::kStages];
  SubtileBuffer<typename C::T> buffers[kConsumers];
  GemmTile tiles[C::kStages];  // Set in a tile's first stage. A negative band ends the work.
  sm90::Pipe<C::kStages> pipe;
  BufferPipe buffer_pipes[kConsumers];
  TicketInbox inbox;
};

template <class C>
__device__ __forceinline__ void produce(const Params& params, Shared<C>& shared) {
  sm90::Stage<C::kStages> stage;
  TileScheduler scheduler(params.tickets, shared.inbox);
  for (int ticket = scheduler.first(); ticket < params.tickets.tickets;
       ticket = scheduler.next(ticket)) {
    const GemmTile tile = params.order.tile(ticket, sm90::block_in_cluster());
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, stage.advance()) {
      if (step == params.steps - 1) scheduler.draw();
      sm90::Barrier& filled = shared.pipe.claim(stage);
      if (step == 0) shared.tiles[stage.index] = tile;
      filled.arrive_expecting(sizeof(shared.a[0]) + sizeof(shared.b[0]));
      shared.a[stage.index].template load<1>(params.a, tile.a_row, step * kTileK, filled);
      shared.b[stage.index].template load<kGemmClusterBlocks>(
          params.b, tile.column_tile * C::kColumns, step * kTileK, filled);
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
__device__ __forceinline__ void add_bias(sm90::Accumulator<kColumns>& accumulator,
                                         const Params& params, int first_column) {
  const int own = first_column + sm90::fragment_column(sm90::lane_index(), 0);
#pragma unroll
  for (int i = 0; i < accumulator.kSize; i += 4) {
    const int column = smaller(own + sm90::fragment_column(0, i), params.out.columns - 2);
    const float2 bias = sm90::unpack_pair<T>(params.bias_pairs[column / 2]);
    accumulator[i] += bias.x;
    accumulator[i + 1] += bias.y;
    accumulator[i + 2] += bias.x;
    accumulator[i + 3] += bias.y;
  }
}

// A warpgroup's finished rows. They stay in registers until the next tile's products are under
// way, so the tensor cores wait only for the rounding.
template <class C>
struct PendingEpilogue {
  static constexpr int kSubtiles = C::kColumns / kSubtileColumns;
  sm90::PackedTile<typename C::T, C::kColumns> rows{};
  GemmTile tile{.band = -1};
  sm90::Stage<1> phase;

  template <int kSubtile>
  __device__ __forceinline__ void write_subtile(Shared<C>& shared, int consumer) {
    if constexpr (kSubtile < kSubtiles) {
      if (tile.band < 0) return;
      const Subtile subtile{
          .row = tile.out_row + (consumer * kSubtileRows),
          .column = (tile.column_tile * C::kColumns) + (kSubtile * kSubtileColumns),
          .rows = tile.rows - (consumer * kSubtileRows),
          .band = tile.band,
          .ends_tile = kSubtile == kSubtiles - 1};
      shared.buffer_pipes[consumer].put(phase, subtile, [&] {
#pragma unroll
        for (int panel = 0; panel < kSubtilePanels; ++panel) {
          sm90::PackedTile<typename C::T, kPanelColumns> part;
#pragma unroll
          for (int r = 0; r < part.kSize; ++r) {
            part.pairs[r] = rows.pairs[(((kSubtile * kSubtilePanels) + panel) * part.kSize) + r];
          }
          sm90::write_rows(shared.buffers[consumer], static_cast<int>(threadIdx.x / 32 % 4 * 16),
                           panel * kPanelColumns, part);
        }
      });
    }
  }
};

template <class C>
__device__ __forceinline__ void consume(const Params& params, Shared<C>& shared, int consumer) {
  // By then the store of the first subtile has left its buffer.
  constexpr int kStepsBeforeSecondSubtile = 3;
  sm90::Stage<C::kStages> stage;
  sm90::Accumulator<C::kColumns> accumulator;
  PendingEpilogue<C> epilogue;

  const auto left = [&] { return shared.a[stage.index].from(consumer * kSubtileRows); };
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
      sm90::multiply_add(accumulator, left(), right());
      sm90::wait_for_products<1>();
      release(previous);
    }
  };

  for (;; stage.advance()) {
    shared.pipe.wait(stage);
    const GemmTile tile = shared.tiles[stage.index];
    if (sm90::uniform(tile.band) < 0) break;

    sm90::multiply(accumulator, left(), right());
    epilogue.template write_subtile<0>(shared, consumer);
    add_steps(smaller(params.steps, kStepsBeforeSecondSubtile) - 1);
    epilogue.template write_subtile<1>(shared, consumer);
    add_steps(params.steps - kStepsBeforeSecondSubtile);
    sm90::wait_for_products<0>(accumulator);
    release(stage.index);

    if (params.bias_pairs != nullptr) {
      add_bias<typename C::T>(accumulator, params, tile.column_tile * C::kColumns);
    }
    epilogue.rows = sm90::pack<typename C::T>(accumulator);
    epilogue.tile = tile;
  }
  epilogue.template write_subtile<0>(shared, consumer);
  epilogue.template write_subtile<1>(shared, consumer);
  shared.buffer_pipes[consumer].put(epilogue.phase, {.band = -1}, [] {});
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kGemmClusterBlocks)
    multiply_tiles(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= sm90::kMaxSharedBytes);
  auto& shared = sm90::shared_memory<Shared<C>>();
  const int warp = sm90::warp_index();
  if (threadIdx.x == 0) {
    shared.pipe.init(1, kGemmClusterBlocks * kConsumers * sm90::kWarpgroupThreads / 32);
    for (BufferPipe& buffer_pipe : shared.buffer_pipes) buffer_pipe.init();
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
      if (sm90::elect_one()) produce(params, shared);
    } else if (warp <= kConsumers) {
      store_subtiles(params.out, params.order, shared.buffer_pipes[warp - 1],
                     shared.buffers[warp - 1]);
    }
  } else {
    sm90::grow_registers<232>();
    consume(params, shared, (warp / 4) - 1);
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
      .a = map_of(product.a, a_along_k ? kGemmTileRows : kTileK),
      .b = map_of(product.b, b_along_k ? job.tile_columns / kGemmClusterBlocks : kTileK),
      .out = {.map = map_of(product.out, kSubtileRows),
              .data = static_cast<std::uint16_t*>(product.out.data),
              .row_stride = product.out.row_stride,
              .rows = static_cast<int>(product.out.rows),
              .columns = static_cast<int>(product.out.columns),
              .signals = job.signals,
              .delay_ns = job.store_delay_ns},
      .bias_pairs = static_cast<const std::uint32_t*>(product.bias),
      .steps = static_cast<int>(ceil_div(product.a.columns, kTileK)),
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
