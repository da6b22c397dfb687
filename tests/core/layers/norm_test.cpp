#include <cmath>
#include <cstddef>

#include "layers/buffers.h"
#include "support/refusal.h"

namespace tilewave::test {
namespace {

struct Case {
  Form form;
  Sizes sizes;
  NormOptions options;
  bool has_weight = true, trains_weight = true, has_bias = false, has_residual = false;
  double mean = 0.5;
};

// n for one row, with the size of the terms that each n is made from.
struct Normed {
  Normed(const Buffer& x, std::size_t start, std::size_t width, const NormOptions& options) {
    const double share = 1 / static_cast<double>(width);
    double mean = 0, mean_magnitude = 0, variance = 0;
    for (std::size_t i = start; options.subtracts_mean && i < start + width; ++i) {
      mean += x[i] * share;
      mean_magnitude += std::abs(x[i]) * share;
    }
    for (std::size_t i = start; i < start + width; ++i) {
      variance += (x[i] - mean) * (x[i] - mean) * share;
    }
    r = 1 / std::sqrt(variance + options.eps);
    for (std::size_t i = start; i < start + width; ++i) {
      n.push_back((x[i] - mean) * r);
      size.push_back(std::abs(n.back()) + (mean_magnitude * r));
    }
  }

  double r;
  std::vector<double> n, size;
};

void check_both_passes(const Case& test, Random& random) {
  const auto& [form, sizes, options, has_weight, trains_weight, has_bias, has_residual, mean] =
      test;
  SCOPED_TRACE(testing::Message() << form << ", " << testing::PrintToString(sizes)
                                  << (options.subtracts_mean ? ", centred" : ""));
  const Sizes one_row = {1, 1, 1, sizes[3]};
  const std::size_t width = sizes[3], count = sizes[0] * sizes[1] * sizes[2] * width;
  Buffers buffers;
  const auto input = [&](const Array& values, DType dtype) -> const Buffer& {
    return buffers.input(values, dtype, test.form.place_input(random));
  };
  const auto result = [&](const Sizes& of, DType dtype) -> const Buffer& {
    return buffers.result(of, dtype, test.form.place(random));
  };
  const auto any_dtype = [&] { return kDtypes[random.between(0, 2)]; };
  const Buffer& x = input(random_array(sizes, random, 2, mean), form.in);
  const Buffer& weight = input(random_array(one_row, random), any_dtype());
  const Buffer& bias = input(random_array(one_row, random), any_dtype());
  const Buffer& residual = input(random_array(sizes, random), form.in);
  const Buffer& dy = input(random_array(sizes, random), form.out);
  const Buffer &out = result(sizes, form.out), &sum = result(sizes, form.in);
  const Buffer& dx = result(sizes, form.in);
  const Buffer &dw = result(one_row, any_dtype()), &db = result(one_row, any_dtype());
  const Buffer &normed = has_residual ? sum : x, &grad_sum = residual;

  const bool has_sum = has_residual || random.coin();
  const NormForward forward{.x = x.view(),
                            .out = out.view(),
                            .weight = view_if(has_weight, weight),
                            .bias = view_if(has_bias, bias),
                            .residual = view_if(has_residual, residual),
                            .sum = view_if(has_sum, sum)};
  const NormBackward backward{.x = normed.view(),
                              .weight = forward.weight,
                              .grad_out = dy.view(),
                              .grad_x = dx.view(),
                              .grad_weight = view_if(trains_weight, dw),
                              .grad_bias = view_if(has_bias, db),
                              .grad_sum = view_if(has_residual, grad_sum)};
  const Workspace workspace = buffers.workspace(norm_backward_workspace_bytes(backward, options));
  buffers.run([&] {
    norm_forward(forward, test.options, nullptr);
    norm_backward(backward, test.options, workspace, nullptr);
  });

  Expected want_sum, want_out, want_dx, want_dw(width), want_db(width);
  const auto gain = [&](std::size_t j) {
    return test.has_weight ? weight[j] + test.options.weight_offset : 1;
  };
  for (std::size_t start = 0; start < count; start += width) {
    const auto [r, n, size] = Normed(normed, start, width, options);
    double mean_g = 0, mean_gn = 0, mean_size = 0;
    for (std::size_t j = 0; j < width; ++j) {
      const double share_of_g = dy[start + j] * gain(j) / static_cast<double>(width);
      mean_g += options.subtracts_mean ? share_of_g : 0;
      mean_gn += share_of_g * n[j];
      mean_size += std::abs(share_of_g) * (1 + size[j]);
    }
    for (std::size_t j = 0, i = start; j < width; ++j, ++i) {
      want_sum.push_back(Bounded{x[i] + (has_residual ? residual[i] : 0)}.rounded_to(form.in));
      Bounded own{n[j], kFloatError * size[j]};
      if (options.rounds_normed) own = own.rounded_to(form.in);
      const double shift = has_bias ? bias[j] : 0, scaled = own.value * gain(j);
      want_out.push_back(
          {scaled + shift,
           (own.slack * std::abs(gain(j))) + (kFloatError * (std::abs(scaled) + std::abs(shift)))});

      const double g = dy[i] * gain(j), more = has_residual ? grad_sum[i] : 0;
      const double terms = (r * (std::abs(g) + ((1 + size[j]) * mean_size))) + std::abs(more);
      want_dx.push_back({(r * (g - mean_g - (n[j] * mean_gn))) + more, kFloatError * terms});
      want_dw[j].value += dy[i] * n[j];
      want_dw[j].slack += kFloatError * std::abs(dy[i]) * size[j];
      want_db[j].value += dy[i];
      want_db[j].slack += kFloatError * std::abs(dy[i]);
    }
  }
  EXPECT_TRUE(out.matches(want_out));
  EXPECT_TRUE(dx.matches(want_dx));
  EXPECT_TRUE(has_sum ? sum.matches(want_sum) : testing::AssertionSuccess());
  EXPECT_TRUE(trains_weight ? dw.matches(want_dw) : testing::AssertionSuccess());
  EXPECT_TRUE(has_bias ? db.matches(want_db) : testing::AssertionSuccess());
}

Case random_case(const Form& form, const Sizes& sizes, bool centers, Random& random) {
  return {.form = form,
          .sizes = sizes,
          .options = {.eps = random.one_of({1e-6F, 0.3F}),
                      .subtracts_mean = centers,
                      .weight_offset = random.one_of({0.0F, 1.0F}),
                      .rounds_normed = random.coin()},
          .has_weight = random.between(0, 4) > 0,
          .trains_weight = random.between(0, 4) > 0,
          .has_bias = centers && random.between(0, 3) > 0,
          .has_residual = random.coin()};
}

using NormGpu = LayersGpu;

// From one lane to a row, through parts of a warp and an odd number of warps, to several tiles.
TEST_F(NormGpu, MatchesTheReferenceAtEveryKindOfWidth) {
  Random random(1);
  const std::vector aligned = {8, 40, 128, 768, 1032, 2056, 4096, 8200, 16392};
  const std::vector others = {1, 7, 100, 300, 2051};
  for (const Form& form : all_forms()) {
    for (const int width : form.is_aligned ? aligned : others) {
      const Sizes sizes =
          width < 1000 ? Sizes{2, 3, 1 + (700 / width), width} : Sizes{1, 3, 1, width};
      for (const bool centers : {false, true}) {
        check_both_passes(random_case(form, sizes, centers, random), random);
      }
    }
  }
}

TEST_F(NormGpu, BlocksTakeSeveralTurnsOverManyRows) {
  Random random(2);
  int turn = 0;
  for (const Sizes& sizes : {Sizes{3, 101, 233, 8}, {1, 5, 223, 1032}, {1, 1, 139, 8200}}) {
    for (const bool centers : {false, true}) {
      const DType dtype = kDtypes[turn++ % 3];
      check_both_passes({.form = {dtype, dtype, true},
                         .sizes = sizes,
                         .options = {.subtracts_mean = centers},
                         .has_bias = centers},
                        random);
    }
  }
}

// mean(x^2) - mean(x)^2 would keep no digit of this variance.
TEST_F(NormGpu, AMeanFarFromZeroLeavesTheVariance) {
  Random random(3);
  check_both_passes({.form = {DType::kFloat32, DType::kFloat32, true},
                     .sizes = {1, 1, 5, 768},
                     .options = {.subtracts_mean = true},
                     .mean = 1e4},
                    random);
}

TEST_F(NormGpu, NoRowsGiveParametersGradientsOfZero) {
  Random random(4);
  for (const Sizes& sizes : {Sizes{2, 0, 3, 64}, {2, 1, 3, 0}}) {
    check_both_passes({.form = {DType::kBFloat16, DType::kBFloat16, true},
                       .sizes = sizes,
                       .options = {.subtracts_mean = true},
                       .has_bias = true},
                      random);
  }
}

TEST_F(NormGpu, RefusesAWorkspaceThatIsTooSmall) {
  Buffers buffers;
  const TensorView rows = buffers.result({1, 1, 4, 64}, DType::kFloat32).view();
  NormBackward call{.x = rows, .grad_out = rows, .grad_x = rows};
  EXPECT_EQ(norm_backward_workspace_bytes(call, {}), 0);
  call.grad_weight = buffers.result({1, 1, 1, 64}, DType::kFloat32).view();
  const Workspace workspace = buffers.workspace(norm_backward_workspace_bytes(call, {}) - 4);
  EXPECT_TRUE(is_refused([&] { norm_backward(call, {}, workspace, nullptr); }, {"workspace"}));
}

}  // namespace
}  // namespace tilewave::test
