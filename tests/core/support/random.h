// Seeded random numbers that are the same with every standard library.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

namespace tilewave::test {

class Random {
 public:
  explicit Random(std::uint32_t seed) : engine_(seed) {}

  // Both ends are included.
  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[engine_() % values.size()];
  }

  bool coin() { return between(0, 1) == 1; }

  // At most `high`, and half of the time within 1 of a multiple of 16, where tiles end.
  int length(int high) {
    return coin() ? between(1, high) : (16 * between(1, (high - 1) / 16)) + between(-1, 1);
  }

  // Uniform, with mean 0 and a variance of about 1.
  float value() { return static_cast<float>(between(-17000, 17000)) / 9973; }

 private:
  std::mt19937 engine_;
};

}  // namespace tilewave::test
