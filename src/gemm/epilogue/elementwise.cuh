// The epilogue with one output. It applies `Operations` to the accumulator, from left to
// right, then rounds and stores it. bias.cuh has an operation, and band_signal.cuh a `Signal`.
#pragma once

#include "gemm/epilogue/store.cuh"

namespace tilewave::gemm_kernel {

struct NoSignal {
  __device__ __forceinline__ void before_subtile() const {}
  template <class Schedule>
  __device__ __forceinline__ void after_tile(const Schedule& /*schedule*/, int /*band*/) const {}
};

// Each consumer thread has one of these. The rounded tile stays in it until the next tile's wgmma
// are under way, so the tensor cores wait only for the operations and the rounding.
template <class C, class Signal, class... Operations>
class ElementwiseEpilogue {
  using T = typename C::T;
  // A subtile is whole panels. If the tile is not, the second overlaps the first.
  static constexpr int kSecondPanels = ceil_div(C::kColumns, kPanelColumns) - kSubtilePanels;
  static constexpr int kSubtiles = kSecondPanels > 0 ? 2 : 1;
  static_assert(kSecondPanels >= 0 && kSecondPanels <= kSubtilePanels);

 public:
  struct Params : Operations... {
    Signal signal;
    Output out;
  };
  using Buffers = SubtileBuffer<T>[kConsumers];
  struct Shared {
    BufferPipe pipes[kConsumers];

    __device__ __forceinline__ void init() {
      for (BufferPipe& pipe : pipes) pipe.init();
    }
  };

  static __device__ __forceinline__ void prefetch(const Params& params) {
    if (params.out.has_map) sm90::prefetch(params.out.map.map);
  }

  __device__ __forceinline__ ElementwiseEpilogue(Buffers& buffers, Shared& shared, int consumer)
      : buffers_(buffers), shared_(shared), consumer_(consumer) {}

  // The accumulator is free again when this returns.
  __device__ __forceinline__ void take(const Params& params,
                                       sm90::Accumulator<C::kColumns>& accumulator,
                                       const GemmTile& tile) {
    (apply<Operations>(params, params.out, accumulator, tile), ...);
    if (params.out.is_float) {
      params.out.store_floats(accumulator, tile.out_row + (consumer_ * kConsumerRows) + warp_row(),
                              tile.column_tile * C::kColumns);
      take_nothing();
    } else {
      rounded_ = sm90::pack<T>(accumulator);
      tile_ = tile;
    }
  }

  // In place of take(). Clearing the rounded tile tells ptxas that its registers were free.
  __device__ __forceinline__ void take_nothing() {
    rounded_ = {};
    tile_ = {.band = kNoTile};
  }

  // Writes the tile that was last taken, among the next one's k-steps. One of those is under way,
  // and calls of `add_steps(count)` must add `steps` more.
  template <class AddSteps>
  __device__ __forceinline__ void interleave(const Params& /*params*/, int steps,
                                             AddSteps add_steps) {
    constexpr int kStepsBetween = 2;  // By then TMA has read the first subtile out of its buffer.
    write_subtile<0>();
    add_steps(smaller(steps, kStepsBetween));
    write_subtile<1>();
    add_steps(steps - kStepsBetween);
  }

  // After the last tile.
  __device__ __forceinline__ void finish(const Params& /*params*/) {
    write_subtile<0>();
    write_subtile<1>();
    shared_.pipes[consumer_].put(phase_, {.band = kNoTile}, [] {});
  }

  // All that a consumer's store warp does.
  template <class Schedule>
  static __device__ __forceinline__ void store(const Params& params, const Schedule& schedule,
                                               Buffers& buffers, Shared& shared, int consumer) {
    BufferPipe& source = shared.pipes[consumer];
    const SubtileBuffer<T>& buffer = buffers[consumer];
    const bool leads = sm90::lane_index() == 0;
    for (sm90::Stage<1> phase;; phase.advance()) {
      source.pipe.wait(phase);
      const Subtile subtile = source.subtile;
      if (subtile.band < 0) return;

      params.signal.before_subtile();
      params.out.store(subtile, buffer);
      source.pipe.release(phase);  // Its __syncwarp() puts every lane's stores before the signal.
      if (leads && subtile.ends_tile) params.signal.after_tile(schedule, subtile.band);
      __syncwarp();
    }
  }

 private:
  // Hands a subtile of the tile that was last taken, if there is one, to the store warp.
  template <int kSubtile>
  __device__ __forceinline__ void write_subtile() {
    if constexpr (kSubtile < kSubtiles) {
      if (tile_.band < 0) return;
      constexpr int kPanels = kSubtile == 0 ? kSubtilePanels : kSecondPanels;
      constexpr int kLeft = kSubtile == 0 ? 0 : C::kColumns - (kPanels * kPanelColumns);
      const Subtile subtile{.row = tile_.out_row + (consumer_ * kConsumerRows),
                            .column = (tile_.column_tile * C::kColumns) + kLeft,
                            .rows = tile_.rows - (consumer_ * kConsumerRows),
                            .panels = kPanels,
                            .matrix = tile_.matrix,
                            .band = tile_.band,
                            .ends_tile = kSubtile == kSubtiles - 1};
      shared_.pipes[consumer_].put(phase_, subtile, [&] {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          sm90::PackedTile<T, kPanelColumns> part;
#pragma unroll
          for (int r = 0; r < part.kSize; ++r) {
            part.pairs[r] = rounded_.pairs[(kLeft / 4) + (panel * part.kSize) + r];
          }
          sm90::write_rows(buffers_[consumer_], warp_row(), panel * kPanelColumns, part);
        }
      });
    }
  }

  // A tile can reach past the output. Positions are clamped, so an operation may index with them.
  template <class Operation>
  __device__ __forceinline__ void apply(const Operation& operation, const Output& out,
                                        sm90::Accumulator<C::kColumns>& accumulator,
                                        const GemmTile& tile) const {
    if constexpr (requires(Operation own) { own.is_skipped(); }) {
      if (operation.is_skipped()) return;
    }
    const int lane = sm90::lane_index();
    const int top = tile.out_row + (consumer_ * kConsumerRows) + warp_row();
    const int left = (tile.column_tile * C::kColumns) + sm90::fragment_column(lane, 0);
#pragma unroll
    for (int i = 0; i < accumulator.kSize; i += 2) {
      const int row = smaller(top + sm90::fragment_row(lane, sm90::fragment_half(i)), out.rows - 1);
      const int column = smaller(left + sm90::fragment_column(0, i), (out.columns - 1) & ~1);
      const float2 pair =
          operation.template apply<T>({accumulator[i], accumulator[i + 1]}, row, column);
      accumulator[i] = pair.x;
      accumulator[i + 1] = pair.y;
    }
  }

  Buffers& buffers_;
  Shared& shared_;
  int consumer_;
  sm90::PackedTile<T, C::kColumns> rounded_{};
  GemmTile tile_{.band = kNoTile};
  sm90::Stage<1> phase_;
};

}  // namespace tilewave::gemm_kernel
