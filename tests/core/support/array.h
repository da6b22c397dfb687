// A contiguous 4-D array on the host.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace tilewave::test {

using Sizes = std::array<std::int64_t, 4>;

// Where a score is: its batch, head, query and key.
struct Score {
  int batch;
  int head;
  int query;
  int key;
};

struct Array {
  explicit Array(const Sizes& sizes = {})
      : sizes(sizes), values(sizes[0] * sizes[1] * sizes[2] * sizes[3]) {}

  std::span<double> row(int batch, int head, int token) {
    return std::span(values).subspan(start(batch, head, token), sizes[3]);
  }
  std::span<const double> row(int batch, int head, int token) const {
    return std::span(values).subspan(start(batch, head, token), sizes[3]);
  }
  std::size_t start(int batch, int head, int token) const {
    return ((batch * sizes[1] + head) * sizes[2] + token) * sizes[3];
  }

  // For an array that is broadcast to the scores along its dimensions of size 1.
  std::size_t index_of(const Score& score) const {
    const auto own = [this](int dim, int index) { return sizes[dim] == 1 ? 0 : index; };
    return start(own(0, score.batch), own(1, score.head), own(2, score.query)) + own(3, score.key);
  }

  // The first score that a value serves.
  Score score_at(std::size_t index) const {
    const auto row = static_cast<std::int64_t>(index) / sizes[3];
    return {.batch = static_cast<int>(row / sizes[2] / sizes[1]),
            .head = static_cast<int>(row / sizes[2] % sizes[1]),
            .query = static_cast<int>(row % sizes[2]),
            .key = static_cast<int>(index % sizes[3])};
  }

  Sizes sizes;
  std::vector<double> values;
};

}  // namespace tilewave::test
