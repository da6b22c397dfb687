#include "meter/recorder.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "common/state_lock.h"
#include "meter/metering.h"
#include "meter/streams.h"

namespace tilewave::binding::meter {
namespace {

std::atomic<int> naming_recorders = 0;
std::atomic<int> capturing_recorders = 0;

// Never destroyed, since a thread may end after the static objects have.
std::vector<Recorder*>& recorders() {
  static auto* const open = new std::vector<Recorder*>;
  return *open;
}

bool is_readable(const at::Tensor& tensor) {
  if (!tensor.defined()) return true;
  const bool has_integers = tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong;
  // A copy would become part of the graph.
  return has_integers && (tensor.is_cpu() || (tensor.is_cuda() && !is_capturing(tensor.device())));
}

}  // namespace

Recorder::Recorder(bool names_modules, bool for_capture)
    : names_modules_(names_modules), for_capture_(for_capture) {
  const std::scoped_lock lock(state_mutex);
  recorders().push_back(this);
  naming_recorders += names_modules_ ? 1 : 0;
  capturing_recorders += for_capture_ ? 1 : 0;
  ++open_recorders;
}

void Recorder::close() {
  const std::scoped_lock lock(state_mutex);
  if (std::erase(recorders(), this) == 0) return;
  naming_recorders -= names_modules_ ? 1 : 0;
  capturing_recorders -= for_capture_ ? 1 : 0;
  --open_recorders;
}

c10::intrusive_ptr<Tally> Recorder::cut() {
  const std::scoped_lock lock(state_mutex);
  return std::exchange(tally_, c10::make_intrusive<Tally>());
}

void Recorder::record(const Entry& entry) {
  const bool any_capture = capturing_recorders > 0;
  const bool is_captured = any_capture && is_capturing(entry.key.device);
  Key key = entry.key;
  std::shared_ptr<const DeviceValues> values;
  if (entry.dependence.work) {
    if (std::ranges::all_of(entry.dependence.tensors, is_readable)) {
      values = std::make_shared<DeviceValues>(entry.dependence.tensors);
    } else {
      key.basis = Basis::kUnreadLengths;
    }
  }

  const std::scoped_lock lock(state_mutex);
  for (Recorder* recorder : recorders()) {
    if (recorder->for_capture_ != is_captured) continue;
    Tally& tally = *recorder->tally_;
    if (!values) {
      tally.add(key, entry.work);
      continue;
    }
    tally.add({.key = key, .values = values, .work = entry.dependence.work});
    // Keeps the queue short. CUDA forbids asking an event while any thread captures.
    if (!any_capture) tally.poll();
  }
}

void Recorder::replay(const Tally& graph) {
  const std::scoped_lock lock(state_mutex);
  for (Recorder* recorder : recorders()) {
    if (!recorder->for_capture_) recorder->tally_->add(graph);
  }
}

bool Recorder::names_are_wanted() { return naming_recorders > 0; }

}  // namespace tilewave::binding::meter
