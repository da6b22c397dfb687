// A problem's solution by the definition, in double precision.
#pragma once

#include "attention/inputs.h"
#include "attention/problem.h"
#include "support/array.h"

namespace tilewave::test {

struct Results {
  Array out, lse, grad_q, grad_k, grad_v;
  Array grad_mask, grad_sinks;  // Each is empty unless the problem asks for it.
};

Results solve(const Problem& problem, const Inputs& inputs);

}  // namespace tilewave::test
