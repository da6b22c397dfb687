// SiLU and the GELUs. Each is f(x) = x p(x), where p rises from 0 to 1.
#pragma once

#include <initializer_list>
#include <numbers>

#include "tilewave/layers.h"

namespace tilewave::layers {

inline constexpr float kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

// p(x) = sigmoid(linear x + cubic x^3). That covers tanh, as (1 + tanh(t)) / 2 = sigmoid(2 t).
struct Sigmoid {
  float linear, cubic;

  // Finite, so that a `cubic` of 0 gives 0.
  __device__ static float square(float x) { return fminf(x * x, 1e30F); }

  __device__ float p(float x) const {
    return __fdividef(1, 1 + __expf(-x * (linear + cubic * square(x))));
  }

  // x p'(x)
  __device__ float slope(float x, float p) const {
    return p * (1 - p) * x * (linear + 3 * cubic * square(x));
  }
};

// p is the normal distribution function, by formula 26.2.17 of Abramowitz and Stegun. Its error,
// under 7.5e-8, is that of rounding 1 + erf, and erff's instructions would set the kernel's pace.
struct Normal {
  __device__ static float density(float x) { return kSqrtTwoOverPi / 2 * __expf(-0.5F * x * x); }

  __device__ float p(float x) const {
    const float t = __fdividef(1, 1 + 0.2316419F * fabsf(x));
    float series = 1.330274429F;
    for (const float next : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
      series = series * t + next;
    }
    const float tail = series * t * density(x);
    return x < 0 ? tail : 1 - tail;
  }

  __device__ float slope(float x, float /*p*/) const { return x * density(x); }
};

template <class Use>
void with_curve(Activation activation, const Use& use) {
  if (activation == Activation::kGelu) return use(Normal{});
  if (activation == Activation::kGeluTanh) {
    return use(Sigmoid{2 * kSqrtTwoOverPi, 2 * kSqrtTwoOverPi * 0.044715F});
  }
  use(Sigmoid{activation == Activation::kSilu ? 1 : 1.702F, 0});
}

}  // namespace tilewave::layers
