// The planner's model for Python, with each struct as a list of integers:
//   shape    collective, ranks, m, n, k
//   timings  [sms, wave_ns], then for each curve [comm_sms, drag_percent, bytes, ns, ...]
//   plan     comm_sms, then the ends of the bands
//   limits   the most bands, the most runs, a tile's rows and columns, the model's default SMs
#include <torch/library.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/core_errors.h"
#include "tilewave/gemm.h"
#include "tilewave/plan.h"

namespace tilewave::binding {
namespace {

using Numbers = std::vector<std::int64_t>;
using Table = std::vector<Numbers>;

FusedShape shape_from(const Numbers& shape) {
  return {static_cast<Collective>(shape.at(0)), static_cast<int>(shape.at(1)), shape.at(2),
          shape.at(3), shape.at(4)};
}

Timings timings_from(const Table& table) {
  Timings timings{static_cast<int>(table.at(0).at(0)), table.at(0).at(1), {}};
  for (std::size_t row = 1; row < table.size(); ++row) {
    const Numbers& numbers = table[row];
    LinkCurve& curve = timings.curves.emplace_back(static_cast<int>(numbers.at(0)));
    curve.drag_percent = static_cast<int>(numbers.at(1));
    for (std::size_t at = 2; at < numbers.size(); at += 2) {
      curve.points.push_back({numbers[at], numbers.at(at + 1)});
    }
  }
  return timings;
}

Plan plan_from(const Numbers& plan) {
  const int comm_sms = static_cast<int>(plan.at(0));
  return {comm_sms, {plan.begin() + 1, plan.end()}};
}

Numbers numbers_of(const Plan& plan) {
  Numbers numbers{plan.comm_sms};
  numbers.insert(numbers.end(), plan.band_ends.begin(), plan.band_ends.end());
  return numbers;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_plan_limits", [] {
    return Numbers{kMaxBands, kMaxRowRuns, kGemmTileRows, kWideTileColumns, Timings{}.sms};
  });
  library.def("_wave_ns", [](const Numbers& shape, std::int64_t sms, std::int64_t gemm_ns) {
    return call_core(
        [&] { return wave_ns_from(shape_from(shape), static_cast<int>(sms), gemm_ns); });
  });
  library.def("_predict", [](const Numbers& shape, const Table& timings, const Numbers& plan) {
    return call_core(
        [&] { return predict(shape_from(shape), timings_from(timings), plan_from(plan)); });
  });
  library.def("_predict_gemm", [](const Numbers& shape, const Table& timings) {
    return call_core([&] { return predict_gemm(shape_from(shape), timings_from(timings)); });
  });
  library.def("_predict_collective", [](const Numbers& shape, const Table& timings) {
    return call_core([&] { return predict_collective(shape_from(shape), timings_from(timings)); });
  });
  library.def("_best_plans", [](const Numbers& shape, const Table& timings) {
    const auto found =
        call_core([&] { return best_plans(shape_from(shape), timings_from(timings)); });
    Table plans;
    for (const Prediction& best : found) plans.push_back(numbers_of(best.plan));
    return plans;
  });
  library.def("_even_plan", [](const Numbers& shape, std::int64_t bands, std::int64_t comm_sms) {
    return numbers_of(call_core([&] {
      return even_plan(shape_from(shape), static_cast<int>(bands), static_cast<int>(comm_sms));
    }));
  });
}

}  // namespace tilewave::binding
