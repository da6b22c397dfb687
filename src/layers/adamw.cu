// AdamW on a group of tensors. A block takes one chunk of one tensor and ends, so the blocks in
// flight sweep memory in order, as a copy's do. Its first thread works out the tensor's
// coefficients while the loads are under way, and the one barrier guards those.
#include <cstdint>
#include <span>
#include <type_traits>

#include "layers/adamw_plan.h"
#include "layers/adamw_update.cuh"
#include "runtime/current_device.h"
#include "sm90/launch.cuh"
#include "sm90/threads.cuh"
#include "tilewave/optimizer.h"

namespace tilewave::optimizer {
namespace {

constexpr int kThreads = 256;

// An element's bits, and how many elements a piece of 16 bytes has.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>;
template <class T>
constexpr int kPieceElements = sizeof(uint4) / sizeof(T);

struct Params {
  Hyperparameters hyper;
  const float* device_lr;
  const float* grad_scale;
  const float* found_inf;
  TensorGroup group;
};

template <class Array>
struct Arrays {
  Array param, grad, exp_avg, exp_avg_sq;
};
using Pieces = Arrays<uint4>;

// A thread's piece of a full chunk whose arrays are all aligned: one access of 16 bytes.
struct WholePiece {
  int piece;

  __device__ uint4 load(const void* chunk) const {
    return static_cast<const uint4*>(chunk)[(piece * kThreads) + threadIdx.x];
  }
  __device__ void store(void* chunk, uint4 value) const {
    static_cast<uint4*>(chunk)[(piece * kThreads) + threadIdx.x] = value;
  }
};

// Of any other chunk: elements kThreads apart, so that a warp's accesses still coalesce.
template <class Element>
struct ScatteredPiece {
  static constexpr int kPerWord = kPieceElements<Element> / 4;

  int first;
  int end;

  __device__ uint4 load(const Element* chunk) const {
    std::uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < kPieceElements<Element>; ++i) {
      const int at = first + (i * kThreads);
      const std::uint32_t element = at < end ? chunk[at] : 0;
      words[i / kPerWord] |= element << (i % kPerWord * 16);
    }
    return {words[0], words[1], words[2], words[3]};
  }
  __device__ void store(Element* chunk, uint4 value) const {
    const std::uint32_t words[] = {value.x, value.y, value.z, value.w};
#pragma unroll
    for (int i = 0; i < kPieceElements<Element>; ++i) {
      const int at = first + (i * kThreads);
      if (at < end) chunk[at] = words[i / kPerWord] >> (i % kPerWord * 16);
    }
  }
};

template <class Piece, class Addresses>
__device__ __forceinline__ Pieces load(Piece piece, const Addresses& at) {
  return {piece.load(at.param), piece.load(at.grad), piece.load(at.exp_avg),
          piece.load(at.exp_avg_sq)};
}

template <class T, bool kUnscales, class Piece, class Addresses>
__device__ __forceinline__ void update(Piece piece, const Addresses& at, Pieces values,
                                       const Hyperparameters& hyper, const Coefficients& own) {
  auto& [p, g, m, v] = values;
  update_word<T, kUnscales>(p.x, g.x, m.x, v.x, hyper, own);
  update_word<T, kUnscales>(p.y, g.y, m.y, v.y, hyper, own);
  update_word<T, kUnscales>(p.z, g.z, m.z, v.z, hyper, own);
  update_word<T, kUnscales>(p.w, g.w, m.w, v.w, hyper, own);
  piece.store(at.param, p);
  if constexpr (kUnscales) piece.store(at.grad, g);
  piece.store(at.exp_avg, m);
  piece.store(at.exp_avg_sq, v);
}

// An SM has 128 KiB of loads under way. At 16 bits, unscaling would spill in 64 registers.
template <class T, bool kUnscales>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 2 : 4 - int{kUnscales})
    adamw_kernel(const __grid_constant__ Params params) {
  constexpr int kPieces = kBlockElements / (kThreads * kPieceElements<T>);  // Of each array.
  __shared__ Coefficients shared;
  const Chunk chunk = params.group.chunk(static_cast<int>(blockIdx.x));
  const AdamWTensor& tensor = params.group.tensors[chunk.tensor];
  const auto start = [&](void* array) { return static_cast<Bits<T>*>(array) + chunk.begin; };
  const Arrays<Bits<T>*> at{start(tensor.param), start(tensor.grad), start(tensor.exp_avg),
                            start(tensor.exp_avg_sq)};
  const auto bits = [](void* array) { return reinterpret_cast<std::uintptr_t>(array); };
  const bool is_whole =
      chunk.count == kBlockElements &&
      (bits(at.param) | bits(at.grad) | bits(at.exp_avg) | bits(at.exp_avg_sq)) % sizeof(uint4) ==
          0;

  // The next kernel may take weights to be constant, and read them ahead of its own wait.
  sm90::wait_for_previous_kernel(/*next_may_start=*/false);
  if (params.found_inf != nullptr && *params.found_inf == 1) return;
  // Ahead of the large loads, which these would otherwise queue behind.
  const float step = *tensor.step;
  const float lr = params.device_lr != nullptr ? *params.device_lr : params.hyper.lr;
  const float grad_scale = kUnscales ? *params.grad_scale : 1;
  const auto share_coefficients = [&] {
    if (threadIdx.x == 0) shared = coefficients_of(params.hyper, lr, step, grad_scale);
    __syncthreads();
    return shared;
  };

  if (is_whole) {
    Pieces values[kPieces];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) values[piece] = load(WholePiece{piece}, at);
    const Coefficients own = share_coefficients();
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      update<T, kUnscales>(WholePiece{piece}, at, values[piece], params.hyper, own);
    }
  } else {
    const Coefficients own = share_coefficients();
    ScatteredPiece<Bits<T>> piece{.first = static_cast<int>(threadIdx.x), .end = chunk.count};
#pragma unroll 1
    for (; piece.first < piece.end; piece.first += kThreads * kPieceElements<T>) {
      update<T, kUnscales>(piece, at, load(piece, at), params.hyper, own);
    }
  }
}

template <class T>
auto* kernel_for(const AdamWOptions& options) {
  return options.grad_scale != nullptr ? &adamw_kernel<T, true> : &adamw_kernel<T, false>;
}

}  // namespace
}  // namespace tilewave::optimizer

namespace tilewave {

void adamw(std::span<const AdamWTensor> tensors, DType dtype, const AdamWOptions& options,
           cudaStream_t stream) {
  using namespace optimizer;
  check(tensors, dtype, options);
  bind_current_device();
  auto* kernel = kernel_for<float>(options);
  if (dtype == DType::kFloat16) kernel = kernel_for<__half>(options);
  if (dtype == DType::kBFloat16) kernel = kernel_for<__nv_bfloat16>(options);
  Params params{.hyper = {.lr = static_cast<float>(options.lr),
                          .beta1 = static_cast<float>(options.beta1),
                          .beta2 = static_cast<float>(options.beta2),
                          .eps = static_cast<float>(options.eps),
                          .weight_decay = static_cast<float>(options.weight_decay),
                          .grad_sign = options.maximize ? -1.0F : 1.0F},
                .device_lr = options.device_lr,
                .grad_scale = options.grad_scale,
                .found_inf = options.found_inf,
                .group = {}};
  while (!tensors.empty()) {
    tensors = fill(params.group, tensors);
    if (params.group.blocks > 0)
      sm90::launch(kernel, {params.group.blocks, kThreads}, stream, params);
  }
}

}  // namespace tilewave
