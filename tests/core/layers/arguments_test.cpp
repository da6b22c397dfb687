// Bad input is refused before any call of CUDA, so these need no device.
#include "layers/arguments.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

#include "support/array.h"
#include "support/refusal.h"

namespace tilewave::test {
namespace {

alignas(16) float memory[4];

TensorView dense(const Sizes& sizes, DType dtype = DType::kBFloat16) {
  return {memory, dtype, sizes, {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1}};
}

const TensorView rows = dense({2, 3, 5, 16}), row = dense({1, 1, 1, 16});
const TensorView floats = dense(rows.sizes, DType::kFloat32);

using Words = std::initializer_list<std::string_view>;

TEST(LayerArguments, ViewsMustHaveRowsThatAKernelCanAddress) {
  const auto refuses = [](const auto& spoil, Words words) {
    NormForward call{.x = rows, .out = rows};
    spoil(call);
    return is_refused([&] { norm_forward(call, {}, nullptr); }, words);
  };
  using Call = NormForward;
  EXPECT_TRUE(refuses([](Call& c) { c.out.sizes[2] = 4; },
                      {"norm: out", "[2, 3, 4, 16]", "[2, 3, 5, 16]"}));
  EXPECT_TRUE(refuses([](Call& c) { c.x.dtype = DType::kBool; }, {"x is bool"}));
  EXPECT_TRUE(refuses([](Call& c) { c.x.sizes[0] = -1; }, {"x has sizes [-1"}));
  EXPECT_TRUE(refuses([](Call& c) { c.x.sizes[3] = kMaxLayerWidth + 1; }, {"2^23"}));
  EXPECT_TRUE(refuses([](Call& c) { c.x.sizes[0] = c.x.sizes[1] = INT64_C(1) << 32; }, {"2^30"}));
  EXPECT_TRUE(refuses([](Call& c) { c.out.data = nullptr; }, {"out must have an address"}));
  EXPECT_TRUE(refuses([](Call& c) { c.x.data = reinterpret_cast<char*>(memory) + 1; },
                      {"x must have an address"}));
  EXPECT_TRUE(refuses([](Call& c) { c.x.strides[3] = 2; }, {"last stride of 2"}));
  EXPECT_TRUE(refuses([](Call& c) { c.out.strides[1] = 0; }, {"out", "overlap"}));
  EXPECT_TRUE(refuses([](Call& c) { c.out.strides[2] = -15; }, {"out", "overlap"}));

  TensorView overlapping = rows;
  overlapping.strides = {0, 1, -3, 1};
  EXPECT_NO_THROW(layers::check(Call{.x = overlapping, .out = floats}, {}));
}

TEST(LayerArguments, Norm) {
  const auto forward = [](const NormForward& call, const NormOptions& options, Words words) {
    return is_refused([&] { norm_forward(call, options, nullptr); }, words);
  };
  EXPECT_TRUE(forward({rows, rows, rows}, {}, {"weight", "[1, 1, 1, 16]"}));
  EXPECT_TRUE(forward({rows, rows, row, row}, {}, {"bias needs subtracts_mean"}));
  EXPECT_TRUE(forward({.x = rows, .out = rows, .residual = rows}, {}, {"needs a sum"}));
  EXPECT_TRUE(forward({rows, rows, {}, {}, rows, floats}, {}, {"sum is float32", "bfloat16"}));
  EXPECT_TRUE(forward({rows, rows}, {.eps = -1}, {"eps is -1"}));
  EXPECT_TRUE(forward({rows, rows}, {.eps = NAN}, {"eps"}));
  EXPECT_TRUE(forward({rows, rows}, {.weight_offset = INFINITY}, {"weight_offset"}));

  const auto backward = [](const NormBackward& call, Words words) {
    EXPECT_TRUE(is_refused([&] { norm_backward_workspace_bytes(call, {}); }, words));
    return is_refused([&] { norm_backward(call, {}, {}, nullptr); }, words);
  };
  EXPECT_TRUE(backward({rows, row, row, rows}, {"grad_out has sizes"}));
  EXPECT_TRUE(backward({rows, row, floats, floats}, {"grad_x is float32"}));
  EXPECT_TRUE(backward({rows, row, rows, rows, rows}, {"grad_weight has sizes"}));
  EXPECT_TRUE(backward({rows, row, rows, rows, row, row}, {"bias needs subtracts_mean"}));
  EXPECT_TRUE(backward({rows, row, rows, rows, row, {}, floats}, {"grad_sum is float32"}));
}

TEST(LayerArguments, Rotary) {
  const auto refuses = [](const Sizes& cos, const Sizes& sin, int rotary_dim, Words words) {
    const Rotary call{rows, dense(cos), dense(sin), rows};
    EXPECT_TRUE(is_refused([&] { rotary_backward(call, {rotary_dim}, nullptr); }, words));
    return is_refused([&] { rotary_forward(call, {rotary_dim}, nullptr); }, words);
  };
  const Sizes table = {2, 1, 5, 16};
  for (const int rotary_dim : {0, 7, 18}) {
    EXPECT_TRUE(refuses(table, table, rotary_dim, {"rotary: rotary_dim is", "16"}));
  }
  for (const Sizes& bad : {Sizes{3, 1, 5, 16}, {2, 3, 5, 16}, {2, 1, 4, 16}, {2, 1, 5, 4}}) {
    EXPECT_TRUE(refuses(bad, bad, 16, {"cos has sizes", "[2, 1, 5, 16]"}));
  }
  EXPECT_TRUE(refuses(table, {2, 1, 5, 8}, 16, {"sin has sizes"}));
}

TEST(LayerArguments, Activation) {
  const auto forward = [](const ActivationForward& call, int activation, Words words) {
    return is_refused(
        [&] { activation_forward(call, static_cast<Activation>(activation), nullptr); }, words);
  };
  EXPECT_TRUE(forward({rows, {}, rows}, 4, {"4 is no Activation"}));
  EXPECT_TRUE(forward({rows, row, rows}, 0, {"activation: up has sizes"}));
  EXPECT_TRUE(forward({rows, floats, floats}, 0, {"up is float32"}));

  const auto backward = [](const ActivationBackward& call, Words words) {
    return is_refused([&] { activation_backward(call, Activation::kSilu, nullptr); }, words);
  };
  EXPECT_TRUE(backward({rows, rows, rows, rows}, {"up and grad_up"}));
  EXPECT_TRUE(backward({rows, {}, rows, rows, rows}, {"up and grad_up"}));
  EXPECT_TRUE(backward({rows, {}, floats, floats}, {"grad_x is float32"}));
}

TEST(LayerArguments, CrossEntropy) {
  const std::int64_t label = 0;
  const auto forward = [](const CrossEntropy& call, const CrossEntropyOptions& options,
                          Words words) {
    return is_refused([&] { cross_entropy_forward(call, memory, options, nullptr); }, words);
  };
  const CrossEntropy good{row, &label, memory};
  EXPECT_TRUE(forward({rows, &label, memory}, {}, {"[1, 1, rows, vocabulary]"}));
  EXPECT_TRUE(forward({dense({1, 1, 1, 0}), &label, memory}, {}, {"with a vocabulary"}));
  EXPECT_TRUE(forward({row, nullptr, memory}, {}, {"must not be null"}));
  EXPECT_TRUE(forward({row, &label, nullptr}, {}, {"must not be null"}));
  EXPECT_TRUE(forward(good, {.reduction = static_cast<Reduction>(3)}, {"3 is no Reduction"}));
  for (const float softcap : {-1.0F, 1e-40F, INFINITY, NAN}) {
    EXPECT_TRUE(forward(good, {.softcap = softcap}, {"softcap is"}));
  }

  const auto backward = [&](const float* grad_loss, const TensorView& gradient, Words words) {
    return is_refused([&] { cross_entropy_backward(good, grad_loss, gradient, {}, nullptr); },
                      words);
  };
  EXPECT_TRUE(backward(nullptr, row, {"must not be null"}));
  EXPECT_TRUE(backward(memory, dense(row.sizes, DType::kFloat32), {"grad_logits is float32"}));
}

}  // namespace
}  // namespace tilewave::test
