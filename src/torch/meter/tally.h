// Sums of work by key.
#pragma once

#include <ATen/core/ivalue.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <unordered_map>

#include "meter/entry.h"

namespace tilewave::binding::meter {

// A call whose work is known once some values have come back from the device.
struct PendingCall {
  Key key;
  DeviceValues values;
  std::function<std::optional<Work>(const Integers&)> work;
  Work bound;  // In place of none.
};

// Not thread-safe. Its size follows the number of keys, not of calls.
class Tally final : public torch::CustomClassHolder {
 public:
  struct Sum {
    std::int64_t calls = 0;
    Work work;
  };

  struct KeyHash {
    std::size_t operator()(const Key& key) const;
  };

  using Sums = std::unordered_map<Key, Sum, KeyHash>;

  void add(const Key& key, const Work& work);
  void add(const PendingCall& call);
  void add(const Tally& other);

  // For the tally of a graph that has just been replayed: that of this replay.
  Tally replayed() const;

  // Adds the pending calls whose values have arrived, and says whether that was all of them.
  bool poll();

  // Waits for the values of any pending calls.
  const Sums& sums();

 private:
  void add_oldest();

  Sums sums_;
  std::deque<PendingCall> pending_;
};

}  // namespace tilewave::binding::meter
