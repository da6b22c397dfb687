#include "meter/recorder.h"

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "common/state_lock.h"
#include "meter/metering.h"
#include "meter/named_masks.h"
#include "meter/shared_counts.h"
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

}  // namespace

Recorder::Recorder(bool names_modules, const std::optional<at::Tensor>& log)
    : names_modules_(names_modules), log_(log ? std::make_shared<GraphLog>(*log) : nullptr) {
  forget_counts();
  if (!is_metering()) share_by_contents(true);
  if (log_) open_log(log_);
  const std::scoped_lock lock(state_mutex);
  recorders().push_back(this);
  naming_recorders += names_modules_ ? 1 : 0;
  capturing_recorders += log_ ? 1 : 0;
  ++open_recorders;
}

void Recorder::close() {
  close_log(log_.get());
  forget_forward_counts();  // They hold copies of masks.
  const std::scoped_lock lock(state_mutex);
  if (std::erase(recorders(), this) == 0) return;
  naming_recorders -= names_modules_ ? 1 : 0;
  capturing_recorders -= log_ ? 1 : 0;
  --open_recorders;
}

c10::intrusive_ptr<Tally> Recorder::cut() {
  forget_counts();
  const std::scoped_lock lock(state_mutex);
  return std::exchange(tally_, c10::make_intrusive<Tally>());
}

void Recorder::record(const Entry& entry) {
  const bool any_capture = capturing_recorders > 0;
  const bool is_captured = any_capture && is_capturing(entry.key.device);
  Key key = entry.key;
  DeviceValues values;
  if (entry.dependence.work) {
    values = entry.dependence.values();
    if (!values) key.basis = entry.dependence.if_unread;
    // A backward pass outside a graph has the mask's count from its forward pass, inside one.
    DeviceValues::LogCopies fetched;
    if (!is_captured) values = values.after_replay(fetched);
  }

  const std::scoped_lock lock(state_mutex);
  for (Recorder* recorder : recorders()) {
    if ((recorder->log_ != nullptr) != is_captured) continue;
    Tally& tally = *recorder->tally_;
    if (!values) {
      tally.add(key, entry.work);
      continue;
    }
    tally.add({.key = key, .values = values, .work = entry.dependence.work, .bound = entry.work});
    // Keeps the queue short. CUDA forbids asking an event while any thread captures.
    if (!any_capture) tally.poll();
  }
}

void Recorder::replay(const Tally& graph) {
  forget_counts();
  drop_mask_names();  // It may be a part of Inductor's graph, whose calls have then taken none.
  const Tally once = graph.replayed();
  const std::scoped_lock lock(state_mutex);
  for (Recorder* recorder : recorders()) {
    if (recorder->log_) continue;
    recorder->tally_->add(once);
    if (capturing_recorders == 0) recorder->tally_->poll();
  }
}

bool Recorder::names_are_wanted() { return naming_recorders > 0; }

}  // namespace tilewave::binding::meter
