#include <algorithm>
#include <cmath>
#include <cstdint>

#include "layers/buffers.h"

namespace tilewave::test {
namespace {

constexpr std::array kReductions = {Reduction::kNone, Reduction::kSum, Reduction::kMean};

using Labels = std::vector<std::int64_t>;

struct Case {
  Array logits;
  Labels labels;
  DType dtype;
  CrossEntropyOptions options;
  Placement of_logits, of_gradient;
};

void check_both_passes(const Case& test, Random& random) {
  const Labels& labels = test.labels;
  const CrossEntropyOptions& options = test.options;
  const std::int64_t rows = test.logits.sizes[2], width = test.logits.sizes[3];
  SCOPED_TRACE(testing::Message() << rows << " x " << width << ", dtype "
                                  << static_cast<int>(test.dtype) << ", reduction "
                                  << static_cast<int>(options.reduction) << ", cap "
                                  << options.softcap);
  const bool is_reduced = options.reduction != Reduction::kNone;
  const Sizes of_loss = {1, 1, 1, is_reduced ? 1 : rows};
  Buffers buffers;
  const Buffer& logits = buffers.input(test.logits, test.dtype, test.of_logits);
  const Buffer& grad_loss = buffers.input(random_array(of_loss, random, 1, 3), DType::kFloat32);
  const Buffer& loss = buffers.result(of_loss, DType::kFloat32, {.shift = 1, .gap = 1});
  const Buffer& saved =
      buffers.result({1, 1, 1, cross_entropy_saved_floats(rows)}, DType::kFloat32, {.gap = 1});
  const Buffer& gradient = buffers.result(test.logits.sizes, test.dtype, test.of_gradient);
  const DeviceMemory device_labels(sizeof(std::int64_t) * rows);
  if (rows > 0) {
    check(cudaMemcpy(device_labels.data(), labels.data(), device_labels.bytes(),
                     cudaMemcpyHostToDevice));
  }
  // Half of the calls copy the logits to where the gradient then takes their place.
  const bool copies = random.coin();
  const CrossEntropy call{logits.view(), static_cast<std::int64_t*>(device_labels.data()),
                          saved.floats(), view_if(copies, gradient)};
  const CrossEntropy later{copies ? call.copy : call.logits, call.labels, call.saved};
  buffers.run([&] {
    cross_entropy_forward(call, loss.floats(), options, nullptr);
    cross_entropy_backward(later, grad_loss.floats(), gradient.view(), options, nullptr);
  });

  const auto counted = static_cast<double>(rows - std::ranges::count(labels, options.ignore_index));
  const double divisor = options.reduction == Reduction::kMean ? counted : 1, cap = options.softcap;
  Expected want_loss(of_loss[3]), want_gradient(rows * width);
  for (std::int64_t row = 0; row < rows; ++row) {
    if (labels[row] == options.ignore_index) continue;
    std::vector<double> z(width);
    for (std::int64_t j = 0; j < width; ++j) {
      z[j] =
          cap == 0 ? logits[(row * width) + j] : cap * std::tanh(logits[(row * width) + j] / cap);
    }
    const double maximum = std::ranges::max(z);
    double sum = 0;
    for (const double each : z) sum += std::exp(each - maximum);
    // The error of an exponent x is a few roundings of x, and of the cap. It does not grow with z.
    const auto error = [&](double x) {
      return kFloatError * (1 + ((std::abs(x) + (2 * cap)) / 4));
    };
    const std::int64_t own = is_reduced ? 0 : row;
    const double row_loss = maximum - z[labels[row]] + std::log(sum);
    want_loss[own].value += row_loss / divisor;
    want_loss[own].slack += error(row_loss) / divisor;
    const double scale = grad_loss[own] / divisor;
    for (std::int64_t j = 0; j < width; ++j) {
      const double p = std::exp(z[j] - maximum) / sum, rise = p - (j == labels[row] ? 1 : 0);
      const double slope = cap == 0 ? 1 : 1 - (z[j] / cap * z[j] / cap);
      const double slack = (p == 0 ? 0 : p * error(std::log(p))) + (kFloatError * std::abs(rise));
      // An exponential under 2^-126 is flushed.
      want_gradient[(row * width) + j] = {scale * slope * rise, scale * (slack + 0x1p-126)};
    }
  }
  EXPECT_TRUE(divisor == 0 ? testing::AssertionResult(std::isnan(loss[0]))
                           : loss.matches(want_loss));
  EXPECT_TRUE(gradient.matches(want_gradient));
}

// Its labels are in the first and last columns, in between, and ignored.
Case random_case(int rows, int width, DType dtype, Reduction reduction, Random& random) {
  const int ignored = random.one_of({-100, -1, width / 2});
  Labels labels(rows);
  for (std::int64_t& label : labels) {
    label = random.one_of(
        {0, width - 1, random.between(0, width - 1), random.between(0, width - 1), ignored});
  }
  return {.logits = random_array({1, 1, rows, width}, random, 4),
          .labels = labels,
          .dtype = dtype,
          .options = {.reduction = reduction, .ignore_index = ignored}};
}

using CrossEntropyGpu = LayersGpu;

TEST_F(CrossEntropyGpu, MatchesTheReferenceAtEveryKindOfWidth) {
  Random random(1);
  for (const DType dtype : kDtypes) {
    for (const int width : {1, 2, 8, 15, 30, 33, 1000, 8192, 8211, 20001}) {
      for (const Reduction reduction : kReductions) {
        for (const float softcap : {0.0F, 5.0F}) {
          Case test = random_case(width < 8000 ? 9 : 3, width, dtype, reduction, random);
          test.options.softcap = softcap;
          test.of_logits = Form{dtype, dtype, random.coin()}.place_input(random);
          test.of_gradient = Form{dtype, dtype, random.coin()}.place(random);
          check_both_passes(test, random);
        }
      }
    }
  }
}

// Each row of the logits starts one element later in its 16 bytes, and the gradient's rows alike.
TEST_F(CrossEntropyGpu, TakesEveryAlignmentOfLogitsAndGradient) {
  Random random(2);
  for (const DType dtype : kDtypes) {
    for (int shift = 0; shift < 8; ++shift) {
      for (const int width : {17, 25, 41, 81}) {
        Case test = random_case(24, width, dtype, Reduction::kNone, random);
        test.of_gradient = {.shift = shift, .gap = 7};
        check_both_passes(test, random);
      }
    }
  }
}

TEST_F(CrossEntropyGpu, LogitsOfMinusInfinityCountForNothing) {
  Random random(3);
  for (const DType dtype : kDtypes) {
    for (const float softcap : {0.0F, 30.0F}) {
      Case test = random_case(4, 9001, dtype, Reduction::kMean, random);
      test.options = {.softcap = softcap};
      test.labels = {9000, 8995, -100, 8990};
      for (int row = 0; row < 4; ++row) {
        std::ranges::fill(test.logits.row(0, 0, row).first(row == 2 ? 9001 : 8990), -INFINITY);
      }
      check_both_passes(test, random);
    }
  }
}

// 1 - p is about 2^-11 here, which is under the spacing of bfloat16 at 1, and of floats at 30,000.
TEST_F(CrossEntropyGpu, AConfidentTokenKeepsItsGradient) {
  Random random(4);
  for (const DType dtype : kDtypes) {
    const double base = dtype == DType::kFloat32 ? 30000 : 100;
    const Array logits =
        array_of({1, 1, 1, 80}, [&](std::size_t j) { return j == 37 ? base + 12 : base; });
    check_both_passes({.logits = logits, .labels = {37}, .dtype = dtype}, random);
  }
}

// Most gradients are subnormal in float16, so they survive only one rounding, at the end.
TEST_F(CrossEntropyGpu, Float16KeepsTheGradientsOfManyTokens) {
  Random random(5);
  check_both_passes(random_case(5000, 24, DType::kFloat16, Reduction::kMean, random), random);
}

TEST_F(CrossEntropyGpu, WithNoLabelToCountOnlyTheMeanIsNan) {
  Random random(6);
  for (const Reduction reduction : kReductions) {
    for (const int rows : {0, 5}) {
      Case test = random_case(rows, 43, DType::kBFloat16, reduction, random);
      std::ranges::fill(test.labels, test.options.ignore_index);
      std::ranges::fill(test.logits.values, NAN);
      check_both_passes(test, random);
    }
  }
}

}  // namespace
}  // namespace tilewave::test
