#include "attention/device_call.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "runtime/dtype.h"
#include "support/elements.h"

namespace tilewave::test {
namespace {

// The parts of the seed and the offset that a problem may keep on the device.
constexpr std::array<std::uint64_t, 2> kOnDevice{0x7'F000'0001, 0x3'0000'4000};

std::size_t bytes_of(const Sizes& sizes, DType dtype) {
  return element_bytes(dtype) * sizes[0] * sizes[1] * sizes[2] * sizes[3];
}

template <class Element>
Array download_as(const DeviceMemory& memory, const Sizes& sizes) {
  Array array(sizes);
  if (array.values.empty()) return array;
  std::vector<Element> elements(array.values.size());
  check(cudaMemcpy(elements.data(), memory.data(), memory.bytes(), cudaMemcpyDeviceToHost));
  std::ranges::transform(elements, array.values.begin(),
                         [](Element element) { return static_cast<float>(element); });
  return array;
}

// A mask's entries in the order of its allocation.
Array stored_mask(const Problem& problem, const Array& mask) {
  if (!problem.mask) return mask;
  const MaskKind& kind = *problem.mask;
  const int lead = kind.layout == Layout::kShifted ? 1 : 0;
  Array stored({1, 1, 1, lead + std::ssize(mask.values)});
  std::fill_n(stored.values.begin(), lead, kind.dtype == DType::kBool ? 1 : NAN);
  for (std::size_t i = 0; i < mask.values.size(); ++i) {
    const Score score = mask.score_at(i);
    const std::size_t transposed =
        mask.start(score.batch, score.head, 0) + (score.key * mask.sizes[2]) + score.query;
    const double kept = mask.values[i] == 0 ? 1 : 0;
    stored.values[lead + (kind.layout == Layout::kTransposed ? transposed : i)] =
        kind.dtype == DType::kBool ? kept : mask.values[i];
  }
  return stored;
}

Sizes contiguous_strides(const Sizes& sizes) {
  return {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1};
}

// Null if the array is empty.
float* floats_of(const DeviceArray& array) { return static_cast<float*>(array.view().data); }

}  // namespace

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

DeviceMemory::DeviceMemory(std::size_t bytes) : bytes_(bytes) {
  void* data = nullptr;
  if (bytes > 0) check(cudaMalloc(&data, bytes));
  data_.reset(data);
  fill_with_nan();
}

void DeviceMemory::fill_with_nan() const {
  if (bytes_ > 0) check(cudaMemset(data(), 0xFF, bytes_));
}

void DeviceMemory::fill_with_zeros() const {
  if (bytes_ > 0) check(cudaMemset(data(), 0, bytes_));
}

DeviceArray::DeviceArray(const Sizes& sizes, DType dtype)
    : sizes_(sizes), dtype_(dtype), memory_(bytes_of(sizes, dtype)) {}

DeviceArray::DeviceArray(const Array& array, DType dtype) : DeviceArray(array.sizes, dtype) {
  if (array.values.empty()) return;
  with_element(dtype, [&]<class T>(T) {
    std::vector<T> elements(array.values.size());
    std::ranges::transform(array.values, elements.begin(),
                           [](double value) { return T(static_cast<float>(value)); });
    check(cudaMemcpy(memory_.data(), elements.data(), memory_.bytes(), cudaMemcpyHostToDevice));
  });
}

TensorView DeviceArray::view() const {
  return {.data = memory_.data(),
          .dtype = dtype_,
          .sizes = sizes_,
          .strides = contiguous_strides(sizes_)};
}

Array DeviceArray::download() const {
  return with_element(dtype_, [this]<class T>(T) { return download_as<T>(memory_, sizes_); });
}

DeviceCall::DeviceCall(const Problem& problem, const Inputs& inputs, std::size_t workspace_offset)
    : problem_(problem),
      workspace_offset_(workspace_offset),
      q_(inputs.q, problem.dtype),
      k_(inputs.k, problem.dtype),
      v_(inputs.v, problem.dtype),
      grad_out_(inputs.grad_out, problem.dtype),
      mask_(stored_mask(problem, inputs.mask), problem.mask.value_or(MaskKind{}).dtype),
      out_(inputs.grad_out.sizes, problem.dtype),
      lse_(problem.sizes_along("bhq"), DType::kFloat32),
      grad_q_(inputs.q.sizes, problem.dtype),
      grad_k_(inputs.k.sizes, problem.dtype),
      grad_v_(inputs.v.sizes, problem.dtype),
      grad_mask_(problem.grad_mask ? problem.sizes_along(*problem.grad_mask) : Sizes{},
                 DType::kFloat32),
      sinks_(inputs.sinks, DType::kFloat32),
      grad_lse_(inputs.grad_lse, DType::kFloat32),
      grad_sinks_(problem.wants_grad_sinks() ? inputs.sinks.sizes : Sizes{}, DType::kFloat32),
      lse_parts_(2 * bytes_of(problem.sizes_along("bhq"), DType::kFloat32)),
      q_starts_(problem.packed ? sizeof(std::int32_t) * problem.packed->q.size() : 0),
      kv_starts_(q_starts_.bytes()),
      dropout_source_(problem.seed_on_device ? sizeof(kOnDevice) : 0),
      dropout_state_(dropout_source_.bytes()),
      forward_workspace_(workspace_offset + workspace_bytes(forward(LseParts::kGiven))),
      backward_workspace_(workspace_offset + std::max(workspace_bytes(backward(LseParts::kGiven)),
                                                      workspace_bytes(backward(LseParts::kNone)))) {
  if (problem.seed_on_device) {
    check(cudaMemcpy(dropout_source_.data(), kOnDevice.data(), sizeof(kOnDevice),
                     cudaMemcpyHostToDevice));
  }
  if (problem.packed) set_starts(*problem.packed);
  reset_results();
}

void DeviceCall::set_starts(const Starts& starts) const {
  check(cudaMemcpy(q_starts_.data(), starts.q.data(), q_starts_.bytes(), cudaMemcpyHostToDevice));
  check(
      cudaMemcpy(kv_starts_.data(), starts.kv.data(), kv_starts_.bytes(), cudaMemcpyHostToDevice));
  check(cudaDeviceSynchronize());
}

void DeviceCall::reset_results() const {
  for (const auto* array : {&out_, &lse_}) {
    problem_.is_malformed() ? array->fill_with_zeros() : array->fill_with_nan();
  }
  for (const auto* array : {&grad_q_, &grad_k_, &grad_v_, &grad_mask_, &grad_sinks_}) {
    array->fill_with_nan();
  }
  for (const auto* memory :
       {&lse_parts_, &dropout_state_, &forward_workspace_, &backward_workspace_}) {
    memory->fill_with_nan();
  }
  check(cudaDeviceSynchronize());
}

TensorView DeviceCall::mask_view(const MaskKind& kind) const {
  TensorView view = mask_.view();
  view.sizes = problem_.sizes_along(kind.dims);
  view.strides = contiguous_strides(view.sizes);
  if (kind.layout == Layout::kExpanded) {
    for (int dim = 0; dim < 4; ++dim) {
      if (view.sizes[dim] == 1) view.strides[dim] = 0;
    }
    view.sizes = problem_.sizes_along("bhqk");
  } else if (kind.layout == Layout::kTransposed) {
    view.strides[2] = 1;
    view.strides[3] = view.sizes[2];
  } else if (kind.layout == Layout::kShifted) {
    view.data = static_cast<std::byte*>(view.data) + element_bytes(kind.dtype);
  }
  return view;
}

AttentionOptions DeviceCall::options() const {
  AttentionOptions options = problem_.options();
  options.sinks = floats_of(sinks_);
  if (options.packed) {
    options.packed->q_starts = static_cast<const std::int32_t*>(q_starts_.data());
    options.packed->kv_starts = static_cast<const std::int32_t*>(kv_starts_.data());
  }
  if (problem_.mask) options.mask = mask_view(*problem_.mask);
  if (const auto* source = static_cast<const std::uint64_t*>(dropout_source_.data())) {
    options.dropout.seed -= kOnDevice[0];
    options.dropout.offset -= kOnDevice[1];
    options.dropout.device_seed = source;
    options.dropout.device_offset = source + 1;
  }
  return options;
}

AttentionForward DeviceCall::forward(LseParts parts) const {
  return {.q = q_.view(),
          .k = k_.view(),
          .v = v_.view(),
          .options = options(),
          .out = out_.view(),
          .lse = floats_of(lse_),
          .dropout_state = static_cast<std::uint64_t*>(dropout_state_.data()),
          .lse_parts =
              parts != LseParts::kNone ? static_cast<std::uint64_t*>(lse_parts_.data()) : nullptr};
}

AttentionBackward DeviceCall::backward(LseParts parts) const {
  const AttentionForward first = forward(parts);
  AttentionBackward call{.q = first.q,
                         .k = first.k,
                         .v = first.v,
                         .options = first.options,
                         .out = first.out,
                         .lse = first.lse,
                         .grad_out = grad_out_.view(),
                         .grad_q = grad_q_.view(),
                         .grad_k = grad_k_.view(),
                         .grad_v = grad_v_.view(),
                         .grad_sinks = floats_of(grad_sinks_),
                         .grad_lse = floats_of(grad_lse_),
                         .lse_parts = first.lse_parts,
                         .checks_lse_parts = parts == LseParts::kChecked};
  if (problem_.grad_mask) call.grad_mask = grad_mask_.view();
  if (first.dropout_state != nullptr) {
    call.options.dropout = {.probability = problem_.dropout,
                            .device_seed = first.dropout_state,
                            .device_offset = first.dropout_state + 1};
  }
  return call;
}

void DeviceCall::launch(cudaStream_t stream, LseParts parts) const {
  const auto workspace = [this](const DeviceMemory& memory) -> Workspace {
    return {static_cast<std::byte*>(memory.data()) + workspace_offset_,
            memory.bytes() - workspace_offset_};
  };
  attention_forward(forward(parts), workspace(forward_workspace_), stream);
  attention_backward(backward(parts), workspace(backward_workspace_), stream);
}

Results DeviceCall::take_results() const {
  check(cudaDeviceSynchronize());
  Results results{.out = out_.download(),
                  .lse = lse_.download(),
                  .grad_q = grad_q_.download(),
                  .grad_k = grad_k_.download(),
                  .grad_v = grad_v_.download(),
                  .grad_mask = grad_mask_.download(),
                  .grad_sinks = grad_sinks_.download()};
  reset_results();
  return results;
}

}  // namespace tilewave::test
