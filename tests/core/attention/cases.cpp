#include "attention/cases.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <iterator>

#include "attention/widths.h"

namespace tilewave::test {
namespace {

using enum DType;
using enum Layout;
using enum Pattern;

// Those that have kernels for masks.
constexpr std::array<Width, 13> kMaskWidths{{{kBFloat16, 64},
                                             {kFloat16, 96},
                                             {kBFloat16, 128},
                                             {kFloat16, 192, 128},
                                             {kBFloat16, 256},
                                             {kFloat32, 64},
                                             {kFloat16, 64},
                                             {kBFloat16, 96},
                                             {kFloat16, 128},
                                             {kBFloat16, 192, 128},
                                             {kFloat16, 256},
                                             {kFloat32, 128},
                                             {kBFloat16, 512}}};

Problems tile_edges() {
  Problems problems;
  for (const Width width : kMainWidths) {
    for (const bool causal : {false, true}) {
      problems.push_back(width({.q_len = 128, .kv_len = 128, .causal = causal}));
      problems.push_back(width({.q_len = 261, .kv_len = 259, .causal = causal}));
      problems.push_back(width({.q_len = 66, .kv_len = 641, .causal = causal}));
      problems.push_back(width({.q_len = 385, .kv_len = 17, .causal = causal}));
    }
    problems.push_back(width({.q_len = 1, .kv_len = 1, .causal = problems.size() % 2 == 0}));
  }
  return problems;
}

Problems many_heads() {
  Problems problems;
  bool causal = false;
  for (const Width width : kMainWidths) {
    for (Problem problem : std::initializer_list<Problem>{
             {.batch = 2, .heads = 4, .kv_heads = 2, .q_len = 65, .kv_len = 81},
             {.heads = 6, .kv_heads = 2, .q_len = 20, .kv_len = 33},
             {.heads = 4, .q_len = 600, .kv_len = 21},  // The group is split over items.
             {.batch = 90, .heads = 3, .kv_heads = 3, .q_len = 3, .kv_len = 5}}) {  // Items > SMs.
      problem.causal = causal;
      problems.push_back(width(problem));
      causal = !causal;
    }
    causal = !causal;
  }
  // This kind of shape takes the tallest tile.
  problems.push_back({.batch = 67, .q_len = 131, .kv_len = 9, .dtype = kFloat16});
  problems.push_back({.batch = 67, .q_len = 131, .kv_len = 9, .causal = true});
  return problems;
}

Problems empty_sizes() {
  const MaskKind bias{.dtype = kFloat32, .dims = "k", .pattern = kBias};
  return {{.batch = 0, .q_len = 5, .kv_len = 7},
          {.heads = 0, .kv_heads = 0, .q_len = 5, .kv_len = 7},
          {.batch = 2, .heads = 2, .q_len = 0, .kv_len = 7, .dtype = kFloat16},
          {.batch = 2, .heads = 2, .q_len = 5, .kv_len = 0, .head_dim = 256, .value_dim = 8},
          {.batch = 2, .q_len = 5, .kv_len = 0, .value_dim = 72, .dtype = kFloat32},
          {.q_len = 0, .kv_len = 7, .dtype = kFloat32, .mask = bias, .grad_mask = "k"}};
}

Problems head_dims() {
  Problems problems;
  for (const Width width : std::initializer_list<Width>{
           {kBFloat16, 8},        {kFloat16, 40},      {kFloat16, 72},      {kBFloat16, 96},
           {kBFloat16, 104},      {kBFloat16, 160},    {kFloat16, 160},     {kFloat16, 192, 128},
           {kFloat16, 248},       {kBFloat16, 264},    {kFloat16, 64, 320}, {kBFloat16, 504, 40},
           {kBFloat16, 192, 128}, {kFloat16, 136, 24}, {kFloat16, 64, 128}, {kBFloat16, 8, 200},
           {kFloat32, 8},         {kFloat32, 72},      {kFloat32, 40, 104}, {kFloat32, 96, 24}}) {
    problems.push_back(
        width({.heads = 2, .q_len = 131, .kv_len = 150, .causal = problems.size() % 2 == 1}));
  }
  problems.push_back(Width{kBFloat16, 72, 40}({.heads = 4, .q_len = 600, .kv_len = 21}));
  for (const Width width :
       {Width{kFloat16, 136, 200}, Width{kBFloat16, 160}, Width{kBFloat16, 192, 128}}) {
    problems.push_back(width({.heads = 4, .q_len = 600, .kv_len = 61}));
  }
  return problems;
}

Problems mask_patterns() {
  Problems problems;
  for (const Width width : kMaskWidths) {
    // 16-bit entries are read in pairs if rows have an even length.
    for (const MaskKind& mask : std::initializer_list<MaskKind>{
             {.dtype = kBool, .pattern = kHoles},
             {.dtype = width.dtype, .pattern = kBlocks},
             {.dtype = next_of(std::array{width.dtype, kFloat32, width.dtype}, problems),
              .pattern = kLowest},
             {.dtype = width.dtype, .pattern = kBias}}) {
      problems.push_back(width({.q_len = 150,
                                .kv_len = next_of(std::array{270, 270, 263, 270, 263}, problems),
                                .causal = problems.size() % 7 < 2,
                                .mask = mask}));
    }
  }
  return problems;
}

Problems mask_shapes() {
  Problems problems;
  for (const Dims dims : {"bhqk", "qk", "bqk", "hqk", "bk", "hq", ""}) {
    for (int kind = 0; kind < 3; ++kind) {
      const Width width = next_of(kMainWidths, problems);
      const MaskKind mask{
          .dtype = std::array{kBool, width.dtype, kFloat32}[kind],
          .dims = dims,
          .pattern =
              dims.empty() && kind > 0 ? kBias : next_of(std::array{kScattered, kHoles}, problems),
          .layout = next_of(std::array{kContiguous, kShifted, kExpanded, kTransposed, kShifted},
                            problems)};
      problems.push_back(width({.batch = 2,
                                .heads = 2,
                                .q_len = 70,
                                .kv_len = next_of(std::array{130, 130, 131, 77}, problems),
                                .mask = mask}));
    }
  }
  // TMA loads tiles of these.
  for (const Width width : {Width{kBFloat16, 64}, Width{kFloat16, 128}}) {
    for (const Pattern pattern : {kBias, kBlocks, kLowest}) {
      problems.push_back(width({.batch = 2,
                                .heads = 2,
                                .q_len = 150,
                                .kv_len = 392,
                                .causal = pattern == kBlocks,
                                .mask = {{.dtype = width.dtype,
                                          .dims = pattern == kBias ? "hqk" : "bqk",
                                          .pattern = pattern}},
                                .dropout = pattern == kLowest ? 0.25F : 0}));
    }
  }
  // Pairs of entries that are not aligned, and rows of the lowest float from a padding mask.
  problems.push_back({.q_len = 70,
                      .kv_len = 130,
                      .mask = {{.dtype = kBFloat16, .pattern = kBias, .layout = kShifted}}});
  problems.push_back({.batch = 3,
                      .heads = 4,
                      .kv_heads = 2,
                      .q_len = 90,
                      .kv_len = 90,
                      .causal = true,
                      .mask = {{.dtype = kBFloat16, .dims = "bk", .pattern = kLowest}}});
  return problems;
}

Problems mask_gradients() {
  Problems problems;
  for (const bool deterministic : {false, true}) {
    for (const Dims dims : {"bhqk", "qk", "hqk", "bk", "k", "bhq"}) {
      const Width width = next_of(kMaskWidths, problems);
      const MaskKind mask{
          .dtype = problems.size() % 2 == 0 ? width.dtype : kFloat32,
          .dims = dims,
          .pattern = next_of(std::array{kBias, kBlocks, kBias, kHoles, kLowest}, problems)};
      problems.push_back(width({.batch = 3,
                                .heads = 2,
                                .q_len = 70,
                                .kv_len = 131,
                                .causal = problems.size() % 4 == 1,
                                .mask = mask,
                                .grad_mask = dims,
                                .deterministic = deterministic}));
    }
  }
  // Each backward kernel with each kind of sum: float, double and integer.
  for (const Width width :
       {Width{kFloat16, 64}, Width{kBFloat16, 256}, Width{kFloat16, 512}, Width{kFloat32, 128}}) {
    const MaskKind bias{.dtype = width.dtype, .dims = "k", .pattern = kBias, .layout = kExpanded};
    problems.push_back(
        width({.heads = 2, .q_len = 70, .kv_len = 90, .mask = bias, .grad_mask = "hqk"}));
    problems.push_back(width(
        {.batch = 3, .heads = 2, .q_len = 700, .kv_len = 10, .mask = bias, .grad_mask = "k"}));
    problems.push_back(width({.heads = 3,
                              .q_len = 70,
                              .kv_len = 90,
                              .mask = bias,
                              .grad_mask = "qk",
                              .deterministic = true}));
  }
  return problems;
}

Problems decoding() {
  Problems problems;
  for (const Width width :
       {Width{kBFloat16, 64}, Width{kFloat16, 40}, Width{kBFloat16, 72, 128}, Width{kFloat16, 128},
        Width{kBFloat16, 256}, Width{kFloat16, 192, 128}}) {
    const bool odd = width.dtype == kFloat16;
    // One split; then several, with more packed rows than a tile has.
    problems.push_back(width({.batch = 2, .heads = 4, .kv_heads = 2, .q_len = 1, .kv_len = 200}));
    problems.push_back(width({.heads = 7, .q_len = 10, .kv_len = 577}));
    // A mask that the heads share, and one that they do not.
    const MaskKind shared{.dtype = odd ? kBool : width.dtype, .dims = "bqk", .pattern = kHoles};
    const MaskKind own{.dtype = odd ? width.dtype : kFloat32, .pattern = kLowest};
    problems.push_back(
        width({.batch = 2, .heads = 3, .q_len = 5, .kv_len = odd ? 531 : 130, .mask = shared}));
    problems.push_back(width({.heads = 2, .q_len = 5, .kv_len = odd ? 131 : 530, .mask = own}));
  }
  // In the third batch, the last split sees no key.
  problems.push_back({.batch = 3, .q_len = 1, .kv_len = 300, .mask = {{.dims = "bk"}}});
  problems.push_back({.q_len = 64, .kv_len = 513});
  return problems;
}

// Each has more than two key tiles, whose terms of grad_q have to be put in order.
Problems determinism() {
  Problems problems;
  for (const Width width : kMainWidths) {
    const bool causal = problems.size() % 3 == 1;
    problems.push_back(width({.heads = 3,
                              .q_len = causal ? 270 : 70,
                              .kv_len = 390,
                              .causal = causal,
                              .deterministic = true}));
  }
  // Hidden tiles must not count in the order of the additions to dQ.
  for (const Width width : {Width{kBFloat16, 96}, Width{kFloat16, 160}}) {
    problems.push_back(
        width({.q_len = 150, .kv_len = 520, .mask = {{.pattern = kHoles}}, .deterministic = true}));
  }
  problems.push_back({.q_len = 150, .kv_len = 390, .dropout = 0.25, .deterministic = true});
  return problems;
}

// The backward kernels that zero no sums. Determinism takes a relay at any size.
Problems few_keys() {
  Problems problems;
  for (const Width width : {Width{kBFloat16, 64}, Width{kFloat16, 40, 24}}) {
    const bool causal = width.dtype == kFloat16;
    problems.push_back(width({.batch = 67, .q_len = 70, .kv_len = 197, .causal = causal}));
    problems.push_back(
        width({.heads = 2, .q_len = 150, .kv_len = 100, .sinks = true, .grad_lse = true}));
  }
  for (const Width width :
       {Width{kBFloat16, 24, 64}, Width{kFloat16, 104}, Width{kBFloat16, 40, 128}}) {
    problems.push_back(
        width({.heads = 2, .q_len = 333, .kv_len = 290, .causal = true, .deterministic = true}));
  }
  // This is staggered.
  problems.push_back(Width{kFloat16, 8}({.batch = 360, .q_len = 2, .kv_len = 257}));
  return problems;
}

// A block's heads are one, or more than it has stages.
Problems small_windows() {
  Problems problems;
  for (const Width width : {Width{kBFloat16, 32}, Width{kFloat16, 64, 24}}) {
    const bool odd = width.dtype == kFloat16;
    problems.push_back(width({.batch = 400,
                              .heads = 3,
                              .kv_heads = 3,
                              .q_len = 9,
                              .kv_len = 7,
                              .mask = {{.dtype = width.dtype, .dims = "hqk", .pattern = kBias}},
                              .grad_mask = "hqk"}));
    problems.push_back(width({.batch = 133,
                              .q_len = odd ? 64 : 49,
                              .kv_len = odd ? 37 : 64,
                              .causal = odd,
                              .mask = {{.dtype = kFloat32, .pattern = odd ? kHoles : kLowest}},
                              .grad_mask = "bhqk"}));
  }
  return problems;
}

Problems dropout() {
  Problems problems;
  for (const Width width : kMainWidths) {
    const bool odd = problems.size() % 4 == 2;
    problems.push_back(width({.batch = 2,
                              .heads = 2,
                              .q_len = 70,
                              .kv_len = 131,
                              .dropout = 0.1F,
                              .seed_on_device = odd}));
    problems.push_back(width({.q_len = 150,
                              .kv_len = 140,
                              .causal = !odd,
                              .mask = {{.dtype = width.dtype}},
                              .grad_mask = "qk",
                              .dropout = 0.5,
                              .seed_on_device = !odd}));
  }
  problems.push_back(Width{kFloat16, 72}({.heads = 4, .q_len = 2, .kv_len = 300, .dropout = 0.3F}));
  problems.push_back({.q_len = 20, .kv_len = 33, .dropout = 1});
  return problems;
}

}  // namespace

std::vector<CaseGroup> case_groups() {
  std::vector<CaseGroup> groups{{"TileEdges", tile_edges()},
                                {"ManyHeads", many_heads()},
                                {"EmptySizes", empty_sizes()},
                                {"HeadDims", head_dims()},
                                {"MaskPatterns", mask_patterns()},
                                {"MaskShapes", mask_shapes()},
                                {"MaskGradients", mask_gradients()},
                                {"Decoding", decoding()},
                                {"Determinism", determinism()},
                                {"Dropout", dropout()},
                                {"FewKeys", few_keys()},
                                {"SmallWindows", small_windows()}};
  std::ranges::move(extras_case_groups(), std::back_inserter(groups));
  return groups;
}

}  // namespace tilewave::test
