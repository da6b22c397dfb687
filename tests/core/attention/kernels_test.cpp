// Both passes on the GPU against the plain loop. The shapes are small enough for compute-sanitizer;
// the Python tests hold the kernels to a tighter bound on many more.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "attention/cases.h"
#include "attention/device_call.h"
#include "attention/inputs.h"
#include "attention/reference.h"
#include "support/elements.h"
#include "tilewave/device.h"

namespace tilewave::test {
namespace {

// An lse gets past this under a mask of the lowest float.
constexpr double kHugeLse = 30000;

// `tolerance` is relative to the largest expected value, or to 1/4 if that is larger. Values past
// `huge` do not set that scale, and are held to the precision of a float.
void expect_close(const char* name, const Array& actual, const Array& expected, double tolerance,
                  double huge = DBL_MAX) {
  ASSERT_EQ(actual.sizes, expected.sizes) << name;
  const auto is_huge = [huge](double value) { return std::abs(value) > huge; };
  double largest = 0.25;
  for (const double value : expected.values) {
    if (!is_huge(value)) largest = std::max(largest, std::abs(value));
  }
  const auto limit = [&](double value) {
    if (std::isinf(value)) return 0.0;
    return is_huge(value) ? 0x1p-22 * std::abs(value) : tolerance * largest;
  };
  std::size_t wrong = 0;
  std::size_t first = 0;
  for (std::size_t i = 0; i < expected.values.size(); ++i) {
    const bool close = actual.values[i] == expected.values[i] ||
                       (std::isnan(actual.values[i]) && std::isnan(expected.values[i])) ||
                       std::abs(actual.values[i] - expected.values[i]) <= limit(expected.values[i]);
    if (!close && wrong++ == 0) first = i;
  }
  if (wrong == 0) return;
  ADD_FAILURE() << name << ": " << wrong << " of " << expected.values.size()
                << " wrong, first in row " << first / expected.sizes[3] << ", column "
                << first % expected.sizes[3] << ": " << actual.values[first] << " for "
                << expected.values[first] << ", limit " << limit(expected.values[first]);
}

double tolerance_of(DType dtype) {
  // Well below the 2^-11 that a lost low half would cost.
  if (dtype == DType::kFloat32) return 0x1p-16;
  // Three units in the last place.
  return 3 * (dtype == DType::kBFloat16 ? 0x1p-7 : 0x1p-10);
}

void expect_close(const Results& actual, const Results& expected, const Problem& problem) {
  const double tolerance = problem.is_malformed() ? 0 : tolerance_of(problem.dtype);
  expect_close("out", actual.out, expected.out, tolerance);
  expect_close("lse", actual.lse, expected.lse, std::min(tolerance, 1e-4), kHugeLse);
  expect_close("grad_q", actual.grad_q, expected.grad_q, tolerance);
  expect_close("grad_k", actual.grad_k, expected.grad_k, tolerance);
  expect_close("grad_v", actual.grad_v, expected.grad_v, tolerance);
  expect_close("grad_mask", actual.grad_mask, expected.grad_mask, tolerance);
  expect_close("grad_sinks", actual.grad_sinks, expected.grad_sinks, tolerance);
}

bool have_same_bits(const Array& a, const Array& b) {
  const auto bits = [](double value) { return std::bit_cast<std::uint64_t>(value); };
  return std::ranges::equal(a.values, b.values, {}, bits, bits);
}

void expect_same_bits(const Results& first, const Results& second) {
  EXPECT_TRUE(have_same_bits(first.out, second.out));
  EXPECT_TRUE(have_same_bits(first.lse, second.lse));
  EXPECT_TRUE(have_same_bits(first.grad_q, second.grad_q));
  EXPECT_TRUE(have_same_bits(first.grad_k, second.grad_k));
  EXPECT_TRUE(have_same_bits(first.grad_v, second.grad_v));
  EXPECT_TRUE(have_same_bits(first.grad_mask, second.grad_mask));
  EXPECT_TRUE(have_same_bits(first.grad_sinks, second.grad_sinks));
}

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!is_supported_device(0)) GTEST_SKIP() << "needs a Hopper GPU";
  }
};

class GpuKernels : public Gpu, public testing::WithParamInterface<CaseGroup> {};

TEST_P(GpuKernels, AgreeWithThePlainLoop) {
  for (const Problem& problem : GetParam().problems) {
    SCOPED_TRACE(problem);
    const Inputs inputs = random_inputs(problem, 6);
    const DeviceCall call(problem, inputs);
    call.launch(nullptr);
    const Results results = call.take_results();
    const Results expected = solve(problem, inputs);
    expect_close(results, expected, problem);
    if (problem.logit_offset != 0 || (problem.mask && problem.mask->pattern == Pattern::kLowest)) {
      for (const LseParts parts : {LseParts::kNone, LseParts::kChecked}) {
        call.launch(nullptr, parts);
        expect_close(call.take_results(), expected, problem);
      }
    }
    if (!problem.deterministic) continue;
    call.launch(nullptr);
    expect_same_bits(results, call.take_results());
  }
}

INSTANTIATE_TEST_SUITE_P(Cases, GpuKernels, testing::ValuesIn(case_groups()),
                         testing::PrintToStringParamName());

TEST_F(Gpu, WorkspaceNeedsNoMoreThanSixteenBytesOfAlignment) {
  for (const Problem& problem : {
           Problem{.heads = 2, .q_len = 150, .kv_len = 290, .causal = true},
           Problem{.q_len = 333, .kv_len = 290, .deterministic = true},  // A relay.
           Problem{.heads = 2, .q_len = 2, .kv_len = 600, .head_dim = 256},
           Problem{.q_len = 70, .kv_len = 130, .dtype = DType::kFloat32},
       }) {
    SCOPED_TRACE(problem);
    const Inputs inputs = random_inputs(problem, 8);
    const DeviceCall call(problem, inputs, /*workspace_offset=*/16);
    call.launch(nullptr);
    expect_close(call.take_results(), solve(problem, inputs), problem);
  }
}

TEST_F(Gpu, OverflowsOfFloat16AreRepaired) {
  for (Problem problem : {
           Problem{.heads = 2, .q_len = 150, .kv_len = 150, .causal = true, .dropout = 0.25},
           Problem{
               .q_len = 70, .kv_len = 20, .head_dim = 256, .value_dim = 256, .mask = MaskKind{}},
           Problem{.q_len = 70, .kv_len = 70, .head_dim = 400, .value_dim = 512},
           Problem{.q_len = 70, .kv_len = 110, .head_dim = 192, .value_dim = 128},
           Problem{.q_len = 90, .kv_len = 90, .packed = Starts{{3, 10, 10, 85}}, .softcap = 2},
       }) {
    problem.dtype = DType::kFloat16;
    SCOPED_TRACE(problem);
    Inputs inputs = random_inputs(problem, 9);
    for (auto* values : {&inputs.q.values, &inputs.k.values}) {
      for (double& value : *values) value = rounded(problem.dtype, static_cast<float>(value / 64));
    }
    for (double& value : inputs.v.values) value *= 512;
    for (double& value : inputs.grad_out.values) value *= 512;
    const DeviceCall call(problem, inputs);
    call.launch(nullptr);
    expect_close(call.take_results(), solve(problem, inputs), problem);
  }
}

// The second replay has `later_starts`, if they are given.
void expect_graph_replays(Problem problem, const std::optional<Starts>& later_starts = {}) {
  const Inputs inputs = random_inputs(problem, 7);
  const DeviceCall call(problem, inputs);

  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  call.launch(stream);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph, 0));
  for (int replay = 0; replay < 2; ++replay) {
    if (replay == 1 && later_starts) call.set_starts(problem.packed.emplace(*later_starts));
    SCOPED_TRACE(problem);
    check(cudaGraphLaunch(executable, stream));
    expect_close(call.take_results(), solve(problem, inputs), problem);
  }
  check(cudaGraphExecDestroy(executable));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));
}

TEST_F(Gpu, CapturedGraphReplays) {
  const MaskKind bias{.dtype = DType::kFloat32, .dims = "k", .pattern = Pattern::kBias};
  expect_graph_replays({.heads = 2, .q_len = 70, .kv_len = 130, .causal = true});
  expect_graph_replays({.q_len = 333, .kv_len = 290, .deterministic = true});  // A relay.
  expect_graph_replays({.batch = 67, .q_len = 70, .kv_len = 197});  // One tile has all the keys.
  expect_graph_replays({.heads = 2, .q_len = 2, .kv_len = 600, .head_dim = 256});
  expect_graph_replays({.q_len = 70, .kv_len = 130, .dtype = DType::kFloat32, .mask = bias});
  expect_graph_replays({.q_len = 70,
                        .kv_len = 300,
                        .mask = bias,
                        .grad_mask = "k",
                        .dropout = 0.25,
                        .seed_on_device = true,
                        .deterministic = true});
}

TEST_F(Gpu, CapturedGraphFollowsPackedLengths) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    expect_graph_replays({.heads = 2,
                          .q_len = 300,
                          .kv_len = 300,
                          .dtype = dtype,
                          .causal = true,
                          .deterministic = true,
                          .packed = Starts{{0, 5, 140, 300}},
                          .softcap = 2,
                          .sinks = true,
                          .grad_lse = true},
                         Starts{{9, 290, 290, 297}});
  }
}

}  // namespace
}  // namespace tilewave::test
