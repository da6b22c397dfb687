// tilewave::gemm: its checks, its choice of kernel and its gradient.
#include "gemm/gemm_op.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "common/autocast.h"
#include "common/find_op.h"
#include "common/stats.h"
#include "gemm/gemm_launch.h"

namespace tilewave::binding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Bias = std::optional<at::Tensor>;

Counter gemms_served("gemm.served"), gemms_handed_back("gemm.handed_back");

// The paths of tilewave.distributed, which Python counts.
Counter signalled("overlap.signalled"), baseline("overlap.baseline"), plain("overlap.plain");

at::Tensor gemm_real(const at::Tensor& a, const at::Tensor& b, const Bias& bias,
                     std::int64_t free_sms) {
  check_product(a, b, bias, free_sms);
  if (const Problem reason = a.is_cuda() ? why_gemm_refuses(a) : device_reason(a)) {
    if (a.is_cuda()) refuse_if_strict("gemm", *reason);
    gemms_handed_back.add();
    return bias ? at::addmm(*bias, a, b) : at::mm(a, b);
  }
  at::Tensor out;
  if (a.numel() == 0 || b.numel() == 0) {
    out = at::empty({a.size(0), b.size(1)}, a.options());
    bias ? out.copy_(*bias) : out.zero_();
  } else {
    out = launch_gemm(a, b, bias, static_cast<int>(free_sms));
  }
  gemms_served.add();
  return out;
}

at::Tensor gemm_fake(const at::Tensor& a, const at::Tensor& b, const Bias& bias,
                     std::int64_t free_sms) {
  check_product(a, b, bias, free_sms);
  return at::empty_symint({a.sym_size(0), b.sym_size(1)}, a.options());
}

at::Tensor gemm_op(const at::Tensor& a, const at::Tensor& b, const Bias& bias,
                   std::int64_t free_sms) {
  static const auto op = find_op<gemm_real>("tilewave::gemm");
  return op.call(a, b, bias, free_sms);
}

struct Gemm : torch::autograd::Function<Gemm> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static at::Tensor forward(AutogradContext* context, const at::Tensor& a, const at::Tensor& b,
                            const Bias& bias, std::int64_t free_sms) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    at::Tensor out = gemm_op(a, b, bias, free_sms);
    context->save_for_backward(
        {b.requires_grad() ? a : at::Tensor(), a.requires_grad() ? b : at::Tensor()});
    context->saved_data["free_sms"] = free_sms;
    context->saved_data["has_bias"] = bias.has_value();
    context->saved_data["b_is_transposed"] = b.sym_stride(0) == 1;
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& grad = grads[0];
    const auto product = [&](const at::Tensor& left, const at::Tensor& right) {
      return gemm_op(left, right, std::nullopt, context->saved_data["free_sms"].toInt());
    };
    variable_list results(4);
    if (context->needs_input_grad(0)) results[0] = product(grad, saved[1].mH());
    if (context->needs_input_grad(1)) {
      // In b's own layout, or autograd would copy a weight's gradient to transpose it.
      results[1] = context->saved_data["b_is_transposed"].toBool()
                       ? product(grad.t(), saved[0].conj()).t()
                       : product(saved[0].mH(), grad);
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      results[2] = grad.sum(0);
    }
    return results;
  }
};

at::Tensor gemm_with_gradient(const at::Tensor& a, const at::Tensor& b, const Bias& bias,
                              std::int64_t free_sms) {
  return Gemm::apply(a, b, bias, free_sms);
}

}  // namespace

void check_product(const at::Tensor& a, const at::Tensor& b, const Bias& bias,
                   std::int64_t free_sms) {
  TORCH_CHECK_VALUE(a.dim() == 2 && b.dim() == 2 && a.sym_size(1) == b.sym_size(0),
                    "gemm: a has sizes ", a.sym_sizes(), " and b ", b.sym_sizes(),
                    ", but they must be [m, k] and [k, n]");
  TORCH_CHECK_VALUE(!bias || (bias->dim() == 1 && bias->sym_size(0) == b.sym_size(1)),
                    "gemm: bias has sizes ", bias->sym_sizes(), ", but must be [", b.sym_size(1),
                    "], one for each column of b");
  const auto check_like_a = [&](const char* name, const at::Tensor& other) {
    TORCH_CHECK_VALUE(other.scalar_type() == a.scalar_type() && other.device() == a.device(),
                      "gemm: ", name, " is ", dtype_name(other), " on ", other.device(),
                      ", but must be ", dtype_name(a), " on ", a.device(), ", as a is");
  };
  check_like_a("b", b);
  if (bias) check_like_a("bias", *bias);
  TORCH_CHECK_VALUE(free_sms >= 0 && free_sms < 1024, "gemm: free_sms is ", free_sms,
                    ", but must be from 0 to two less than the GPU's SMs");
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("gemm(Tensor a, Tensor b, Tensor? bias, int free_sms) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.impl("gemm", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(gemm_real));
  library.impl("gemm", c10::DispatchKey::Meta, TORCH_FN(gemm_fake));
  library.impl("gemm", c10::DispatchKey::Autograd, TORCH_FN(gemm_with_gradient));
  cast_under_autocast(library, "gemm");
}

}  // namespace tilewave::binding
