// The backward pass's postprocess: scales and rounds the float32 sums into dQ, dK and dV. It is
// bound by memory bandwidth.
#include "attention/common/dispatch.cuh"
#include "attention/common/philox.h"
#include "attention/common/row_ranges.cuh"
#include "attention/common/rows.cuh"
#include "attention/common/sums.cuh"
#include "attention/kernels.h"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

constexpr int kWarps = 4;

template <class T>
struct Gradient {
  Sums sums;
  Rows<T> rows;
  Strips strips;
  float factor;
  bool transposed;  // Whether each 16x16 square of the sums is transposed.
};

template <class T>
struct Params {
  Gradient<T> q, k, v;
};

// A warp takes a strip of 16 rows.
template <class T>
__device__ __forceinline__ void finish(const Gradient<T>& gradient, int strip) {
  if (strip >= gradient.strips.count) return;
  const auto [origin, range] = gradient.strips[strip];
  if (origin.row >= range.end) return;
  for (int column = 0; column < gradient.rows.columns; column += 64) {
    Accumulator<64> sums = gradient.sums.template read<64>(padded(origin, range), column);
    scale_rows(sums, gradient.factor, gradient.factor);
    PackedTile<T, 64> packed = pack<T>(sums);
    if (gradient.transposed) transpose_squares(packed);
    within(gradient.rows, range).store(origin, column, packed);
  }
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps) attention_backward_finish_kernel(Params<T> params) {
  wait_for_previous_kernel();
  // Going backwards starts on what the main kernel left in L2.
  const int strip = (static_cast<int>(gridDim.x - 1 - blockIdx.x) * kWarps) + warp_index();
  finish(params.q, strip);
  finish(params.k, strip);
  finish(params.v, strip);
}

}  // namespace

void launch_backward_postprocess(const Launch& job, const AttentionBackward& call,
                                 const BackwardPlan& plan) {
  with_element_type(call.q.dtype, [&]<class T>() {
    const auto gradient = [&](const TensorView& view, Region sums, float factor, bool of_keys) {
      return Gradient<T>{
          .sums = Sums::of(view, job.at<float4>(sums), job.request.segments),
          .rows = Rows<T>::of(view),
          .strips = sums.bytes > 0 ? Strips::of(job, plan.packing, view, of_keys) : Strips{},
          .factor = factor,
          .transposed = of_keys && plan.wide};
    };
    const Params<T> params{.q = gradient(call.grad_q, plan.q_sums, job.scale, false),
                           .k = gradient(call.grad_k, plan.k_sums, job.scale, true),
                           .v = gradient(call.grad_v, plan.v_sums,
                                         kept_scale(call.options.dropout.probability), true)};
    const int blocks = ceil_div(larger(params.q.strips.count, params.k.strips.count), kWarps);
    if (blocks == 0) return;
    launch(attention_backward_finish_kernel<T>, {.blocks = blocks, .threads = 32 * kWarps},
           job.stream, params);
  });
}

}  // namespace tilewave::attention
