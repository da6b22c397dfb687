// That the GPU's problems reach every kernel and path. This needs only their plans.
#include "attention/cases.h"

#include <gtest/gtest.h>

#include <cstddef>
#include <set>
#include <tuple>
#include <type_traits>
#include <variant>

#include "attention/plan/plan.h"
#include "attention/plan/tuning.h"
#include "plan/requests.h"

namespace tilewave::attention {
namespace {

Request request_of(const test::Problem& problem) {
  AttentionOptions options = problem.options();
  if (problem.sinks) options.sinks = &test::kSomeSink;
  Request request = test::request_for({.batch = problem.batch,
                                       .heads = problem.heads,
                                       .kv_heads = problem.kv_heads,
                                       .q_len = problem.q_len,
                                       .kv_len = problem.kv_len,
                                       .head_dim = problem.head_dim,
                                       .value_dim = problem.value_dim},
                                      problem.dtype, options);
  request.has_lse_parts = true;
  if (problem.mask) {
    const test::Sizes sizes = problem.sizes_along(problem.mask->dims);
    const auto size = [&](int dim) { return static_cast<int>(sizes.at(dim)); };
    request.mask =
        MaskShape{size(0), size(1), size(2), size(3), problem.mask->dtype != DType::kBool};
  }
  if (problem.grad_mask) {
    const auto [batch, heads, queries, keys] = problem.sizes_along(*problem.grad_mask);
    request.grad_mask_entries = batch * heads * queries * keys;
    request.grad_mask_keys = static_cast<int>(keys);
  }
  return request;
}

// How many different values `key(request, plan)` has over the problems that get a `Plan`.
template <class Plan, class Planner, class Key>
std::size_t count_distinct(Planner planner, Key key) {
  std::set<decltype(key(Request{}, Plan{}))> seen;
  for (const test::CaseGroup& group : test::case_groups()) {
    for (const test::Problem& problem : group.problems) {
      if (problem.batch * problem.heads * problem.q_len * problem.kv_len == 0) continue;
      if (problem.is_malformed()) continue;  // It computes nothing.
      const Request request = request_of(problem);
      const auto plans = planner(request);
      if (const auto* plan = std::get_if<Plan>(&plans)) seen.insert(key(request, *plan));
    }
  }
  return seen.size();
}

// That each extra is both there and missing in problems with each of `kernels` values of
// `kernel(request, plan)`.
template <class Plan, class Planner, class Kernel>
void expect_each_extra(Planner planner, Kernel kernel, std::size_t kernels) {
  const auto count = [&](auto has) {
    return count_distinct<Plan>(planner, [&](const Request& request, const Plan& plan) {
      return std::tuple(kernel(request, plan), has(request));
    });
  };
  EXPECT_EQ(count([](const Request& r) { return r.window.left != kUnbounded; }), 2 * kernels);
  EXPECT_EQ(count([](const Request& r) { return r.softcap; }), 2 * kernels);
  EXPECT_EQ(count([](const Request& r) { return r.sinks; }), 2 * kernels);
  if constexpr (!std::is_same_v<Plan, DecodePlan>) {
    EXPECT_EQ(count([](const Request& r) { return r.is_packed(); }), 2 * kernels);
    EXPECT_EQ(count([](const Request& r) { return r.is_packed() && r.dropout; }), 2 * kernels);
    EXPECT_EQ(count([](const Request& r) { return r.needs_spans() && r.mask; }), 2 * kernels);
  }
}

TEST(Cases, ReachEveryTuningInBothDtypes) {
  const auto kernel = [](const Request& request, const auto& plan) {
    return std::tuple(request.dtype, plan.tuning);
  };
  EXPECT_EQ(count_distinct<ForwardPlan>(plan_forward, kernel), 2 * kForwardTunings.size());
  EXPECT_EQ(count_distinct<DecodePlan>(plan_forward, kernel), 2 * kDecodeTunings.size());
  EXPECT_EQ(count_distinct<BackwardPlan>(plan_backward, kernel), 2 * kBackwardTunings.size());
}

TEST(Cases, ReachTheKernelsForSmallWindows) {
  const auto path = [](const Request& request, const SmallPlan& plan) {
    return std::tuple(request.dtype, request.shape.batch > 2 * plan.splits);
  };
  EXPECT_EQ(count_distinct<SmallPlan>(plan_forward, path), 2U * 2);
  EXPECT_EQ(count_distinct<SmallPlan>(plan_backward, path), 2U * 2);
}

TEST(Cases, RelayWithAndWithoutAStagger) {
  const auto path = [](const Request& /*request*/, const BackwardPlan& plan) {
    return std::tuple(plan.relayed_sums.bytes > 0, plan.stagger.lag > 0);
  };
  EXPECT_EQ(count_distinct<BackwardPlan>(plan_backward, path), 3U);
}

TEST(Cases, ReachBothFloat32WidthsWithAndWithoutAMask) {
  const auto path = [](const Request& request, const Float32Plan& plan) {
    return std::tuple(plan.head_dim, request.mask.has_value());
  };
  EXPECT_EQ(count_distinct<Float32Plan>(plan_backward, path), 2U * 2);
}

TEST(Cases, DecodeWithAndWithoutSplitsAndMasks) {
  const auto path = [](const Request& request, const DecodePlan& plan) {
    return std::tuple(plan.tuning, plan.splits > 1, request.mask.has_value());
  };
  EXPECT_EQ(count_distinct<DecodePlan>(plan_forward, path), kDecodeTunings.size() * 2 * 2);
}

TEST(Cases, ReachEveryKindOfMaskSumsInEveryBackwardKernel) {
  const auto path = [](const Request& request, const auto& plan) {
    return std::tuple(is_wide(request.shape.widest_dim()), plan.mask_gradient.kind);
  };
  EXPECT_EQ(count_distinct<BackwardPlan>(plan_backward, path), 2U * 4);
  EXPECT_EQ(count_distinct<Float32Plan>(plan_backward, path), 4U);
}

TEST(Cases, OrderDqAndSplitGroupsInBothBackwardKernels) {
  const auto ordered = [](const Request& request, const BackwardPlan& plan) {
    return std::tuple(is_wide(request.shape.widest_dim()), plan.semaphores.bytes > 0,
                      request.mask.has_value());
  };
  const auto splits = [](const Request& request, const BackwardPlan& plan) {
    return std::tuple(is_wide(request.shape.widest_dim()), plan.k_sums.bytes > 0);
  };
  EXPECT_EQ(count_distinct<BackwardPlan>(plan_backward, ordered), 2U * 2 * 2);
  EXPECT_EQ(count_distinct<BackwardPlan>(plan_backward, splits), 2U * 2);
}

TEST(Cases, OrderDqAndSplitGroupsWithWindowsAndWithPackedSequences) {
  const auto path = [](const Request& request, const BackwardPlan& plan) {
    return std::tuple(plan.wide, request.needs_spans(), request.is_packed(),
                      plan.semaphores.bytes > 0, plan.k_sums.bytes > 0);
  };
  // Plain, with a window or packed; and with ordered dQ, split groups or neither. Only a relay has
  // both.
  EXPECT_EQ(count_distinct<BackwardPlan>(plan_backward, path), (2U * 3 * 3) + 1);
}

TEST(Cases, HaveEachExtraAtEachMainWidth) {
  const auto width = [](const Request& request, const auto& /*plan*/) {
    const int dim = request.shape.widest_dim();
    return std::tuple(dim > 64, dim > 128, dim > 256);
  };
  expect_each_extra<ForwardPlan>(plan_forward, width, 4);
  expect_each_extra<BackwardPlan>(plan_backward, width, 4);
  expect_each_extra<Float32Plan>(plan_backward, width, 2);
}

TEST(Cases, DecodeEachExtraWithAndWithoutSplits) {
  const auto path = [](const Request& /*request*/, const DecodePlan& plan) {
    return std::tuple(plan.tuning, plan.splits > 1);
  };
  expect_each_extra<DecodePlan>(plan_forward, path, 2 * kDecodeTunings.size());
}

}  // namespace
}  // namespace tilewave::attention
