// The GPU's problems with windows, packed sequences, a soft cap, sinks or a gradient of lse.
#include <array>
#include <climits>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "attention/cases.h"
#include "attention/widths.h"

namespace tilewave::test {
namespace {

using enum DType;
using enum Pattern;

// One for each way in which the backward pass is tiled.
constexpr std::array<Width, 5> kSomeWidths{
    {{kFloat16, 64}, {kBFloat16, 128}, {kFloat16, 256}, {kFloat32, 64}, {kBFloat16, 320}}};

// Tokens before and after the sequences, an empty one, and no start at a multiple of 16.
Problem ragged(Problem problem) {
  problem.q_len = problem.kv_len = 230;
  problem.packed = Starts{{3, 3, 4, 21, 170, 170, 215}};
  return problem;
}

// Sequences with no queries, no keys, many more keys than queries, and many fewer.
Problem lopsided(Problem problem) {
  problem.q_len = 231;
  problem.kv_len = 330;
  problem.packed = Starts{.q = {0, 0, 40, 75, 230, 231}, .kv = {5, 30, 30, 300, 313, 321}};
  return problem;
}

Problems windows() {
  const std::array<Problem, 7> shapes{{
      {.q_len = 300, .kv_len = 300, .causal = true, .window = {.left = 70}},
      {.q_len = 140, .kv_len = 400, .causal = true, .bottom_right = true},
      // Whole tiles of queries see nothing: the first ones, then the last ones.
      {.q_len = 330, .kv_len = 90, .window = {20, 5}, .bottom_right = true},
      {.q_len = 270, .kv_len = 100, .window = {17, 130}},
      // Whole tiles of keys are not seen: the last ones, then the first ones.
      {.batch = 2, .q_len = 70, .kv_len = 270, .window = {0, 0}},
      {.heads = 2, .q_len = 70, .kv_len = 420, .window = {.left = 33}, .bottom_right = true},
      // There are whole tiles between the two cuts.
      {.q_len = 260, .kv_len = 400, .window = {130, 140}},
  }};
  Problems problems;
  for (const Width width : kMainWidths) {
    for (int i = 0; i < 3; ++i) problems.push_back(width(next_of(shapes, problems)));
  }
  for (const Width width : kSomeWidths) {
    problems.push_back(width({.heads = 2,
                              .q_len = 300,
                              .kv_len = 410,
                              .deterministic = true,
                              .window = {150, 9},
                              .bottom_right = true}));
    // The group is split over items.
    problems.push_back(width({.heads = 4, .q_len = 600, .kv_len = 21, .window = {.left = 500}}));
  }
  problems.push_back(
      Width{kBFloat16, 72, 40}({.q_len = 150, .kv_len = 150, .dropout = 0.25, .window = {40, 3}}));
  return problems;
}

Problems masked_windows() {
  Problems problems;
  for (const Width width : kSomeWidths) {
    problems.push_back(width({.q_len = 200,
                              .kv_len = 400,
                              .mask = {{.pattern = kHoles}},
                              .deterministic = true,
                              .window = {.left = 170},
                              .bottom_right = true}));
    // A window can leave a row nothing but the lowest float.
    problems.push_back(width({.q_len = 150,
                              .kv_len = 200,
                              .mask = {{.dtype = kFloat32, .pattern = kLowest}},
                              .window = {30, 10}}));
    // Queries that see nothing take a step past the mask's last key.
    const Dims dims = next_of(std::array<Dims, 4>{"qk", "q", "k", "hqk"}, problems);
    problems.push_back(width({.heads = 2,
                              .q_len = 270,
                              .kv_len = 128,
                              .causal = true,
                              .mask = {{.dtype = width.dtype, .dims = dims, .pattern = kBias}},
                              .grad_mask = "qk",
                              .bottom_right = true}));
  }
  return problems;
}

Problems packed() {
  Problems problems;
  for (const Width width : kMainWidths) {
    const bool causal = problems.size() % 3 == 0;
    problems.push_back(width(ragged({.heads = 2, .causal = causal})));
    problems.push_back(width(lopsided({.causal = !causal, .bottom_right = problems.size() < 10})));
  }
  for (const Width width : kSomeWidths) {
    problems.push_back(width(ragged({.heads = 2, .kv_heads = 2, .window = {20, 3}})));
    problems.push_back(width(lopsided({.heads = 2, .deterministic = true})));
    // The group is split over items.
    problems.push_back(width({.heads = 4,
                              .q_len = 600,
                              .kv_len = 41,
                              .packed = Starts{.q = {2, 333, 599}, .kv = {1, 19, 40}}}));
  }
  problems.push_back(Width{kFloat16, 72, 40}(ragged({.heads = 2, .causal = true})));
  problems.push_back(Width{kBFloat16, 192, 128}(lopsided({})));
  problems.push_back({.heads = 2,
                      .kv_heads = 2,
                      .q_len = 450,
                      .kv_len = 450,
                      .causal = true,
                      .deterministic = true,
                      .window = {.left = 140},
                      .packed = Starts{{0, 37, 450}}});
  problems.push_back({.q_len = 1, .kv_len = 1, .packed = Starts{{0, 1}}});
  problems.push_back({.q_len = 20, .kv_len = 33, .packed = Starts{{7}}});

  // More segments than packing.cu has threads, and more items than there are SMs.
  Starts many;
  for (int i = 0; i <= 520; ++i) many.q.push_back(i / 3 * 2);
  many.kv = many.q;
  problems.push_back({.q_len = many.q.back(), .kv_len = many.q.back(), .packed = many});
  return problems;
}

Problems packed_dropout() {
  Problems problems;
  for (const Width width : kMainWidths) {
    const Problem problem{.heads = 2,
                          .causal = problems.size() % 3 == 0,
                          .dropout = 0.25,
                          .seed_on_device = problems.size() % 3 == 1};
    problems.push_back(width(problems.size() < 4 ? ragged(problem) : lopsided(problem)));
  }
  return problems;
}

// These caps are low enough to bend most scores.
Problems soft_caps() {
  Problems problems;
  for (const Width width : kMainWidths) {
    problems.push_back(
        width({.q_len = 140, .kv_len = 261, .causal = problems.size() % 3 == 0, .softcap = 1.5}));
  }
  for (const Width width : kSomeWidths) {
    problems.push_back(width(ragged({.causal = true, .window = {.left = 50}, .softcap = 2})));
    problems.push_back(width({.q_len = 70,
                              .kv_len = 270,
                              .mask = {{.dtype = width.dtype}},
                              .dropout = 0.25,
                              .deterministic = true,
                              .softcap = 0.75}));
  }
  return problems;
}

Problems sinks_and_grad_lse() {
  Problems problems;
  for (const Width width : kSomeWidths) {
    problems.push_back(width({.batch = 2,
                              .heads = 4,
                              .kv_heads = 2,
                              .q_len = 70,
                              .kv_len = 70,
                              .causal = true,
                              .sinks = true}));
    problems.push_back(width(lopsided({.heads = 3, .sinks = true, .grad_lse = true})));
    // Rows without keys have an lse of minus infinity.
    problems.push_back(width(
        {.q_len = 150, .kv_len = 90, .causal = true, .bottom_right = true, .grad_lse = true}));
  }
  problems.push_back({.heads = 3,
                      .q_len = 70,
                      .kv_len = 131,
                      .mask = {{.dtype = kFloat32, .pattern = kLowest}},
                      .grad_mask = "hqk",
                      .dropout = 0.25,
                      .sinks = true,
                      .grad_lse = true});
  problems.push_back(Width{kFloat32, 128}({.heads = 3,
                                           .q_len = 70,
                                           .kv_len = 131,
                                           .mask = {{.pattern = kHoles}},
                                           .window = {.left = 20},
                                           .sinks = true}));
  // With either, a term that all of a row's keys share has a gradient.
  for (const bool sinks : {false, true}) {
    problems.push_back({.heads = 3,
                        .q_len = 70,
                        .kv_len = 20,
                        .dtype = sinks ? kFloat16 : kFloat32,
                        .mask = {{.dtype = kFloat32, .dims = "hq", .pattern = kBias}},
                        .grad_mask = "hq",
                        .sinks = sinks,
                        .grad_lse = !sinks});
  }
  // A head has more rows than sink_gradient.cu has threads.
  problems.push_back({.batch = 3, .heads = 2, .q_len = 350, .kv_len = 5, .sinks = true});
  problems.push_back({.batch = 2, .heads = 2, .q_len = 70, .kv_len = 90, .grad_lse = true});
  return problems;
}

Problems decoding() {
  Problems problems;
  for (const Width width : {Width{kBFloat16, 64}, Width{kFloat16, 128}, Width{kBFloat16, 256}}) {
    for (const int left : {150, 500}) {  // One split, then several.
      problems.push_back(width({.batch = 2,
                                .heads = 4,
                                .kv_heads = 2,
                                .q_len = 5,
                                .kv_len = left + 141,
                                .causal = true,
                                .window = {.left = left},
                                .bottom_right = true,
                                .softcap = 2,
                                .sinks = true}));
    }
  }
  // Some rows see nothing of the last split.
  problems.push_back({.heads = 3, .q_len = 30, .kv_len = 400, .window = {.right = 240}});
  problems.push_back({.heads = 2,
                      .q_len = 5,
                      .kv_len = 531,
                      .mask = {{.pattern = kHoles}},
                      .window = {.left = 450},
                      .bottom_right = true,
                      .sinks = true});
  return problems;
}

// The backward pass cannot recover the weights from such an lse.
Problems huge_logits() {
  Problems problems;
  for (const Width width : {Width{kFloat16, 64}, Width{kBFloat16, 256}, Width{kFloat32, 64}}) {
    const float offset = width.dtype == kFloat16 ? 1024 : 8192;
    problems.push_back(width(ragged({.causal = true, .logit_offset = offset})));
    // The gradient of the sinks does come from lse, which is too coarse here for float32.
    problems.push_back(width({.heads = 3,
                              .q_len = 100,
                              .kv_len = 150,
                              .window = {40, 3},
                              .bottom_right = true,
                              .sinks = width.dtype != kFloat32,
                              .grad_lse = true,
                              .logit_offset = -offset}));
  }
  for (const Width width : {Width{kBFloat16, 64}, Width{kFloat16, 256, 512}}) {
    problems.push_back(width({.q_len = 200, .kv_len = 300, .logit_offset = 8192}));
    problems.push_back(width({.q_len = 3, .kv_len = 600, .logit_offset = 8192}));
  }
  // Every logit is at the cap.
  problems.push_back({.q_len = 70, .kv_len = 90, .softcap = 8192, .logit_offset = 0x1p20});
  return problems;
}

Problems no_keys() {
  const Starts starts{.q = {2, 9, 30}, .kv = {0, 0, 0}};
  return {{.batch = 2, .heads = 3, .q_len = 20, .kv_len = 0, .sinks = true},
          {.batch = 2, .heads = 3, .q_len = 20, .kv_len = 0, .sinks = true, .grad_lse = true},
          {.heads = 2, .q_len = 0, .kv_len = 7, .sinks = true, .grad_lse = true},
          {.heads = 2, .q_len = 35, .kv_len = 0, .packed = starts, .sinks = true, .grad_lse = true},
          // There are keys, but in no sequence.
          {.heads = 2, .q_len = 35, .kv_len = 7, .packed = starts, .sinks = true, .grad_lse = true},
          {.q_len = 35, .kv_len = 7, .dtype = kFloat32, .packed = starts, .grad_lse = true}};
}

Problems malformed_lengths() {
  const std::vector<std::int32_t> good{0, 40, 100, 150};
  Problems problems;
  for (const std::vector<std::int32_t>& bad :
       std::initializer_list<std::vector<std::int32_t>>{{0, 100, 40, 150},
                                                        {-1, 40, 100, 150},
                                                        {0, 40, 100, 301},
                                                        {0, INT_MAX, INT_MAX, INT_MAX},
                                                        {INT_MIN, INT_MAX, INT_MIN, 150}}) {
    for (const Starts& starts : {Starts{bad, good}, Starts{good, bad}}) {
      problems.push_back(next_of(kMainWidths, problems)({.heads = 4,
                                                         .q_len = 150,
                                                         .kv_len = 300,
                                                         .causal = problems.size() % 3 == 0,
                                                         .deterministic = problems.size() % 3 == 1,
                                                         .packed = starts,
                                                         .sinks = problems.size() % 5 < 3,
                                                         .grad_lse = true}));
    }
  }
  problems.push_back({.q_len = 35, .kv_len = 0, .packed = Starts{{0, 30, 9}, {0, 0, 0}}});
  return problems;
}

}  // namespace

std::vector<CaseGroup> extras_case_groups() {
  return {{"Windows", windows()},         {"MaskedWindows", masked_windows()},
          {"Packed", packed()},           {"PackedDropout", packed_dropout()},
          {"SoftCaps", soft_caps()},      {"SinksAndGradLse", sinks_and_grad_lse()},
          {"DecodingExtras", decoding()}, {"HugeLogits", huge_logits()},
          {"NoKeys", no_keys()},          {"MalformedLengths", malformed_lengths()}};
}

}  // namespace tilewave::test
