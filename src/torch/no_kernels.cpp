// A build without the kernels has this file in place of all those that need CUDA's headers or
// libraries. Calls on CUDA tensors are then handed back, as those on any other device are.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/empty_strided.h>

#include <cstdint>

#include "attention/launch.h"
#include "gemm/gemm_launch.h"
#include "layers/counts.h"
#include "override/adamw_launch.h"
#include "override/torch_cuda.h"

namespace tilewave::binding {
namespace {

constexpr const char* kNoKernels = "built without kernels";

// Reached by a graph that was exported from another build, which names our operators itself.
[[noreturn]] void refuse_launch(const char* operation) {
  C10_THROW_ERROR(Error, c10::str(operation, ": tilewave was ", kNoKernels,
                                  "; `tilewave doctor` says why, and what to do"));
}

}  // namespace

Problem why_kernels_refuse(const Call& /*call*/) { return kNoKernels; }

Problem why_gemm_refuses(const at::Tensor& /*a*/) { return kNoKernels; }

void launch_forward(const Call& /*operands*/, const Saved& /*results*/, std::uint64_t* /*room*/) {
  refuse_launch("attention");
}

void launch_backward(const Call& /*operands*/, const Saved& /*saved*/, const Upstream& /*upstream*/,
                     const Inputs& /*results*/, const std::uint64_t* /*room*/) {
  refuse_launch("attention");
}

void launch_summary(const at::Tensor& /*mask*/, const at::Tensor& /*summary*/) {
  refuse_launch("attention");
}

void launch_expansion(const at::Tensor& /*summary*/, const at::Tensor& /*mask*/) {
  refuse_launch("attention");
}

void launch_pair_count(const at::Tensor& /*summary*/, const AttentionSizes& /*sizes*/,
                       const at::Tensor& /*count*/) {
  refuse_launch("attention");
}

void launch_sequence_summary(const at::Tensor& /*ids*/, const at::Tensor& /*summary*/) {
  refuse_launch("attention");
}

void launch_slot_assignment(const BlockLists& /*lists*/, const at::Tensor& /*summary*/,
                            const at::Tensor& /*scores*/) {
  refuse_launch("attention");
}

void launch_slot_summary(const at::Tensor& /*visible*/, std::int64_t /*first*/,
                         const at::Tensor& /*scores*/, const at::Tensor& /*summary*/) {
  refuse_launch("attention");
}

void launch_gemm(const at::Tensor& /*a*/, const at::Tensor& /*b*/,
                 const std::optional<at::Tensor>& /*bias*/, const at::Tensor& /*out*/,
                 bool /*adds*/, int /*free_sms*/) {
  refuse_launch("gemm");
}

at::Tensor empty_unfilled(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                          const at::TensorOptions& options) {
  return at::empty_strided(sizes, strides, options);
}

bool try_adamw(const Arguments& /*arguments*/) { return false; }

// Only asked in order to serve what they refuse.
bool fused_backends_refuse(const Call& /*call*/) { return false; }

bool chooses_math_backend(const Call& call) {
  // Straight to the CUDA kernel, so that no trace records the question.
  const auto choose = [](const auto&... arguments) {
    return at::_ops::_fused_sdp_choice::redispatch(c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                                   arguments...);
  };
  return at::hasCUDA() && call.pass_to(choose) == static_cast<std::int64_t>(at::SDPBackend::math);
}

}  // namespace tilewave::binding
