#include "overlap/model.h"

#include <algorithm>

#include "gemm/tuning.h"
#include "overlap/bands.h"
#include "runtime/require.h"

namespace tilewave::overlap {
namespace {

// From a band's last store, or the end of the collective before it, to its own collective's start.
constexpr std::int64_t kSignalNs = 5000;
// What a launch of the product takes beyond its waves: filling the ring, and the last stores.
constexpr std::int64_t kLaunchNs = 5000;

constexpr std::int64_t kMaxSize = std::int64_t{1} << 30;
constexpr std::int64_t kMaxElements = std::int64_t{1} << 40;
constexpr std::int64_t kMaxNs = std::int64_t{1} << 40;

std::int64_t pair_rows(std::int64_t rows, int parts) {
  return ceil_div(ceil_div(rows, kGemmTileRows) * parts, kGemmClusterBlocks);
}

}  // namespace

Cuttable cuttable(const FusedShape& shape) {
  const auto [collective, ranks, m, n, k] = shape;
  require(ranks > 0 && ranks <= kMaxRowRuns, "plan: there are ", ranks,
          " ranks, but there must be from 1 to ", kMaxRowRuns);
  require(std::min({m, n, k}) > 0 && std::max({m, n, k}) <= kMaxSize &&
              m * std::max(n, k) <= kMaxElements,
          "plan: m, n and k are ", m, ", ", n, " and ", k,
          ", but each must be from 1 to 2^30, with at most 2^40 elements in a matrix");
  const int parts = collective == Collective::kAllReduce ? 1 : ranks;
  require(m % parts == 0, "plan: m is ", m, ", but must be a multiple of the ", parts, " ranks");
  const bool pairs_up = parts % kGemmClusterBlocks == 0;
  return {.length = m / parts,
          .unit = kGemmTileRows * (pairs_up ? 1 : kGemmClusterBlocks),
          .parts = parts,
          .most_bands = std::min(kMaxBands, kMaxRowRuns / parts)};
}

const LinkCurve& curve_for(const Timings& timings, int comm_sms) {
  const auto curve = std::ranges::find(timings.curves, comm_sms, &LinkCurve::comm_sms);
  require(curve != timings.curves.end() && curve->points.size() >= 2,
          "plan: there is no curve of two points or more for comm_sms ", comm_sms);
  require(curve->drag_percent >= 0 && curve->drag_percent <= 90, "plan: drag_percent is ",
          curve->drag_percent, ", but must be from 0 to 90");
  std::int64_t bytes = 0;
  for (const CurvePoint& point : curve->points) {
    require(point.bytes > bytes && point.ns > 0 && point.ns <= kMaxNs, "plan: a curve has ",
            point.ns, " ns for ", point.bytes, " bytes, after ", bytes,
            " bytes, but sizes must rise and times be from 1 to 2^40");
    bytes = point.bytes;
  }
  return *curve;
}

std::int64_t link_time(const FusedShape& shape, const LinkCurve& curve, std::int64_t rows) {
  const bool gathers = shape.collective == Collective::kAllGather;
  const int parts = shape.collective == Collective::kAllReduce ? 1 : shape.ranks;
  const std::int64_t bytes = rows * parts * (gathers ? shape.k : shape.n) * 2;
  const std::vector<CurvePoint>& points = curve.points;
  if (bytes <= points.front().bytes) return points.front().ns;

  const auto high = std::ranges::lower_bound(points, bytes, {}, &CurvePoint::bytes);
  // Past the end, the last point's bandwidth holds.
  const CurvePoint from = high == points.end() ? CurvePoint{} : high[-1];
  const CurvePoint to = high == points.end() ? points.back() : *high;
  const auto rise = static_cast<__int128_t>(to.ns - from.ns) * (bytes - from.bytes);
  return from.ns +
         static_cast<std::int64_t>(std::min<__int128_t>(rise / (to.bytes - from.bytes), kMaxNs));
}

Model::Model(const FusedShape& shape, const Timings& timings, int comm_sms)
    : shape_(shape),
      rows_(cuttable(shape)),
      sms_(timings.sms),
      comm_sms_(comm_sms),
      wave_ns_(timings.wave_ns),
      capped_(&curve_for(timings, comm_sms)),
      uncapped_(&curve_for(timings, 0)) {
  require(gemm_clusters(sms_, comm_sms) > 0, "plan: comm_sms is ", comm_sms,
          ", but there are only ", sms_, " SMs");
  require(wave_ns_ > 0 && wave_ns_ <= kMaxSize, "plan: wave_ns is ", wave_ns_,
          ", but must be from 1 to 2^30");
}

std::int64_t Model::ready_at(std::int64_t rows) const {
  const int clusters = gemm_clusters(sms_, comm_sms_);
  const int tile = choose_tile_columns(pair_rows(rows_.length, rows_.parts), shape_.n, clusters);
  const std::int64_t waves = gemm_waves(pair_rows(rows, rows_.parts), shape_.n, tile, clusters);
  return kLaunchNs + (waves * (wave_ns_ * wave_cost(tile) / 100));
}

std::int64_t Model::drag(std::int64_t work, std::int64_t sending) const {
  const int percent = capped_->drag_percent;
  return std::min(sending / 100, work / (100 - percent)) * percent;
}

std::int64_t Model::dragged(std::int64_t ready, std::int64_t sending) const {
  return ready + drag(std::max<std::int64_t>(ready - kLaunchNs - wave_ns_, 0), sending);
}

std::int64_t Model::send(std::int64_t rows, bool is_last) const {
  return kSignalNs + link_time(shape_, is_last ? *uncapped_ : *capped_, rows);
}

std::int64_t Model::launch(std::int64_t rows, int parts, int free_sms) const {
  const std::int64_t pairs = pair_rows(rows, parts);
  const int clusters = gemm_clusters(sms_, free_sms);
  const int tile = choose_tile_columns(pairs, shape_.n, clusters);
  return kLaunchNs +
         (gemm_waves(pairs, shape_.n, tile, clusters) * (wave_ns_ * wave_cost(tile) / 100));
}

std::int64_t Model::predict_gather(const Plan& plan) const {
  std::int64_t work = launch(rows_.length, 1, comm_sms_);
  std::int64_t computed = work;
  std::int64_t gathered = 0;
  std::int64_t begin = 0;
  for (const std::int64_t end : plan.band_ends) {
    const std::int64_t sending = send(end - begin, /*is_last=*/false);
    gathered += sending;
    computed = std::max(computed + drag(work, sending), gathered);
    work = launch(end - begin, rows_.parts - 1, end == rows_.length ? 0 : comm_sms_);
    computed += work;
    begin = end;
  }
  return computed;
}

std::int64_t Model::predict(const Plan& plan) const {
  check_plan(plan, rows_.length);
  if (shape_.collective == Collective::kAllGather) return predict_gather(plan);
  if (plan.band_ends.size() == 1) {
    return launch(rows_.length, rows_.parts, 0) + send(rows_.length, /*is_last=*/true);
  }
  std::int64_t sent = 0;
  std::int64_t begin = 0;
  for (const std::int64_t end : plan.band_ends) {
    const std::int64_t earlier = begin > 0 ? send(begin, /*is_last=*/false) : 0;
    sent = std::max(sent, dragged(ready_at(end), earlier)) + send(end - begin, end == rows_.length);
    begin = end;
  }
  return sent;
}

}  // namespace tilewave::overlap

namespace tilewave {

std::int64_t wave_ns_from(const FusedShape& shape, int sms, std::int64_t gemm_ns) {
  using namespace overlap;
  cuttable(shape);
  const int clusters = gemm_clusters(sms, 0);
  require(clusters > 0 && gemm_ns > 0 && gemm_ns <= kMaxNs, "plan: the product took ", gemm_ns,
          " ns on ", sms, " SMs, but must take from 1 to 2^40 ns on at least 2");
  const std::int64_t pairs = pair_rows(shape.m, 1);
  const int tile = choose_tile_columns(pairs, shape.n, clusters);
  const std::int64_t percent = gemm_waves(pairs, shape.n, tile, clusters) * wave_cost(tile);
  return std::max<std::int64_t>((gemm_ns - kLaunchNs) * 100 / percent, 1);
}

}  // namespace tilewave
