// Rotary embeddings.
//
// A thread takes two chunks, which hold whole pairs between them, of four heads of one token. It
// reads the tables once for all four. With x' for the other element of a pair, both passes compute
// x cos + x' s. Forward, s is sin, negated for a pair's first element. Backward, it is the forward
// s of the other element.
#include "layers/arguments.h"
#include "layers/threads.cuh"
#include "runtime/current_device.h"

namespace tilewave::layers {
namespace {

constexpr int kThreads = 128;
constexpr int kHeadsPerThread = 4;

struct Params {
  Rows x, cos, sin, out;
  std::int64_t threads;
  int heads, tokens, dim, rotary_dim;
  int threads_per_head;
  bool has_table_of_pairs, rounds_products, is_backward;
};

// Where in a thread's two chunks an element's pair is.
template <int kCount, bool kInterleaved>
struct Pairing {
  static constexpr bool kWithinChunk = kInterleaved && kCount > 1;

  __device__ static constexpr int other_chunk(int chunk) {
    return kWithinChunk ? chunk : 1 - chunk;
  }
  __device__ static constexpr int other_index(int index) {
    return kWithinChunk ? index ^ 1 : index;
  }
  __device__ static constexpr bool is_first(int chunk, int index) {
    return (kWithinChunk ? index % 2 : chunk) == 0;
  }
};

template <int kCount>
struct Tables {
  Floats<kCount> cos[2], sin[2];  // For each of a thread's chunks.
};

// An entry serves kShared neighbours. All four loads are issued before any is widened, since each
// waits in the queue behind the loads of x.
template <class Element, int kCount, int kShared>
__device__ Tables<kCount> load_tables_of(Row cos, Row sin, const int (&columns)[2]) {
  using Entries = Chunk<Element, larger(1, kCount / kShared)>;
  const int first = columns[0] / kShared, second = columns[1] / kShared;
  const Entries loaded[4] = {Entries::load(cos, first), Entries::load(cos, second),
                             Entries::load(sin, first), Entries::load(sin, second)};
  const auto spread = [&](int which) {
    const auto entries = loaded[which].widen();
    return floats_of<kCount>([&](int index) { return entries[index / kShared]; });
  };
  return {{spread(0), spread(1)}, {spread(2), spread(3)}};
}

template <int kCount, int kShared = 1>
__device__ Tables<kCount> load_tables(Row cos, Row sin, const int (&columns)[2]) {
  if (cos.dtype == DType::kFloat32)
    return load_tables_of<float, kCount, kShared>(cos, sin, columns);
  if (cos.dtype == DType::kFloat16) return load_tables_of<Half, kCount, kShared>(cos, sin, columns);
  return load_tables_of<BFloat16, kCount, kShared>(cos, sin, columns);
}

template <class T, bool kInterleaved>
__global__ void __launch_bounds__(kThreads) rotary_kernel(const Params params) {
  constexpr int kCount = T::kCount;
  using Pairs = Pairing<kCount, kInterleaved>;
  std::int64_t rest = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (rest >= params.threads) return;
  const auto take = [&](int size) {
    const int index = static_cast<int>(rest % size);
    rest /= size;
    return index;
  };
  const int place = take(params.threads_per_head) * kCount;
  const int first_head = take(ceil_div(params.heads, kHeadsPerThread)) * kHeadsPerThread;
  const unsigned token = take(params.tokens), batch = rest;
  const auto row = [&](int head) {
    return RowIndex{batch, static_cast<unsigned>(first_head + head), token};
  };

  const bool turns = 2 * place < params.rotary_dim;
  const bool are_neighbours = !turns || (kInterleaved && kCount == 1);
  const int columns[2] = {are_neighbours ? 2 * place : place,
                          are_neighbours ? 2 * place + kCount : place + params.rotary_dim / 2};

  typename T::InChunk held[kHeadsPerThread][2] = {};
#pragma unroll
  for (int head = 0; head < kHeadsPerThread; ++head) {
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      if (first_head + head >= params.heads || columns[chunk] >= params.dim) continue;
      held[head][chunk] = T::InChunk::load(params.x[row(head)], columns[chunk]);
    }
  }

  Tables<kCount> tables{};
  Floats<kCount> s[2] = {};
  if (turns) {
    const Row cos = params.cos[row(0)], sin = params.sin[row(0)];
    if (kInterleaved && params.has_table_of_pairs) {
      tables = load_tables<kCount, 2>(cos, sin, columns);
    } else {
      tables = load_tables<kCount>(
          cos, sin, {columns[0], params.has_table_of_pairs ? columns[0] : columns[1]});
    }
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      s[chunk] = floats_of<kCount>([&](int i) {
        const float value = params.is_backward
                                ? -tables.sin[Pairs::other_chunk(chunk)][Pairs::other_index(i)]
                                : tables.sin[chunk][i];
        return Pairs::is_first(chunk, i) ? -value : value;
      });
    }
  }

#pragma unroll
  for (int head = 0; head < kHeadsPerThread; ++head) {
    if (first_head + head >= params.heads) return;
    const Row out = params.out[row(head)];
    const Floats<kCount> x[2] = {held[head][0].widen(), held[head][1].widen()};
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      if (columns[chunk] >= params.dim) continue;
      Floats<kCount> result = x[chunk];
      if (turns) {
        auto own = floats_of<kCount>([&](int i) { return x[chunk][i] * tables.cos[chunk][i]; });
        auto other = floats_of<kCount>([&](int i) {
          return x[Pairs::other_chunk(chunk)][Pairs::other_index(i)] * s[chunk][i];
        });
        if (params.rounds_products) {
          own = T::OutChunk::round(own, out.dtype).widen();
          other = T::OutChunk::round(other, out.dtype).widen();
        }
        result = floats_of<kCount>([&](int i) { return own[i] + other[i]; });
      }
      store_floats<typename T::Out>(result, out, columns[chunk]);
    }
  }
}

void run(const Rotary& call, const RotaryOptions& options, bool is_backward, cudaStream_t stream) {
  check(call, options);
  if (is_empty(call.x)) return;
  bind_layer_device();
  const auto fit = [&](int count) {
    return options.rotary_dim / 2 % count == 0 &&
           has_whole_chunks(count, {call.x, call.cos, call.sin, call.out});
  };
  with_types</*kNarrows=*/true>(call.x.dtype, call.out.dtype, fit, [&]<class T>(T /*types*/) {
    const auto [batch, heads, tokens, dim] = call.x.sizes;
    const int threads_per_head = ceil_div(static_cast<int>(dim), 2 * T::kCount);
    const Params params{
        .x = rows_of(call.x),
        .cos = rows_of(call.cos),
        .sin = rows_of(call.sin),
        .out = rows_of(call.out),
        .threads = batch * tokens * ceil_div(heads, kHeadsPerThread) * threads_per_head,
        .heads = static_cast<int>(heads),
        .tokens = static_cast<int>(tokens),
        .dim = static_cast<int>(dim),
        .rotary_dim = static_cast<int>(options.rotary_dim),
        .threads_per_head = threads_per_head,
        .has_table_of_pairs = call.cos.sizes[3] != options.rotary_dim,
        .rounds_products = options.rounds_products && !is_backward,
        .is_backward = is_backward};
    launch(options.interleaved ? rotary_kernel<T, true> : rotary_kernel<T, false>,
           dim3(ceil_div(params.threads, kThreads)), dim3(kThreads), params, stream);
  });
}

}  // namespace
}  // namespace tilewave::layers

void tilewave::rotary_forward(const Rotary& call, const RotaryOptions& options,
                              cudaStream_t stream) {
  layers::run(call, options, /*is_backward=*/false, stream);
}

void tilewave::rotary_backward(const Rotary& call, const RotaryOptions& options,
                               cudaStream_t stream) {
  layers::run(call, options, /*is_backward=*/true, stream);
}
