#include "meter/shared_counts.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/cat.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <deque>
#include <mutex>
#include <utility>

#include "common/state_lock.h"
#include "common/tensors.h"
#include "meter/streams.h"
#include "meter/unobserved.h"

namespace tilewave::binding::meter {
namespace {

constexpr std::size_t kMostMasks = 256;  // Compiled code has one for each layer's backward.
constexpr std::size_t kMostCopiedBytes = 256 << 20;  // Of all masks together.

std::atomic<bool> has_run_backward = false;
std::atomic<bool> shares_by_contents = true;

struct KnownCount {
  MaskState state;
  DeviceValues count;
};

// The newest first. Never destroyed, since a thread may end after the static objects have.
std::deque<KnownCount>& known_counts() {
  static auto* const known = new std::deque<KnownCount>;
  return *known;
}

// A view if one will do. Undefined if there are too many, or if they do not lie in one device's
// memory.
at::Tensor bytes_of(const std::vector<at::Tensor>& tensors) {
  const c10::Device device = tensors[0].device();
  if (!DeviceValues::can_read(device) || at::areAnyTensorSubclassLike(tensors)) return {};
  const Unobserved unobserved;
  std::vector<at::Tensor> parts;
  std::size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor own = unexpanded(tensor, tensor.dim());
    bytes += own.nbytes();
    if (bytes > kMostCopiedBytes || own.device() != device) return {};
    parts.push_back(own.resolve_neg().contiguous().as_strided({own.numel()}, {1}).view(at::kByte));
  }
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

// In words, the flags take an eighth of the memory traffic.
at::Tensor any_difference(const at::Tensor& bytes, const at::Tensor& copy) {
  const bool has_words = bytes.numel() % 8 == 0 && bytes.storage_offset() % 8 == 0 &&
                         reinterpret_cast<std::uintptr_t>(bytes.const_data_ptr()) % 8 == 0;
  const at::ScalarType unit = has_words ? at::kLong : at::kByte;
  return bytes.view(unit).ne(copy.view(unit)).any();
}

}  // namespace

MaskState MaskState::of_contents(const std::vector<at::Tensor>& tensors,
                                 std::vector<std::int64_t> numbers, std::string text) {
  MaskState state(tensors, std::move(numbers), std::move(text));
  if (!state.can_match_ || tensors.empty()) return state;
  if (shares_by_contents) state.contents_ = bytes_of(tensors);
  state.can_match_ = state.is_live_ = state.contents_.defined();
  // Another stream might compare the copy before it is written.
  if (tensors[0].is_cuda()) state.numbers_.push_back(current_stream(tensors[0].device()).id());
  return state;
}

MaskState::MaskState(const std::vector<at::Tensor>& tensors, std::vector<std::int64_t> numbers,
                     std::string text)
    : numbers_(std::move(numbers)), text_(std::move(text)) {
  for (const at::Tensor& tensor : tensors) {
    can_match_ = !tensor.is_inference() && tensor.has_storage();
    if (!can_match_) return;
    storages_.push_back(tensor.storage().getWeakStorageImpl());
    numbers_.insert(numbers_.end(), {tensor._version(), tensor.storage_offset(), tensor.dim(),
                                     static_cast<std::int64_t>(tensor.scalar_type())});
    numbers_.insert(numbers_.end(), tensor.sizes().begin(), tensor.sizes().end());
    numbers_.insert(numbers_.end(), tensor.strides().begin(), tensor.strides().end());
  }
  // A graph must count for itself, at each replay.
  if (!tensors.empty()) numbers_.push_back(is_capturing(tensors[0].device()) ? 1 : 0);
}

MaskState MaskState::frozen() const {
  MaskState state = *this;
  const Unobserved unobserved;
  if (std::exchange(state.is_live_, false)) state.contents_ = contents_.clone();
  return state;
}

void MaskState::add_call(c10::Device device, const std::vector<std::int64_t>& numbers,
                         const std::string& text) {
  numbers_.insert(numbers_.end(), numbers.begin(), numbers.end());
  numbers_.push_back(is_capturing(device) ? 1 : 0);
  text_ += text;
}

DeviceValues MaskState::find() const {
  if (!torch::autograd::get_current_node() && has_run_backward.exchange(false)) forget_counts();
  if (!can_match_) return {};
  at::Tensor earlier;
  DeviceValues count;
  {
    const std::scoped_lock lock(state_mutex);
    const auto known =
        std::ranges::find_if(known_counts(), [&](const auto& each) { return is_same(each.state); });
    if (known == known_counts().end()) return {};
    earlier = known->state.contents_;
    count = known->count;
  }
  if (!contents_.defined() || contents_.is_same(earlier)) return count;
  const Unobserved unobserved;
  if (contents_.is_cpu()) return contents_.equal(earlier) ? count : DeviceValues();
  return count.followed_by(DeviceValues::of({any_difference(contents_, earlier)}));
}

void MaskState::keep(const DeviceValues& count) const {
  if (!can_match_ || !count) return;
  MaskState state = frozen();
  const std::scoped_lock lock(state_mutex);
  known_counts().emplace_front(std::move(state), count);
  if (known_counts().size() > kMostMasks) known_counts().pop_back();
  std::size_t bytes = 0;
  std::erase_if(known_counts(), [&](const auto& known) {
    const at::Tensor& copy = known.state.contents_;
    if (!copy.defined()) return false;
    bytes += copy.nbytes();
    return bytes > kMostCopiedBytes;
  });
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
  for (const MaskState& state : states) state.keep(count);
}

void share_by_contents(bool does) { shares_by_contents = does; }

void forget_counts() {
  const std::scoped_lock lock(state_mutex);
  known_counts().clear();
}

void forget_forward_counts() {
  const std::scoped_lock lock(state_mutex);
  std::erase_if(known_counts(), [](const auto& known) { return !known.state.is_for_backward; });
}

void forget_counts_of(const at::TensorBase& tensor) {
  if (!tensor.has_storage()) return;
  const c10::StorageImpl* const storage =
      tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  const std::scoped_lock lock(state_mutex);
  std::erase_if(known_counts(), [&](const auto& known) { return known.state.reads(storage); });
}

void note_backward_pass() { has_run_backward.store(true, std::memory_order_relaxed); }

}  // namespace tilewave::binding::meter
