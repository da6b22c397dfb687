// The planner's model of how long the parts of a call take. Times are in ns.
#pragma once

#include <cstdint>

#include "tilewave/plan.h"

namespace tilewave::overlap {

// The rows that a plan cuts, and the multiple of them at which a cut wastes no tile.
struct Cuttable {
  std::int64_t length;
  std::int64_t unit;
  int parts;  // The rows of the product for each of these.
  int most_bands;
};

Cuttable cuttable(const FusedShape& shape);

class Model {
 public:
  Model(const FusedShape& shape, const Timings& timings, int comm_sms);

  // When the signalling product would have finished the first so many of the cuttable rows, alone.
  std::int64_t ready_at(std::int64_t rows) const;

  // The same time, beside sends that take `sending` in all. None starts before a wave has ended.
  std::int64_t dragged(std::int64_t ready, std::int64_t sending) const;

  // Sending a band of so many rows, beside the product or after it.
  std::int64_t send(std::int64_t rows, bool is_last) const;

  // One launch of the product, for so many runs of `rows` each.
  std::int64_t launch(std::int64_t rows, int parts, int free_sms) const;

  std::int64_t predict(const Plan& plan) const;

 private:
  std::int64_t drag(std::int64_t work, std::int64_t sending) const;
  std::int64_t predict_gather(const Plan& plan) const;

  FusedShape shape_;
  Cuttable rows_;
  int sms_;
  int comm_sms_;
  std::int64_t wave_ns_;
  const LinkCurve* capped_;
  const LinkCurve* uncapped_;
};

// The curve's time for so many of the cuttable rows.
std::int64_t link_time(const FusedShape& shape, const LinkCurve& curve, std::int64_t rows);

const LinkCurve& curve_for(const Timings& timings, int comm_sms);

}  // namespace tilewave::overlap
