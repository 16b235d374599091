// The activations and their gradients, on arrays of vectors. NaN passes through as it does in torch.
// The GELU and NORMAL macros come from convops/core/activations.py.
#pragma once
#include "records.h"

// Both leave a NaN as it is.
INLINE Floats at_least(float low, Floats x) { return splat(low) > x ? splat(low) : x; }
INLINE Floats at_most(float high, Floats x) { return splat(high) < x ? splat(high) : x; }

INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }

// 2ᵗ = 2ⁿ × 2ᶠ, with n the nearest integer. Beyond the range it is exactly 0 or infinite.
INLINE Floats exp2(Floats t) {
  auto of_fraction = [](Floats f) {  // a fit with a relative error of 1e-7
    return 1 + f * (0.693146856f +
                    f * (0.240222379f + f * (0.0555089306f + f * (0.00967170723f + f * 0.00132186773f))));
  };
#if defined(__AVX512DQ__)
  Floats fraction, power;
  asm("vreduceps $8, %1, %0" : "=v"(fraction) : "v"(t));
  asm("vscalefps %2, %1, %0" : "=v"(power) : "v"(of_fraction(fraction)), "v"(t - fraction));
  return power;
#else
  // Adding 1.5 × 2²³ rounds to an integer, and leaves that, with the exponent's bias, in the low bits.
  constexpr float ROUNDER = 12582912 + 127;
  t = at_most(128, at_least(-127, t));
  Floats shifted = t + ROUNDER;
  return of_fraction(t - (shifted - ROUNDER)) * (Floats)((Bits)shifted << 23);
#endif
}

// exp(−rate × x)
INLINE Floats decay(float rate, Floats x) { return exp2(-rate * 1.44269504f * x); }

INLINE Floats sigmoid(Floats z) { return 1 / (1 + decay(1, z)); }

// σ(z) σ(−z), in a form that does not cancel where σ saturates.
INLINE Floats sigmoid_slope(Floats z) {
  Floats e = decay(1, magnitude(z));
  return e / ((1 + e) * (1 + e));
}

// Near 0 the quotient cancels, and the series takes over.
INLINE Floats hyperbolic_tangent(Floats z) {
  Floats e = decay(2, magnitude(z)), quotient = (1 - e) / (1 + e), square = z * z;
  Floats series = z * (1 + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315))));
  return square < 0.0625f ? series : z < 0 ? -quotient : quotient;
}

// exp(z) − 1 cancels near 0 too.
INLINE Floats elu(Floats z) {
  Floats series = z * (1 + z * (0.5f + z * (1.f / 6 + z * (1.f / 24 + z * (1.f / 120)))));
  return z < -0.125f ? decay(-1, z) - 1 : z < 0 ? series : z;
}

// The standard normal distribution function and its density.
struct Normal {
  Floats cdf, density;

  INLINE explicit Normal(Floats z) {
    constexpr float P[] = {NORMAL_TAIL};
    Floats bell = decay(0.5f, z * z), t = 1 / (1 + NORMAL_SCALE * magnitude(z)), sum = splat(P[0]);
    UNROLL for (unsigned i = 1; i < sizeof P / sizeof *P; i++) sum = sum * t + P[i];
    Floats tail = sum * t * bell;
    cdf = z < 0 ? tail : 1 - tail;
    density = NORMAL_PEAK * bell;
  }
};

INLINE Floats silu(Floats z) { return z / (1 + decay(1, z)); }

INLINE Floats silu_backward(Floats z, Floats grad) {
  Floats s = sigmoid(z);
  return grad * multiply_add(s, multiply_add(-z, s, z), s);
}

// z = activation(z)
INLINE void activate_in_line(const Activation& activation, Floats* values, Int count) {
  auto each = [&](auto function) INLINE_LAMBDA {
    for (Int i = 0; i < count; i++) values[i] = function(values[i]);
  };
  float slope = activation.slope;
  switch (activation.kind) {
    case Activation::NONE: return;
    case Activation::RELU: return each([](Floats z) { return at_least(0, z); });
    case Activation::RELU6: return each([](Floats z) { return at_most(6, at_least(0, z)); });
    case Activation::LEAKY_RELU: return each([=](Floats z) { return z > 0 ? z : z * slope; });
    case Activation::SILU: return each([](Floats z) { return silu(z); });
    case Activation::GELU: return each([](Floats z) { return z * Normal(z).cdf; });
    case Activation::GELU_TANH:
      return each([](Floats z) { return z * sigmoid(z * (GELU_LINEAR + GELU_CUBIC * z * z)); });
    case Activation::SIGMOID: return each([](Floats z) { return sigmoid(z); });
    case Activation::TANH: return each([](Floats z) { return hyperbolic_tangent(z); });
    case Activation::HARDSWISH:
      return each([](Floats z) { return z * (at_most(6, at_least(0, z + 3)) * (1.f / 6)); });
    case Activation::ELU: return each([](Floats z) { return elu(z); });
  }
}

// grad = grad × activation′(z)
INLINE void activate_backward_in_line(const Activation& activation, const Floats* pre_activations,
                                      Floats* grads, Int count) {
  auto each = [&](auto function) INLINE_LAMBDA {
    for (Int i = 0; i < count; i++) grads[i] = function(pre_activations[i], grads[i]);
  };
  float slope = activation.slope;
  switch (activation.kind) {
    case Activation::NONE: return;
    case Activation::RELU: return each([](Floats z, Floats grad) { return z <= 0 ? Floats{} : grad; });
    case Activation::RELU6:
      return each([](Floats z, Floats grad) { return z <= 0 || z >= 6 ? Floats{} : grad; });
    case Activation::LEAKY_RELU:
      return each([=](Floats z, Floats grad) { return z > 0 ? grad : grad * slope; });
    case Activation::SILU: return each([](Floats z, Floats grad) { return silu_backward(z, grad); });
    case Activation::GELU:
      return each([](Floats z, Floats grad) {
        Normal normal(z);
        return grad * (normal.cdf + z * normal.density);
      });
    case Activation::GELU_TANH:
      return each([](Floats z, Floats grad) {
        Floats square = at_most(256, z * z);  // saturated by then, and it must stay finite
        Floats s = sigmoid(z * (GELU_LINEAR + GELU_CUBIC * square));
        return grad * (s + z * s * (1 - s) * (GELU_LINEAR + 3 * GELU_CUBIC * square));
      });
    case Activation::SIGMOID: return each([](Floats z, Floats grad) { return grad * sigmoid_slope(z); });
    case Activation::TANH:
      return each([](Floats z, Floats grad) { return grad * (4 * sigmoid_slope(2 * z)); });
    case Activation::HARDSWISH:
      return each([](Floats z, Floats grad) {
        return z <= -3 ? Floats{} : z < 3 ? grad * (z * (1.f / 3) + 0.5f) : grad;
      });
    case Activation::ELU:
      return each([](Floats z, Floats grad) { return z < 0 ? grad * decay(-1, z) : grad; });
  }
}

// The same where the kind is not a constant.
OUT_OF_LINE inline void activate(const Activation& activation, Floats* values, Int count) {
  activate_in_line(activation, values, count);
}

OUT_OF_LINE inline void activate_backward(const Activation& activation, const Floats* pre_activations,
                                          Floats* grads, Int count) {
  activate_backward_in_line(activation, pre_activations, grads, count);
}

// The same on registers. SiLU, which follows the cheapest filters, stays in them. The others are called
// on a copy, since passing the array itself would keep it in memory all along.
template <int COUNT>
INLINE void activate(const Activation& activation, Floats (&z)[COUNT]) {
  if (activation.kind == Activation::SILU) {
    UNROLL for (int i = 0; i < COUNT; i++) z[i] = silu(z[i]);
  } else if (activation.kind != Activation::NONE) {
    Floats copy[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) copy[i] = z[i];
    activate(activation, copy, COUNT);
    UNROLL for (int i = 0; i < COUNT; i++) z[i] = copy[i];
  }
}

template <int COUNT>
INLINE void activate_backward(const Activation& activation, const Floats (&z)[COUNT],
                              Floats (&grads)[COUNT]) {
  if (activation.kind == Activation::SILU) {
    UNROLL for (int i = 0; i < COUNT; i++) grads[i] = silu_backward(z[i], grads[i]);
  } else {
    Floats z_copy[COUNT], copy[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) z_copy[i] = z[i], copy[i] = grads[i];
    activate_backward(activation, z_copy, copy, COUNT);
    UNROLL for (int i = 0; i < COUNT; i++) grads[i] = copy[i];
  }
}
