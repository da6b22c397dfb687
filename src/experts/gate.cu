// The gated activation between an expert's projections, with its choice's weight, in both passes.
// It is bound by memory bandwidth.
#include "experts/rows.cuh"
#include "layers/curves.cuh"

namespace tilewave::experts {
namespace {

using layers::floats_of;

template <class Curve>
struct Params {
  Tables tables;
  Curve curve;
  ExpertGate gate;
  int width;  // Of `hidden`.
  Rows gate_up, hidden, grad_gate_up;
  const float* weights;
  float* grad_weights;

  // The two chunks of `gate_up` that belong to the chunk of `hidden` at `column`.
  __device__ __forceinline__ int source_of(int column, int which) const {
    return gate.interleaved ? (2 * column) + (which * kLaneColumns) : column + (which * width);
  }
};

struct Pair {
  Floats first, second;

  // From neighbours in memory to gates and ups.
  __device__ __forceinline__ Pair parted() const {
    const auto every_other = [&](int start) {
      return floats_of<kLaneColumns>([&](int i) {
        const int at = (2 * i) + start;
        return (at < kLaneColumns ? first : second)[at % kLaneColumns];
      });
    };
    return {every_other(0), every_other(1)};
  }

  __device__ __forceinline__ Pair interleaved() const {
    const auto from = [&](int start) {
      return floats_of<kLaneColumns>(
          [&](int i) { return (i % 2 == 0 ? first : second)[start + (i / 2)]; });
    };
    return {from(0), from(kLaneColumns / 2)};
  }
};

// `hidden` is the result, and in the backward pass first its gradient.
template <class T, class Curve, bool kBackward>
__global__ void __launch_bounds__(32 * kRowWarps) experts_gate_kernel(Params<Curve> params) {
  sm90::wait_for_previous_kernel();
  const int row = own_row();
  if (row >= params.tables.totals().first_row) return;
  const int choice = params.tables.choice_of_row[row];
  const bool has_choice = choice != kNone;
  const float weight = has_choice ? params.weights[choice] : 0, limit = params.gate.limit;
  const auto load = [&](const Rows& rows, int column) {
    return has_choice ? rows.at<T>(row, column) : Chunk<T>{};
  };

  float grad_weight = 0;
  for (int column = kLaneColumns * sm90::lane_index(); column < params.width;
       column += kWarpColumns) {
    const int sources[2] = {params.source_of(column, 0), params.source_of(column, 1)};
    const Chunk<T> stored[3] = {load(params.gate_up, sources[0]), load(params.gate_up, sources[1]),
                                kBackward ? load(params.hidden, column) : Chunk<T>{}};
    Pair given{stored[0].widen(), stored[1].widen()};
    if (params.gate.interleaved) given = given.parted();
    const Floats grad = stored[2].widen();

    Floats hidden;
    Pair grads;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      // These comparisons let NaN through.
      const bool cuts_gate = given.first[i] > limit, cuts_up = fabsf(given.second[i]) > limit;
      const float x = cuts_gate ? limit : given.first[i];
      const float up =
          (cuts_up ? copysignf(limit, given.second[i]) : given.second[i]) + params.gate.up_offset;
      const float p = params.curve.p(x), weighted = grad[i] * weight;
      hidden[i] = x * p * up * weight;
      grad_weight += x * p * up * grad[i];
      grads.first[i] = cuts_gate ? 0 : weighted * up * (p + params.curve.slope(x, p));
      grads.second[i] = cuts_up ? 0 : weighted * x * p;
    }
    params.hidden.template at<T>(row, column) = Chunk<T>::round(hidden, {});
    if constexpr (kBackward) {
      if (params.gate.interleaved) grads = grads.interleaved();
      params.grad_gate_up.template at<T>(row, sources[0]) = Chunk<T>::round(grads.first, {});
      params.grad_gate_up.template at<T>(row, sources[1]) = Chunk<T>::round(grads.second, {});
    }
  }
  if constexpr (kBackward) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      grad_weight += __shfl_xor_sync(sm90::kAllLanes, grad_weight, distance);
    }
    if (has_choice && sm90::lane_index() == 0) params.grad_weights[choice] = grad_weight;
  }
}

template <bool kBackward>
void run(const GatedRows& call, const MatrixView& grad_gate_up, float* grad_weights,
         const ExpertGate& gate, const Routing& routing, cudaStream_t stream) {
  const Tables tables = checked_tables(routing);
  check(call, gate, tables);
  if constexpr (kBackward) {
    check_rows("grad_gate_up", grad_gate_up, tables.rows, call.gate_up.columns, call.hidden.dtype);
    check_array("grad_weights", grad_weights, sizeof(float));
  }
  layers::with_curve(gate.activation, [&]<class Curve>(Curve curve) {
    launch_by_rows(call.hidden.dtype == DType::kFloat16
                       ? experts_gate_kernel<layers::Half, Curve, kBackward>
                       : experts_gate_kernel<layers::BFloat16, Curve, kBackward>,
                   tables.rows,
                   Params<Curve>{.tables = tables,
                                 .curve = curve,
                                 .gate = gate,
                                 .width = static_cast<int>(call.hidden.columns),
                                 .gate_up = Rows::of(call.gate_up),
                                 .hidden = Rows::of(call.hidden),
                                 .grad_gate_up = Rows::of(grad_gate_up),
                                 .weights = call.weights,
                                 .grad_weights = grad_weights},
                   stream);
  });
}

}  // namespace
}  // namespace tilewave::experts

void tilewave::gate_forward(const GatedRows& call, const ExpertGate& gate, const Routing& routing,
                            cudaStream_t stream) {
  experts::run<false>(call, {}, nullptr, gate, routing, stream);
}

void tilewave::gate_backward(const GatedRows& call, const MatrixView& grad_gate_up,
                             float* grad_weights, const ExpertGate& gate, const Routing& routing,
                             cudaStream_t stream) {
  experts::run<true>(call, grad_gate_up, grad_weights, gate, routing, stream);
}
