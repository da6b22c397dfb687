// The search for the cuts that the model likes best.
#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "overlap/model.h"
#include "runtime/integers.h"
#include "runtime/require.h"
#include "tilewave/plan.h"

namespace tilewave {
namespace {

using namespace overlap;

// A new number of rows is planned inside a training step, so the search must stay short.
constexpr int kMostCutPoints = 64;

// Where a band may end.
std::vector<std::int64_t> cut_points(const Cuttable& rows) {
  const std::int64_t units = ceil_div(rows.length, static_cast<int>(rows.unit));
  const std::int64_t step = rows.unit * ceil_div(units, kMostCutPoints);
  std::vector<std::int64_t> points;
  for (std::int64_t end = step; end < rows.length; end += step) points.push_back(end);
  points.push_back(rows.length);
  return points;
}

// The earliest time at which a prefix of the rows can be sent in so many bands depends only on the
// earliest times of shorter prefixes in one band less.
std::optional<Prediction> best_signalled(const Cuttable& rows, const Model& model, int comm_sms) {
  const std::vector<std::int64_t> points = cut_points(rows);
  const int last = static_cast<int>(points.size()) - 1;
  std::vector<std::int64_t> sends;  // All points but the last are evenly spaced.
  std::vector<Prediction> prefixes;
  for (int end = 0; end < last; ++end) {
    sends.push_back(model.send(points[end], /*is_last=*/false));
    prefixes.push_back({{comm_sms, {points[end]}}, model.ready_at(points[end]) + sends[end]});
  }

  std::optional<Prediction> best;
  for (int bands = 2; bands <= std::min(rows.most_bands, last + 1); ++bands) {
    // Going down, each prefix is replaced after all that extend it.
    for (int end = last; end >= bands - 1; --end) {
      const std::int64_t ready = model.ready_at(points[end]);
      const auto time_from = [&](int cut) {
        return std::max(prefixes[cut].ns, model.dragged(ready, sends[cut])) +
               (end == last ? model.send(rows.length - points[cut], /*is_last=*/true)
                            : sends[end - cut - 1]);
      };
      int best_cut = bands - 2;
      std::int64_t best_time = time_from(best_cut);
      for (int cut = best_cut + 1; cut < end; ++cut) {
        if (const std::int64_t time = time_from(cut); time < best_time) {
          best_cut = cut;
          best_time = time;
        }
      }
      Prediction longer{prefixes[best_cut].plan, best_time};
      longer.plan.band_ends.push_back(points[end]);
      if (end < last) {
        prefixes[end] = std::move(longer);
      } else if (!best || best_time < best->ns) {
        best = std::move(longer);
      }
    }
  }
  return best;
}

// Each launch rounds its own waves up, so prefixes have no single best time. Even cuts must do.
// One band overlaps too, with the rank's own rows.
std::optional<Prediction> best_gathering(const FusedShape& shape, const Cuttable& rows,
                                         const Model& model, int comm_sms) {
  std::optional<Prediction> best;
  if (shape.ranks == 1 || rows.length < rows.unit) return best;
  for (int bands = 1; bands <= rows.most_bands; ++bands) {
    Plan plan = even_plan(shape, bands, comm_sms);
    const std::int64_t time = model.predict(plan);
    if (!best || time < best->ns) best = {std::move(plan), time};
  }
  return best;
}

}  // namespace

std::int64_t predict_gemm(const FusedShape& shape, const Timings& timings) {
  return Model(shape, timings, 0).launch(shape.m, 1, 0);
}

std::int64_t predict_collective(const FusedShape& shape, const Timings& timings) {
  return link_time(shape, curve_for(timings, 0), cuttable(shape).length);
}

std::int64_t predict(const FusedShape& shape, const Timings& timings, const Plan& plan) {
  return Model(shape, timings, plan.comm_sms).predict(plan);
}

std::vector<Prediction> best_plans(const FusedShape& shape, const Timings& timings) {
  const Cuttable rows = cuttable(shape);
  std::vector<Prediction> all;
  for (const LinkCurve& curve : timings.curves) {
    if (curve.comm_sms == 0) continue;
    const Model model(shape, timings, curve.comm_sms);
    const std::optional<Prediction> best = shape.collective == Collective::kAllGather
                                               ? best_gathering(shape, rows, model, curve.comm_sms)
                                               : best_signalled(rows, model, curve.comm_sms);
    if (best) all.push_back(*best);
  }
  std::ranges::sort(all, {},
                    [](const Prediction& one) { return std::pair(one.ns, one.plan.comm_sms); });
  return all;
}

Plan even_plan(const FusedShape& shape, int bands, int comm_sms) {
  require(bands > 0, "plan: bands is ", bands, ", but must be at least 1");
  const Cuttable rows = cuttable(shape);
  const std::int64_t units = ceil_div(rows.length, static_cast<int>(rows.unit));
  const auto count = std::min<std::int64_t>({bands, rows.most_bands, units});
  Plan plan{.comm_sms = comm_sms, .band_ends = {}};
  for (std::int64_t band = 1; band <= count; ++band) {
    plan.band_ends.push_back(std::min(units * band / count * rows.unit, rows.length));
  }
  return plan;
}

}  // namespace tilewave
