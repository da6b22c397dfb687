// float32 on the 16-bit tensor cores.
//
// Each row is divided by a power of two, its unit, that brings its largest magnitude just under
// 2^14, and is then split into two float16 rows: high + low holds 22 bits of every entry within
// 2^-16 of that largest one. A product takes three: low * high + high * low + high * high.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "attention/common/column_values.cuh"
#include "attention/kernels.h"
#include "sm90/global_memory.cuh"

namespace tilewave::attention {

struct Unit {
  float value;
  float inverse;

  // For a row whose largest magnitude has these bits.
  static __device__ __forceinline__ Unit of(std::uint32_t largest) {
    const int exponent = smaller(larger(static_cast<int>(largest >> 23), 14), 254);
    return {.value = __int_as_float((exponent - 13) << 23),
            .inverse = __int_as_float((267 - exponent) << 23)};
  }
};

struct SplitPair {
  std::uint32_t high;
  std::uint32_t low;

  static __device__ __forceinline__ SplitPair of(float first, float second) {
    const std::uint32_t high = sm90::pack_pair<__half>(first, second);
    const float2 rounded = sm90::unpack_pair<__half>(high);
    return {.high = high, .low = sm90::pack_pair<__half>(first - rounded.x, second - rounded.y)};
  }
};

// A float for each row of a view, in the order of ColumnValues. Rows are the padded ones of
// plan/packing.h.
struct RowFloats {
  float* data;
  int heads;
  int groups;  // Of 16 rows, to a head.

  static RowFloats of(const Launch& job, Region region, const TensorView& view) {
    return {.data = job.at<float>(region),
            .heads = static_cast<int>(view.sizes[1]),
            .groups = padded_length(static_cast<int>(view.sizes[2]), job.request.segments) / 16};
  }

  __device__ __forceinline__ float* head(sm90::TileOrigin origin) const {
    return data + (std::int64_t{16} * ((origin.batch * heads) + origin.head) * groups);
  }
  __device__ __forceinline__ float* at(sm90::TileOrigin origin) const {
    return head(origin) + stored_position(origin.row);
  }

  // For a warp's 16 rows, of a sequence that ends at the padded row `end`. Its last group of 16 is
  // written in full, and stands in for the groups after it.
  __device__ __forceinline__ RowValues rows(sm90::TileOrigin origin, int end) const {
    const int upper = smaller(origin.row, (end - 1) & ~15) + (sm90::lane_index() / 4);
    return {{head(origin)[stored_position(upper)], head(origin)[stored_position(upper + 8)]}};
  }

  // One thread has TMA copy so many groups, from the first of which `origin` is the first row.
  // `filled` waits for them, and must not yet have had this thread's arrival.
  __device__ __forceinline__ void load(float* target, sm90::TileOrigin origin, int count,
                                       sm90::Barrier& filled) const {
    namespace ptx = cuda::ptx;
    const std::uint32_t bytes = count * 16 * sizeof(float);
    filled.expect(bytes);
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, target, head(origin) + origin.row,
                       bytes, &filled.state);
  }
};

// An input after its split. Each low row follows its high row, so the two take as much memory as
// the input's row does.
struct SplitRows {
  TensorView high, low;
  RowFloats units;
};

// What the split of grad_out also makes: each row's delta.
struct Deltas {
  TensorView out;
  const float* lse;
  const float* grad_lse;  // May be null.
  RowFloats values;
};

enum class Tokens : bool { kQueries, kKeys };

// Where the plan has no region for the halves, each pair of rows takes the same row of `lender`.
SplitRows launch_float32_split(const Launch& job, const Float32Plan& plan, const TensorView& source,
                               Tokens tokens, const Float32Plan::Split& split,
                               const TensorView& lender = {}, const Deltas& deltas = {});

}  // namespace tilewave::attention
