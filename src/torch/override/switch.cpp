#include "override/switch.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "common/node_id.h"
#include "common/python_ops.h"
#include "common/state_lock.h"

namespace tilewave::binding {
namespace {

std::optional<NodeId> running_node() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return std::nullopt;
  return id_of(*node);
}

// The setting under which each thread made its nodes. A thread starts out disabled, which is right
// for the calls that it made unseen, before the first enable() installed the overrides.
class SettingLog {
 public:
  bool at(NodeId node) const {
    const std::scoped_lock lock(state_mutex);
    const auto thread = threads_.find(node.thread);
    if (thread == threads_.end()) return false;
    const Changes& changes = thread->second;
    const auto next = changes.upper_bound(node.sequence_nr);
    return next != changes.begin() && std::prev(next)->second;
  }

  void record(NodeId from, bool setting) {
    const std::scoped_lock lock(state_mutex);
    Changes& changes = threads_[from.thread];
    changes.insert_or_assign(from.sequence_nr, setting);
    if (changes.size() > kKept) changes.erase(changes.begin());
  }

  // Nodes outlive their thread: nn.DataParallel starts new ones for every forward.
  void retire(std::uint64_t thread) {
    const std::scoped_lock lock(state_mutex);
    if (!threads_.contains(thread)) return;
    retired_.push_back(thread);
    if (retired_.size() > kKept) {
      threads_.erase(retired_.front());
      retired_.pop_front();
    }
  }

 private:
  // The setting from each sequence number on.
  using Changes = std::map<std::uint64_t, bool>;

  // Of a thread's changes, and of ended threads: far more than fall between a forward and its
  // backward, and still only a few megabytes.
  static constexpr std::size_t kKept = 32768;

  std::unordered_map<std::uint64_t, Changes> threads_;
  std::deque<std::uint64_t> retired_;
};

// Never destroyed, since a thread may end after the static objects have.
SettingLog& setting_log() {
  static auto* const instance = new SettingLog;
  return *instance;
}

// Writes one thread's part of the log, and takes the lock only when that thread sees the setting
// change.
class LogWriter {
 public:
  LogWriter() = default;
  LogWriter(const LogWriter&) = delete;
  LogWriter& operator=(const LogWriter&) = delete;
  ~LogWriter() { setting_log().retire(thread_); }

  void toggled(bool setting) { note(setting, at::sequence_number::peek()); }

  // Gives the setting that holds for this call, since another thread may have toggled it since this
  // one last looked. A non-reentrant checkpoint is recomputed by a node made after its attention
  // call, so the change is dated as late as can be. A reentrant one's node is made before its
  // calls, and recomputes them all under one setting: that of the first.
  bool observed(bool setting) {
    std::uint64_t from = at::sequence_number::peek();
    if (setting != setting_ && is_in_custom_forward()) {
      const c10::IValue node = call_python(python_op("tilewave::_outermost_forward"), {});
      from = node.isNone() ? last_look_ : static_cast<std::uint64_t>(node.toInt());
      if (from < last_look_) return setting_;
    }
    note(setting, from);
    return setting;
  }

 private:
  void note(bool setting, std::uint64_t from) {
    if (setting != setting_)
      setting_log().record({.thread = thread_, .sequence_nr = from}, setting);
    setting_ = setting;
    last_look_ = at::sequence_number::peek();
  }

  std::uint64_t thread_ = next_node_id().thread;
  std::uint64_t last_look_ = 0;
  bool setting_ = false;
};

std::atomic<bool> present_setting = false;
thread_local LogWriter log_writer;

bool observe_setting() { return log_writer.observed(present_setting); }

// One run of an autograd node. A reentrant checkpoint's node makes new nodes and runs them in a
// backward of its own. The log dates those to the backward, so they inherit its setting
// instead.
//
// It lives in PyTorch's thread-local debug info, which autograd drops when the node ends, even by
// an exception, and passes on to the nodes of a nested backward on whichever thread they run.
class NodeRun final : public c10::DebugInfoBase {
 public:
  NodeRun(NodeId node, bool setting) : node_(node), setting_(setting) {}

  // Null outside a backward pass.
  static NodeRun* current() {
    const std::optional<NodeId> node = running_node();
    if (!node) return nullptr;
    auto* innermost = dynamic_cast<NodeRun*>(c10::ThreadLocalDebugInfo::get(slot()));
    if (innermost != nullptr && innermost->node_ == *node) return innermost;

    const bool inherits = innermost != nullptr && innermost->passes_setting_to(*node);
    const auto run =
        std::make_shared<NodeRun>(*node, inherits ? innermost->setting_ : setting_log().at(*node));
    c10::ThreadLocalDebugInfo::_push(slot(), run);
    return run.get();
  }

  bool setting() const { return toggled_at_ ? observe_setting() : setting_; }

  // A checkpointed function may call enable() itself, and does so again when it is recomputed.
  // From there on this run follows the present setting, and the nodes that it makes the log.
  void note_toggle() {
    if (!toggled_at_) toggled_at_ = next_node_id().sequence_nr;
  }

 private:
  // Extensions have no slot of their own. PyTorch itself leaves this one empty.
  static c10::DebugInfoKind slot() { return c10::DebugInfoKind::PRODUCER_INFO; }

  bool passes_setting_to(NodeId nested) const {
    // A nested backward also reaches older nodes, through tensors that the function captured.
    const bool is_older = nested.thread == node_.thread && nested.sequence_nr < node_.sequence_nr;
    const bool follows_toggle = toggled_at_ && nested.sequence_nr >= *toggled_at_;
    return nested.thread == thread_ && !is_older && !follows_toggle;
  }

  NodeId node_;
  bool setting_;
  std::uint64_t thread_ = next_node_id().thread;
  std::optional<std::uint64_t> toggled_at_;
};

thread_local bool handing_back = false;

bool set_enabled(bool enabled) {
  if (NodeRun* run = NodeRun::current()) run->note_toggle();
  log_writer.toggled(enabled);
  return present_setting.exchange(enabled);
}

}  // namespace

bool is_enabled() {
  const NodeRun* run = NodeRun::current();
  const bool setting = run != nullptr ? run->setting() : observe_setting();
  return setting && !handing_back;
}

bool is_enabled_now() { return present_setting; }

HandBackScope::HandBackScope() : was_active_(std::exchange(handing_back, true)) {}

HandBackScope::~HandBackScope() { handing_back = was_active_; }

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_set_enabled", &set_enabled);
  library.def("_is_enabled", &is_enabled);
  library.def("_outermost_forward() -> int?");
}

}  // namespace tilewave::binding
