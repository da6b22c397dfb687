// AdamW's arithmetic, on one word of each array: a float, or a pair of 16-bit elements.
//
//   m = beta1 m + (1 - beta1) g
//   v = beta2 v + (1 - beta2) g^2
//   p = (1 - lr weight_decay) p - lr / (1 - beta1^t) m / (sqrt(v) / sqrt(1 - beta2^t) + eps)
//
// Where terms cancel, one float32 rounding is worth many units of the result. So each is spelled
// out, to fall where it does in PyTorch's machine code.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace tilewave::optimizer {

struct Hyperparameters {
  float lr;
  float beta1;
  float beta2;
  float eps;
  float weight_decay;
  float grad_sign;
};

// What follows from the values in device memory, for all elements of one tensor.
struct Coefficients {
  float decay;
  float step_size;
  float root_correction;
  float inverse_root_correction;
  float grad_scale;
};

__device__ __forceinline__ Coefficients coefficients_of(const Hyperparameters& hyper, float lr,
                                                        float step, float grad_scale) {
  const float root_correction = __fsqrt_rn(__fsub_rn(1, powf(hyper.beta2, step)));
  return {.decay = __fmul_rn(lr, hyper.weight_decay),
          .step_size = __fdiv_rn(lr, __fsub_rn(1, powf(hyper.beta1, step))),
          .root_correction = root_correction,
          .inverse_root_correction = __frcp_rn(root_correction),
          .grad_scale = grad_scale};
}

// Both have a relative error of at most 2^-23.
__device__ __forceinline__ float approximate_sqrt(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}
__device__ __forceinline__ float approximate_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

template <class T>
__device__ __forceinline__ float widen(std::uint32_t pair, int half) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(__ushort_as_half(pair >> (16 * half)));
  } else {
    return __uint_as_float(half == 0 ? pair << 16 : pair & 0xFFFF0000);
  }
}

template <class T>
__device__ __forceinline__ std::uint32_t narrow(const float (&values)[2]) {
  if constexpr (std::is_same_v<T, __half>) {
    return __builtin_bit_cast(std::uint32_t, __half2_raw(__floats2half2_rn(values[0], values[1])));
  } else {
    return __builtin_bit_cast(std::uint32_t,
                              __nv_bfloat162_raw(__floats2bfloat162_rn(values[0], values[1])));
  }
}

// One element's step, up to the quotient that is taken from the parameter.
struct Step {
  float unscaled, m, v, decayed, numerator;

  template <bool kUnscales>
  __device__ __forceinline__ static Step of(float p, float grad, float m, float v,
                                            const Hyperparameters& hyper, const Coefficients& own) {
    if constexpr (kUnscales) grad = __fdiv_rn(grad, own.grad_scale);
    const float g = __fmul_rn(grad, hyper.grad_sign);
    const float square = __fmul_rn(g, g);
    m = fmaf(hyper.beta1, m, fmaf(-hyper.beta1, g, g));
    v = fmaf(hyper.beta2, v, fmaf(-hyper.beta2, square, square));
    // A decay of 0 would still turn an infinity into NaN.
    if (hyper.weight_decay != 0) p = fmaf(-own.decay, p, p);
    return {grad, m, v, p, __fmul_rn(own.step_size, m)};
  }

  __device__ __forceinline__ float param(const Hyperparameters& hyper,
                                         const Coefficients& own) const {
    const float denominator = __fadd_rn(__fdiv_rn(__fsqrt_rn(v), own.root_correction), hyper.eps);
    return __fsub_rn(decayed, __fdiv_rn(numerator, denominator));
  }
};

template <class T, bool kUnscales>
  requires std::is_same_v<T, float>
__device__ __forceinline__ void update_word(std::uint32_t& param, std::uint32_t& grad,
                                            std::uint32_t& exp_avg, std::uint32_t& exp_avg_sq,
                                            const Hyperparameters& hyper, const Coefficients& own) {
  const Step step =
      Step::of<kUnscales>(__uint_as_float(param), __uint_as_float(grad), __uint_as_float(exp_avg),
                          __uint_as_float(exp_avg_sq), hyper, own);
  param = __float_as_uint(step.param(hyper, own));
  grad = __float_as_uint(step.unscaled);
  exp_avg = __float_as_uint(step.m);
  exp_avg_sq = __float_as_uint(step.v);
}

// A correctly rounded root and two divisions would double the instructions, and far more for zeros
// and subnormals, which the state of an unused embedding is full of. So the quotient is bracketed
// first. Rounding is monotonic: if both ends give the same 16 bits, so does the exact value.
template <class T, bool kUnscales>
  requires(sizeof(T) == 2)
__device__ __forceinline__ void update_word(std::uint32_t& param, std::uint32_t& grad,
                                            std::uint32_t& exp_avg, std::uint32_t& exp_avg_sq,
                                            const Hyperparameters& hyper, const Coefficients& own) {
  // The two approximations and the roundings on both routes come to 10 * 2^-24.
  constexpr float kMargin = 0x1p-19F;
  Step steps[2];
  float shorter[2], longer[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    steps[i] = Step::of<kUnscales>(widen<T>(param, i), widen<T>(grad, i), widen<T>(exp_avg, i),
                                   widen<T>(exp_avg_sq, i), hyper, own);
    const float p = steps[i].decayed, numerator = steps[i].numerator;
    const float reciprocal = approximate_reciprocal(
        fmaf(approximate_sqrt(steps[i].v), own.inverse_root_correction, hyper.eps));
    shorter[i] = __fsub_rn(p, __fmul_rn(numerator, __fmul_rn(reciprocal, 1 - kMargin)));
    longer[i] = __fsub_rn(p, __fmul_rn(numerator, __fmul_rn(reciprocal, 1 + kMargin)));
  }
  const auto& [low, high] = steps;
  if constexpr (kUnscales) grad = narrow<T>({low.unscaled, high.unscaled});
  exp_avg = narrow<T>({low.m, high.m});
  exp_avg_sq = narrow<T>({low.v, high.v});
  param = narrow<T>(shorter);
  if (param != narrow<T>(longer))
    param = narrow<T>({low.param(hyper, own), high.param(hyper, own)});
}

}  // namespace tilewave::optimizer
