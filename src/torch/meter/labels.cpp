#include "meter/labels.h"

namespace tilewave::binding::meter {

// Never destroyed, since a thread may end after the static objects have.
Labels& Labels::instance() {
  static auto* const labels = new Labels;
  return *labels;
}

void Labels::trim() {
  const std::scoped_lock lock(state_mutex);
  instance().keep_newest(kKeptOverSteps);
}

void Labels::keep_newest(std::size_t count) {
  while (order_.size() > count) {
    labels_.erase(order_.front());
    order_.pop_front();
  }
}

}  // namespace tilewave::binding::meter
