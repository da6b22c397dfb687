#include "attention/check/kernel_limits.h"

#include <cmath>
#include <cstdint>
#include <limits>

#include "common/views.h"
#include "tilewave/attention.h"
#include "tilewave/device.h"

namespace tilewave::binding {

std::optional<std::string> why_kernels_refuse(const Call& call) {
  const at::Tensor& q = call.query;
  if (call.any_tensor([](const at::Tensor& t) { return t.is_nested(); })) return "nested tensor";
  if (call.any_tensor([](const at::Tensor& t) { return t.layout() != at::kStrided; })) {
    return "sparse tensor";
  }
  const std::optional<DType> dtype = core_dtype(q);
  if (!dtype || !q.is_floating_point()) return "dtype " + dtype_name(q);
  for (const at::Tensor* tensor : {&q, &call.value}) {
    const std::int64_t dim = tensor->sym_size(-1).guard_int(__FILE__, __LINE__);
    if (!attention_supports_head_dim(padded_dim(dim), *dtype)) {
      return c10::str("head_dim ", dim, dtype == DType::kFloat32 ? " in float32" : "");
    }
  }
  const double scale = call.scale.value_or(1);
  if (std::isnan(scale) || std::abs(scale) > std::numeric_limits<float>::max()) {
    return "scale not finite";
  }
  if (!is_supported_device(q.device().index())) {
    TORCH_WARN_ONCE("tilewave: the kernels need compute capability 9.0 (H100, H200); attention on ",
                    q.device(), " is left to PyTorch.");
    return "device not Hopper";
  }
  return std::nullopt;
}

std::optional<std::string> why_gemm_refuses(const at::Tensor& a) {
  if (a.scalar_type() != at::kHalf && a.scalar_type() != at::kBFloat16) {
    return "dtype " + dtype_name(a);
  }
  if (!is_supported_device(a.device().index())) return "device not Hopper";
  return std::nullopt;
}

}  // namespace tilewave::binding
