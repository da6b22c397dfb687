// Both passes in float32: the splits of the inputs, then one launch for each result.
#include "attention/float32/kernel.cuh"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace float32;

// The split inputs of a call, and what all of its passes have in common.
struct Passes {
  const Launch& job;
  const Float32Plan& plan;
  SplitRows q, k, v, grad_out;
  Common common;

  template <class Call>
  static Passes of(const Launch& job, const Call& call, const Float32Plan& plan,
                   const TensorView& k_lender = {}, const TensorView& v_lender = {}) {
    Passes passes{.job = job,
                  .plan = plan,
                  .q = launch_float32_split(job, plan, call.q, Tokens::kQueries, plan.q),
                  .k = launch_float32_split(job, plan, call.k, Tokens::kKeys, plan.k, k_lender),
                  .v = launch_float32_split(job, plan, call.v, Tokens::kKeys, plan.v, v_lender),
                  .grad_out = {},
                  .common = {}};
    passes.common.mask = DenseMask::of(job, plan.mask);
    passes.common.dropout = DropoutParams::of(call.options.dropout, job.request);
    passes.common.shape = job.request.shape;
    passes.common.scale = job.scale;
    passes.common.logit_scale = job.logit_scale();
    passes.common.softcap = Softcap::of(job);
    passes.common.alibi = AlibiBias::of(job);
    passes.common.sinks = call.options.sinks;
    return passes;
  }

  template <Result kResult>
  void run(const TensorView& result) const {
    job.request.has_extras() ? run_with<kResult, true>(result) : run_with<kResult, false>(result);
  }

  template <Result kResult, bool kExtras>
  void run_with(const TensorView& result) const {
    plan.head_dim == 64 ? run_as<Config<kResult, 64, kExtras>>(result)
                        : run_as<Config<kResult, 128, kExtras>>(result);
  }

  template <class C>
  void run_as(const TensorView& result) const {
    const auto side = [&](const SplitRows& first, const SplitRows& second, int rows) {
      const auto maps = [&](const SplitRows& split) {
        return SplitMaps<C::kExtras>{.high = map_of<C::kExtras>(job, split.high, rows),
                                     .low = map_of<C::kExtras>(job, split.low, rows)};
      };
      return Side<C::kExtras>{.first = maps(first),
                              .second = maps(second),
                              .first_units = first.units,
                              .second_units = second.units};
    };
    const SplitRows& second_of_q = C::kResult == Result::kOut ? q : grad_out;
    const Params<C> params{
        common,
        C::kOwnsQueries ? side(q, second_of_q, kOwnRows) : side(k, v, kOwnRows),
        C::kOwnsQueries ? side(k, v, kStreamedRows) : side(q, grad_out, kStreamedRows),
        Rows<float>::of(result),
        C::kOwnsQueries ? plan.by_query : plan.by_key,
        job.sequences(C::kOwnsQueries ? plan.packing.by_query : plan.packing.by_key)};
    launch(attention_float32_kernel<C>,
           {.blocks = params.schedule.items(),
            .threads = 3 * kWarpgroupThreads,
            .shared_bytes = sizeof(Shared<C>)},
           job.stream, params);
  }
};

}  // namespace

void launch_forward(const Launch& job, const AttentionForward& call, const Float32Plan& plan) {
  launch_packing(job, plan.packing);
  Passes passes = Passes::of(job, call, plan);
  passes.common.lse = call.lse;
  passes.common.dropout.state = call.dropout_state;
  passes.run<Result::kOut>(call.out);
}

void launch_backward(const Launch& job, const AttentionBackward& call, const Float32Plan& plan) {
  // The pass for dK is the last to read v, and that for dV the last to read k. Both are then a
  // block's own rows, which it has in shared memory before it stores the result over them.
  Passes passes = Passes::of(job, call, plan, call.grad_v, call.grad_k);
  Common& common = passes.common;
  common.saved_lse = call.lse;
  common.sink_terms = job.at<float>(plan.sink_terms);
  common.delta = RowFloats::of(job, plan.delta, call.q);
  common.largest = RowFloats::of(job, plan.largest, call.q);
  common.inverse_sum = RowFloats::of(job, plan.inverse_sum, call.q);
  common.mask_gradient = MaskGradient::of(job, call, plan.mask_gradient);
  passes.grad_out = launch_float32_split(
      job, plan, call.grad_out, Tokens::kQueries, plan.grad_out, {},
      {.out = call.out, .lse = call.lse, .grad_lse = call.grad_lse, .values = common.delta});
  passes.run<Result::kGradQ>(call.grad_q);
  passes.run<Result::kGradK>(call.grad_k);
  passes.run<Result::kGradV>(call.grad_v);
  launch_sink_gradient(job, call, {.values = common.sink_terms, .are_weighted = true});
}

}  // namespace tilewave::attention
