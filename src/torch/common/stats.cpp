#include "common/stats.h"

#include <torch/library.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "common/state_lock.h"

namespace tilewave::binding {
namespace {

using Counts = c10::Dict<std::string, std::int64_t>;
using NamedCounter = std::pair<std::string_view, Counter*>;

// In the order of their definitions. It is complete once the library has loaded.
std::vector<NamedCounter>& counters() {
  static std::vector<NamedCounter> all;
  return all;
}

std::map<std::string, std::int64_t>& reasons() {
  static std::map<std::string, std::int64_t> all;
  return all;
}

std::tuple<Counts, Counts> read_stats(bool reset) {
  const std::scoped_lock lock(state_mutex);
  Counts by_name, by_reason;
  for (const auto& [name, counter] : counters()) {
    by_name.insert(std::string(name), counter->read(reset));
  }
  for (const auto& [reason, count] : reasons()) by_reason.insert(reason, count);
  if (reset) reasons().clear();
  return {by_name, by_reason};
}

// For the operators that are written in Python.
void count_by_name(std::string_view name) {
  const auto found = std::ranges::find(counters(), name, &NamedCounter::first);
  TORCH_CHECK(found != counters().end(), "tilewave has no counter named ", name);
  found->second->add();
}

}  // namespace

Counter::Counter(const char* name) { counters().emplace_back(name, this); }

void Counter::add(const std::string& reason) {
  const std::scoped_lock lock(state_mutex);
  add();
  ++reasons()[reason];
}

void refuse_if_strict(const char* call, const std::string& reason) {
  const char* value = std::getenv("TILEWAVE_STRICT");
  const std::string_view setting = value != nullptr ? value : "";
  TORCH_CHECK(setting.empty() || setting == "0", "tilewave: TILEWAVE_STRICT is set, and this ",
              call, " would be handed back to PyTorch. Reason: ", reason);
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_stats", &read_stats);
  library.def("_count", &count_by_name);
}

}  // namespace tilewave::binding
