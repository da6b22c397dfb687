// The results of a call that has no queries or no keys.
#include <cmath>
#include <cstdint>

#include "attention/common/rows.cuh"
#include "attention/kernels.h"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

struct Params {
  Rows<std::uint16_t> rows;  // All bits clear is 0 in every dtype, and all set is NaN.
  float* lse;
  const float* sinks;
  Lengths lengths;  // It has no segments unless `lse` is that of packed sequences.
};

__device__ __forceinline__ bool is_malformed(const Lengths& lengths) {
  bool found = false;
  for (int entry = lane_index(); entry < lengths.segments - 1; entry += 32) {
    found |= lengths.is_malformed(entry);
  }
  return __any_sync(kAllLanes, found) != 0;
}

__device__ __forceinline__ float sink_of(const Params& params, TileOrigin row) {
  const auto& [starts, kv_starts, segments, q_len, kv_len, window] = params.lengths;
  const bool is_outside = segments > 0 && (row.row < starts[0] || row.row >= starts[segments - 2]);
  return params.sinks == nullptr || is_outside ? -INFINITY : params.sinks[row.head];
}

// A block is one warp, and takes a strip of 16 rows.
__global__ void attention_clear_kernel(Params params) {
  wait_for_previous_kernel();
  TileOrigin origin = params.rows.strip_origin(static_cast<int>(blockIdx.x));
  const bool malformed = is_malformed(params.lengths);
  PackedTile<std::uint16_t, 64> filling;
  for (std::uint32_t& pair : filling.pairs) pair = malformed ? ~0U : 0;
  for (int column = 0; column < params.rows.columns; column += 64) {
    params.rows.store(origin, column, filling);
  }
  origin.row += lane_index();
  if (params.lse != nullptr && lane_index() < 16 && origin.row < params.rows.length) {
    params.lse[params.rows.flat_index(origin)] = malformed ? NAN : sink_of(params, origin);
  }
}

}  // namespace

void launch_clear(const Launch& job, const TensorView& view, float* lse) {
  const int strips = strip_count(view);
  if (strips == 0) return;
  TensorView halves = view;
  if (view.dtype == DType::kFloat32) {
    halves.sizes[3] *= 2;
    for (int dim = 0; dim < 3; ++dim) halves.strides.at(dim) *= 2;
  }
  launch(attention_clear_kernel, {.blocks = strips, .threads = 32}, job.stream,
         Params{.rows = Rows<std::uint16_t>::of(halves),
                .lse = lse,
                .sinks = job.options.sinks,
                .lengths = lse != nullptr ? job.lengths() : Lengths{}});
}

}  // namespace tilewave::attention
