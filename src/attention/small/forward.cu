// The forward pass over small windows: see scores.cuh.
#include "attention/common/dispatch.cuh"
#include "attention/common/row_shift.cuh"
#include "attention/common/rows.cuh"
#include "attention/small/scores.cuh"

namespace tilewave::attention {
namespace {

using namespace small;

template <class T>
struct Params {
  Inputs<3> inputs;
  Rows<T> out;
  float* lse;
  RowShift* shifts;  // May be null.
};

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, SmallPlan::kForwardBlocksPerSm)
    attention_small_forward_kernel(const __grid_constant__ Params<T> params) {
  const auto attend = [&](const auto& tiles, Scores& weights, const Corner& corner) {
    OnlineSoftmax softmax;
    softmax.weigh</*kAlwaysSubtract=*/true>(weights);
    Scores out;
    multiply(out, pack<T>(weights), columns_of(tiles[2]));
    const RowTotal totals[2] = {softmax.total(0), softmax.total(1)};
    const TileOrigin strip{corner.batch, corner.head, corner.query};
    store_row_ends(params.out, strip, params.out.length, params.lse, params.shifts, totals[0].end(),
                   totals[1].end(), softmax, /*is_of_logits=*/true);
    wait_for_products<0>(out);
    scale_rows(out, totals[0].inverse_sum(), totals[1].inverse_sum());
    params.out.store(strip, 0, pack<T>(out));
  };
  for_each_window<0>(params.inputs, shared_memory<Stages<T, 3>>(), [](const auto&) {}, attend);
}

}  // namespace

void launch_forward(const Launch& job, const AttentionForward& call, const SmallPlan& plan) {
  with_element_type(call.q.dtype, [&]<class T>() {
    const Params<T> params{.inputs = Inputs<3>::of(job, plan, call.q, call.k, call.v),
                           .out = Rows<T>::of(call.out),
                           .lse = call.lse,
                           .shifts = reinterpret_cast<RowShift*>(call.lse_parts)};
    launch(attention_small_forward_kernel<T>, params.inputs.grid(sizeof(Stages<T, 3>)), job.stream,
           params);
  });
}

}  // namespace tilewave::attention
