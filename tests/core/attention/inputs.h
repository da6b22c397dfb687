// Random inputs for a problem.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "support/array.h"

namespace tilewave::test {

struct Inputs {
  Array q, k, v, grad_out;
  Array mask;  // What is added to the scores: 0 or minus infinity for booleans. Empty if none.
  Array sinks, grad_lse;  // Each is empty unless the problem has it.
};

// Every value is exact in its dtype. Packed tokens that are in no sequence hold NaN.
Inputs random_inputs(const Problem& problem, std::uint32_t seed);

}  // namespace tilewave::test
