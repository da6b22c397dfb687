#include "layers/buffers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "runtime/dtype.h"
#include "support/elements.h"

namespace tilewave::test {
namespace {

constexpr std::uint8_t kNanByte = 0xFF;

Sizes strides_of(const Sizes& sizes, const Placement& placement) {
  Sizes strides = {0, 0, 0, 1};
  std::int64_t stride = sizes[3] + placement.gap;
  for (const int dim : {placement.order[2], placement.order[1], placement.order[0]}) {
    if (dim == placement.repeated) continue;
    strides[dim] = dim == placement.reversed ? -stride : stride;
    stride *= sizes[dim];
  }
  return strides;
}

std::vector<std::int64_t> row_starts_of(const TensorView& view, int shift) {
  const auto [outer, middle, inner, width] = view.sizes;
  std::int64_t first = shift;
  for (int dim = 0; dim < 3; ++dim) {
    if (view.strides[dim] < 0) first -= view.strides[dim] * (view.sizes[dim] - 1);
  }
  std::vector<std::int64_t> starts(width == 0 ? 0 : outer * middle * inner);
  for (std::int64_t row = 0; row < std::ssize(starts); ++row) {
    starts[row] = first + (row / inner / middle * view.strides[0]) +
                  (row / inner % middle * view.strides[1]) + (row % inner * view.strides[2]);
  }
  return starts;
}

// The most that rounding to nearest moves a value of this magnitude.
double rounding_error(DType dtype, double magnitude) {
  if (dtype == DType::kFloat16) return std::max(magnitude * 0x1p-11, 0x1p-25);
  // Some kernels flush subnormal floats.
  return std::max(magnitude * (dtype == DType::kBFloat16 ? 0x1p-8 : 0x1p-24), 0x1p-126);
}

}  // namespace

Placement Form::place(Random& random) const {
  const int unit = is_aligned ? 8 : 1;
  Placement placement{.shift = unit * ((2 * random.between(0, 3)) + 1)};
  if (random.coin()) return placement;
  placement.gap = unit * random.between(0, 3);
  placement.reversed = random.between(-6, 2);
  for (int dim = 1; dim < 3; ++dim) {
    std::swap(placement.order[dim], placement.order[random.between(0, dim)]);
  }
  return placement;
}

Placement Form::place_input(Random& random) const {
  Placement placement = place(random);
  placement.repeated = random.between(-12, 2);
  return placement;
}

std::ostream& operator<<(std::ostream& text, const Form& form) {
  return text << dtype_name(form.in) << " to " << dtype_name(form.out)
              << (form.is_aligned ? ", aligned" : ", not aligned");
}

std::vector<Form> all_forms() {
  std::vector<Form> forms;
  for (const DType in : kDtypes) {
    for (const DType out : kDtypes) forms.insert(forms.end(), {{in, out, true}, {in, out, false}});
  }
  return forms;
}

Array array_of(const Sizes& sizes, const std::function<double(std::size_t)>& value) {
  Array array(sizes);
  for (std::size_t i = 0; i < array.values.size(); ++i) array.values[i] = value(i);
  return array;
}

Array random_array(const Sizes& sizes, Random& random, double scale, double mean) {
  return array_of(sizes, [&](std::size_t /*index*/) { return mean + (scale * random.value()); });
}

Bounded Bounded::rounded_to(DType dtype) const {
  if (dtype == DType::kFloat32) return *this;
  const double low = rounded(dtype, static_cast<float>(value - slack));
  const double high = rounded(dtype, static_cast<float>(value + slack));
  return {.value = (low + high) / 2, .slack = (high - low) / 2};
}

Buffer::Buffer(const Sizes& sizes, DType dtype, const Placement& placement)
    : view_{.dtype = dtype, .sizes = sizes, .strides = strides_of(sizes, placement)},
      row_starts_(row_starts_of(view_, placement.shift)),
      memory_(row_starts_.empty() ? 0
                                  : (std::ranges::max(row_starts_) + sizes[3] + placement.gap) *
                                        element_bytes(dtype)),
      initial_(memory_.bytes(), kNanByte) {
  if (row_starts_.empty()) return;
  view_.data = static_cast<char*>(memory_.data()) + (row_starts_[0] * element_bytes(dtype));
}

std::vector<std::uint8_t> Buffer::download() const {
  std::vector<std::uint8_t> bytes(memory_.bytes());
  if (bytes.empty()) return bytes;
  check(cudaMemcpy(bytes.data(), memory_.data(), bytes.size(), cudaMemcpyDeviceToHost));
  return bytes;
}

void Buffer::read(const std::vector<std::uint8_t>& bytes) {
  values_.clear();
  with_element(view_.dtype, [&]<class T>(T element) {
    for (const std::int64_t start : row_starts_) {
      for (std::int64_t at = start; at < start + view_.sizes[3]; ++at) {
        std::memcpy(static_cast<void*>(&element), &bytes[at * sizeof(T)], sizeof(T));
        values_.push_back(static_cast<float>(element));
      }
    }
  });
}

testing::AssertionResult Buffer::matches(const Expected& expected) const {
  if (expected.size() != values_.size()) return testing::AssertionFailure() << "sizes differ";
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const auto [value, slack] = expected[i];
    const double bound = slack + rounding_error(view_.dtype, std::abs(value) + slack);
    if (std::abs(values_[i] - value) <= bound && std::isfinite(bound)) continue;
    return testing::AssertionFailure()
           << "row " << i / view_.sizes[3] << ", column " << i % view_.sizes[3] << " is "
           << values_[i] << ", but must be within " << bound << " of " << value;
  }
  return testing::AssertionSuccess();
}

const Buffer& Buffers::input(const Array& values, DType dtype, const Placement& placement) {
  Buffer& buffer = inputs_.emplace_back(values.sizes, dtype, placement);
  if (values.values.empty()) return buffer;
  with_element(dtype, [&]<class T>(T /*element*/) {
    auto next = values.values.begin();
    for (const std::int64_t start : buffer.row_starts_) {
      for (std::int64_t at = start; at < start + values.sizes[3]; ++at) {
        const T element(static_cast<float>(*next++));
        std::memcpy(&buffer.initial_[at * sizeof(T)], &element, sizeof(T));
      }
    }
  });
  check(cudaMemcpy(buffer.memory_.data(), buffer.initial_.data(), buffer.initial_.size(),
                   cudaMemcpyHostToDevice));
  buffer.read(buffer.initial_);
  return buffer;
}

const Buffer& Buffers::result(const Sizes& sizes, DType dtype, const Placement& placement) {
  return results_.emplace_back(sizes, dtype, placement);
}

Workspace Buffers::workspace(std::size_t bytes) {
  const auto floats = static_cast<std::int64_t>(bytes / sizeof(float));
  return {.data = result({1, 1, 1, floats}, DType::kFloat32).view().data, .bytes = bytes};
}

void Buffers::run(const std::function<void()>& call) {
  call();
  std::vector<std::vector<std::uint8_t>> first;
  for (const Buffer& result : results_) {
    first.push_back(result.download());
    result.memory_.fill_with_nan();
  }
  call();
  for (std::size_t index = 0; index < results_.size(); ++index) {
    Buffer& result = results_[index];
    std::vector<std::uint8_t> bytes = result.download();
    EXPECT_TRUE(bytes == first[index]) << "result " << index << " differs on a second run";
    result.read(bytes);
    const int size = element_bytes(result.view_.dtype);
    for (const std::int64_t start : result.row_starts_) {
      std::fill_n(&bytes[start * size], result.view_.sizes[3] * size, kNanByte);
    }
    EXPECT_TRUE(bytes == result.initial_) << "a gap of result " << index << " was written";
  }
  for (const Buffer& input : inputs_) {
    EXPECT_TRUE(input.download() == input.initial_) << "an input was written";
  }
}

}  // namespace tilewave::test
