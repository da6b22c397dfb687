// What a forward pass leaves for the backward of its autograd nodes. It is kept apart from the
// graph, which the meter must not change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "common/node_id.h"
#include "common/state_lock.h"
#include "meter/attention_scope.h"
#include "meter/entry.h"
#include "meter/recomputation.h"

namespace tilewave::binding::meter {

struct Label {
  std::int64_t module = 0;

  // For a node of a scaled_dot_product_attention call. Its last node has the model's work for the
  // whole backward, and the others have none.
  std::optional<ModelAttention> attention;

  // The matrix products in the forward of a custom function, such as a compiled graph.
  ForwardProducts products;

  int graph_task = -1;  // Of its latest run. A node runs again if its graph is kept.
};

// The labels of the newest nodes.
class Labels {
 public:
  // Calls `use` with the node's label, and whether it has just been made.
  template <typename Use>
  static void write(NodeId node, Use use) {
    const std::scoped_lock lock(state_mutex);
    Labels& all = instance();
    const auto [place, is_new] = all.labels_.try_emplace(node);
    use(place->second, is_new);
    if (!is_new) return;
    all.order_.push_back(node);
    all.keep_newest(kMost);
  }

  // Calls `use` with the node's label, if it has one.
  template <typename Use>
  static void visit(NodeId node, Use use) {
    const std::scoped_lock lock(state_mutex);
    auto& labels = instance().labels_;
    if (const auto place = labels.find(node); place != labels.end()) use(place->second);
  }

  // For the end of a step, when few nodes still await their backward.
  static void trim();

 private:
  struct Hash {
    std::size_t operator()(NodeId node) const { return node.sequence_nr ^ (node.thread << 40); }
  };

  // Far more matrix products than fall between a forward and its backward, in about 20 MB.
  static constexpr std::size_t kMost = 65536;
  static constexpr std::size_t kKeptOverSteps = 2048;

  static Labels& instance();
  void keep_newest(std::size_t count);

  std::unordered_map<NodeId, Label, Hash> labels_;
  std::deque<NodeId> order_;
};

// An operator's node is made before its kernel is called, so this is that node, if it has one.
inline NodeId newest_node() {
  NodeId node = next_node_id();
  --node.sequence_nr;
  return node;
}

}  // namespace tilewave::binding::meter
