// The meter's classes for Python, as torch.classes.tilewave.*. Their methods do not pass through
// the dispatcher, so no dispatch mode or profiler sees them.
#include <torch/custom_class.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "meter/attribution.h"
#include "meter/counter.h"
#include "meter/foreign.h"
#include "meter/labels.h"
#include "meter/named_masks.h"
#include "meter/optimizers.h"
#include "meter/pairs.h"
#include "meter/python_stack.h"
#include "meter/recorder.h"
#include "meter/shared_counts.h"
#include "meter/tally.h"
#include "meter/wrappers.h"

namespace tilewave::binding::meter {
namespace {

using TallyPointer = c10::intrusive_ptr<Tally>;

// In the order of the enumerations.
constexpr std::array kPhaseNames{"forward", "backward", "recompute", "optimizer"};
constexpr std::array kBasisNames{"exact", "unread mask", "unread lengths", "no formula"};

// An int of a schema has 64 bits.
std::string decimal(Flops flops) {
  std::string digits;
  do {
    digits.push_back(static_cast<char>('0' + (flops % 10)));
    flops /= 10;
  } while (flops > 0);
  return {digits.rbegin(), digits.rend()};
}

// The fields of Python's Row.
using Row = std::tuple<std::string, std::string, std::string, std::string, std::string, bool,
                       std::int64_t, std::int64_t, std::string, std::string, std::string>;

std::vector<Row> rows_of(const Tally::Sums& sums) {
  std::vector<Row> rows;
  rows.reserve(sums.size());
  for (const auto& [key, sum] : sums) {
    rows.emplace_back(key.op, key.dtype, key.device.str(),
                      kBasisNames.at(static_cast<std::size_t>(key.basis)),
                      kPhaseNames.at(static_cast<std::size_t>(key.phase)), key.in_compiled_backward,
                      key.module, sum.calls, decimal(sum.work.useful),
                      decimal(sum.work.conventional), decimal(sum.work.executed));
  }
  return rows;
}

// All that a step's rates need: a row for each device and dtype, and for each kind of bound.
std::vector<Row> brief_rows(const TallyPointer& tally) {
  Tally::Sums brief;
  for (const auto& [key, sum] : tally->sums()) {
    const Phase phase = key.basis == Basis::kExact ? Phase::kForward : key.phase;
    brief[{.op = {}, .dtype = key.dtype, .device = key.device, .basis = key.basis, .phase = phase}]
        .work += sum.work;
  }
  return rows_of(brief);
}

// A meter can start or end inside what is marked, so a depth never falls below 0.
template <int ThreadMarks::* kMark>
void mark(bool begins) {
  int& depth = thread_marks().*kMark;
  depth = std::max(depth + (begins ? 1 : -1), 0);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.class_<Tally>("Tally")
      .def(torch::init<>())
      .def("add", [](const TallyPointer& self, const TallyPointer& other) { self->add(*other); })
      // Both in one call, since each costs a cold host tens of microseconds.
      .def("brief_rows_added_to",
           [](const TallyPointer& self, const TallyPointer& sum) {
             std::vector<Row> rows = brief_rows(self);
             sum->add(*self);
             return rows;
           })
      .def("poll", &Tally::poll)
      .def("rows", [](const TallyPointer& self) { return rows_of(self->sums()); })
      .def("brief_rows", [](const TallyPointer& self) { return brief_rows(self); })
      .def("replay", [](const TallyPointer& self) { Recorder::replay(*self); });
  library.class_<Recorder>("Recorder")
      .def(torch::init<bool, std::optional<at::Tensor>>())
      .def("uses_log", &Recorder::uses_log)
      .def("close", &Recorder::close)
      .def("cut", &Recorder::cut)
      .def_static("install", &install_wrappers)
      .def_static("use_user_formula", [](const std::string& op) { use_user_formula(op); })
      .def_static("watch_optimizers", &watch_optimizers)
      .def_static("describe_module_frames", &describe_module_frames)
      .def_static("trim_labels", &Labels::trim)
      .def_static("reset_marks", [] { thread_marks() = {}; })
      .def_static("mark_recomputing", &mark<&ThreadMarks::recomputing>)
      .def_static("mark_ignoring", &mark<&ThreadMarks::ignoring>)
      .def_static("mark_refilling", &mark<&ThreadMarks::refilling>)
      .def_static("names_are_wanted", &Recorder::names_are_wanted)
      .def_static("is_recording", &is_to_be_recorded)
      .def_static("forget_counts", &forget_counts)
      .def_static("forget_forward_counts", &forget_forward_counts)
      .def_static("forget_counts_of",
                  [](const std::vector<at::Tensor>& tensors) {
                    for (const at::Tensor& tensor : tensors) forget_counts_of(tensor);
                  })
      .def_static("name_masks", &name_masks)
      .def_static("drop_mask_names", &drop_mask_names)
      .def_static("displaced_operators", &displaced_operators)
      .def_static("record_uncounted", &record_foreign_call)
      .def_static("record_products", &record_foreign_products);
  library.class_<BlockMaskPairs>("BlockMaskPairs")
      .def(torch::init<std::vector<at::Tensor>, std::string, at::Tensor, bool>())
      .def("is_wanted", &BlockMaskPairs::is_wanted)
      .def("set", &BlockMaskPairs::set)
      .def("record", &BlockMaskPairs::record);
}

}  // namespace tilewave::binding::meter
