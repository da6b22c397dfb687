#include "attention/launch.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "attention/allocation.h"
#include "attention/counts.h"
#include "attention/dropout.h"
#include "attention/masks.h"
#include "common/launch.h"
#include "tilewave/attention.h"
#include "tilewave/block_mask.h"
#include "tilewave/device.h"

namespace tilewave::binding {
namespace {

class AttentionLaunch : public Launch {
 public:
  explicit AttentionLaunch(const at::Tensor& first) : Launch("attention", first) {}

  // All but dropout, which differs between the passes.
  AttentionOptions options(const Call& call) {
    // The core would see both padded.
    TORCH_CHECK_VALUE(call.k.size(-1) == call.q.size(-1), "attention: k has head_dim ",
                      call.k.size(-1), ", but must have that of q, ", call.q.size(-1));
    AttentionOptions options;
    options.causal = call.causal;
    options.scale = static_cast<float>(call.scale_or_default());
    options.deterministic = call.deterministic || at::globalContext().deterministicAlgorithms();
    options.window = {.left = call.window_left, .right = call.window_right};
    options.bottom_right = call.bottom_right;
    options.softcap = static_cast<float>(call.softcap);
    options.sinks = array<float>("sinks", call.sinks, {call.q.size(1)});
    if (const at::Tensor& slopes = call.alibi_slopes; slopes.defined()) {
      const bool by_sequence = slopes.size(0) != 1;
      const std::int64_t rows = by_sequence ? call.sequences().expect_int() : 1;
      options.alibi = {array<float>("alibi_slopes", slopes, {rows, call.q.size(1)}), by_sequence};
    }
    if (call.mask.defined() && is_summary(call.mask)) {
      options.mask_summary = summary(call.mask);
    } else if (call.mask.defined()) {
      options.mask = view("mask", call.mask);
    }
    if (call.is_packed()) {
      const std::int64_t entries = call.q_starts.numel();
      options.packed = {
          .count = entries - 1,
          .q_starts = array<std::int32_t>("cu_seqlens_q", call.q_starts, {entries}),
          .kv_starts = array<std::int32_t>("cu_seqlens_k", call.kv_starts, {entries})};
    }
    return options;
  }

  // Null if `state` leaves them out.
  std::uint64_t* lse_parts(const Call& call, const Saved& saved) {
    const std::int64_t first = dropout_words(call);
    if (!saved.state.defined() || saved.state.numel() <= first) return nullptr;
    const auto* words = array<std::int64_t>(
        "state", saved.state, {first + c10::multiply_integers(call.q.sizes().slice(0, 3))});
    return reinterpret_cast<std::uint64_t*>(const_cast<std::int64_t*>(words)) + first;
  }

  MaskSummary summary(const at::Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.dim() == 5, "attention: mask is int32, but is no summary");
    const std::array blocks{tensor.size(0), tensor.size(1), tensor.size(2), tensor.size(3)};
    const auto* words = array<std::int32_t>("mask", tensor, tensor.sizes());
    return {reinterpret_cast<std::uint32_t*>(const_cast<std::int32_t*>(words)), blocks,
            slots_of(tensor)};
  }

  TensorView input(const char* name, const at::Tensor& tensor) {
    const TensorView own = view(name, tensor);
    return is_usable(own) ? own : view(name, keep(usable_copy(tensor)));
  }

  TensorView result(const at::Tensor& tensor) {
    const TensorView own = view("a result", tensor);
    if (is_usable(own)) return own;
    return stand_in(tensor, empty_in_order_of(tensor, padded_dim(tensor.size(3))));
  }

  std::optional<TensorView> mask_gradient(const at::Tensor& tensor) {
    if (!tensor.defined()) return std::nullopt;
    if (tensor.scalar_type() == at::kFloat && tensor.is_contiguous()) {
      return view("a result", tensor);
    }
    return stand_in(tensor, at::empty(tensor.sizes(), tensor.options().dtype(at::kFloat)));
  }

  template <typename CoreCall>
  void run(Pass pass, void (*entry)(const CoreCall&, Workspace, cudaStream_t),
           const CoreCall& call) {
    call_core([&] { entry(call, workspace(workspace_bytes(call)), stream()); });
    for (const auto& [result, written] : stand_ins_) {
      result.copy_(written.slice(3, 0, result.size(3)));
    }
    count_served(pass);
  }

 private:
  // The kernels write this in place of a result whose layout or dtype they cannot write.
  TensorView stand_in(const at::Tensor& result, const at::Tensor& written) {
    stand_ins_.emplace_back(result, written);
    return view("a result", written);
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> stand_ins_;
};

}  // namespace

Problem why_kernels_refuse(const Call& call) {
  const at::Tensor& q = call.q;
  const std::optional<DType> dtype = core_dtype(q);
  if (!dtype || !q.is_floating_point()) return "dtype " + dtype_name(q);
  for (const at::Tensor* tensor : {&q, &call.v}) {
    const std::int64_t dim = tensor->sym_size(-1).guard_int(__FILE__, __LINE__);
    if (!attention_supports_head_dim(padded_dim(dim), *dtype)) {
      return c10::str("head_dim ", dim, dtype == DType::kFloat32 ? " in float32" : "");
    }
  }
  if (!is_supported_device(q.device().index())) {
    TORCH_WARN_ONCE("tilewave: the kernels need compute capability 9.0 (H100, H200); attention on ",
                    q.device(), " is left to PyTorch.");
    return "device not Hopper";
  }
  return std::nullopt;
}

void launch_forward(const Call& call, const Saved& results, std::uint64_t* room) {
  AttentionLaunch launch(call.q);
  AttentionForward core{.q = launch.input("q", call.q),
                        .k = launch.input("k", call.k),
                        .v = launch.input("v", call.v),
                        .options = launch.options(call),
                        .out = launch.result(results.out),
                        .lse = results.lse.mutable_data_ptr<float>(),
                        .lse_parts = room != nullptr ? room : launch.lse_parts(call, results)};
  if (call.dropout_p != 0) {
    core.options.dropout = draw_dropout(call.dropout_p, call.q.device());
    core.dropout_state = static_cast<std::uint64_t*>(results.state.mutable_data_ptr());
  }
  launch.run(Pass::kForward, attention_forward, core);
}

void launch_backward(const Call& call, const Saved& saved, const Upstream& upstream,
                     const Inputs& results, const std::uint64_t* room) {
  AttentionLaunch launch(call.q);
  const c10::IntArrayRef rows = call.q.sizes().slice(0, 3);
  AttentionBackward core{.q = launch.input("q", call.q),
                         .k = launch.input("k", call.k),
                         .v = launch.input("v", call.v),
                         .options = launch.options(call),
                         .out = launch.input("out", saved.out),
                         .lse = launch.array<float>("lse", saved.lse, rows),
                         .grad_out = launch.input("grad_out", upstream.out),
                         .grad_q = launch.result(results.q),
                         .grad_k = launch.result(results.k),
                         .grad_v = launch.result(results.v),
                         .grad_mask = launch.mask_gradient(results.mask)};
  core.borrows_grad_q = true;
  core.lse_parts = room != nullptr ? room : launch.lse_parts(call, saved);
  // Our autograd node keeps `lse` only for the sinks. Any other caller's may be merged.
  core.checks_lse_parts = saved.lse.defined() && !call.sinks.defined();
  core.grad_lse = launch.array<float>("grad_lse", upstream.lse, rows);
  if (results.sinks.defined()) core.grad_sinks = results.sinks.mutable_data_ptr<float>();
  if (call.dropout_p != 0) {
    core.options.dropout = repeat_dropout(call.dropout_p, saved.state, call.q.device());
  }
  launch.run(Pass::kBackward, attention_backward, core);
}

void launch_summary(const at::Tensor& mask, const at::Tensor& summary) {
  AttentionLaunch launch(mask);
  call_core(
      [&] { summarise_mask(launch.view("mask", mask), launch.summary(summary), launch.stream()); });
}

void launch_sequence_summary(const at::Tensor& ids, const at::Tensor& summary) {
  AttentionLaunch launch(ids);
  const std::int64_t batch = ids.size(0), length = ids.size(1);
  call_core([&] {
    summarise_sequences(launch.array<std::int64_t>("ids", ids, {batch, length}), batch, length,
                        launch.summary(summary), launch.stream());
  });
}

void launch_slot_assignment(const BlockLists& lists, const at::Tensor& summary,
                            const at::Tensor& scores) {
  AttentionLaunch launch(summary);
  const auto list = [&](const at::Tensor& counts, const at::Tensor& columns) -> BlockList {
    if (!columns.defined() || columns.numel() == 0) return {};
    const c10::IntArrayRef sizes = columns.sizes();
    return {.sizes = {sizes.at(0), sizes.at(1), sizes.at(2), sizes.at(3)},
            .counts = launch.array<std::int32_t>("a list's counts", counts, sizes.slice(0, 3)),
            .columns = launch.array<std::int32_t>("a list's columns", columns, sizes)};
  };
  const BlockMask mask{.sizes = lists.sizes,
                       .block_queries = lists.block[0],
                       .block_keys = lists.block[1],
                       .partial = list(lists.partial_counts, lists.partial_columns),
                       .full = list(lists.full_counts, lists.full_columns)};
  call_core([&] {
    assign_slots(mask, launch.summary(summary), static_cast<SlotScores*>(scores.mutable_data_ptr()),
                 scores.size(0) - 1, launch.stream());
  });
}

void launch_slot_summary(const at::Tensor& visible, std::int64_t first, const at::Tensor& scores,
                         const at::Tensor& summary) {
  AttentionLaunch launch(summary);
  call_core([&] {
    summarise_slots(launch.view("visible", visible), first,
                    static_cast<const SlotScores*>(scores.const_data_ptr()),
                    launch.summary(summary), launch.stream());
  });
}

void launch_pair_count(const at::Tensor& summary, const AttentionSizes& sizes,
                       const at::Tensor& count) {
  AttentionLaunch launch(summary);
  call_core([&] {
    count_pairs(launch.summary(summary), sizes.q_len, sizes.kv_len, sizes.band,
                count.mutable_data_ptr<std::int64_t>(), launch.stream());
  });
}

void launch_expansion(const at::Tensor& summary, const at::Tensor& mask) {
  AttentionLaunch launch(mask);
  call_core(
      [&] { expand_mask(launch.summary(summary), launch.view("mask", mask), launch.stream()); });
}

}  // namespace tilewave::binding
