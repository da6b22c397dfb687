// The products with an activation, or its gradient, in their epilogue.
#include <cstdint>
#include <type_traits>

#include "gemm/dense.cuh"
#include "gemm/epilogue/chunks.cuh"
#include "layers/chunk.cuh"
#include "layers/curves.cuh"
#include "mlp/plan.h"

namespace tilewave::mlp {
namespace {

using namespace gemm_kernel;
using Floats = layers::Floats<8>;

template <class T>
__device__ __forceinline__ Floats widen(uint4 chunk) {
  return layers::Chunk<T, 8>{{chunk.x, chunk.y, chunk.z, chunk.w}}.widen();
}

// The chunk of function(0), function(1) and so on.
template <class T, class Function>
__device__ __forceinline__ uint4 chunk_of(Function function) {
  const auto pair = [&](int i) { return sm90::pack_pair<T>(function(i), function(i + 1)); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// f(gate) is rounded before it is multiplied.
template <class T>
__device__ __forceinline__ uint4 times(uint4 curved, const Floats& up) {
  const Floats gate = widen<T>(curved);
  return chunk_of<T>([&](int i) { return gate[i] * up[i]; });
}

// A matrix, which may be absent.
struct Chunks {
  char* data;
  int row_bytes;

  explicit Chunks(const MatrixView& view)
      : data(static_cast<char*>(view.data)), row_bytes(static_cast<int>(2 * view.row_stride)) {}

  __device__ __forceinline__ ChunkAddress at(ChunkPlace place) const {
    return {data + (std::int64_t{place.row} * row_bytes) + (2U * place.column),
            place.is_inside && data != nullptr};
  }

  __device__ __forceinline__ void store(ChunkPlace place, uint4 chunk) const {
    const auto [address, exists] = at(place);
    sm90::stream_out_if(exists, address, chunk);
  }
};

// A curve that is chosen at run time, which halves the number of kernels.
struct AnyCurve {
  layers::Sigmoid sigmoid{};
  bool is_normal = true;

  explicit AnyCurve(Activation activation) {
    layers::with_curve(activation, [&]<class Curve>(Curve curve) {
      if constexpr (std::is_same_v<Curve, layers::Sigmoid>) {
        sigmoid = curve;
        is_normal = false;
      }
    });
  }

  template <class Use>
  __device__ __forceinline__ void visit(Use use) const {
    is_normal ? use(layers::Normal{}) : use(sigmoid);
  }
};

template <class T, bool kHasUp>
struct Activate {
  static constexpr int kProducts = kHasUp ? 2 : 1, kInputs = 0;

  AnyCurve curve;
  Chunks gate, up, hidden;

  __device__ __forceinline__ void finish(const uint4 (&inner)[kProducts], ChunkPlace place) const {
    gate.store(place, inner[0]);
    const Floats x = widen<T>(inner[0]);
    uint4 result{};
    curve.visit([&](auto f) { result = chunk_of<T>([&](int i) { return x[i] * f.p(x[i]); }); });
    if constexpr (kHasUp) {
      up.store(place, inner[1]);
      result = times<T>(result, widen<T>(inner[1]));
    }
    hidden.store(place, result);
  }
};

template <class T>
struct Differentiate {
  static constexpr int kProducts = 1, kInputs = 2;

  AnyCurve curve;
  Chunks gate, up, grad_gate, grad_up, hidden;

  __device__ __forceinline__ ChunkAddress input(int index, ChunkPlace place) const {
    return (index == 0 ? gate : up).at(place);
  }

  // The chunks are those of the gradient of `hidden`, of the gate and of up.
  __device__ __forceinline__ void finish(const uint4 (&chunks)[3], ChunkPlace place) const {
    const Floats grad = widen<T>(chunks[0]), x = widen<T>(chunks[1]);
    Floats curved, grad_x;
    curve.visit([&](auto f) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float p = f.p(x[i]);
        curved[i] = x[i] * p;
        grad_x[i] = grad[i] * (p + f.slope(x[i], p));
      }
    });
    uint4 result = chunk_of<T>([&](int i) { return curved[i]; });
    if (up.data != nullptr) {
      const Floats factor = widen<T>(chunks[2]);
      grad_up.store(place, chunk_of<T>([&](int i) { return grad[i] * curved[i]; }));
      grad_x = layers::floats_of<8>([&](int i) { return grad_x[i] * factor[i]; });
      result = times<T>(result, factor);
    }
    grad_gate.store(place, chunk_of<T>([&](int i) { return grad_x[i]; }));
    hidden.store(place, result);
  }
};

// A tile whose halves are the same columns of two products. Each block of a cluster loads half of
// b anyway, so the first takes the gate's weight, and the second that of up.
template <class T, bool kBKMajor>
struct SideBySide : Config<T, kWideTileColumns, true, kBKMajor> {
  using One = Config<T, kWideTileColumns, true, kBKMajor>;
  static constexpr int kHalf = kWideTileColumns / kGemmClusterBlocks;

  struct Params {
    sm90::MatrixMap a;
    sm90::MatrixMap b[kGemmClusterBlocks];
  };

  static Params params(const Operand& a, const Operand& gate, const Operand& up) {
    constexpr int kLines = One::TileB::kBoxLines;
    return {a.map(One::TileA::kBoxLines), {gate.map(kLines), up.map(kLines)}};
  }

  static __device__ __forceinline__ void prefetch(const Params& params) {
    sm90::prefetch(params.a.map);
    sm90::prefetch(params.b[sm90::block_in_cluster()].map);
  }

  static __device__ __forceinline__ void load(const Params& params, const GemmTile& tile, int step,
                                              One::TileA& a, One::TileB& b, sm90::Barrier& filled) {
    const auto load_half = [&]<int kReceivers>(int half) {
      b.template load_share<kReceivers>(half, params.b[half], 0, (tile.column_tile - half) * kHalf,
                                        step * kTileK, filled);
    };
    a.load(params.a, 0, tile.a_row, step * kTileK, filled, /*is_alone=*/!tile.is_in_odd_row);
    if (tile.is_in_odd_row) {
      for (const int half : {0, 1}) load_half.template operator()<1>(half);
    } else {
      load_half.template operator()<kGemmClusterBlocks>(sm90::block_in_cluster());
    }
  }
};

// Calls `launch<T, kBKMajor>()`.
template <class Launch>
void with_types(const MatrixView& weight, Launch launch) {
  with_tile<kWideTiles>(weight.dtype, kWideTileColumns, [&]<class T, int /*kColumns*/>() {
    with_constant(!is_stored_by_rows(weight),
                  [&]<bool kKMajor>() { launch.template operator()<T, kKMajor>(); });
  });
}

template <class C, class Work>
void launch_chunks(const typename C::Params& operands,
                   const typename ChunkEpilogue<C, Work>::Params& epilogue, const Tiling& tiling,
                   Workspace workspace, cudaStream_t stream) {
  static_assert(most_stages<C, DenseScheduler, ChunkEpilogue<C, Work>>() == 4);
  GemmOptions options;
  options.workspace = workspace;
  launch<C, DenseScheduler, ChunkEpilogue<C, Work>>(
      {operands, epilogue, /*leaves_sms=*/false, schedule_of(tiling, options, stream)},
      tiling.clusters, stream);
}

}  // namespace
}  // namespace tilewave::mlp

void tilewave::gemm(const ActivatedProduct& call, Workspace workspace, cudaStream_t stream) {
  using namespace mlp;
  const Tiling tiling = checked_tiling(call, workspace.data != nullptr);
  const AnyCurve curve(call.activation);
  const Chunks gate(call.inner.gate), up(call.inner.up), hidden(call.hidden);
  const int m = static_cast<int>(call.hidden.rows), n = static_cast<int>(call.hidden.columns);
  with_types(call.weights.gate, [&]<class T, bool kKMajor>() {
    if (call.weights.up.data == nullptr) {
      using C = Config<T, kWideTileColumns, true, kKMajor>;
      launch_chunks<C, Activate<T, false>>(C::params({call.x}, {call.weights.gate}),
                                           {{curve, gate, up, hidden}, {call.biases[0]}, m, n},
                                           tiling, workspace, stream);
    } else {
      using C = SideBySide<T, kKMajor>;
      launch_chunks<C, Activate<T, true>>(
          C::params({call.x}, {call.weights.gate}, {call.weights.up}),
          {{curve, gate, up, hidden}, {call.biases[0], call.biases[1]}, m, n}, tiling, workspace,
          stream);
    }
  });
}

void tilewave::gemm(const ActivatedGradient& call, Workspace workspace, cudaStream_t stream) {
  using namespace mlp;
  const Tiling tiling = checked_tiling(call, workspace.data != nullptr);
  const int m = static_cast<int>(call.grad.rows), n = static_cast<int>(call.weight.columns);
  with_types(call.weight, [&]<class T, bool kKMajor>() {
    using C = Config<T, kWideTileColumns, true, kKMajor>;
    const Differentiate<T> work{AnyCurve(call.activation),  Chunks(call.inner.gate),
                                Chunks(call.inner.up),      Chunks(call.grad_inner.gate),
                                Chunks(call.grad_inner.up), Chunks(call.hidden)};
    launch_chunks<C, Differentiate<T>>(C::params({call.grad}, {call.weight}),
                                       {work, {nullptr}, m, n}, tiling, workspace, stream);
  });
}
