#include "layers/arguments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <ostream>

#include "runtime/addresses.h"
#include "runtime/dtype.h"
#include "runtime/require.h"

namespace tilewave::layers {
namespace {

struct Sizes {
  std::array<std::int64_t, 4> of;

  friend std::ostream& operator<<(std::ostream& text, const Sizes& sizes) {
    const auto& [a, b, c, d] = sizes.of;
    return text << '[' << a << ", " << b << ", " << c << ", " << d << ']';
  }
};

bool is_present(const TensorView& view) { return view.data != nullptr; }

// What a view is for, and what it must look like.
struct Rule {
  Sizes sizes;
  std::optional<DType> dtype = std::nullopt;
  bool is_optional = false;
  bool is_result = false;

  Rule in(DType wanted) const { return {sizes, wanted, is_optional, is_result}; }
  Rule optional() const { return {sizes, dtype, true, is_result}; }
  Rule result() const { return {sizes, dtype, is_optional, true}; }
};

// Checks the views of one call, beginning with the one that sets its sizes.
class Views {
 public:
  Views(const char* operation, const char* name, const TensorView& first)
      : whole{{first.sizes}}, one_row{{{1, 1, 1, first.sizes[3]}}}, operation_(operation) {
    check(name, first, whole);
  }

  void check(const char* name, const TensorView& view, const Rule& rule) const {
    if (rule.is_optional && !is_present(view)) return;
    const auto need = [&](bool holds, const auto&... parts) {
      require(holds, operation_, ": ", name, parts...);
    };
    const Sizes sizes{view.sizes};
    need(sizes.of == rule.sizes.of, " has sizes ", sizes, ", but must have ", rule.sizes);
    need(view.dtype < DType::kBool, " is ", dtype_name(view.dtype),
         ", but must be float16, bfloat16 or float32");
    const DType dtype = rule.dtype.value_or(view.dtype);
    need(view.dtype == dtype, " is ", dtype_name(view.dtype), ", but must be ", dtype_name(dtype));
    double rows = 1;
    for (int dim = 0; dim < 3; ++dim) rows *= static_cast<double>(view.sizes[dim]);
    need(std::ranges::min(view.sizes) >= 0 && rows <= kMaxLayerRows &&
             view.sizes[3] <= kMaxLayerWidth,
         " has sizes ", sizes, ", but must have up to 2^30 rows of up to 2^23 elements");
    if (is_empty(view)) return;
    need(is_present(view) && is_aligned(view.data, element_bytes(dtype)),
         " must have an address that is a multiple of its element's size");
    need(view.sizes[3] == 1 || view.strides[3] == 1, " has a last stride of ", view.strides[3],
         ", but must have 1");
    for (int dim = 0; rule.is_result && dim < 3; ++dim) {
      need(view.sizes[dim] == 1 || std::abs(view.strides[dim]) >= view.sizes[3], " has strides ",
           Sizes{view.strides}, ", so its rows overlap");
    }
  }

  void check_together(const char* names, const TensorView& one, const TensorView& other) const {
    require(is_present(one) == is_present(other), operation_, ": ", names,
            " must both be given, or neither");
  }

  Rule whole, one_row;

 private:
  const char* operation_;
};

void check_options(const NormOptions& options, const TensorView& bias) {
  require(std::isfinite(options.eps) && options.eps >= 0, "norm: eps is ", options.eps,
          ", but must be finite and not negative");
  require(std::isfinite(options.weight_offset), "norm: weight_offset is ", options.weight_offset,
          ", but must be finite");
  require(options.subtracts_mean || !is_present(bias), "norm: a bias needs subtracts_mean");
}

Views check_inputs(const TensorView& x, const TensorView& up, Activation activation) {
  require(activation <= Activation::kGeluSigmoid, "activation: ", static_cast<int>(activation),
          " is no Activation");
  const Views views("activation", "x", x);
  views.check("up", up, views.whole.in(x.dtype).optional());
  return views;
}

}  // namespace

void check(const NormForward& call, const NormOptions& options) {
  const Views views("norm", "x", call.x);
  const Rule like_x = views.whole.in(call.x.dtype).optional();
  views.check("out", call.out, views.whole.result());
  views.check("weight", call.weight, views.one_row.optional());
  views.check("bias", call.bias, views.one_row.optional());
  views.check("residual", call.residual, like_x);
  views.check("sum", call.sum, like_x.result());
  require(is_present(call.sum) || !is_present(call.residual), "norm: a residual needs a sum");
  check_options(options, call.bias);
}

void check(const NormBackward& call, const NormOptions& options) {
  const Views views("norm", "x", call.x);
  const Rule like_x = views.whole.in(call.x.dtype);
  views.check("weight", call.weight, views.one_row.optional());
  views.check("grad_out", call.grad_out, views.whole);
  views.check("grad_x", call.grad_x, like_x.result());
  views.check("grad_weight", call.grad_weight, views.one_row.optional());
  views.check("grad_bias", call.grad_bias, views.one_row.optional());
  views.check("grad_sum", call.grad_sum, like_x.optional());
  check_options(options, call.grad_bias);
}

void check(const Rotary& call, const RotaryOptions& options) {
  const Views views("rotary", "x", call.x);
  views.check("out", call.out, views.whole.result());
  const auto [batch, heads, tokens, dim] = call.x.sizes;
  const std::int64_t turned = options.rotary_dim;
  require(turned > 0 && turned <= dim && turned % 2 == 0, "rotary: rotary_dim is ", turned,
          ", but must be even, and from 2 to the head dim, ", dim);
  const auto& given = call.cos.sizes;
  const Rule table{{{given[0] == 1 ? 1 : batch, 1, given[2] == 1 ? 1 : tokens,
                     given[3] == turned / 2 ? turned / 2 : turned}}};
  views.check("cos", call.cos, table);
  views.check("sin", call.sin, table.in(call.cos.dtype));
}

void check(const ActivationForward& call, Activation activation) {
  const Views views = check_inputs(call.x, call.up, activation);
  views.check("out", call.out, views.whole.result());
}

void check(const ActivationBackward& call, Activation activation) {
  const Views views = check_inputs(call.x, call.up, activation);
  const Rule like_x = views.whole.in(call.x.dtype).result();
  views.check("grad_out", call.grad_out, views.whole);
  views.check("grad_x", call.grad_x, like_x);
  views.check("grad_up", call.grad_up, like_x.optional());
  views.check("out", call.out, views.whole.in(call.grad_out.dtype).result().optional());
  views.check_together("up and grad_up", call.up, call.grad_up);
}

void check(const CrossEntropy& call, const float* loss, const TensorView* grad_logits,
           const CrossEntropyOptions& options) {
  const Views views("cross_entropy", "logits", call.logits);
  const auto [batch, heads, rows, width] = call.logits.sizes;
  require(batch == 1 && heads == 1 && width > 0, "cross_entropy: logits has sizes ",
          views.whole.sizes, ", but must be [1, 1, rows, vocabulary], with a vocabulary");
  views.check("copy", call.copy, views.whole.in(call.logits.dtype).optional().result());
  if (grad_logits != nullptr) {
    views.check("grad_logits", *grad_logits, views.whole.in(call.logits.dtype).result());
  }
  require(options.reduction <= Reduction::kMean,
          "cross_entropy: ", static_cast<int>(options.reduction), " is no Reduction");
  require(options.softcap == 0 || (std::isnormal(options.softcap) && options.softcap > 0),
          "cross_entropy: softcap is ", options.softcap, ", but must be 0, or positive and finite");
  const bool has_loss = rows > 0 || options.reduction != Reduction::kNone;
  require(call.saved != nullptr && (call.labels != nullptr || rows == 0) &&
              (loss != nullptr || !has_loss),
          "cross_entropy: labels, saved and the loss or its gradient must not be null");
}

}  // namespace tilewave::layers
