// The activations and their gradients, on arrays of vectors. NaN passes through as it does in torch.
#pragma once
#include "vector.h"

struct Activation {
  // In the order of ACTIVATIONS in convops/activations.py.
  enum Kind : Int { NONE, RELU, RELU6, LEAKY_RELU, SILU, GELU, GELU_TANH, SIGMOID, TANH, HARDSWISH } kind;
  double slope;
};

// Both leave a NaN as it is.
INLINE Floats at_least(float low, Floats x) { return splat(low) > x ? splat(low) : x; }
INLINE Floats at_most(float high, Floats x) { return splat(high) < x ? splat(high) : x; }

constexpr unsigned SIGN_BIT = 0x80000000;
INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & ~SIGN_BIT); }

// eˣ as scale × (1 + fraction), where scale is a power of two: exactly 0 or infinite beyond the range.
struct Exponential {
  Floats scale, fraction;

  INLINE explicit Exponential(Floats x) {
    x = at_most(89, at_least(-88, x));
    // Adding 1.5 × 2²³ rounds to an integer, and leaves that, with the exponent's bias, in the low bits.
    constexpr float ROUNDER = 12582912 + 127;
    Floats shifted = x * 1.44269504f + ROUNDER;
    Floats r = x - (shifted - ROUNDER) * 0.693147181f;
    scale = (Floats)((Bits)shifted << 23);
    // A fit of eʳ − 1 on |r| ≤ ln 2 / 2, with a relative error of 5e-7.
    fraction = r * (1 + r * (0.499993715f + r * (0.16666541f + r * (0.0418757406f + r * 0.00836677165f))));
  }

  INLINE Floats value() const { return scale * (1 + fraction); }
  INLINE Floats minus_one() const { return scale * fraction + (scale - 1); }
};

INLINE Floats sigmoid(Floats z) { return 1 / (1 + Exponential(-z).value()); }

// σ(z) σ(−z), in a form that does not cancel where σ saturates.
INLINE Floats sigmoid_slope(Floats z) {
  Floats e = Exponential(-magnitude(z)).value();
  return e / ((1 + e) * (1 + e));
}

INLINE Floats hyperbolic_tangent(Floats z) {
  Floats m = Exponential(-2 * magnitude(z)).minus_one();
  return (Floats)((Bits)magnitude(m / (2 + m)) | ((Bits)z & SIGN_BIT));
}

// The standard normal distribution function and its density.
struct Normal {
  Floats cdf, density;

  INLINE explicit Normal(Floats z) {
    // A fit of Φ(−|z|) / exp(−z² / 2) as t × P(t), with a relative error of 1.4e-7.
    constexpr float P[] = {0.0366490845f, -0.161172766f, 0.213037151f, -0.0596920735f,
                           0.131666491f,  0.0989938481f, 0.120898204f, 0.119620067f};
    Floats bell = Exponential(-0.5f * z * z).value(), t = 1 / (1 + 0.3f * magnitude(z)), sum = splat(P[0]);
    UNROLL for (int i = 1; i < 8; i++) sum = sum * t + P[i];
    Floats tail = sum * t * bell;
    cdf = z < 0 ? tail : 1 - tail;
    density = 0.39894228f * bell;
  }
};

// gelu_tanh(z) = z σ(z (A + B z²))
constexpr float GELU_A = 1.59576912f, GELU_B = GELU_A * 0.044715f;

// z = activation(z)
OUT_OF_LINE inline void activate(const Activation& activation, Floats* values, Int count) {
  auto each = [&](auto function) INLINE_LAMBDA {
    for (Int i = 0; i < count; i++) values[i] = function(values[i]);
  };
  float slope = activation.slope;
  switch (activation.kind) {
    case Activation::NONE: return;
    case Activation::RELU: return each([](Floats z) { return at_least(0, z); });
    case Activation::RELU6: return each([](Floats z) { return at_most(6, at_least(0, z)); });
    case Activation::LEAKY_RELU: return each([=](Floats z) { return z > 0 ? z : z * slope; });
    case Activation::SILU: return each([](Floats z) { return z / (1 + Exponential(-z).value()); });
    case Activation::GELU: return each([](Floats z) { return z * Normal(z).cdf; });
    case Activation::GELU_TANH:
      return each([](Floats z) { return z * sigmoid(z * (GELU_A + GELU_B * z * z)); });
    case Activation::SIGMOID: return each([](Floats z) { return sigmoid(z); });
    case Activation::TANH: return each([](Floats z) { return hyperbolic_tangent(z); });
    case Activation::HARDSWISH:
      return each([](Floats z) { return z * (at_most(6, at_least(0, z + 3)) * (1.f / 6)); });
  }
}

// grad = grad × activation′(z)
OUT_OF_LINE inline void activate_backward(const Activation& activation, const Floats* pre_activations,
                                          float* grads, Int count) {
  auto each = [&](auto function) INLINE_LAMBDA {
    for (Int i = 0; i < count; i++, grads += LANES) store(grads, function(pre_activations[i], load(grads)));
  };
  float slope = activation.slope;
  switch (activation.kind) {
    case Activation::NONE: return;
    case Activation::RELU: return each([](Floats z, Floats grad) { return z <= 0 ? Floats{} : grad; });
    case Activation::RELU6:
      return each([](Floats z, Floats grad) { return z > 0 && z < 6 ? grad : Floats{}; });
    case Activation::LEAKY_RELU:
      return each([=](Floats z, Floats grad) { return z > 0 ? grad : grad * slope; });
    case Activation::SILU:
      return each([](Floats z, Floats grad) {
        Floats s = sigmoid(z);
        return grad * s * (1 + z * (1 - s));
      });
    case Activation::GELU:
      return each([](Floats z, Floats grad) {
        Normal normal(z);
        return grad * (normal.cdf + z * normal.density);
      });
    case Activation::GELU_TANH:
      return each([](Floats z, Floats grad) {
        Floats s = sigmoid(z * (GELU_A + GELU_B * z * z));
        return grad * s * (1 + z * (1 - s) * (GELU_A + 3 * GELU_B * z * z));
      });
    case Activation::SIGMOID: return each([](Floats z, Floats grad) { return grad * sigmoid_slope(z); });
    case Activation::TANH: return each([](Floats z, Floats grad) { return grad * 4 * sigmoid_slope(2 * z); });
    case Activation::HARDSWISH:
      return each([](Floats z, Floats grad) {
        return z <= -3 ? Floats{} : z >= 3 ? grad : grad * (z * (1.f / 3) + 0.5f);
      });
  }
}
