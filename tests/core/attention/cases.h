// The problems that run on the GPU. They are few and small enough for compute-sanitizer, and
// cases_test.cpp checks that they still reach every kernel.
#pragma once

#include <ostream>
#include <vector>

#include "attention/problem.h"

namespace tilewave::test {

struct CaseGroup {
  const char* name;
  std::vector<Problem> problems;
};

inline void PrintTo(const CaseGroup& group, std::ostream* stream) { *stream << group.name; }

std::vector<CaseGroup> case_groups();

// Those of them with windows, packed sequences, a soft cap, sinks or a gradient of lse.
std::vector<CaseGroup> extras_case_groups();

}  // namespace tilewave::test
