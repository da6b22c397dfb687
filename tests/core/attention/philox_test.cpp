// The random bits of dropout, and the decisions made from them.
#include "attention/common/philox.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "support/random.h"

namespace tilewave::attention {
namespace {

using Words = std::array<std::uint32_t, 4>;

constexpr std::uint32_t kLowFlag = 0x8000;
constexpr std::uint32_t kHighFlag = 0x8000'0000;
constexpr int kValues = 1 << 15;

Words philox_of(const FourWords& counter, std::uint32_t low_key, std::uint32_t high_key) {
  return std::to_array(philox(counter, (std::uint64_t{high_key} << 32) | low_key).words);
}

// The lines for "philox4x32 7" in the known-answer vectors that come with Random123.
TEST(Philox, GivesThePublishedAnswers) {
  EXPECT_EQ(philox_of({{0, 0, 0, 0}}, 0, 0),
            (Words{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48}));
  EXPECT_EQ(philox_of({{~0U, ~0U, ~0U, ~0U}}, ~0U, ~0U),
            (Words{0x5207ddc2, 0x45165e59, 0x4d8ee751, 0x8c52f662}));
  EXPECT_EQ(philox_of({{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}}, 0xa4093822, 0x299f31d0),
            (Words{0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a}));
}

std::vector<float> probabilities() {
  std::vector<float> values{0,    1e-30F, 0x1p-17F,     0x1p-16F,     0x1p-15F,
                            0.1F, 0.5F,   1 - 0x1p-15F, 1 - 0x1p-24F, 1};
  test::Random random(9);
  while (values.size() < 60) values.push_back(static_cast<float>(random.between(1, 999999)) / 1e6F);
  return values;
}

int kept_values(float probability, int shift) {
  int kept = 0;
  for (std::uint32_t value = 0; value < kValues; ++value) {
    kept +=
        (keep_flags(value << shift, keep_addend(probability)) & (kLowFlag << shift)) != 0 ? 1 : 0;
  }
  return kept;
}

TEST(KeepFlags, EachHalfDropsTheNearestShareThat15BitsAllow) {
  for (const float probability : probabilities()) {
    const auto dropped = std::lround(double{probability} * kValues);
    EXPECT_EQ(kept_values(probability, 0), kValues - dropped) << probability;
    EXPECT_EQ(kept_values(probability, 16), kValues - dropped) << probability;
  }
}

TEST(KeepFlags, ZeroKeepsAllAndOneKeepsNone) {
  for (std::uint32_t half = 0; half <= 0xFFFF; ++half) {
    ASSERT_EQ(keep_flags(half * 0x10001, keep_addend(0)), kLowFlag | kHighFlag) << half;
    ASSERT_EQ(keep_flags(half * 0x10001, keep_addend(1)), 0U) << half;
  }
}

TEST(KeepFlags, EachFlagDependsOnItsOwn15BitsAlone) {
  for (const float probability : probabilities()) {
    const std::uint32_t addend = keep_addend(probability);
    for (std::uint32_t value = 0; value < kValues; ++value) {
      // With all other bits set, any carry that could happen does.
      const std::uint32_t low = keep_flags(value | ~0x7FFFU, addend);
      const std::uint32_t high = keep_flags((value << 16) | ~0x7FFF'0000U, addend);
      ASSERT_EQ(low & kLowFlag, keep_flags(value, addend) & kLowFlag) << probability;
      ASSERT_EQ(high & kHighFlag, keep_flags(value << 16, addend) & kHighFlag) << probability;
      ASSERT_EQ((low | high) & ~(kLowFlag | kHighFlag), 0U) << probability;
    }
  }
}

TEST(KeptScale, RestoresTheMeanAndStaysFinite) {
  for (const float probability : probabilities()) {
    EXPECT_FLOAT_EQ(kept_scale(probability) * (1 - probability), probability < 1 ? 1 : 0);
  }
}

}  // namespace
}  // namespace tilewave::attention
