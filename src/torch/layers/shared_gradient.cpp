#include "layers/shared_gradient.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <optional>

#include "common/node_id.h"

namespace tilewave::binding::shared_gradient {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct Place {
  int backward_pass;
  NodeId alias;

  bool operator==(const Place&) const = default;
};

// If autograd adds another gradient to the sum out of place, it frees this tensor.
struct Sum {
  Place place;
  WeakTensor tensor;
};

thread_local std::optional<Sum> latest;

// A hook must see the node's own gradient. And autograd would not wait for another stream's add.
std::optional<Place> place_of_running_node() {
  const auto node = torch::autograd::get_current_node();
  const auto& alias = node->next_edge(0).function;
  if (!node->post_hooks().empty() || node->stream() != alias->stream()) return std::nullopt;
  return Place{torch::autograd::get_current_graph_task_id(), id_of(*alias)};
}

}  // namespace

at::Tensor find() {
  if (!latest || latest->place != place_of_running_node()) return {};
  return at::Tensor(latest->tensor.lock());
}

void begin(const at::Tensor& sum) {
  if (const auto place = place_of_running_node()) {
    latest = Sum{*place, WeakTensor(sum.getIntrusivePtr())};
  }
}

}  // namespace tilewave::binding::shared_gradient
