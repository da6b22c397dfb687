// Spreads the GPU's problems over dtypes and head dims.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "attention/problem.h"

namespace tilewave::test {

using Problems = std::vector<Problem>;

struct Width {
  DType dtype;
  int head_dim;
  int value_dim = head_dim;

  Problem operator()(Problem problem) const {
    problem.dtype = dtype;
    problem.head_dim = head_dim;
    problem.value_dim = value_dim;
    return problem;
  }
};

// The widths that have kernels for every feature.
inline constexpr std::array<Width, 10> kMainWidths{{{DType::kBFloat16, 64},
                                                    {DType::kFloat16, 128},
                                                    {DType::kBFloat16, 256},
                                                    {DType::kFloat32, 64},
                                                    {DType::kFloat16, 64},
                                                    {DType::kBFloat16, 128},
                                                    {DType::kFloat16, 256},
                                                    {DType::kFloat32, 128},
                                                    {DType::kBFloat16, 512},
                                                    {DType::kFloat16, 512}}};

// Where all combinations would be too many, each problem takes the next of a list's choices.
template <class T, std::size_t kSize>
T next_of(const std::array<T, kSize>& choices, const Problems& so_far) {
  return choices[so_far.size() % kSize];
}

}  // namespace tilewave::test
