#include "override/adamw_launch.h"

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "common/launch.h"
#include "tilewave/device.h"
#include "tilewave/optimizer.h"

namespace tilewave::binding {
namespace {

// One of the operator's lists, where it lies on the stack.
c10::ArrayRef<c10::IValue> tensor_list(const Arguments& arguments, std::string_view name) {
  return arguments.find(name)->toListRef();
}

bool is_float_on(const at::Tensor& tensor, at::Device device) {
  return tensor.device() == device && tensor.scalar_type() == at::kFloat && tensor.numel() == 1;
}

// Whether their elements come in the same order.
bool is_laid_out_as(const at::Tensor& tensor, const at::Tensor& param) {
  const c10::IntArrayRef sizes = param.sizes(), strides = param.strides();
  if (tensor.sizes() != sizes) return false;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1 && tensor.strides()[dim] != strides[dim]) return false;
  }
  return true;
}

std::optional<std::vector<AdamWTensor>> adamw_tensors(const Arguments& arguments,
                                                      const at::Tensor& first) {
  const auto params = tensor_list(arguments, "self"), grads = tensor_list(arguments, "grads"),
             exp_avgs = tensor_list(arguments, "exp_avgs"),
             exp_avg_sqs = tensor_list(arguments, "exp_avg_sqs"),
             steps = tensor_list(arguments, "state_steps");
  for (const auto& list : {grads, exp_avgs, exp_avg_sqs, steps}) {
    if (list.size() != params.size()) return std::nullopt;
  }
  std::vector<AdamWTensor> tensors;
  tensors.reserve(params.size());
  for (std::size_t index = 0; index < params.size(); ++index) {
    const at::Tensor &param = params[index].toTensor(), &grad = grads[index].toTensor(),
                     &exp_avg = exp_avgs[index].toTensor(),
                     &exp_avg_sq = exp_avg_sqs[index].toTensor(), &step = steps[index].toTensor();
    for (const at::Tensor* array : {&param, &grad, &exp_avg, &exp_avg_sq}) {
      if (array->device() != first.device() || array->dtype() != first.dtype() ||
          !array->is_non_overlapping_and_dense() || !is_laid_out_as(*array, param)) {
        return std::nullopt;
      }
    }
    if (!is_float_on(step, first.device())) return std::nullopt;
    tensors.push_back({.param = param.mutable_data_ptr(),
                       .grad = grad.mutable_data_ptr(),
                       .exp_avg = exp_avg.mutable_data_ptr(),
                       .exp_avg_sq = exp_avg_sq.mutable_data_ptr(),
                       .step = step.const_data_ptr<float>(),
                       .size = param.numel()});
  }
  return tensors;
}

std::optional<AdamWOptions> adamw_options(const Arguments& arguments, at::Device device) {
  const auto number = [&](std::string_view name) { return arguments.find(name)->toDouble(); };
  AdamWOptions options{.beta1 = number("beta1"),
                       .beta2 = number("beta2"),
                       .eps = number("eps"),
                       .weight_decay = number("weight_decay"),
                       .maximize = arguments.flag("maximize")};
  const auto point_to = [device](const at::Tensor& tensor, const float*& address) {
    if (!tensor.defined()) return true;
    if (!is_float_on(tensor, device)) return false;
    address = tensor.const_data_ptr<float>();
    return true;
  };
  const at::Tensor lr = arguments.tensor("lr");
  if (!lr.defined()) {
    options.lr = number("lr");
  } else if (lr.is_cpu() && lr.is_floating_point() && lr.numel() == 1) {
    options.lr = lr.item<double>();
  } else if (!point_to(lr, options.device_lr)) {
    return std::nullopt;
  }
  if (!point_to(arguments.tensor("grad_scale"), options.grad_scale) ||
      !point_to(arguments.tensor("found_inf"), options.found_inf)) {
    return std::nullopt;
  }
  return options;
}

}  // namespace

bool try_adamw(const Arguments& arguments) {
  const auto params = tensor_list(arguments, "self");
  if (params.empty() || arguments.flag("amsgrad")) return false;
  const at::Tensor& first = params.front().toTensor();
  const std::optional<DType> dtype = core_dtype(first);
  if (!dtype || !first.is_floating_point()) return false;
  if (!first.is_cuda() || !is_supported_device(first.device().index())) return false;
  const auto options = adamw_options(arguments, first.device());
  const auto tensors = adamw_tensors(arguments, first);
  if (!options || !tensors) return false;

  const Launch launch("adamw", first);
  try {
    adamw(*tensors, *dtype, *options, launch.stream());
  } catch (const std::invalid_argument&) {
    return false;  // Arrays that overlap, or a beta or eps out of range.
  }
  return true;
}

}  // namespace tilewave::binding
