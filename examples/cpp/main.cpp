// Runs causal attention and a matrix product with no torch, and checks each against a plain loop.
#include <cuda_bf16.h>
#include <tilewave/attention.h>
#include <tilewave/device.h>
#include <tilewave/gemm.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <random>
#include <vector>

#include "device_array.h"

namespace {

using Values = std::vector<__nv_bfloat16>;

constexpr std::int64_t kHeads = 4, kLength = 300, kHeadDim = 64;
constexpr std::int64_t kM = 200, kN = 264, kK = 136;

Values random_values(std::size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Values values(count);
  std::ranges::generate(values, [&] { return __float2bfloat16(normal(generator)); });
  return values;
}

double as_double(__nv_bfloat16 value) { return __bfloat162float(value); }

// One batch of dense [heads, length, head_dim].
std::vector<double> plain_attention(const Values& q, const Values& k, const Values& v) {
  std::vector<double> out(q.size());
  for (std::int64_t query = 0; query < kHeads * kLength; ++query) {
    double total = 0;
    for (std::int64_t key = query - (query % kLength); key <= query; ++key) {
      double score = 0;
      for (std::int64_t d = 0; d < kHeadDim; ++d) {
        score += as_double(q[(query * kHeadDim) + d]) * as_double(k[(key * kHeadDim) + d]);
      }
      const double weight = std::exp(score / std::sqrt(kHeadDim));
      total += weight;
      for (std::int64_t d = 0; d < kHeadDim; ++d) {
        out[(query * kHeadDim) + d] += weight * as_double(v[(key * kHeadDim) + d]);
      }
    }
    for (std::int64_t d = 0; d < kHeadDim; ++d) out[(query * kHeadDim) + d] /= total;
  }
  return out;
}

Values tilewave_attention(const Values& q, const Values& k, const Values& v) {
  const DeviceArray device_q(q), device_k(k), device_v(v);
  const DeviceArray<__nv_bfloat16> out(q.size());
  const DeviceArray<float> lse(kHeads * kLength);
  const auto view = [](const DeviceArray<__nv_bfloat16>& array) {
    return tilewave::TensorView{
        .data = array.data(),
        .dtype = tilewave::DType::kBFloat16,
        .sizes = {1, kHeads, kLength, kHeadDim},
        .strides = {kHeads * kLength * kHeadDim, kLength * kHeadDim, kHeadDim, 1}};
  };

  tilewave::AttentionOptions options;
  options.causal = true;
  const tilewave::AttentionForward call{.q = view(device_q),
                                        .k = view(device_k),
                                        .v = view(device_v),
                                        .options = options,
                                        .out = view(out),
                                        .lse = lse.data()};
  const DeviceArray<std::byte> workspace(tilewave::workspace_bytes(call));
  tilewave::attention_forward(call, {workspace.data(), workspace.bytes()}, /*stream=*/nullptr);
  return out.to_host();
}

// All three matrices are dense, and stored by rows.
std::vector<double> plain_product(const Values& a, const Values& b) {
  std::vector<double> out(kM * kN);
  for (std::int64_t m = 0; m < kM; ++m) {
    for (std::int64_t n = 0; n < kN; ++n) {
      for (std::int64_t k = 0; k < kK; ++k) {
        out[(m * kN) + n] += as_double(a[(m * kK) + k]) * as_double(b[(k * kN) + n]);
      }
    }
  }
  return out;
}

Values tilewave_product(const Values& a, const Values& b) {
  const DeviceArray device_a(a), device_b(b);
  const DeviceArray<__nv_bfloat16> out(kM * kN);
  const auto view = [](void* data, std::int64_t rows, std::int64_t columns) {
    return tilewave::MatrixView{.data = data,
                                .dtype = tilewave::DType::kBFloat16,
                                .rows = rows,
                                .columns = columns,
                                .row_stride = columns};
  };

  tilewave::gemm({.a = view(device_a.data(), kM, kK),
                  .b = view(device_b.data(), kK, kN),
                  .out = view(out.data(), kM, kN)},
                 tilewave::GemmOptions{}, /*stream=*/nullptr);
  return out.to_host();
}

// Rounding to bfloat16 alone moves a value by up to 0.4%.
bool agrees(const char* name, const Values& result, const std::vector<double>& expected) {
  constexpr double kTolerance = 0.01;
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double error = std::abs(as_double(result[i]) - expected[i]);
    if (std::isnan(error) || error > kTolerance * (1 + std::abs(expected[i]))) ++wrong;
  }
  std::printf("%s: %zu of %zu values match the plain loop\n", name, expected.size() - wrong,
              expected.size());
  return wrong == 0;
}

bool attention_is_right() {
  constexpr std::size_t kSize = kHeads * kLength * kHeadDim;
  const Values q = random_values(kSize, 1), k = random_values(kSize, 2),
               v = random_values(kSize, 3);
  return agrees("attention", tilewave_attention(q, k, v), plain_attention(q, k, v));
}

bool product_is_right() {
  const Values a = random_values(kM * kK, 4), b = random_values(kK * kN, 5);
  return agrees("gemm", tilewave_product(a, b), plain_product(a, b));
}

}  // namespace

int main() {
  try {
    if (!tilewave::is_supported_device(0)) {
      std::puts("Nothing ran: tilewave's kernels need a Hopper GPU (H100, H200) as device 0.");
      return EXIT_SUCCESS;
    }
    const bool attention = attention_is_right();
    const bool product = product_is_right();
    return attention && product ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
