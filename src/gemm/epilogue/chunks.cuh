// The epilogue for work that is too long to keep the tensor cores waiting, or has several outputs.
//
// A consumer rounds its tile, and works on it between the k-steps of the next one. Each warp passes
// its own 16 rows through shared memory, a panel at a time, so that a lane holds a chunk: 16
// adjacent bytes of a row. In a turn, a warp takes 4 rows of a panel. The turns are spread evenly
// over the k-steps, and so is their traffic to global memory.
//
// `Work` is the kernel's parameter that says what becomes of a chunk:
//   kProducts: 2 if the tile's left and right halves are the same columns of two products.
//   kInputs: how many chunks of other matrices it needs. With any, kProducts is 1.
//   input(index, place): the ChunkAddress of such a chunk.
//   finish(chunks, place): takes a chunk of each product and each input, and writes the results.
//
// Inputs are copied to shared memory two turns ahead. Were they loaded to registers, ptxas would
// wait for them before the next k-step.
#pragma once

#include "gemm/config.cuh"

namespace tilewave::gemm_kernel {

struct ChunkPlace {
  int row;
  int column;
  bool is_inside;  // A tile can reach past the output.
};

struct ChunkAddress {
  void* address;
  bool exists;
};

template <class C, class Work>
class ChunkEpilogue {
  using T = typename C::T;
  using Panel = sm90::PackedTile<T, kPanelColumns>;
  static_assert(C::kColumns == 4 * kPanelColumns);
  static constexpr int kProducts = Work::kProducts, kInputs = Work::kInputs;
  static_assert(kInputs == 0 || kProducts == 1);
  static constexpr int kColumns = C::kColumns / kProducts;  // Of each product.
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kTurnsOfPanel = 4, kTurnRows = 16 / kTurnsOfPanel;
  static constexpr int kTurns = kTurnsOfPanel * kPanels, kTurnsAhead = 2;

 public:
  struct Params {
    Work work;
    const void* biases[kProducts];  // Each may be null.
    int rows;
    int columns;
  };
  // The second panel holds the second product, or the inputs.
  using Buffers = sm90::SharedTile<T, kConsumerRows, 2 * kPanelColumns>[kConsumers];
  struct Shared {
    __device__ __forceinline__ void init() {}
  };

  static __device__ __forceinline__ void prefetch(const Params& /*params*/) {}

  __device__ __forceinline__ ChunkEpilogue(Buffers& buffers, Shared& /*shared*/, int consumer)
      : buffers_(buffers), consumer_(consumer) {}

  __device__ __forceinline__ void take(const Params& params,
                                       sm90::Accumulator<C::kColumns>& accumulator,
                                       const GemmTile& tile) {
    top_ = tile.out_row + (consumer_ * kConsumerRows) + warp_row();
    left_ = tile.column_tile * kColumns;
    add_biases(params, accumulator);
    rounded_ = sm90::pack<T>(accumulator);
    write_panel(0);
#pragma unroll
    for (int turn = 0; turn < kTurnsAhead; ++turn) fetch_inputs(params, turn);
  }

  // Clearing the rounded tile tells ptxas that its registers were free.
  __device__ __forceinline__ void take_nothing() {
    rounded_ = {};
    left_ = kNoTile;
  }

  template <class AddSteps>
  __device__ __forceinline__ void interleave(const Params& params, int steps, AddSteps add_steps) {
    const bool has_tile = sm90::uniform(left_) != kNoTile;
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn) {
      add_steps(((turn + 1) * steps / kTurns) - (turn * steps / kTurns));
      if (has_tile) take_turn(params, turn);
    }
  }

  __device__ __forceinline__ void finish(const Params& params) {
    interleave(params, 0, [](int /*count*/) {});
  }

  // The store warps have nothing to do.
  template <class Schedule>
  static __device__ __forceinline__ void store(const Params& /*params*/,
                                               const Schedule& /*schedule*/, Buffers& /*buffers*/,
                                               Shared& /*shared*/, int /*consumer*/) {}

 private:
  __device__ __forceinline__ void add_biases(const Params& params,
                                             sm90::Accumulator<C::kColumns>& accumulator) const {
    constexpr int kSize = kColumns / 2;
    const int first = left_ + sm90::fragment_column(sm90::lane_index(), 0);
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      const auto* const pairs = static_cast<const std::uint32_t*>(params.biases[product]);
      if (pairs == nullptr) continue;
#pragma unroll
      for (int i = 0; i < kSize; i += 2) {
        const int column = smaller(first + sm90::fragment_column(0, i), params.columns - 2);
        const float2 bias = sm90::unpack_pair<T>(pairs[column / 2]);
        accumulator[(product * kSize) + i] += bias.x;
        accumulator[(product * kSize) + i + 1] += bias.y;
      }
    }
  }

  // Writes this panel of each product to the buffer. `panel` must be known at compile time.
  __device__ __forceinline__ void write_panel(int panel) {
    __syncwarp();
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      Panel part;
#pragma unroll
      for (int r = 0; r < part.kSize; ++r) {
        part.pairs[r] = rounded_.pairs[(((product * kPanels) + panel) * part.kSize) + r];
      }
      sm90::write_rows(buffers_[consumer_], warp_row(), product * kPanelColumns, part);
    }
    __syncwarp();
  }

  // Of a lane's chunk, among the warp's rows and a product's columns of the tile.
  static __device__ __forceinline__ int row_of(int turn) {
    return (turn % kTurnsOfPanel * kTurnRows) + (sm90::lane_index() / 8);
  }
  static __device__ __forceinline__ int column_of(int turn) {
    return (turn / kTurnsOfPanel * kPanelColumns) + (sm90::lane_index() % 8 * 8);
  }

  __device__ __forceinline__ ChunkPlace place(const Params& params, int turn) const {
    const int row = top_ + row_of(turn), column = left_ + column_of(turn);
    return {row, column, turn < kTurns && row < params.rows && column < params.columns};
  }

  __device__ __forceinline__ uint4& chunk_at(int offset_bytes) const {
    return reinterpret_cast<uint4*>(buffers_[consumer_].elements)[offset_bytes / 16];
  }

  // Each lane has slots of its own, in its warp's rows of the second panel.
  __device__ __forceinline__ uint4& input_of(int turn, int input) const {
    static_assert(kTurnsAhead * kInputs * 32 * 16 <= 16 * sm90::kPanelRowBytes);
    const int slot = (((turn % kTurnsAhead * kInputs) + input) * 32) + sm90::lane_index();
    return chunk_at(((kConsumerRows + warp_row()) * sm90::kPanelRowBytes) + (slot * 16));
  }

  // It closes a group even if it copies nothing, since take_turn() waits by counting groups.
  __device__ __forceinline__ void fetch_inputs(const Params& params, int turn) const {
    if constexpr (kInputs > 0) {
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        const auto [source, exists] = params.work.input(input, place(params, turn));
        sm90::start_copy_if(exists, &input_of(turn, input), source);
      }
      sm90::close_copy_group();
    }
  }

  __device__ __forceinline__ void take_turn(const Params& params, int turn) {
#pragma unroll
    for (int panel = 1; panel < kPanels; ++panel) {
      if (turn == panel * kTurnsOfPanel) write_panel(panel);
    }
    uint4 chunks[kProducts + kInputs];
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      const int column = (column_of(turn) % kPanelColumns) + (product * kPanelColumns);
      chunks[product] =
          chunk_at(sm90::tile_offset_bytes(kConsumerRows, warp_row() + row_of(turn), column));
    }
    if constexpr (kInputs > 0) {
      sm90::wait_for_copy_groups<kTurnsAhead - 1>();
#pragma unroll
      for (int input = 0; input < kInputs; ++input)
        chunks[kProducts + input] = input_of(turn, input);
    }
    params.work.finish(chunks, place(params, turn));
    fetch_inputs(params, turn + kTurnsAhead);
  }

  Buffers& buffers_;
  int consumer_;
  int top_ = 0;  // Of the warp's rows.
  int left_ = kNoTile;
  sm90::PackedTile<T, C::kColumns> rounded_{};
};

}  // namespace tilewave::gemm_kernel
