// AdamW's checks and its split of the work. The kernel's results are tested against PyTorch's.
#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <random>
#include <span>
#include <vector>

#include "layers/adamw_plan.h"
#include "support/refusal.h"
#include "tilewave/optimizer.h"

namespace tilewave::optimizer {
namespace {

using test::is_refused;

// Never read.
void* address(std::uintptr_t value) {
  return reinterpret_cast<void*>(value);  // NOLINT(performance-no-int-to-ptr)
}

// Each array starts where the one before it ends.
std::vector<AdamWTensor> tensors_of(const std::vector<std::int64_t>& sizes) {
  static const float step = 1;
  std::uintptr_t end = 2;
  std::vector<AdamWTensor> tensors;
  for (const std::int64_t size : sizes) {
    const auto next = [&] { return address((end += 2 * size) - (2 * size)); };
    tensors.push_back({next(), next(), next(), next(), &step, size});
  }
  return tensors;
}

auto call(const std::vector<AdamWTensor>& tensors, const AdamWOptions& options = {},
          DType dtype = DType::kBFloat16) {
  return [=] { adamw(tensors, dtype, options, nullptr); };
}

// Walks all blocks of all launches, which must cover the tensors in order. Returns the launches.
int launches_that_cover(const std::vector<std::int64_t>& sizes) {
  const std::vector<AdamWTensor> tensors = tensors_of(sizes);
  auto expected = tensors.begin();
  const auto skip_empty = [&] {
    while (expected != tensors.end() && expected->size == 0) ++expected;
  };
  std::int64_t done = 0;
  int launches = 0;
  TensorGroup group;
  for (std::span<const AdamWTensor> rest = tensors; !rest.empty();) {
    rest = fill(group, rest);
    launches += group.blocks > 0 ? 1 : 0;
    for (int block = 0; block < group.blocks; ++block) {
      skip_empty();
      const Chunk chunk = group.chunk(block);
      if (expected == tensors.end() || group.tensors[chunk.tensor].param != expected->param ||
          chunk.begin != done || chunk.count < 1 || chunk.count > kBlockElements) {
        ADD_FAILURE() << "block " << block << " of launch " << launches << " is out of place";
        return launches;
      }
      done += chunk.count;
      if (done == expected->size) {
        ++expected;
        done = 0;
      }
    }
  }
  skip_empty();
  EXPECT_TRUE(expected == tensors.end());
  return launches;
}

TEST(AdamWSplit, EveryElementIsInOneChunk) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  for (const int count : {1, 2, 3, 255, 256, 257, 512, 900}) {
    std::vector<std::int64_t> sizes(count);
    std::uniform_int_distribution few(0, 3);
    for (std::int64_t& size : sizes) size = 1 + (few(random) * kBlockElements) + few(random);
    sizes.back() = kBlockElements;
    EXPECT_EQ(launches_that_cover(sizes), ceil_div(count, TensorGroup::kCapacity));
  }
}

TEST(AdamWSplit, EmptyTensorsTakeNoRoom) {
  EXPECT_EQ(launches_that_cover({0, 0}), 0);
  std::vector<std::int64_t> sizes{0};
  for (int i = 0; i < TensorGroup::kCapacity; ++i) sizes.insert(sizes.end(), {5, 0});
  EXPECT_EQ(launches_that_cover(sizes), 1);
}

TEST(AdamWSplit, OffsetsPass32Bits) {
  EXPECT_EQ(launches_that_cover({128, (std::int64_t{1} << 32) + 4097, 128}), 1);
}

TEST(AdamWSplit, ALaunchEndsBeforeItsGridOverflows) {
  const std::int64_t size = std::int64_t{kBlockElements} << 30;
  const std::vector<AdamWTensor> tensors = tensors_of({size, size});
  TensorGroup group;
  EXPECT_EQ(fill(group, tensors).size(), 1);
  EXPECT_EQ(group.blocks, 1 << 30);
}

TEST(AdamWChecks, AdjacentAndEmptyArraysPass) {
  std::vector<AdamWTensor> tensors = tensors_of({1, 7, 0, 4096});
  tensors.emplace_back();
  EXPECT_NO_THROW(check(tensors, DType::kFloat16, {.beta1 = 0, .beta2 = 0, .eps = 0}));
}

TEST(AdamWChecks, OptionsOutOfRangeAreRefused) {
  const std::vector<AdamWTensor> tensors = tensors_of({8});
  const double nan = std::numeric_limits<double>::quiet_NaN();
  EXPECT_TRUE(is_refused(call(tensors, {}, DType::kBool), {"adamw", "are bool"}));
  EXPECT_TRUE(is_refused(call(tensors, {.beta1 = 1}), {"betas", "1 and 0.999"}));
  EXPECT_TRUE(is_refused(call(tensors, {.beta2 = -0.5}), {"betas", "0.9 and -0.5"}));
  for (const double eps : {-1e-8, 1e-40, 1e31, nan}) {
    EXPECT_TRUE(is_refused(call(tensors, {.eps = eps}), {"eps must be"}));
  }
  EXPECT_TRUE(is_refused(call(tensors, {.found_inf = static_cast<float*>(address(6))}),
                         {"found_inf", "4 bytes"}));
}

TEST(AdamWChecks, BadTensorsAreNamed) {
  const auto with = [](auto change) {
    std::vector<AdamWTensor> tensors = tensors_of({8, 8});
    change(tensors[1]);
    return call(tensors);
  };
  EXPECT_TRUE(is_refused(with([](auto& t) { t.size = -1; }), {"size of tensor 1", "is -1"}));
  EXPECT_TRUE(is_refused(with([](auto& t) { t.size <<= 50; }), {"size of tensor 1"}));
  EXPECT_TRUE(is_refused(with([](auto& t) { t.step = nullptr; }), {"step of tensor 1"}));
  EXPECT_TRUE(is_refused(with([](auto& t) { t.grad = nullptr; }), {"grad of tensor 1"}));
  EXPECT_TRUE(is_refused(with([](auto& t) { t.exp_avg = address(1001); }),
                         {"exp_avg of tensor 1", "2 bytes", "0x3e9"}));
  EXPECT_TRUE(is_refused(with([](auto& t) { t.param = address(64); }),
                         {"exp_avg_sq of tensor 0 overlaps param of tensor 1"}));
  EXPECT_TRUE(is_refused(with([](auto& t) { t.grad = t.param; }), {"overlaps"}));
}

}  // namespace
}  // namespace tilewave::optimizer
