// The random bits of dropout: Philox4x32 (Salmon et al., 2011) with 7 rounds, the fewest that its
// authors found to pass BigCrush.
#pragma once

#include <cstdint>

#include "runtime/integers.h"

namespace tilewave::attention {

struct FourWords {
  std::uint32_t words[4];
};

TILEWAVE_HOST_DEVICE inline std::uint32_t upper_product(std::uint32_t a, std::uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);  // Written as below, it compiles to a full 64-bit product.
#else
  return static_cast<std::uint32_t>((std::uint64_t{a} * b) >> 32);
#endif
}

TILEWAVE_HOST_DEVICE inline FourWords philox(FourWords counter, std::uint64_t key) {
  constexpr std::uint32_t kFirst = 0xD2511F53;
  constexpr std::uint32_t kSecond = 0xCD9E8D57;
  auto low_key = static_cast<std::uint32_t>(key);
  auto high_key = static_cast<std::uint32_t>(key >> 32);
  for (int round = 0; round < 7; ++round, low_key += 0x9E3779B9, high_key += 0xBB67AE85) {
    const auto [a, b, c, d] = counter.words;
    counter = {{upper_product(kSecond, c) ^ b ^ low_key, kSecond * c,
                upper_product(kFirst, a) ^ d ^ high_key, kFirst * a}};
  }
  return counter;
}

// What the weights that dropout keeps are multiplied by.
constexpr float kept_scale(float probability) {
  return probability < 1 ? 1 / (1 - probability) : 0;
}

// A random word decides on two weights, with 15 bits each. keep_flags() sets the top bit of each
// half whose weight is kept.
constexpr std::uint32_t keep_addend(float probability) {
  const auto dropped = static_cast<std::uint32_t>(ceil_div(int(probability * 0x1p16F), 2));
  return (0x8000 - dropped) * 0x10001;
}

TILEWAVE_HOST_DEVICE constexpr std::uint32_t keep_flags(std::uint32_t random,
                                                        std::uint32_t addend) {
  return ((random & 0x7FFF7FFF) + addend) & 0x80008000;
}

}  // namespace tilewave::attention
