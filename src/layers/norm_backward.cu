// RMSNorm and LayerNorm, backward. norm.cuh says how threads share a row.
//
// With r = 1 / sqrt(mean(x^2) + eps), n = x r and g = grad_out * gain:
//   grad_x = r (g - n mean(g n)), where LayerNorm centres x first and also subtracts r mean(g).
// r is computed again, in the same reduction as mean(g n), so the forward pass saves nothing.
//
// The weight's gradient is the sum over rows of grad_out * n. The grid is persistent: a lane keeps
// that sum for its columns in registers, each block leaves one row of partial sums in the
// workspace, and a second kernel adds those. Rows go to blocks by their number, so the order is
// fixed.
#include "layers/arguments.h"
#include "layers/norm.cuh"
#include "runtime/current_device.h"
#include "runtime/require.h"

namespace tilewave::layers {
namespace {

// LayerNorm also has the bias's sums in registers.
template <class T, bool kCenters>
constexpr int kChunks = kCenters && T::kCount == 8 ? 2 : 4;

// At 16 bits LayerNorm is bound by its instructions, so it spends no reduction on the mean. It
// centres the row on the mean of its first chunk, and corrects the sums. Since that chunk is part
// of the row, the variance loses at most log2(width / 8) of its 24 bits.
template <class T, bool kCenters>
constexpr bool kGuessesMean = kCenters && T::kCount == 8;

// A tile's gains are floats in shared memory, which is what bounds its width.
constexpr int kSharedFloats = 8192;

template <class T, bool kCenters>
constexpr int kMaxLanes = smaller(kMaxNormLanes, kSharedFloats / kChunks<T, kCenters> / T::kCount);

// At 128 registers each, this many fill an SM.
constexpr int kThreadsPerSm = 512;

struct Params {
  RowOrder order;
  Rows x, grad_out, grad_sum, grad_x;
  Row weight;
  NormOptions options;
  float* partials[2];  // Of the weight and the bias: [blocks, width], or null.
};

// Adds up the sums of the block's rows, and stores them as the block's row of `partials`.
template <int kHeld, int kCount>
__device__ void store_partials(const Floats<kCount> (&sums)[kHeld], float* shared, float* partials,
                               int width) {
  if (partials == nullptr) return;
  const int lanes = static_cast<int>(blockDim.x), rows = static_cast<int>(blockDim.y);
  const int thread = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  partials += std::int64_t{blockIdx.x} * width;
#pragma unroll
  for (int chunk = 0; chunk < kHeld; ++chunk) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) shared[thread * kCount + i] = sums[chunk][i];
    __syncthreads();
    const int first = (static_cast<int>(blockIdx.y) * kHeld + chunk) * lanes * kCount;
    for (int at = thread; at < lanes * kCount && first + at < width; at += lanes * rows) {
      float sum = 0;
#pragma unroll 8
      for (int row = 0; row < rows; ++row) sum += shared[row * lanes * kCount + at];
      partials[first + at] = sum;
    }
  }
}

template <class T, bool kCenters>
__global__ void __launch_bounds__(kMaxNormLanes) norm_backward_kernel(const Params params) {
  constexpr int kCount = T::kCount, kHeld = kChunks<T, kCenters>;
  struct Loaded {
    T::InChunk x;
    T::OutChunk grad_out;
  };
  const int width = params.order.width;
  // A lane's gains are in groups of 16 bytes, and a warp's groups are adjacent.
  constexpr int kGroup = smaller(kCount, 4);
  alignas(kChunkBytes) __shared__ float shared[kSharedFloats];
  const auto held_gain = [&](int chunk, int i) -> float& {
    const int group = (chunk * kCount + i) / kGroup;
    return shared[(group * kMaxLanes<T, kCenters> + threadIdx.x) * kGroup + i % kGroup];
  };
  const auto gain = [&](int column, int chunk) {
    return chunk == kNotHeld ? gain_at<kCount>(params.weight, params.options.weight_offset, column)
                             : floats_of<kCount>([&](int i) { return held_gain(chunk, i); });
  };
  const int rows_per_block = static_cast<int>(blockDim.y);
#pragma unroll 1
  for (int chunk = static_cast<int>(threadIdx.y); chunk < kHeld; chunk += rows_per_block) {
    const int column = column_of<kHeld, kCount>(chunk);
    if (column >= width) break;
    const Floats<kCount> w = gain(column, kNotHeld);
#pragma unroll
    for (int i = 0; i < kCount; ++i) held_gain(chunk, i) = w[i];
  }
  __syncthreads();

  Floats<kCount> grad_weight[kHeld] = {}, grad_bias[kHeld] = {};

  const float share = 1 / static_cast<float>(width);
  const unsigned step = gridDim.x * blockDim.y;
  for (unsigned number = first_row(); number - threadIdx.y < params.order.count; number += step) {
    const RowIndex row = params.order[number];
    const Row x_row = params.x[row], dy_row = params.grad_out[row], dx_row = params.grad_x[row];
    const auto load = [&](int column) -> Loaded {
      return {T::InChunk::load(x_row, column), T::OutChunk::load(dy_row, column)};
    };
    const LaneTile<kHeld, kCount, decltype(load)> tile(number < params.order.count ? width : 0,
                                                       load);
    // The memory would idle during the arithmetic. With float32 or narrow rows it does not.
    if (kCount == 8 && blockDim.x >= kWarpSize && number + step < params.order.count) {
      const RowIndex next = params.order[number + step];
      const Row next_x = params.x[next], next_dy = params.grad_out[next];
      tile.for_held([&](const Loaded& /*loaded*/, int column, int /*chunk*/) {
        prefetch<typename T::In>(next_x, column);
        prefetch<typename T::Out>(next_dy, column);
      });
    }
    float mean = 0;
    if constexpr (kGuessesMean<T, kCenters>) {
      if (number < params.order.count) {
        for (const float x : T::InChunk::load(x_row, 0).widen().values) mean += x * (1.0F / kCount);
      }
    } else if constexpr (kCenters) {
      mean = tile.mean(width);
    }

    constexpr int kSums = 2 + int{kCenters} + int{kGuessesMean<T, kCenters>};
    const auto add = [&](const Loaded& loaded, int column, int chunk, Floats<kSums>& sums) {
      const Floats<kCount> x = loaded.x.widen(), dy = loaded.grad_out.widen();
      const Floats<kCount> w = gain(column, chunk);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float centered = x[i] - mean, g = dy[i] * w[i];
        sums[0] += centered * centered;
        sums[1] += g * centered;
        if constexpr (kCenters) sums[2] += g;
        if constexpr (kGuessesMean<T, kCenters>) sums[3] += centered;
      }
    };
    Floats<kSums> sums = tile.template sum<kSums>(add);
    if constexpr (kGuessesMean<T, kCenters>) {
      const float miss = sums[3] * share;
      mean += miss;
      sums[0] -= miss * sums[3];
      sums[1] -= miss * sums[2];
    }
    const float r = rsqrtf(sums[0] * share + params.options.eps);
    const float r_mean_gn = sums[1] * share * r * r;
    const float r_mean_g = kCenters ? sums[smaller(2, kSums - 1)] * share * r : 0;

    tile.for_held([&](const Loaded& loaded, int column, int chunk) {
      const Floats<kCount> x = loaded.x.widen(), dy = loaded.grad_out.widen();
      const Floats<kCount> w = gain(column, chunk);
      Floats<kCount> dx = floats_of<kCount>([&](int i) {
        const float n = (x[i] - mean) * r;
        grad_weight[chunk][i] += dy[i] * n;
        if constexpr (kCenters) grad_bias[chunk][i] += dy[i];
        return fmaf(dy[i] * w[i], r, -fmaf(n, r_mean_gn, r_mean_g));
      });
      if (params.grad_sum) {
        const Floats<kCount> more = T::InChunk::load(params.grad_sum[row], column).widen();
        dx = floats_of<kCount>([&](int i) { return dx[i] + more[i]; });
      }
      store_floats<typename T::In>(dx, dx_row, column);
    });
  }
  store_partials(grad_weight, shared, params.partials[0], width);
  if constexpr (kCenters) store_partials(grad_bias, shared, params.partials[1], width);
}

struct SumParams {
  const float* partials[2];
  Row results[2];
  int blocks, width;
};

// A warp takes 32 columns of every 32nd row, and the first warp adds up what the warps found.
__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    sum_partials_kernel(const SumParams params) {
  const float* const partials = blockIdx.y == 0 ? params.partials[0] : params.partials[1];
  const Row result = blockIdx.y == 0 ? params.results[0] : params.results[1];
  if (result.data == nullptr) return;
  __shared__ float of_warps[kWarpSize][kWarpSize];
  const int column = static_cast<int>(blockIdx.x * kWarpSize + threadIdx.x);
  float sum = 0;
  if (column < params.width) {
#pragma unroll 8
    for (std::int64_t block = threadIdx.y; block < params.blocks; block += kWarpSize) {
      sum += partials[block * params.width + column];
    }
  }
  of_warps[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= params.width) return;
  for (int warp = 1; warp < kWarpSize; ++warp) sum += of_warps[warp][threadIdx.x];
  store_floats<AnyFloat>(Floats<1>{sum}, result, column);
}

struct Plan {
  RowOrder order;
  void (*kernel)(Params);
  Tiling tiling;
  int blocks;  // Along x.
};

// `call` has been checked, and has a width.
Plan plan_of(const NormBackward& call, const NormOptions& options) {
  const int sm_count = bind_layer_device();
  const RowOrder order(call.x, {call.grad_out, call.grad_x, call.grad_sum});
  const auto fit = [&](int count) {
    return has_whole_chunks(count,
                            {call.x, call.weight, call.grad_out, call.grad_x, call.grad_sum});
  };
  return with_types(call.x.dtype, call.grad_out.dtype, fit, [&]<class T>(T /*types*/) {
    const bool centers = options.subtracts_mean;
    const int chunks = centers ? kChunks<T, true> : kChunks<T, false>;
    const int max_lanes = centers ? kMaxLanes<T, true> : kMaxLanes<T, false>;
    const Tiling tiling = tiling_of(order.width, chunks * T::kCount, max_lanes);
    const int resident = kThreadsPerSm / (tiling.lanes * tiling.rows_per_block) * sm_count;
    const int needed = ceil_div(static_cast<int>(order.count), tiling.rows_per_block);
    return Plan{.order = order,
                .kernel = centers ? norm_backward_kernel<T, true> : norm_backward_kernel<T, false>,
                .tiling = tiling,
                .blocks = smaller(needed, larger(1, resident / tiling.tiles))};
  });
}

std::size_t workspace_bytes(const NormBackward& call, const Plan& plan) {
  const int results = int{call.grad_weight.data != nullptr} + int{call.grad_bias.data != nullptr};
  return sizeof(float) * results * plan.blocks * call.x.sizes[3];
}

}  // namespace
}  // namespace tilewave::layers

std::size_t tilewave::norm_backward_workspace_bytes(const NormBackward& call,
                                                    const NormOptions& options) {
  using namespace layers;
  check(call, options);
  return call.x.sizes[3] == 0 ? 0 : workspace_bytes(call, plan_of(call, options));
}

void tilewave::norm_backward(const NormBackward& call, const NormOptions& options,
                             Workspace workspace, cudaStream_t stream) {
  using namespace layers;
  check(call, options);
  if (call.x.sizes[3] == 0) return;
  const Plan plan = plan_of(call, options);
  const std::size_t bytes = workspace_bytes(call, plan);
  require(bytes == 0 || (workspace.data != nullptr && workspace.bytes >= bytes &&
                         is_aligned(workspace.data, kChunkBytes)),
          "norm: the workspace has ", workspace.bytes, " bytes, but must have ", bytes,
          " and be aligned to 16");

  const RowOrder& order = plan.order;
  const bool has_weight = call.grad_weight.data != nullptr;
  const bool has_bias = call.grad_bias.data != nullptr;
  auto* const first = static_cast<float*>(workspace.data);
  float* const second = has_weight ? first + std::int64_t{plan.blocks} * order.width : first;
  const Params params{.order = order,
                      .x = order.of(call.x),
                      .grad_out = order.of(call.grad_out),
                      .grad_sum = order.of(call.grad_sum),
                      .grad_x = order.of(call.grad_x),
                      .weight = only_row(call.weight),
                      .options = options,
                      .partials = {has_weight ? first : nullptr, has_bias ? second : nullptr}};
  if (plan.blocks > 0) launch(plan.kernel, plan.tiling, params, stream, plan.blocks);
  if (!has_weight && !has_bias) return;
  launch(sum_partials_kernel, dim3(ceil_div(order.width, kWarpSize), has_bias ? 2 : 1),
         dim3(kWarpSize, kWarpSize),
         SumParams{.partials = {first, second},
                   .results = {only_row(call.grad_weight), only_row(call.grad_bias)},
                   .blocks = plan.blocks,
                   .width = order.width},
         stream);
}
