#include "attention/launch.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "attention/allocation.h"
#include "attention/call.h"
#include "attention/dropout.h"
#include "attention/kept_mask.h"
#include "common/copies.h"
#include "common/core_errors.h"
#include "common/stats.h"
#include "common/views.h"
#include "tilewave/attention.h"

namespace tilewave::binding {
namespace {

// Turns the tensors of one call into views, and owns its copies and workspace. They may be freed
// as soon as the work is queued: the allocator reuses a block only on the same stream.
class Launch {
 public:
  explicit Launch(const at::Tensor& q) : device_(q.device()), guard_(device_) {}

  cudaStream_t stream() const { return c10::cuda::getCurrentCUDAStream(device_.index()); }

  AttentionOptions options(const Operands& operands) {
    TORCH_CHECK_VALUE(operands.k.size(-1) == operands.q.size(-1), "attention: k has head_dim ",
                      operands.k.size(-1), ", but must have that of q, ", operands.q.size(-1));
    AttentionOptions options;
    options.causal = operands.causal;
    options.scale = static_cast<float>(scale_of(operands));
    if (const auto& mask = operands.mask; mask && is_summary(*mask)) {
      options.mask_summary = summary(*mask);
    } else if (mask) {
      options.mask = view_on_device("mask", *mask);
    }

    const Extras& extras = operands.extras;
    options.deterministic = extras.deterministic || at::globalContext().deterministicAlgorithms();
    options.window = {.left = extras.left, .right = extras.right};
    options.bottom_right = extras.bottom_right;
    options.softcap = static_cast<float>(extras.softcap);
    if (extras.sinks) options.sinks = array<float>("sinks", *extras.sinks, {operands.q.size(1)});
    if (extras.q_starts) {
      const std::int64_t entries = extras.q_starts->numel();
      options.packed = {
          .count = entries - 1,
          .q_starts = array<std::int32_t>("cu_seqlens_q", *extras.q_starts, {entries}),
          .kv_starts = array<std::int32_t>("cu_seqlens_k",
                                           extras.kv_starts.value_or(*extras.q_starts), {entries})};
    }
    return options;
  }

  MaskSummary summary(const at::Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.dim() == 5, "attention: mask is int32, but is no summary");
    const std::array blocks{tensor.size(0), tensor.size(1), tensor.size(2), tensor.size(3)};
    const auto* words = array<std::int32_t>(
        "mask", tensor, {blocks[0], blocks[1], blocks[2], blocks[3], MaskSummary::kWordsPerBlock});
    return {reinterpret_cast<std::uint32_t*>(const_cast<std::int32_t*>(words)), blocks};
  }

  TensorView input(const char* name, const at::Tensor& tensor) {
    const TensorView view = view_on_device(name, tensor);
    return is_usable(view) ? view : view_of(name, copies_.emplace_back(usable_copy(tensor)));
  }

  TensorView result(const at::Tensor& tensor) {
    const TensorView view = view_of("a result", tensor);
    if (is_usable(view)) return view;
    return stand_in(tensor, empty_in_order_of(tensor, padded_dim(tensor.size(3))));
  }

  std::optional<TensorView> mask_gradient(const at::Tensor& tensor) {
    if (!tensor.defined()) return std::nullopt;
    if (tensor.scalar_type() == at::kFloat && tensor.is_contiguous()) {
      return view_of("a result", tensor);
    }
    return stand_in(tensor, at::empty(tensor.sizes(), tensor.options().dtype(at::kFloat)));
  }

  // The elements of an input that the core takes as a contiguous array.
  template <typename Element>
  const Element* array(const char* name, const at::Tensor& tensor, c10::IntArrayRef sizes) {
    constexpr at::ScalarType kType = c10::CppTypeToScalarType<Element>::value;
    TORCH_CHECK_VALUE(
        tensor.scalar_type() == kType && tensor.device() == device_ && tensor.sizes() == sizes,
        "attention: ", name, " is ", dtype_name(tensor), tensor.sizes(), " on ", tensor.device(),
        ", but must be ", c10::getDtypeNames(kType).first, sizes, " on ", device_);
    if (tensor.is_contiguous()) return tensor.const_data_ptr<Element>();
    count_copy();
    return copies_.emplace_back(tensor.contiguous()).const_data_ptr<Element>();
  }

  // Not a tensor, which deterministic mode would spend a kernel on filling.
  Workspace workspace(std::size_t bytes) {
    if (bytes != 0) workspace_ = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
    return {.data = workspace_.get(), .bytes = bytes};
  }

  // Call it once the kernels are queued.
  void finish(Pass pass) const {
    for (const auto& [result, written] : stand_ins_) {
      result.copy_(written.slice(3, 0, result.size(3)));
    }
    count_served(pass);
  }

 private:
  // What the kernels write in place of a result whose layout or dtype they cannot write.
  struct StandIn {
    at::Tensor result, written;
  };

  TensorView stand_in(const at::Tensor& result, const at::Tensor& written) {
    stand_ins_.push_back({.result = result, .written = written});
    return view_of("a result", written);
  }

  TensorView view_on_device(const char* name, const at::Tensor& tensor) const {
    TORCH_CHECK_VALUE(tensor.device() == device_, "attention: ", name, " is on ", tensor.device(),
                      ", but must be on ", device_);
    return view_of(name, tensor);
  }

  at::Device device_;
  c10::cuda::CUDAGuard guard_;
  c10::DataPtr workspace_;
  std::vector<at::Tensor> copies_;
  std::vector<StandIn> stand_ins_;
};

}  // namespace

void launch_forward(const Operands& operands, const Saved& results) {
  Launch launch(operands.q);
  AttentionForward call{.q = launch.input("q", operands.q),
                        .k = launch.input("k", operands.k),
                        .v = launch.input("v", operands.v),
                        .options = launch.options(operands),
                        .out = launch.result(results.out),
                        .lse = results.lse.mutable_data_ptr<float>()};
  if (operands.dropout_p != 0) {
    call.options.dropout = draw_dropout(operands.dropout_p, operands.q.device());
    call.dropout_state = static_cast<std::uint64_t*>(results.dropout_state.mutable_data_ptr());
  }
  call_core(
      [&] { attention_forward(call, launch.workspace(workspace_bytes(call)), launch.stream()); });
  launch.finish(Pass::kForward);
}

void launch_backward(const Operands& operands, const Saved& saved, const Upstream& upstream,
                     const Gradients& results) {
  Launch launch(operands.q);
  const auto row_values = [&](const char* name, const at::Tensor& values) {
    return launch.array<float>(name, values, operands.q.sizes().slice(0, 3));
  };
  AttentionBackward call{.q = launch.input("q", operands.q),
                         .k = launch.input("k", operands.k),
                         .v = launch.input("v", operands.v),
                         .options = launch.options(operands),
                         .out = launch.input("out", saved.out),
                         .lse = row_values("lse", saved.lse),
                         .grad_out = launch.input("grad_out", upstream.out),
                         .grad_q = launch.result(results.q),
                         .grad_k = launch.result(results.k),
                         .grad_v = launch.result(results.v),
                         .grad_mask = launch.mask_gradient(results.mask)};
  if (results.sinks.defined()) call.grad_sinks = results.sinks.mutable_data_ptr<float>();
  if (upstream.lse.defined()) call.grad_lse = row_values("grad_lse", upstream.lse);
  if (operands.dropout_p != 0) {
    call.options.dropout =
        repeat_dropout(operands.dropout_p, saved.dropout_state, operands.q.device());
  }
  call_core(
      [&] { attention_backward(call, launch.workspace(workspace_bytes(call)), launch.stream()); });
  launch.finish(Pass::kBackward);
}

void launch_summary(const at::Tensor& mask, const at::Tensor& summary) {
  Launch launch(mask);
  call_core(
      [&] { summarise_mask(view_of("mask", mask), launch.summary(summary), launch.stream()); });
}

void launch_expansion(const at::Tensor& summary, const at::Tensor& mask) {
  Launch launch(mask);
  call_core([&] { expand_mask(launch.summary(summary), view_of("mask", mask), launch.stream()); });
}

}  // namespace tilewave::binding
