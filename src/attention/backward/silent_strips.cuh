// A strip of 16 queries is silent if its dO and delta are all 0, as in the rows of padding that a
// loss ignores. It adds nothing to any gradient, so narrow.cu skips tiles of such strips if the
// call has a mask. NaN in O makes delta NaN, and so still reaches the gradients.
//
// Preprocess marks a silent strip by a delta of -0 in each row. Any other zero is +0.
#pragma once

#include "runtime/integers.h"
#include "sm90/global_memory.cuh"

namespace tilewave::attention {

__device__ __forceinline__ float marked_delta(float delta, bool is_silent) {
  return is_silent ? -0.0F : __fadd_rn(delta, 0);
}

// For a tile whose first query has this `delta`, and whose head has `rows` from there on. Without
// `may_be` it reads nothing, and most other tiles take one read.
template <int kQueries>
__device__ __forceinline__ bool is_silent(bool may_be, const float* delta, int rows) {
  const auto is_marked = [&](bool wanted, int row) {
    return __float_as_uint(sm90::load_if(wanted, delta + row)) == __float_as_uint(-0.0F);
  };
  const bool first = is_marked(may_be, 0);
  bool all = first;
#pragma unroll
  for (int row = 16; row < kQueries; row += 16) all &= is_marked(first, smaller(row, rows - 1));
  return all;
}

}  // namespace tilewave::attention
