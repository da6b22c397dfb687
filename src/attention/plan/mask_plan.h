// The part of every plan that serves a mask and its gradient.
#pragma once

#include <cstdint>

#include "attention/plan/request.h"
#include "attention/plan/workspace.h"

namespace tilewave::attention {

// What a block of an additive mask tells the other blocks of the same queries: see kAnchorEntry.
struct BlockAnchors {
  std::uint64_t rows;  // A bit for each that has an anchor here.
  bool needed;         // The block's class holds only if every row has one somewhere.
  Block otherwise;     // kValues or kLowest.
};

struct MaskPlan {
  Region blocks, anchors, words_by_query, words_by_key;
};

// A kernel needs the mask's bits in the orientation of its scores.
struct Orientations {
  bool by_query = false;
  bool by_key = false;
};

MaskPlan plan_mask(const Request& request, Orientations orientations, Divider& workspace);

// What the terms of a mask's gradient are added up in.
enum class MaskSums : std::uint8_t {
  kNone,     // It is not wanted, or it is 0.
  kFloat,    // The gradient itself.
  kDouble,   // For many terms, whose rounding would add up.
  kInteger,  // Exact, so the order of the terms does not matter.
  kLargest,  // No sum, but the largest term. A pass of this kind comes before one of kInteger.
};

struct MaskGradientPlan {
  MaskSums kind = MaskSums::kNone;
  double terms_per_entry = 0;
  Region wide_sums;
};

MaskGradientPlan plan_mask_gradient(const Request& request, Divider& workspace);

}  // namespace tilewave::attention
