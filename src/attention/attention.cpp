#include "tilewave/attention.h"

#include <cstddef>
#include <cstdint>
#include <variant>

#include "attention/check/arguments.h"
#include "attention/check/refusal.h"
#include "attention/kernels.h"
#include "attention/plan/plan.h"
#include "runtime/current_device.h"

namespace tilewave {
namespace attention {
namespace {

bool has_scores(const Shape& shape) {
  return shape.batch > 0 && shape.heads > 0 && shape.q_len > 0 && shape.kv_len > 0;
}

template <class Plans>
std::size_t bytes_of(const Plans& plans) {
  return std::visit([](const auto& plan) { return plan.workspace_bytes; }, plans);
}

// The last of the checks.
Launch checked_launch(const AttentionOptions& options, const Request& request, Workspace workspace,
                      std::size_t needed_bytes, cudaStream_t stream) {
  const float scale = checked_scale(options, request.shape.head_dim);
  check_workspace(workspace, needed_bytes);
  return {.options = options,
          .request = request,
          .scale = scale,
          .workspace = static_cast<std::byte*>(workspace.data),
          .sm_count = bind_current_device(),
          .stream = stream};
}

void launch_backward(const Launch& job, const AttentionBackward& call, const BackwardPlan& plan) {
  launch_backward_preprocess(job, call, plan);
  if (plan.wide) {
    launch_backward_wide(job, call, plan);
  } else {
    launch_backward_narrow(job, call, plan);
  }
  launch_backward_repair(job, call, plan);
  launch_backward_postprocess(job, call, plan);
  launch_sink_gradient(job, call, {.values = job.at<float>(plan.delta)});
}

}  // namespace
}  // namespace attention

using namespace attention;

bool attention_supports_head_dim(std::int64_t head_dim, DType dtype) {
  const int widest = dtype == DType::kFloat32 ? 128 : 512;
  return dtype != DType::kBool && head_dim >= 8 && head_dim <= widest && head_dim % 8 == 0;
}

void summarise_mask(const TensorView& mask, const MaskSummary& summary, cudaStream_t stream) {
  if (summary.slots) refuse("summary has slots, but must be that of a dense mask");
  check_summary_of(mask, summary);
  bind_current_device();
  launch_mask_summary(mask, summary, stream);
}

void expand_mask(const MaskSummary& summary, const TensorView& mask, cudaStream_t stream) {
  check_summary_of(mask, summary);
  bind_current_device();
  launch_mask_expansion(mask, summary, stream);
}

std::size_t workspace_bytes(const AttentionForward& call) {
  const Request request = checked_request(call);
  return has_scores(request.shape) ? bytes_of(plan_forward(request)) : 0;
}

std::size_t workspace_bytes(const AttentionBackward& call) {
  const Request request = checked_request(call);
  return has_scores(request.shape) ? bytes_of(plan_backward(request)) : 0;
}

void attention_forward(const AttentionForward& call, Workspace workspace, cudaStream_t stream) {
  const Request request = checked_request(call);
  check_memory(call);
  if (!has_scores(request.shape)) {
    launch_clear(checked_launch(call.options, request, workspace, 0, stream), call.out, call.lse);
    return;
  }
  std::visit(
      [&](const auto& plan) {
        const Launch job =
            checked_launch(call.options, request, workspace, plan.workspace_bytes, stream);
        launch_mask_summary(job, plan.mask);
        launch_forward(job, call, plan);
      },
      plan_forward(request));
}

void attention_backward(const AttentionBackward& call, Workspace workspace, cudaStream_t stream) {
  const Request request = checked_request(call);
  check_memory(call);
  if (!has_scores(request.shape)) {
    const Launch job = checked_launch(call.options, request, workspace, 0, stream);
    launch_mask_gradient_start(job, call, {});
    for (const TensorView& gradient : {call.grad_q, call.grad_k, call.grad_v}) {
      launch_clear(job, gradient);
    }
    launch_sink_gradient(job, call, {});
    return;
  }
  std::visit(
      [&](const auto& plan) {
        Launch job = checked_launch(call.options, request, workspace, plan.workspace_bytes, stream);
        job.grad_q = static_cast<std::byte*>(call.grad_q.data);
        launch_mask_gradient_start(job, call, plan.mask_gradient);
        launch_mask_summary(job, plan.mask);
        launch_packing(job, plan.packing);
        if (plan.mask_gradient.kind == MaskSums::kInteger) {
          auto first_pass = plan;
          first_pass.mask_gradient.kind = MaskSums::kLargest;
          launch_backward(job, call, first_pass);
        }
        launch_backward(job, call, plan);
        launch_mask_gradient_end(job, call, plan.mask_gradient);
      },
      plan_backward(request));
}

}  // namespace tilewave
