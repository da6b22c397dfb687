// Cross-entropy. With m the largest logit of a row and l = log(sum(exp(z - m))):
//   loss = m - z[label] + l, and grad_z = scale (exp(z - m - l) - [column = label]).
// m and l are saved apart, since their sum would round away a confident token's gradient. The 1 is
// subtracted and `scale` applied in float32, before the one rounding.
//
// Forward, a block reads a row once, and each thread keeps a running maximum and sum. Backward is
// elementwise. With an odd vocabulary rows start anywhere, so both split a row as `RowSplit` says.
#undef NDEBUG  // A label out of range must fail in every build.
#include <cassert>
#include <cfloat>

#include "layers/arguments.h"
#include "layers/threads.cuh"
#include "runtime/current_device.h"

namespace tilewave::layers {
namespace {

constexpr int kChunks = 4;

template <class T>
constexpr int kCountOf = kChunkBytes / sizeof(T);

struct Params {
  Rows logits, copy, grad_logits;
  const std::int64_t* labels;
  float *maxima, *log_sums, *losses;  // One for each row.
  float* divisor;                     // Of the reduced loss.
  float* reduced;
  const float* grad_loss;
  int rows, width;
  CrossEntropyOptions options;
};

template <bool kCapped>
__device__ float capped(float z, float cap) {
  return kCapped ? cap * tanhf(z * (1 / cap)) : z;
}

// How many elements past a multiple of 16 bytes a column lies.
template <class T>
__device__ int offset_of(Row row, int column) {
  return static_cast<int>((reinterpret_cast<std::uintptr_t>(row.data) / sizeof(T) + column) %
                          kCountOf<T>);
}

// A chunk that starts `offset` elements into an aligned one. It reads that one and the next.
template <class T>
__device__ Chunk<T, kCountOf<T>> load_shifted(Row row, int column, int offset) {
  using Whole = Chunk<T, kCountOf<T>>;
  const Whole low = Whole::load(row, column - offset);
  const Whole high = Whole::load(row, column - offset + kCountOf<T>);
  const int bytes = offset * static_cast<int>(sizeof(T));
  // Registers cannot be indexed at run time, so the shift goes by its binary digits.
  std::uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i] = i < 4 ? low.words[i] : high.words[i - 4];
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (bytes & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (bytes & 4) != 0 ? words[i + 1] : words[i];
  Whole result;
#pragma unroll
  for (int i = 0; i < 4; ++i) result.words[i] = __funnelshift_r(words[i], words[i + 1], bytes * 8);
  return result;
}

// How a row is read while another is written. Chunks are aligned where they are stored.
template <class T>
struct RowPair {
  static constexpr int kCount = kCountOf<T>;

  // The margin keeps load_shifted within the row.
  __device__ RowPair(Row from, Row to, int width)
      : offset((offset_of<T>(from, 0) + kCount - offset_of<T>(to, 0)) % kCount),
        split(split_row(width, kCount, offset_of<T>(to, 0), offset == 0 ? 0 : kCount)) {}

  int offset;  // For load_shifted.
  RowSplit split;
};

struct RunningSum {
  float maximum = -FLT_MAX;  // Finite, so that logits of -inf add 0 and not NaN.
  float sum = 0;

  __device__ void raise_to(float higher) {
    sum *= __expf(maximum - higher);
    maximum = higher;
  }

  template <int kCount>
  __device__ void add(const Floats<kCount>& z) {
    float higher = maximum;
    for (const float each : z.values) higher = fmaxf(higher, each);
    raise_to(higher);
    for (const float each : z.values) sum += __expf(each - maximum);
  }
};

template <class T, bool kCapped>
__global__ void __launch_bounds__(kBlockThreads) cross_entropy_kernel(const Params params) {
  constexpr int kCount = kCountOf<T>;
  const unsigned number = blockIdx.x;
  const int thread = static_cast<int>(threadIdx.x);
  const std::int64_t label = params.labels[number];
  const bool is_ignored = label == params.options.ignore_index;
  if (is_ignored && thread == 0) params.losses[number] = 0;
  if (is_ignored && !params.copy) return;
  const Row row = params.logits[{0, 0, number}], copy = params.copy[{0, 0, number}];
  const RowPair<T> pair(row, params.copy ? copy : row, params.width);
  const RowSplit& split = pair.split;
  const auto logits = [&]<int kSome>(const Chunk<T, kSome>& chunk) {
    const Floats<kSome> z = chunk.widen();
    return floats_of<kSome>([&](int i) { return capped<kCapped>(z[i], params.options.softcap); });
  };

  RunningSum running;
  const auto take = [&](const auto& chunk, int column) {
    if (params.copy) chunk.store(copy, column);
    running.add(logits(chunk));
  };
  const auto take_chunks = [&](const auto& load) {
    constexpr int kStep = kBlockThreads * kCount;
    int column = split.head + thread * kCount;
    for (; column + (kChunks - 1) * kStep < split.tail_begin; column += kChunks * kStep) {
      Chunk<T, kCount> held[kChunks];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) held[chunk] = load(column + chunk * kStep);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) take(held[chunk], column + chunk * kStep);
    }
    for (; column < split.tail_begin; column += kStep) take(load(column), column);
  };
  if (thread < split.singles) {
    take(Chunk<T, 1>::load(row, split.single(thread)), split.single(thread));
  }
  if (pair.offset == 0) {
    take_chunks([&](int column) { return Chunk<T, kCount>::load(row, column); });
  } else {
    take_chunks([&](int column) { return load_shifted<T>(row, column, pair.offset); });
  }
  if (is_ignored) return;

  const auto higher = [](float a, float b) { return fmaxf(a, b); };
  running.raise_to(reduce_lanes(Floats<1>{running.maximum}, higher, -FLT_MAX)[0]);
  const float log_sum = logf(sum_lanes(Floats<1>{running.sum})[0]);
  if (thread != 0) return;
  assert(label >= 0 && label < params.width && "a label must be a column or ignore_index");
  const float right = logits(Chunk<T, 1>::load(row, static_cast<int>(label)))[0];
  params.maxima[number] = running.maximum;
  params.log_sums[number] = log_sum;
  params.losses[number] = running.maximum - right + log_sum;
}

// One block.
__global__ void __launch_bounds__(kWarpSize* kWarpSize) reduce_losses_kernel(const Params params) {
  Floats<2> sums{};
#pragma unroll 4
  for (int row = static_cast<int>(threadIdx.x); row < params.rows; row += kWarpSize * kWarpSize) {
    sums[0] += params.losses[row];
    sums[1] += params.labels[row] == params.options.ignore_index ? 0.0F : 1.0F;
  }
  sums = sum_lanes(sums);
  if (threadIdx.x != 0) return;
  *params.divisor = params.options.reduction == Reduction::kMean ? sums[1] : 1;
  *params.reduced = sums[0] / *params.divisor;
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kBlockThreads)
    cross_entropy_backward_kernel(const Params params) {
  constexpr int kCount = kCountOf<T>;
  const unsigned number = blockIdx.x;
  const Row row = params.logits[{0, 0, number}], out = params.grad_logits[{0, 0, number}];
  const RowPair<T> pair(row, out, params.width);
  const RowSplit& split = pair.split;
  const int offset = pair.offset;
  const auto column_at = [&](int chunk) { return split.head + column_of<kChunks, kCount>(chunk); };
  const bool has_single = blockIdx.y == 0 && static_cast<int>(threadIdx.x) < split.singles;
  const int single = split.single(static_cast<int>(threadIdx.x));

  const std::int64_t label = params.labels[number];
  if (label == params.options.ignore_index) {
    if (has_single) Chunk<T, 1>{}.store(out, single);
    for (int chunk = 0; chunk < kChunks && column_at(chunk) < split.tail_begin; ++chunk) {
      Chunk<T, kCount>{}.store(out, column_at(chunk));
    }
    return;
  }

  // A lane past the end reads the last chunk again, so that no branch parts the loads.
  const auto clamped = [&](int at) { return smaller(column_at(at), split.tail_begin - kCount); };
  Chunk<T, kCount> held[kChunks] = {};
  if (split.chunks > 0 && offset == 0) {
#pragma unroll
    for (int at = 0; at < kChunks; ++at) held[at] = Chunk<T, kCount>::load(row, clamped(at));
  } else if (split.chunks > 0) {
#pragma unroll
    for (int at = 0; at < kChunks; ++at) held[at] = load_shifted<T>(row, clamped(at), offset);
  }

  const float maximum = params.maxima[number], log_sum = params.log_sums[number];
  const float cap = params.options.softcap;
  const float scale = params.options.reduction == Reduction::kNone
                          ? params.grad_loss[number]
                          : *params.grad_loss / *params.divisor;
  const auto store_gradient = [&]<int kSome>(const Chunk<T, kSome>& chunk, int column) {
    const Floats<kSome> stored = chunk.widen();
    const int right = static_cast<int>(label) - column;
    const auto gradient = [&](int i) {
      const float z = capped<kCapped>(stored[i], cap);
      const float slope = kCapped ? 1 - z * (1 / cap) * (z * (1 / cap)) : 1;
      return scale * slope * (__expf(z - maximum - log_sum) - (i == right ? 1.0F : 0.0F));
    };
    store_floats<T>(floats_of<kSome>(gradient), out, column);
  };
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    if (column_at(chunk) < split.tail_begin) store_gradient(held[chunk], column_at(chunk));
  }
  if (has_single) store_gradient(Chunk<T, 1>::load(row, single), single);
}

Params params_of(const CrossEntropy& call, const CrossEntropyOptions& options) {
  const std::int64_t rows = call.logits.sizes[2];
  return {.logits = rows_of(call.logits),
          .copy = rows_of(call.copy),
          .grad_logits = {},
          .labels = call.labels,
          .maxima = call.saved,
          .log_sums = call.saved + rows,
          .losses = call.saved + 2 * rows,
          .divisor = call.saved + 3 * rows,
          .reduced = nullptr,
          .grad_loss = nullptr,
          .rows = static_cast<int>(rows),
          .width = static_cast<int>(call.logits.sizes[3]),
          .options = options};
}

template <class T>
void launch_rows(const Params& params, cudaStream_t stream) {
  const bool is_capped = params.options.softcap != 0;
  if (params.grad_logits) {
    const int tiles = ceil_div(params.width, kBlockThreads * kChunks * kCountOf<T>);
    launch(is_capped ? cross_entropy_backward_kernel<T, true>
                     : cross_entropy_backward_kernel<T, false>,
           dim3(params.rows, tiles), dim3(kBlockThreads), params, stream);
  } else {
    launch(is_capped ? cross_entropy_kernel<T, true> : cross_entropy_kernel<T, false>,
           dim3(params.rows), dim3(kBlockThreads), params, stream);
  }
}

void run(const Params& params, cudaStream_t stream) {
  bind_layer_device();
  if (params.rows == 0) return;
  if (params.logits.first.dtype == DType::kBFloat16) return launch_rows<BFloat16>(params, stream);
  if (params.logits.first.dtype == DType::kFloat16) return launch_rows<Half>(params, stream);
  launch_rows<float>(params, stream);
}

}  // namespace
}  // namespace tilewave::layers

void tilewave::cross_entropy_forward(const CrossEntropy& call, float* loss,
                                     const CrossEntropyOptions& options, cudaStream_t stream) {
  using namespace layers;
  check(call, loss, nullptr, options);
  Params params = params_of(call, options);
  (options.reduction == Reduction::kNone ? params.losses : params.reduced) = loss;
  run(params, stream);
  if (options.reduction == Reduction::kNone) return;
  launch(reduce_losses_kernel, dim3(1), dim3(kWarpSize * kWarpSize), params, stream);
}

void tilewave::cross_entropy_backward(const CrossEntropy& call, const float* grad_loss,
                                      const TensorView& grad_logits,
                                      const CrossEntropyOptions& options, cudaStream_t stream) {
  using namespace layers;
  check(call, grad_loss, &grad_logits, options);
  Params params = params_of(call, options);
  params.grad_logits = rows_of(grad_logits);
  params.grad_loss = grad_loss;
  run(params, stream);
}
