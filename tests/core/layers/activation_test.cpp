#include <cmath>
#include <cstddef>
#include <numbers>

#include "layers/buffers.h"

namespace tilewave::test {
namespace {

constexpr std::array kActivations = {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh,
                                     Activation::kGeluSigmoid};

// f(x) / x
double curve(Activation activation, double x) {
  if (activation == Activation::kGelu) return std::erfc(-x / std::numbers::sqrt2) / 2;
  if (activation == Activation::kGeluTanh) {
    return (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x)))) / 2;
  }
  return 1 / (1 + std::exp(activation == Activation::kSilu ? -x : -1.702 * x));
}

// f'(x), by a central difference, so that it shares no formula with the kernel.
double derivative(Activation activation, double x) {
  constexpr double kStep = 1e-5;
  const double rise = curve(activation, x + kStep) - curve(activation, x - kStep);
  return curve(activation, x) + (x * rise / (2 * kStep));
}

void check_both_passes(const Form& form, const Array& values, Activation activation, bool is_gated,
                       Random& random) {
  const Sizes& sizes = values.sizes;
  SCOPED_TRACE(testing::Message() << form << ", " << testing::PrintToString(sizes)
                                  << ", activation " << static_cast<int>(activation)
                                  << (is_gated ? ", gated" : ""));
  Buffers buffers;
  const Buffer& x = buffers.input(values, form.in, form.place_input(random));
  const Buffer& up = buffers.input(random_array(sizes, random), form.in, form.place_input(random));
  const Buffer& dy = buffers.input(random_array(sizes, random), form.out, form.place_input(random));
  const Buffer& out = buffers.result(sizes, form.out, form.place(random));
  const Buffer& dx = buffers.result(sizes, form.in, form.place(random));
  const Buffer& du = buffers.result(sizes, form.in, form.place(random));
  const Buffer& again = buffers.result(sizes, form.out, form.place(random));
  const bool repeats = random.coin();
  buffers.run([&] {
    activation_forward({x.view(), view_if(is_gated, up), out.view()}, activation, nullptr);
    activation_backward({x.view(), view_if(is_gated, up), dy.view(), dx.view(),
                         view_if(is_gated, du), view_if(repeats, again)},
                        activation, nullptr);
  });

  Expected want_out, want_dx, want_du;
  for (std::size_t i = 0; i < values.values.size(); ++i) {
    // Far to the left the curve is 0 in every dtype.
    const Bounded f{x[i] * curve(activation, x[i]), x[i] < -100 ? 0 : kFloatError * std::abs(x[i])};
    const Bounded gate = f.rounded_to(form.out);
    const double factor = is_gated ? up[i] : 1;
    const double gated_slack =
        (gate.slack + (kFloatError * std::abs(gate.value))) * std::abs(factor);
    want_out.push_back(is_gated ? Bounded{gate.value * factor, gated_slack} : f);
    // A rounding of the curve near 1 is multiplied by x times the slope of the sigmoid's argument.
    want_dx.push_back({dy[i] * factor * derivative(activation, x[i]),
                       2 * kFloatError * std::abs(dy[i] * factor)});
    want_du.push_back({dy[i] * f.value, std::abs(dy[i]) * f.slack});
  }
  EXPECT_TRUE(out.matches(want_out));
  EXPECT_TRUE(repeats ? again.matches(want_out) : testing::AssertionSuccess());
  EXPECT_TRUE(dx.matches(want_dx));
  EXPECT_TRUE(is_gated ? du.matches(want_du) : testing::AssertionSuccess());
}

using ActivationGpu = LayersGpu;

TEST_F(ActivationGpu, MatchesTheReferenceAtEveryKindOfWidth) {
  Random random(1);
  const std::vector aligned = {8, 136, 1544, 4104}, others = {1, 13, 515};
  for (const Form& form : all_forms()) {
    for (const Activation activation : kActivations) {
      for (const int width : form.is_aligned ? aligned : others) {
        const Sizes sizes =
            width < 1000 ? Sizes{2, 3, 1 + (400 / width), width} : Sizes{1, 3, 1, width};
        check_both_passes(form, random_array(sizes, random, 4), activation, random.coin(), random);
      }
    }
  }
}

TEST_F(ActivationGpu, StaysFiniteWhereExponentialsAndSquaresOverflow) {
  Random random(2);
  const std::array magnitudes = {0.0, 1e-30, 10.0, 52.0, 88.0, 200.0, 1e13, 1e30};
  const Array values = array_of({1, 1, 1, 16}, [&](std::size_t i) {
    return i % 2 == 0 ? magnitudes[i / 2] : -magnitudes[i / 2];
  });
  for (const Activation activation : kActivations) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      check_both_passes({dtype, dtype, true}, values, activation, true, random);
    }
  }
}

TEST_F(ActivationGpu, TakesEmptyViews) {
  Random random(3);
  for (const Sizes& sizes : {Sizes{2, 0, 3, 16}, {2, 2, 3, 0}}) {
    check_both_passes(all_forms()[0], Array(sizes), Activation::kSilu, true, random);
  }
}

}  // namespace
}  // namespace tilewave::test
