#include "meter/tally.h"

#include <c10/util/hash.h>

namespace tilewave::binding::meter {

std::size_t Tally::KeyHash::operator()(const Key& key) const {
  return c10::get_hash(key.op.size(), key.phase, key.module);  // Reading the name costs more.
}

void Tally::add(const Key& key, const Work& work) {
  Sum& sum = sums_[key];
  ++sum.calls;
  // The model needs neither a recomputation nor the optimizer.
  const bool is_for_model = key.phase == Phase::kForward || key.phase == Phase::kBackward;
  sum.work += is_for_model ? work : Work{.executed = work.executed};
}

void Tally::add(const PendingCall& call) { pending_.push_back(call); }

void Tally::add(const Tally& other) {
  for (const auto& [key, theirs] : other.sums_) {
    Sum& sum = sums_[key];
    sum.calls += theirs.calls;
    sum.work += theirs.work;
  }
  pending_.insert(pending_.end(), other.pending_.begin(), other.pending_.end());
}

Tally Tally::replayed() const {
  Tally once;
  once.add(*this);
  DeviceValues::LogCopies fetched;
  for (PendingCall& call : once.pending_) call.values = call.values.after_replay(fetched);
  return once;
}

bool Tally::poll() {
  while (!pending_.empty() && pending_.front().values.have_arrived()) add_oldest();
  return pending_.empty();
}

const Tally::Sums& Tally::sums() {
  while (!pending_.empty()) add_oldest();
  return sums_;
}

void Tally::add_oldest() {
  const PendingCall& call = pending_.front();
  const std::optional<Work> work = call.work(call.values.read());
  Key key = call.key;
  if (!work) key.basis = Basis::kUnreadMask;
  add(key, work.value_or(call.bound));
  pending_.pop_front();
}

}  // namespace tilewave::binding::meter
