// tilewave::gemm, and its form that adds to a tensor: the checks, the choice of kernel and the
// gradient.
#include "gemm/gemm_op.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>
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
using OutDtype = std::optional<at::ScalarType>;

Counter gemms_served("gemm.served"), gemms_handed_back("gemm.handed_back");

// The paths of tilewave.distributed, which Python counts.
Counter signalled("overlap.signalled"), chunked("overlap.chunked"), baseline("overlap.baseline"),
    plain("overlap.plain");

// Writes a @ b + bias to `out`, or adds it. A product that is added has no bias.
void multiply(const at::Tensor& a, const at::Tensor& b, const Bias& bias, at::Tensor out, bool adds,
              std::int64_t free_sms) {
  if (const Problem reason = a.is_cuda() ? why_gemm_refuses(a) : device_reason(a)) {
    if (a.is_cuda()) refuse_if_strict("gemm", *reason);
    gemms_handed_back.add();
    const auto wide = [&](const at::Tensor& each) { return each.to(out.scalar_type()); };
    if (adds) {
      out.addmm_(wide(a), wide(b));
    } else {
      bias ? at::addmm_out(out, wide(*bias), wide(a), wide(b)) : at::mm_out(out, wide(a), wide(b));
    }
    return;
  }
  if (a.numel() != 0 && b.numel() != 0) {
    launch_gemm(a, b, bias, out, adds, static_cast<int>(free_sms));
  } else if (!adds) {
    bias ? out.copy_(*bias) : out.zero_();
  }
  gemms_served.add();
}

void check_out_dtype(const char* name, at::ScalarType dtype, const at::Tensor& a) {
  TORCH_CHECK_VALUE(dtype == a.scalar_type() ||
                        (dtype == at::kFloat && at::isReducedFloatingType(a.scalar_type())),
                    "gemm: ", name, " is ", c10::getDtypeNames(dtype).first, ", but must be ",
                    dtype_name(a), " as a is, or float32 for a 16-bit product");
}

// A fake kernel is the real one without the product.
template <bool kMultiplies>
at::Tensor gemm_kernel(const at::Tensor& a, const at::Tensor& b, const Bias& bias,
                       std::int64_t free_sms, OutDtype out_dtype) {
  check_product(a, b, bias, free_sms);
  const at::ScalarType dtype = out_dtype.value_or(a.scalar_type());
  check_out_dtype("out_dtype", dtype, a);
  at::Tensor out = at::empty_symint({a.sym_size(0), b.sym_size(1)}, a.options().dtype(dtype));
  if constexpr (kMultiplies) multiply(a, b, bias, out, /*adds=*/false, free_sms);
  return out;
}

template <bool kMultiplies>
void add_gemm_kernel(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b,
                     std::int64_t free_sms) {
  check_product(a, b, std::nullopt, free_sms);
  check_out_dtype("add_to", sum.scalar_type(), a);
  TORCH_CHECK_VALUE(sum.dim() == 2 && sum.sym_size(0) == a.sym_size(0) &&
                        sum.sym_size(1) == b.sym_size(1) && sum.device() == a.device(),
                    "gemm: add_to has sizes ", sum.sym_sizes(), " on ", sum.device(),
                    ", but must have [", a.sym_size(0), ", ", b.sym_size(1), "] on ", a.device());
  if constexpr (kMultiplies) {
    at::assert_no_internal_overlap(sum);
    // Other blocks would read what one has added to.
    const auto apart = [&](const at::Tensor& each) {
      return each.is_alias_of(sum) && at::get_overlap_status(each, sum) != at::MemOverlapStatus::No
                 ? each.clone()
                 : each;
    };
    const bool is_by_columns = sum.stride(0) == 1 && sum.stride(1) != 1;
    is_by_columns ? multiply(apart(b).t(), apart(a).t(), std::nullopt, sum.t(), true, free_sms)
                  : multiply(apart(a), apart(b), std::nullopt, sum, true, free_sms);
  }
}

at::Tensor gemm_op(const at::Tensor& a, const at::Tensor& b, const Bias& bias,
                   std::int64_t free_sms, OutDtype out_dtype = {}) {
  static const auto op = find_op<gemm_kernel<true>>("tilewave::gemm");
  return op.call(a, b, bias, free_sms, out_dtype);
}

// As PyTorch's operators with `out`, this has no gradient.
void add_gemm_without_gradient(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b,
                               std::int64_t free_sms) {
  static const auto op = find_op<add_gemm_kernel<true>>("tilewave::_add_gemm");
  TORCH_CHECK_VALUE(!torch::autograd::compute_requires_grad(sum, a, b),
                    "gemm: add_to has no gradient, but an argument requires one. Call it under "
                    "torch.no_grad()");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.call(sum, a, b, free_sms);
  if (!sum.is_inference()) torch::autograd::impl::bump_version(sum);
}

struct Gemm : torch::autograd::Function<Gemm> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static at::Tensor forward(AutogradContext* context, const at::Tensor& a, const at::Tensor& b,
                            const Bias& bias, std::int64_t free_sms, OutDtype out_dtype) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    at::Tensor out = gemm_op(a, b, bias, free_sms, out_dtype);
    context->saved_data["dtype"] = a.scalar_type();
    context->save_for_backward(
        {b.requires_grad() ? a : at::Tensor(), a.requires_grad() ? b : at::Tensor()});
    context->saved_data["free_sms"] = free_sms;
    context->saved_data["has_bias"] = bias.has_value();
    context->saved_data["b_is_transposed"] = b.sym_stride(0) == 1;
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor grad = grads[0].to(context->saved_data["dtype"].toScalarType());
    const auto product = [&](const at::Tensor& left, const at::Tensor& right) {
      return gemm_op(left, right, std::nullopt, context->saved_data["free_sms"].toInt());
    };
    variable_list results(5);
    if (context->needs_input_grad(0)) results[0] = product(grad, saved[1].mH());
    if (context->needs_input_grad(1)) {
      // In b's own layout, or autograd would copy a weight's gradient to transpose it.
      results[1] = context->saved_data["b_is_transposed"].toBool()
                       ? product(grad.t(), saved[0].conj()).t()
                       : product(saved[0].mH(), grad);
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      results[2] = grads[0].sum(0);
    }
    return results;
  }
};

at::Tensor gemm_with_gradient(const at::Tensor& a, const at::Tensor& b, const Bias& bias,
                              std::int64_t free_sms, OutDtype out_dtype) {
  return Gemm::apply(a, b, bias, free_sms, out_dtype);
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
  library.def(
      "gemm(Tensor a, Tensor b, Tensor? bias, int free_sms, ScalarType? out_dtype=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.impl("gemm", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(gemm_kernel<true>));
  library.impl("gemm", c10::DispatchKey::Meta, TORCH_FN(gemm_kernel<false>));
  library.impl("gemm", c10::DispatchKey::Autograd, TORCH_FN(gemm_with_gradient));
  cast_under_autocast(library, "gemm");
  library.def("_add_gemm(Tensor(a!) sum, Tensor a, Tensor b, int free_sms) -> ()",
              {at::Tag::pt2_compliant_tag});
  library.impl("_add_gemm", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(add_gemm_kernel<true>));
  library.impl("_add_gemm", c10::DispatchKey::Meta, TORCH_FN(add_gemm_kernel<false>));
  library.impl("_add_gemm", c10::DispatchKey::Autograd, TORCH_FN(add_gemm_without_gradient));
  cast_under_autocast(library, "_add_gemm", {"sum"});
}

}  // namespace tilewave::binding
