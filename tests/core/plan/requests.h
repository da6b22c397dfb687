// Random requests of every kind, for the tests of plans.
#pragma once

#include <gtest/gtest.h>

#include <variant>
#include <vector>

#include "attention/plan/plan.h"
#include "tilewave/attention.h"

namespace tilewave::test {

// What the checks make of a call with these sizes. They decide `causal` from the options.
attention::Request request_for(const attention::Shape& shape, DType dtype,
                               const AttentionOptions& options);

// Stands for sinks in a call that is only planned.
inline constexpr float kSomeSink = 0;

// Each could have passed the checks of arguments.cpp, and has no size of 0.
const std::vector<attention::Request>& random_requests();

testing::Message text(const attention::Request& request);

// Calls `check(request, plan)` wherever `planner` makes a `Plan`, until the test has failed.
template <class Plan, class Planner, class Check>
void for_each_plan(Planner planner, Check check) {
  int count = 0;
  for (const attention::Request& request : random_requests()) {
    const auto plans = planner(request);
    const auto* plan = std::get_if<Plan>(&plans);
    if (plan == nullptr) continue;
    check(request, *plan);
    ASSERT_FALSE(testing::Test::HasFailure()) << text(request);
    ++count;
  }
  EXPECT_GT(count, 100);
}

}  // namespace tilewave::test
