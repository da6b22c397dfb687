#include "meter/shared_counts.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <deque>
#include <mutex>
#include <utility>

#include "common/state_lock.h"
#include "meter/aliases.h"
#include "meter/streams.h"

namespace tilewave::binding::meter {
namespace {

constexpr std::size_t kMostMasks = 256;  // Compiled code has one for each layer's backward.

std::atomic<bool> has_run_backward = false;

// Never destroyed, since a thread may end after the static objects have.
std::deque<std::pair<MaskState, DeviceValues>>& known_counts() {
  static auto* const known = new std::deque<std::pair<MaskState, DeviceValues>>;
  return *known;
}

}  // namespace

MaskState::MaskState(const std::vector<at::Tensor>& tensors, std::vector<std::int64_t> numbers,
                     std::string text)
    : numbers_(std::move(numbers)), text_(std::move(text)) {
  for (const at::Tensor& tensor : tensors) {
    // Memory that cannot be resized is shared with another library, such as NumPy.
    has_versions_ = !tensor.is_inference() && tensor.has_storage() &&
                    (tensor.is_cuda() || tensor.storage().resizable());
    if (!has_versions_) return;
    has_aliases_ = has_aliases_ || may_have_aliases(tensor);
    storages_.push_back(tensor.storage().getWeakStorageImpl());
    numbers_.insert(numbers_.end(), {tensor._version(), tensor.storage_offset(), tensor.dim(),
                                     static_cast<std::int64_t>(tensor.scalar_type())});
    numbers_.insert(numbers_.end(), tensor.sizes().begin(), tensor.sizes().end());
    numbers_.insert(numbers_.end(), tensor.strides().begin(), tensor.strides().end());
  }
  // A graph must count for itself, at each replay.
  if (!tensors.empty()) numbers_.push_back(is_capturing(tensors[0].device()) ? 1 : 0);
}

void MaskState::add_call(c10::Device device, const std::vector<std::int64_t>& numbers,
                         const std::string& text) {
  numbers_.insert(numbers_.end(), numbers.begin(), numbers.end());
  numbers_.push_back(is_capturing(device) ? 1 : 0);
  text_ += text;
}

DeviceValues MaskState::find() const {
  if (!torch::autograd::get_current_node() && has_run_backward.exchange(false)) forget_counts();
  if (!has_versions_) return {};
  const std::scoped_lock lock(state_mutex);
  for (const auto& [state, count] : known_counts()) {
    if (is_same(state)) return count;
  }
  return {};
}

void MaskState::keep(const DeviceValues& count) const {
  if (!has_versions_ || !count) return;
  const std::scoped_lock lock(state_mutex);
  known_counts().emplace_front(*this, count);
  if (known_counts().size() > kMostMasks) known_counts().pop_back();
}

bool MaskState::reads(const c10::StorageImpl* storage) const {
  return std::ranges::any_of(storages_,
                             [&](const auto& own) { return own._unsafe_get_target() == storage; });
}

bool MaskState::is_same(const MaskState& other) const {
  return storages_ == other.storages_ && numbers_ == other.numbers_ && text_ == other.text_;
}

DeviceValues find_count(const MaskStates& states) {
  for (const MaskState& state : states) {
    if (DeviceValues count = state.find()) return count;
  }
  return {};
}

void keep_count(const MaskStates& states, const DeviceValues& count) {
  for (const MaskState& state : states) {
    if (!state.has_aliases()) state.keep(count);
  }
}

void forget_counts() {
  const std::scoped_lock lock(state_mutex);
  known_counts().clear();
}

void forget_forward_counts() {
  const std::scoped_lock lock(state_mutex);
  std::erase_if(known_counts(), [](const auto& known) { return !known.first.is_for_backward; });
}

void forget_counts_of(const at::TensorBase& tensor) {
  if (!tensor.has_storage()) return;
  const c10::StorageImpl* const storage =
      tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  const std::scoped_lock lock(state_mutex);
  std::erase_if(known_counts(), [&](const auto& known) { return known.first.reads(storage); });
}

void note_backward_pass() { has_run_backward.store(true, std::memory_order_relaxed); }

}  // namespace tilewave::binding::meter
