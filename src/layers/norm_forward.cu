// RMSNorm and LayerNorm, forward. norm.cuh says how threads share a row.
#include "layers/arguments.h"
#include "layers/norm.cuh"
#include "runtime/current_device.h"

namespace tilewave::layers {
namespace {

constexpr int kChunks = 4;

struct Params {
  RowOrder order;
  Rows x, residual, sum, out;
  Row weight, bias;
  NormOptions options;
};

template <class T, bool kHasResidual>
__global__ void __launch_bounds__(kMaxNormLanes) norm_forward_kernel(const Params params) {
  constexpr int kCount = T::kCount;
  using InChunk = T::InChunk;
  struct Loaded {
    InChunk x;
  };
  const NormOptions& options = params.options;
  const int width = params.order.width;
  const RowIndex row = params.order[first_row()];
  const Row x_row = params.x[row], out_row = params.out[row];
  const DType dtype = x_row.dtype;

  const auto load = [&](int column) -> Loaded {
    const InChunk x = InChunk::load(x_row, column);
    if constexpr (!kHasResidual) {
      return {x};
    } else {
      const auto left = x.widen(), right = InChunk::load(params.residual[row], column).widen();
      return {InChunk::round(floats_of<kCount>([&](int i) { return left[i] + right[i]; }), dtype)};
    }
  };
  const LaneTile<kChunks, kCount, decltype(load)> tile(first_row() < params.order.count ? width : 0,
                                                       load);

  if (params.sum) {
    const Row sum_row = params.sum[row];
    tile.for_held(
        [&](const Loaded& loaded, int column, int /*chunk*/) { loaded.x.store(sum_row, column); });
  }

  const float mean = options.subtracts_mean ? tile.mean(width) : 0;
  const auto add_squares = [&](const Loaded& loaded, int /*column*/, int /*chunk*/,
                               Floats<1>& sums) {
    for (const float x : loaded.x.widen().values) sums[0] += (x - mean) * (x - mean);
  };
  const float squares = tile.template sum<1>(add_squares)[0];
  const float scale = rsqrtf(squares / static_cast<float>(width) + options.eps);

  tile.for_held([&](const Loaded& loaded, int column, int /*chunk*/) {
    const Floats<kCount> x = loaded.x.widen();
    Floats<kCount> out = floats_of<kCount>([&](int i) { return (x[i] - mean) * scale; });
    if (options.rounds_normed) out = InChunk::round(out, dtype).widen();
    const Floats<kCount> gain = gain_at<kCount>(params.weight, options.weight_offset, column);
    out = floats_of<kCount>([&](int i) { return out[i] * gain[i]; });
    if (params.bias.data != nullptr) {
      const Floats<kCount> bias = load_floats<kCount>(params.bias, column);
      out = floats_of<kCount>([&](int i) { return out[i] + bias[i]; });
    }
    store_floats<typename T::Out>(out, out_row, column);
  });
}

}  // namespace
}  // namespace tilewave::layers

void tilewave::norm_forward(const NormForward& call, const NormOptions& options,
                            cudaStream_t stream) {
  using namespace layers;
  check(call, options);
  if (is_empty(call.x)) return;
  bind_layer_device();
  const RowOrder order(call.x, {call.residual, call.sum, call.out});
  const Params params{.order = order,
                      .x = order.of(call.x),
                      .residual = order.of(call.residual),
                      .sum = order.of(call.sum),
                      .out = order.of(call.out),
                      .weight = only_row(call.weight),
                      .bias = only_row(call.bias),
                      .options = options};
  const auto fit = [&](int count) {
    return has_whole_chunks(count,
                            {call.x, call.out, call.weight, call.bias, call.residual, call.sum});
  };
  with_types(call.x.dtype, call.out.dtype, fit, [&]<class T>(T /*types*/) {
    launch(params.residual ? norm_forward_kernel<T, true> : norm_forward_kernel<T, false>,
           tiling_of(order.width, kChunks * T::kCount, kMaxNormLanes), params, stream);
  });
}
