#include "layers/adamw_plan.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <vector>

#include "runtime/addresses.h"
#include "runtime/dtype.h"
#include "runtime/require.h"

namespace tilewave::optimizer {
namespace {

constexpr std::int64_t kMaxBlocks = std::numeric_limits<int>::max();
constexpr std::int64_t kMaxSize = kMaxBlocks * kBlockElements;
constexpr std::array kArrayNames{"param", "grad", "exp_avg", "exp_avg_sq"};

struct Extent {
  std::uintptr_t begin;
  std::uintptr_t end;
  const char* name;
  std::size_t tensor;
};

void check_options(const AdamWOptions& options) {
  const auto is_fraction = [](double beta) { return beta >= 0 && beta < 1; };
  require(is_fraction(options.beta1) && is_fraction(options.beta2),
          "adamw: the betas must be at least 0 and below 1, but are ", options.beta1, " and ",
          options.beta2);
  // The kernel's estimate needs a denominator and a reciprocal that are not subnormal.
  require(options.eps == 0 || (options.eps >= 1e-37 && options.eps <= 1e30),
          "adamw: eps must be 0 or from 1e-37 to 1e30, but is ", options.eps);
  require(is_aligned(options.device_lr, sizeof(float)) &&
              is_aligned(options.grad_scale, sizeof(float)) &&
              is_aligned(options.found_inf, sizeof(float)),
          "adamw: device_lr, grad_scale and found_inf must be aligned to 4 bytes");
}

void check_disjoint(std::vector<Extent>& extents) {
  std::ranges::sort(extents, {}, &Extent::begin);
  for (std::size_t index = 1; index < extents.size(); ++index) {
    const Extent &low = extents[index - 1], &high = extents[index];
    require(low.end <= high.begin, "adamw: ", low.name, " of tensor ", low.tensor, " overlaps ",
            high.name, " of tensor ", high.tensor);
  }
}

}  // namespace

void check(std::span<const AdamWTensor> tensors, DType dtype, const AdamWOptions& options) {
  require(dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32,
          "adamw: the tensors must be float16, bfloat16 or float32, but are ", dtype_name(dtype));
  const int bytes_each = element_bytes(dtype);
  check_options(options);
  std::vector<Extent> extents;
  extents.reserve(tensors.size() * kArrayNames.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const AdamWTensor& tensor = tensors[index];
    require(tensor.size >= 0 && tensor.size <= kMaxSize, "adamw: the size of tensor ", index,
            " must be from 0 to ", kMaxSize, ", but is ", tensor.size);
    if (tensor.size == 0) continue;
    const auto check_address = [index](const char* name, const void* address, std::size_t bytes) {
      require(address != nullptr && is_aligned(address, bytes), "adamw: ", name, " of tensor ",
              index, " must be set, and aligned to ", bytes, " bytes, but is ", address);
    };
    check_address("step", tensor.step, sizeof(float));
    const std::array arrays{tensor.param, tensor.grad, tensor.exp_avg, tensor.exp_avg_sq};
    for (std::size_t array = 0; array < arrays.size(); ++array) {
      check_address(kArrayNames[array], arrays[array], bytes_each);
      const auto begin = reinterpret_cast<std::uintptr_t>(arrays[array]);
      extents.push_back({begin, begin + (tensor.size * bytes_each), kArrayNames[array], index});
    }
  }
  check_disjoint(extents);
}

std::span<const AdamWTensor> fill(TensorGroup& group, std::span<const AdamWTensor> tensors) {
  group.count = 0;
  group.blocks = 0;
  for (; !tensors.empty(); tensors = tensors.subspan(1)) {
    const std::int64_t blocks = ceil_div(tensors.front().size, kBlockElements);
    if (blocks == 0) continue;
    if (group.count == TensorGroup::kCapacity || group.blocks + blocks > kMaxBlocks) break;
    group.first_blocks[group.count] = group.blocks;
    group.tensors[group.count++] = tensors.front();
    group.blocks += static_cast<int>(blocks);
  }
  return tensors;
}

}  // namespace tilewave::optimizer
