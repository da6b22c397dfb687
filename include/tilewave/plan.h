// How a product is cut into bands to overlap its collective, and the model that predicts the best
// cuts. It is all integer arithmetic, so ranks with the same inputs get the same plan.
#pragma once

#include <cstdint>
#include <vector>

namespace tilewave {

enum class Collective : std::uint8_t { kAllReduce, kReduceScatter, kAllToAll, kAllGather };

// Every rank must run the same one.
struct Plan {
  // The SMs that the product leaves to NCCL, which is held to as many blocks. Even, from 2 to 64.
  int comm_sms = 8;
  // Where each of at most 16 bands ends, rising. For an all-reduce these count the product's rows,
  // and otherwise those of one rank's share; the last is all of them. An all-to-all with uneven
  // shares cuts each share in these proportions.
  std::vector<std::int64_t> band_ends;
  // The same limit for the last band, which is sent after the product; an all-gather has no such
  // band. 0 is NCCL's own choice, which the model assumes, and whose connections take most memory.
  int last_sms = 0;

  bool operator==(const Plan&) const = default;
};

// One rank's product, of 16-bit elements. For an all-gather, m counts the gathered rows.
struct FusedShape {
  Collective collective = Collective::kAllReduce;
  int ranks = 1;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
};

struct CurvePoint {
  std::int64_t bytes = 0;  // Of a rank's whole buffer: the product, or the gathered operand.
  std::int64_t ns = 0;
};

// The times of one collective, by rising size. Between and past the points they are linear.
struct LinkCurve {
  int comm_sms = 0;  // 0 for NCCL's own choice.
  std::vector<CurvePoint> points;
  // The time that a product loses beside the collective, in percent of the collective's: 0 to 90.
  // Writes that wait for a full link hold up the product's loads, the more so the more SMs send.
  int drag_percent = 0;
};

struct Timings {
  int sms = 132;
  // What the product takes for each round of 128 x 256 tiles, one to an SM. It depends on k.
  std::int64_t wave_ns = 0;
  std::vector<LinkCurve> curves;  // With one for 0, and one for each comm_sms to consider.
};

struct Prediction {
  Plan plan;
  std::int64_t ns = 0;
};

// These throw std::invalid_argument for sizes that do not divide, or a plan or timings that do not
// fit them.

// Timings::wave_ns, from the time that the product alone took on so many SMs.
std::int64_t wave_ns_from(const FusedShape& shape, int sms, std::int64_t gemm_ns);

// The times of the product alone, on all SMs, and of the collective alone, in one piece.
std::int64_t predict_gemm(const FusedShape& shape, const Timings& timings);
std::int64_t predict_collective(const FusedShape& shape, const Timings& timings);

std::int64_t predict(const FusedShape& shape, const Timings& timings, const Plan& plan);

// The best overlapping plan for each comm_sms, fastest first. None if the rows are too few.
std::vector<Prediction> best_plans(const FusedShape& shape, const Timings& timings);

// Bands of about equal size: `bands` of them, or as many as the rows allow.
Plan even_plan(const FusedShape& shape, int bands, int comm_sms);

}  // namespace tilewave
