// The results of a call that has no queries or no keys.
#include <cmath>
#include <cstdint>

#include "attention/kernels.h"
#include "attention/rows.cuh"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

struct Params {
  Rows<std::uint16_t> rows;  // Zero has the same bits in every dtype.
  float* lse;
  const float* sinks;
  const std::int32_t* q_starts;  // Null unless the sequences are packed.
  int sequences;
};

__device__ __forceinline__ float sink_of(const Params& params, TileOrigin row) {
  const std::int32_t* starts = params.q_starts;
  const bool is_outside =
      starts != nullptr && (row.row < starts[0] || row.row >= starts[params.sequences]);
  return params.sinks == nullptr || is_outside ? -INFINITY : params.sinks[row.head];
}

// A block is one warp, and takes a strip of 16 rows.
__global__ void attention_clear_kernel(Params params) {
  wait_for_previous_kernel();
  TileOrigin origin = params.rows.strip_origin(static_cast<int>(blockIdx.x));
  for (int column = 0; column < params.rows.columns; column += 64) {
    params.rows.store(origin, column, PackedTile<std::uint16_t, 64>{});
  }
  origin.row += lane_index();
  if (params.lse != nullptr && lane_index() < 16 && origin.row < params.rows.length) {
    params.lse[params.rows.flat_index(origin)] = sink_of(params, origin);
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
  const PackedSequences packed = job.options.packed.value_or(PackedSequences{});
  launch(attention_clear_kernel, {.blocks = strips, .threads = 32}, job.stream,
         Params{.rows = Rows<std::uint16_t>::of(halves),
                .lse = lse,
                .sinks = job.options.sinks,
                .q_starts = packed.q_starts,
                .sequences = static_cast<int>(packed.count)});
}

}  // namespace tilewave::attention
