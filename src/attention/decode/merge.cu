// Merges the splits of kernel.cu: each one's result counts by its share of the row's total.
#include <cfloat>
#include <cstdint>

#include "attention/common/dispatch.cuh"
#include "attention/common/row_shift.cuh"
#include "attention/common/rows.cuh"
#include "attention/common/softmax.cuh"
#include "attention/kernels.h"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

template <class T>
struct Params {
  Rows<T> out;
  float* lse;
  RowShift* shifts;  // May be null.
  const float* partial_out;
  const RowTotal* partial_totals;
  int splits;
  const float* sinks;
};

// A block takes a row, and a thread one of its columns.
template <class T>
__global__ void attention_decode_merge_kernel(Params<T> params) {
  wait_for_previous_kernel();
  const auto& out = params.out;
  const int row = static_cast<int>(blockIdx.x);
  const int column = static_cast<int>(threadIdx.x);
  const std::int64_t first = std::int64_t{row} * params.splits;

  RowTotal total{.largest = -FLT_MAX, .sum = 0};
#pragma unroll 16
  for (int split = 0; split < params.splits; ++split) {
    total.largest = fmaxf(total.largest, params.partial_totals[first + split].largest);
  }
  float weighted = 0;
#pragma unroll 16
  for (int split = 0; split < params.splits; ++split) {
    const RowTotal part = params.partial_totals[first + split];
    const float weight = part.sum * fast_exp2((part.largest - total.largest) * kLog2e);
    total.sum += weight;
    weighted += weight * params.partial_out[((first + split) * out.columns) + column];
  }

  const int head = row / out.length;
  const RowEnd end = total.end(sink_of(params.sinks, head % out.heads));
  out.at({head / out.heads, head % out.heads, row % out.length})[column] =
      static_cast<T>(weighted * end.factor);
  if (column == 0) params.lse[row] = end.lse;
  if (column == 0 && params.shifts != nullptr) {
    params.shifts[row] = RowShift::of<T>(total.largest, /*is_logit=*/true, end);
  }
}

}  // namespace

void launch_decode_merge(const Launch& job, const AttentionForward& call, const DecodePlan& plan) {
  const Shape& shape = job.request.shape;
  with_element_type(call.q.dtype, [&]<class T>() {
    launch(attention_decode_merge_kernel<T>,
           {.blocks = shape.batch * shape.heads * shape.q_len, .threads = shape.value_dim},
           job.stream,
           Params<T>{.out = Rows<T>::of(call.out),
                     .lse = call.lse,
                     .shifts = reinterpret_cast<RowShift*>(call.lse_parts),
                     .partial_out = job.at<float>(plan.partial_out),
                     .partial_totals = job.at<RowTotal>(plan.partial_totals),
                     .splits = plan.splits,
                     .sinks = call.options.sinks});
  });
}

}  // namespace tilewave::attention
