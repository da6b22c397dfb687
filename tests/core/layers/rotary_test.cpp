#include <cmath>
#include <cstdint>

#include "layers/buffers.h"

namespace tilewave::test {
namespace {

void check_both_passes(const Form& form, const Sizes& sizes, const RotaryOptions& options,
                       bool has_table_of_pairs, Random& random) {
  SCOPED_TRACE(testing::Message() << form << ", " << testing::PrintToString(sizes) << ", turning "
                                  << options.rotary_dim
                                  << (options.interleaved ? ", interleaved" : "")
                                  << (has_table_of_pairs ? ", a table of pairs" : ""));
  const auto [batch, heads, tokens, dim] = sizes;
  const std::int64_t half = options.rotary_dim / 2;
  const Sizes table = {random.coin() ? batch : 1, 1, random.between(0, 4) > 0 ? tokens : 1,
                       has_table_of_pairs ? half : 2 * half};
  Buffers buffers;
  const auto input = [&](const Sizes& of, DType dtype) -> const Buffer& {
    return buffers.input(random_array(of, random), dtype, form.place_input(random));
  };
  // The tables are random, so no two of their columns are equal.
  const Buffer& cos = input(table, kDtypes[random.between(0, 2)]);
  const Buffer& sin = input(table, cos.view().dtype);
  const Buffer &x = input(sizes, form.in), &dy = input(sizes, form.out);
  const Buffer& out = buffers.result(sizes, form.out, form.place(random));
  const Buffer& dx = buffers.result(sizes, form.in, form.place(random));
  buffers.run([&] {
    rotary_forward({x.view(), cos.view(), sin.view(), out.view()}, options, nullptr);
    rotary_backward({dy.view(), cos.view(), sin.view(), dx.view()}, options, nullptr);
  });

  const auto sum = [&](double a, double b, bool rounds) -> Bounded {
    const DType dtype = rounds ? form.out : DType::kFloat32;
    return {Bounded{a}.rounded_to(dtype).value + Bounded{b}.rounded_to(dtype).value,
            kFloatError * (std::abs(a) + std::abs(b))};
  };
  Expected want_out, want_dx;
  for (std::int64_t i = 0; i < batch * heads * tokens * dim; ++i) {
    want_out.push_back({x[i]});
    want_dx.push_back({dy[i]});
  }
  for (std::int64_t row = 0; row < batch * heads * tokens; ++row) {
    const std::int64_t table_row = (row / tokens / heads % table[0] * table[2]) + (row % table[2]);
    for (std::int64_t pair = 0; pair < half; ++pair) {
      const std::int64_t first = options.interleaved ? 2 * pair : pair;
      const std::int64_t second = first + (options.interleaved ? 1 : half);
      const std::int64_t a = (row * dim) + first, b = (row * dim) + second;
      const std::int64_t at_a = (table_row * table[3]) + (has_table_of_pairs ? pair : first);
      const std::int64_t at_b = (table_row * table[3]) + (has_table_of_pairs ? pair : second);
      want_out[a] = sum(x[a] * cos[at_a], -x[b] * sin[at_a], options.rounds_products);
      want_out[b] = sum(x[b] * cos[at_b], x[a] * sin[at_b], options.rounds_products);
      want_dx[a] = sum(dy[a] * cos[at_a], dy[b] * sin[at_b], false);
      want_dx[b] = sum(dy[b] * cos[at_b], -dy[a] * sin[at_a], false);
    }
  }
  EXPECT_TRUE(out.matches(want_out));
  EXPECT_TRUE(dx.matches(want_dx));
}

using RotaryGpu = LayersGpu;

TEST_F(RotaryGpu, MatchesTheReferenceForWholeAndPartialHeads) {
  struct Head {
    int dim, rotary_dim;
  };
  Random random(1);
  const std::vector<Head> aligned = {{128, 128}, {80, 32}, {56, 48}, {40, 24}};
  const std::vector<Head> others = {{2, 2}, {13, 6}};
  for (const Form& form : all_forms()) {
    for (const auto [dim, rotary_dim] : form.is_aligned ? aligned : others) {
      for (const bool interleaved : {false, true}) {
        for (const bool has_table_of_pairs : {false, true}) {
          check_both_passes(form, {2, random.between(1, 9), random.between(1, 7), dim},
                            {rotary_dim, interleaved, random.coin()}, has_table_of_pairs, random);
        }
      }
    }
  }
}

TEST_F(RotaryGpu, TakesEmptyViews) {
  Random random(2);
  for (const Sizes& sizes : {Sizes{0, 2, 3, 16}, {2, 0, 3, 16}, {2, 2, 0, 16}}) {
    check_both_passes(all_forms()[0], sizes, {.rotary_dim = 16}, false, random);
  }
}

}  // namespace
}  // namespace tilewave::test
