#include "common/stats.h"

#include <torch/library.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>
#include <vector>

#include "attention/call.h"
#include "common/state_lock.h"

namespace tilewave::binding {
namespace {

using Counter = std::atomic<std::int64_t>;
using Counts = c10::Dict<std::string, std::int64_t>;

struct PassCounters {
  Counter forward = 0;
  Counter backward = 0;

  void add(Pass pass) { ++(pass == Pass::kForward ? forward : backward); }
};

struct Counters {
  PassCounters served;
  Counter copies = 0;
  std::array<Counter, static_cast<std::size_t>(Path::kPlain) + 1> paths{};

  // The state lock keeps these two in step.
  PassCounters handed_back;
  std::map<std::string, std::int64_t> reasons;
};

Counters& counters() {
  static Counters instance;
  return instance;
}

std::int64_t read(Counter& counter, bool reset) {
  return reset ? counter.exchange(0) : counter.load();
}

Counts read(PassCounters& passes, bool reset) {
  Counts counts;
  counts.insert("forward", read(passes.forward, reset));
  counts.insert("backward", read(passes.backward, reset));
  return counts;
}

// Served calls, handed-back calls, reasons, copies and paths.
std::tuple<Counts, Counts, Counts, std::int64_t, std::vector<std::int64_t>> read_stats(bool reset) {
  Counters& all = counters();
  const std::scoped_lock lock(state_mutex);
  Counts reasons;
  for (const auto& [reason, count] : all.reasons) reasons.insert(reason, count);
  if (reset) all.reasons.clear();
  std::vector<std::int64_t> paths;
  paths.reserve(all.paths.size());
  for (Counter& path : all.paths) paths.push_back(read(path, reset));
  return {read(all.served, reset), read(all.handed_back, reset), reasons, read(all.copies, reset),
          paths};
}

bool is_strict() {
  const char* value = std::getenv("TILEWAVE_STRICT");
  return value != nullptr && !std::string_view(value).empty() && std::string_view(value) != "0";
}

}  // namespace

void count_served(Pass pass) { counters().served.add(pass); }

void count_copy() { ++counters().copies; }

void count_path(Path path) { ++counters().paths.at(static_cast<std::size_t>(path)); }

void refuse_if_strict(const char* call, const std::string& reason) {
  TORCH_CHECK(!is_strict(), "tilewave: TILEWAVE_STRICT is set, and this ", call,
              " would be handed back to PyTorch. Reason: ", reason);
}

void refuse_if_strict(Pass pass, const std::string& reason) {
  refuse_if_strict(pass == Pass::kForward ? "attention forward" : "attention backward", reason);
}

void count_handed_back(Pass pass, const std::string& reason, bool on_cuda) {
  if (on_cuda) refuse_if_strict(pass, reason);
  Counters& all = counters();
  const std::scoped_lock lock(state_mutex);
  all.handed_back.add(pass);
  ++all.reasons[reason];
}

void count_direct_hand_back(const at::Tensor& q, const std::string& reason) {
  if (!is_traced(q)) {
    count_handed_back(Pass::kForward, reason, q.is_cuda());
  } else if (q.is_cuda()) {
    refuse_if_strict(Pass::kForward, reason);
  }
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_stats", &read_stats);
  library.def("_count_path", [](std::int64_t path) { count_path(static_cast<Path>(path)); });
}

}  // namespace tilewave::binding
