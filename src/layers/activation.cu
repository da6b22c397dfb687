// The activations of curves.cuh, plain and gated, in both passes. A thread issues all its loads
// before it uses any.
#include "layers/arguments.h"
#include "layers/curves.cuh"
#include "layers/threads.cuh"
#include "runtime/current_device.h"

namespace tilewave::layers {
namespace {

constexpr int kForwardChunks = 4, kBackwardChunks = 2;
constexpr int kMaxLanes = 128;

template <class Curve>
struct Params {
  RowOrder order;
  Curve curve;
  Rows x, up, out;
  Rows grad_out, grad_x, grad_up;
};

// `curved` is f(x).
template <class T, class Curve>
__device__ void store_result(const Params<Curve>& params, const Floats<T::kCount>& curved,
                             const typename T::InChunk& ups, RowIndex row, int column) {
  constexpr int kCount = T::kCount;
  const DType dtype = params.out.first.dtype;
  auto out = T::OutChunk::round(curved, dtype);
  if (params.up) {
    const Floats<kCount> gate = out.widen(), up = ups.widen();
    out = T::OutChunk::round(floats_of<kCount>([&](int i) { return gate[i] * up[i]; }), dtype);
  }
  out.store(params.out[row], column);
}

template <class T, class Curve>
__global__ void __launch_bounds__(kBlockThreads) activation_kernel(const Params<Curve> params) {
  constexpr int kCount = T::kCount, kChunks = kForwardChunks;
  if (first_row() >= params.order.count) return;
  const RowIndex row = params.order[first_row()];
  typename T::InChunk xs[kChunks] = {}, ups[kChunks] = {};
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int column = column_of<kChunks, kCount>(chunk);
    if (column >= params.order.width) continue;
    xs[chunk] = T::InChunk::load(params.x[row], column);
    if (params.up) ups[chunk] = T::InChunk::load(params.up[row], column);
  }
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int column = column_of<kChunks, kCount>(chunk);
    if (column >= params.order.width) return;
    const Floats<kCount> x = xs[chunk].widen();
    const auto curved = floats_of<kCount>([&](int i) { return x[i] * params.curve.p(x[i]); });
    store_result<T>(params, curved, ups[chunk], row, column);
  }
}

template <class T, class Curve>
__global__ void __launch_bounds__(kBlockThreads)
    activation_backward_kernel(const Params<Curve> params) {
  constexpr int kCount = T::kCount, kChunks = kBackwardChunks;
  if (first_row() >= params.order.count) return;
  const RowIndex row = params.order[first_row()];
  typename T::InChunk xs[kChunks] = {}, ups[kChunks] = {};
  typename T::OutChunk grads[kChunks] = {};
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int column = column_of<kChunks, kCount>(chunk);
    if (column >= params.order.width) continue;
    xs[chunk] = T::InChunk::load(params.x[row], column);
    grads[chunk] = T::OutChunk::load(params.grad_out[row], column);
    if (params.up) ups[chunk] = T::InChunk::load(params.up[row], column);
  }
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int column = column_of<kChunks, kCount>(chunk);
    if (column >= params.order.width) return;
    const Floats<kCount> x = xs[chunk].widen(), grad = grads[chunk].widen();
    const Floats<kCount> p = floats_of<kCount>([&](int i) { return params.curve.p(x[i]); });
    const Floats<kCount> curved = floats_of<kCount>([&](int i) { return x[i] * p[i]; });
    if (params.out) store_result<T>(params, curved, ups[chunk], row, column);
    Floats<kCount> grad_x =
        floats_of<kCount>([&](int i) { return grad[i] * (p[i] + params.curve.slope(x[i], p[i])); });
    if (params.up) {
      const Floats<kCount> up = ups[chunk].widen();
      grad_x = floats_of<kCount>([&](int i) { return grad_x[i] * up[i]; });
      store_floats<typename T::In>(floats_of<kCount>([&](int i) { return grad[i] * curved[i]; }),
                                   params.grad_up[row], column);
    }
    store_floats<typename T::In>(grad_x, params.grad_x[row], column);
  }
}

// The forward pass has no gradients.
void run(const ActivationBackward& call, Activation activation, cudaStream_t stream) {
  if (is_empty(call.x)) return;
  bind_layer_device();
  const RowOrder order(call.x, {call.up, call.out, call.grad_out, call.grad_x, call.grad_up});
  const auto fit = [&](int count) {
    return has_whole_chunks(count,
                            {call.x, call.up, call.out, call.grad_out, call.grad_x, call.grad_up});
  };
  with_curve(activation, [&]<class Curve>(Curve curve) {
    const Params<Curve> params{.order = order,
                               .curve = curve,
                               .x = order.of(call.x),
                               .up = order.of(call.up),
                               .out = order.of(call.out),
                               .grad_out = order.of(call.grad_out),
                               .grad_x = order.of(call.grad_x),
                               .grad_up = order.of(call.grad_up)};
    const DType result = (params.grad_out ? call.grad_out : call.out).dtype;
    with_types(call.x.dtype, result, fit, [&]<class T>(T /*types*/) {
      const int chunks = params.grad_x ? kBackwardChunks : kForwardChunks;
      launch(params.grad_x ? activation_backward_kernel<T, Curve> : activation_kernel<T, Curve>,
             tiling_of(order.width, chunks * T::kCount, kMaxLanes), params, stream);
    });
  });
}

}  // namespace
}  // namespace tilewave::layers

void tilewave::activation_forward(const ActivationForward& call, Activation activation,
                                  cudaStream_t stream) {
  layers::check(call, activation);
  layers::run(
      {.x = call.x, .up = call.up, .grad_out = {}, .grad_x = {}, .grad_up = {}, .out = call.out},
      activation, stream);
}

void tilewave::activation_backward(const ActivationBackward& call, Activation activation,
                                   cudaStream_t stream) {
  layers::check(call, activation);
  layers::run(call, activation, stream);
}
