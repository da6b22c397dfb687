#include "meter/attribution.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>

#include "common/torch_internals.h"
#include "meter/attention_scope.h"
#include "meter/labels.h"
#include "meter/optimizers.h"
#include "meter/python_stack.h"
#include "meter/recorder.h"
#include "meter/shared_counts.h"

namespace tilewave::binding::meter {
namespace {

bool is_product(const Entry& entry) {
  return entry.key.op != kAttention && entry.key.basis == Basis::kExact && !entry.dependence.work;
}

Phase phase_outside_backward() {
  // An optimizer turns gradients off, and on again for a closure that runs the model.
  const bool is_optimizer =
      is_in_optimizer_step() && !at::GradMode::is_enabled() && !is_in_custom_forward();
  return is_optimizer ? Phase::kOptimizer : Phase::kForward;
}

bool is_python_function(const torch::autograd::Node& node) {
  return std::string_view(typeid(node).name()).ends_with(torch_internals::kPythonNodeTypeSuffix);
}

// Another library's checkpoint turns gradients on inside a Python function's backward, or while a
// saved tensor is unpacked. create_graph turns them on too, and keeps the graph, but for
// torch.func.
bool is_foreign_recomputation(const torch::autograd::Node& node, const std::string& name) {
  if (!at::GradMode::is_enabled() || torch::autograd::get_current_graph_task_keep_graph()) {
    return false;
  }
  const bool is_of_torch_func = name.ends_with(torch_internals::kTorchFuncNodeSuffix);
  return (is_python_function(node) && !is_of_torch_func) ||
         at::SavedTensorDefaultHooks::get_hooks().has_value();
}

bool is_recomputation(const Entry& entry, const torch::autograd::Node& node,
                      const std::string& name) {
  return thread_marks().recomputing > 0 || name == torch_internals::kCheckpointNode ||
         entry.is_forward_op || AttentionScope::current() != nullptr ||
         is_foreign_recomputation(node, name);
}

// A forward, a recomputation or the optimizer.
void record_forward(Entry& entry) {
  const bool names_modules = Recorder::names_are_wanted();
  if (names_modules) entry.key.module = running_module();
  const bool is_in_function = is_in_custom_forward();
  if (is_in_function || (names_modules && at::GradMode::is_enabled())) {
    Labels::write(newest_node(), [&](Label& label, bool is_new) {
      // An operator on frozen inputs makes no node, and finds that of an earlier one.
      if (is_new) label.module = entry.key.module;
      if (is_in_function && is_product(entry)) label.products.add(entry);
    });
  }
  if (AttentionScope* scope = AttentionScope::current()) scope->claim(entry);
  Recorder::record(entry);
}

void record_backward(Entry& entry, const torch::autograd::Node& node) {
  Flops recomputed = 0;
  Labels::visit(id_of(node), [&](Label& label) {
    const int task = torch::autograd::get_current_graph_task_id();
    const bool is_first_of_run = std::exchange(label.graph_task, task) != task;
    if (is_first_of_run) label.products.begin_backward();
    entry.key.module = label.module;
    if (label.attention) {
      (is_first_of_run ? *label.attention : ModelAttention{}).give_to(entry);
    } else if (!label.products.is_empty() && is_product(entry) && is_python_function(node)) {
      recomputed = label.products.recomputed(entry);
    }
  });
  if (entry.key.module != 0 && at::GradMode::is_enabled()) {  // For a second derivative.
    Labels::write(newest_node(), [&](Label& label, bool is_new) {
      if (is_new) label.module = entry.key.module;
    });
  }

  if (recomputed > 0) {
    Entry excess{.key = entry.key, .work = Work::dense(recomputed)};
    excess.key.phase = Phase::kRecompute;
    Recorder::record(excess);
    if (recomputed == entry.work.executed) return;
    entry.work = Work::dense(entry.work.executed - recomputed);
  }
  Recorder::record(entry);
}

}  // namespace

ThreadMarks& thread_marks() {
  thread_local ThreadMarks marks;
  return marks;
}

void record_uncounted(std::string_view name, c10::Device device) {
  const Phase phase =
      torch::autograd::get_current_node() ? Phase::kBackward : phase_outside_backward();
  Recorder::record(
      {.key =
           {.op = name, .dtype = {}, .device = device, .basis = Basis::kNoFormula, .phase = phase},
       .work = {}});
}

void attribute_and_record(Entry entry) {
  const auto node = torch::autograd::get_current_node();
  if (!node) {
    entry.key.phase = phase_outside_backward();
    record_forward(entry);
    return;
  }
  note_backward_pass();
  const std::string name = node->name();
  entry.key.in_compiled_backward = name == torch_internals::kCompiledNode;
  if (!is_recomputation(entry, *node, name)) {
    entry.key.phase = Phase::kBackward;
    record_backward(entry, *node);
  } else if (entry.key.in_compiled_backward && thread_marks().recomputing == 0) {
    entry.key.phase = Phase::kRecompute;
    Labels::visit(id_of(*node), [&](const Label& label) { entry.key.module = label.module; });
    Recorder::record(entry);
  } else {
    entry.key.phase = Phase::kRecompute;
    record_forward(entry);
  }
}

}  // namespace tilewave::binding::meter
