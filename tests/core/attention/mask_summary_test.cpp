// The summary of a boolean mask that a caller keeps.
#include <gtest/gtest.h>

#include <cstdint>
#include <stdexcept>

#include "attention/device_call.h"
#include "attention/inputs.h"
#include "tilewave/attention.h"
#include "tilewave/device.h"

namespace tilewave::test {
namespace {

AttentionForward call_with(const MaskSummary& summary) {
  AttentionForward call{.q = {.sizes = {2, 4, 130, 64}}, .k = {.sizes = {2, 4, 65, 64}}};
  call.v = call.k;
  call.options.mask_summary = summary;
  return call;
}

TEST(MaskSummary, TakesNoWorkspace) {
  AttentionForward plain = call_with({});
  plain.options.mask_summary.reset();
  for (const Sizes& blocks : {Sizes{2, 4, 3, 2}, Sizes{1, 4, 1, 2}, Sizes{2, 1, 3, 1}}) {
    EXPECT_EQ(workspace_bytes(call_with({.blocks = blocks})), workspace_bytes(plain));
  }
}

TEST(MaskSummary, MustFitTheCallAndStandAlone) {
  EXPECT_THROW(workspace_bytes(call_with({.blocks = {2, 4, 2, 2}})), std::invalid_argument);
  AttentionForward both = call_with({.blocks = {1, 1, 1, 1}});
  both.options.mask = {.dtype = DType::kBool, .sizes = {1, 1, 1, 1}};
  EXPECT_THROW(workspace_bytes(both), std::invalid_argument);
}

TEST(MaskSummary, IsOnlyOfABooleanMaskOfItsOwnSizes) {
  std::uint32_t word = 0;
  const TensorView mask{.data = &word, .dtype = DType::kBool, .sizes = {1, 1, 65, 3}};
  TensorView additive = mask;
  additive.dtype = DType::kFloat32;
  EXPECT_THROW(summarise_mask(additive, {&word, {1, 1, 2, 1}}, nullptr), std::invalid_argument);
  EXPECT_THROW(summarise_mask(mask, {&word, {1, 1, 1, 1}}, nullptr), std::invalid_argument);
  EXPECT_THROW(expand_mask({nullptr, {1, 1, 2, 1}}, mask, nullptr), std::invalid_argument);
}

TEST(MaskSummaryGpu, ExpandsToTheMask) {
  if (!is_supported_device(0)) GTEST_SKIP() << "needs a Hopper GPU";
  for (const Dims dims : {"bhqk", "qk", "bk", "hq"}) {
    const Problem problem{
        .batch = 2, .heads = 3, .q_len = 150, .kv_len = 333, .mask = MaskKind{.dims = dims}};
    Array kept = random_inputs(problem, 1).mask;
    for (double& value : kept.values) value = value == 0 ? 1 : 0;
    const DeviceArray mask(kept, DType::kBool);
    const DeviceArray expanded(kept.sizes, DType::kBool);
    const Sizes blocks = MaskSummary::blocks_of(kept.sizes);
    const DeviceMemory words(sizeof(std::uint32_t) * MaskSummary::kWordsPerBlock * blocks[0] *
                             blocks[1] * blocks[2] * blocks[3]);
    const MaskSummary summary{static_cast<std::uint32_t*>(words.data()), blocks};
    summarise_mask(mask.view(), summary, nullptr);
    expand_mask(summary, expanded.view(), nullptr);
    EXPECT_EQ(expanded.download().values, kept.values) << dims;
  }
}

}  // namespace
}  // namespace tilewave::test
