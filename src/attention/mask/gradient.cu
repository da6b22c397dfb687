// What comes before and after the additions of gradient.cuh.
#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "attention/mask/gradient.cuh"
#include "runtime/cuda_check.h"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

struct RoundParams {
  MaskGradient gradient;
  std::int64_t entries;
};

__global__ void attention_mask_gradient_round_kernel(RoundParams params) {
  wait_for_previous_kernel();
  const MaskGradient& gradient = params.gradient;
  for (std::int64_t i = (std::int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; i < params.entries;
       i += std::int64_t{gridDim.x} * blockDim.x) {
    float& entry = gradient.result[i];
    if (gradient.kind == MaskSums::kDouble) {
      entry = static_cast<float>(static_cast<const double*>(gradient.wide_sums)[i]);
    } else if (entry <= FLT_MAX) {
      const std::int64_t sum = static_cast<const std::int64_t*>(gradient.wide_sums)[i];
      entry = static_cast<float>(static_cast<double>(sum) / gradient.integer_factor(entry));
    } else {
      entry = NAN;  // One of its terms was not finite.
    }
  }
}

void clear(void* memory, std::size_t bytes, cudaStream_t stream) {
  check_cuda(cudaMemsetAsync(memory, 0, bytes, stream), "cudaMemsetAsync");
}

}  // namespace

void launch_mask_gradient_start(const Launch& job, const AttentionBackward& call,
                                const MaskGradientPlan& plan) {
  if (!call.grad_mask || job.request.grad_mask_entries == 0) return;
  clear(call.grad_mask->data, sizeof(float) * job.request.grad_mask_entries, job.stream);
  if (plan.wide_sums.bytes > 0)
    clear(job.at<void>(plan.wide_sums), plan.wide_sums.bytes, job.stream);
}

void launch_mask_gradient_end(const Launch& job, const AttentionBackward& call,
                              const MaskGradientPlan& plan) {
  if (!call.grad_mask || plan.wide_sums.bytes == 0) return;
  constexpr int kThreads = 256;
  const std::int64_t entries = job.request.grad_mask_entries;
  const auto blocks = std::min<std::int64_t>(ceil_div(entries, kThreads), 1 << 16);
  launch(attention_mask_gradient_round_kernel,
         {.blocks = static_cast<int>(blocks), .threads = kThreads}, job.stream,
         RoundParams{.gradient = MaskGradient::of(job, call, plan), .entries = entries});
}

}  // namespace tilewave::attention
