// The views of one call of a layer's kernel, and the checks that every such call must pass.
//
// Nothing here launches a kernel, since no other has PTX for CUDA_FORCE_PTX_JIT to compile.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <ostream>
#include <vector>

#include "attention/device_call.h"
#include "support/array.h"
#include "support/random.h"
#include "tilewave/device.h"
#include "tilewave/layers.h"

namespace tilewave::test {

// What float32 arithmetic may lose, as a share of the terms' magnitudes: 32 roundings.
inline constexpr double kFloatError = 0x1p-19;

inline constexpr std::array kDtypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

class LayersGpu : public testing::Test {
  void SetUp() override {
    if (!is_layer_device(0)) GTEST_SKIP() << "needs a GPU of compute capability 8.0 or later";
  }
};

// Where a view lies in its allocation, in elements.
struct Placement {
  int shift = 0;                         // Before the first row.
  int gap = 0;                           // After each row.
  std::array<int, 3> order = {0, 1, 2};  // The dimensions, from the slowest.
  int repeated = -1;                     // A dimension with a stride of 0.
  int reversed = -1;                     // One with a negative stride.
};

// The dtypes of a call, and whether its rows start on multiples of 16 bytes.
struct Form {
  DType in, out;
  bool is_aligned;

  // Half of the time, a dense one.
  Placement place(Random& random) const;
  Placement place_input(Random& random) const;

  friend std::ostream& operator<<(std::ostream& text, const Form& form);
};

// Every pair of dtypes, aligned and not.
std::vector<Form> all_forms();

// `value(index)` for each index.
Array array_of(const Sizes& sizes, const std::function<double(std::size_t)>& value);
Array random_array(const Sizes& sizes, Random& random, double scale = 1, double mean = 0);

// An exact result, and how far from it a kernel may be before it rounds.
struct Bounded {
  double value = 0, slack = 0;

  // For a rounding on the way. The slack is 0 unless the kernel could round either way.
  Bounded rounded_to(DType dtype) const;
};

using Expected = std::vector<Bounded>;

// A view in an allocation of just its size, for compute-sanitizer. All round its rows is NaN.
class Buffer {
 public:
  Buffer(const Sizes& sizes, DType dtype, const Placement& placement);

  const TensorView& view() const { return view_; }
  float* floats() const { return static_cast<float*>(view_.data); }
  double operator[](std::size_t index) const { return values_[index]; }

  testing::AssertionResult matches(const Expected& expected) const;

 private:
  friend class Buffers;

  std::vector<std::uint8_t> download() const;
  void read(const std::vector<std::uint8_t>& bytes);

  TensorView view_;
  std::vector<std::int64_t> row_starts_;
  DeviceMemory memory_;
  std::vector<std::uint8_t> initial_;
  std::vector<double> values_;
};

class Buffers {
 public:
  // Its elements are `values` as they were stored: rounded, and repeated if the placement says so.
  const Buffer& input(const Array& values, DType dtype, const Placement& placement = {});
  const Buffer& result(const Sizes& sizes, DType dtype, const Placement& placement = {});
  Workspace workspace(std::size_t bytes);

  // Runs `call` twice, and reads the results. They must have the same bits, and all else must stay.
  void run(const std::function<void()>& call);

 private:
  std::deque<Buffer> inputs_, results_;
};

inline TensorView view_if(bool is_given, const Buffer& buffer) {
  return is_given ? buffer.view() : TensorView{};
}

}  // namespace tilewave::test
