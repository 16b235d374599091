// The activations and their gradients, in fp32. The codes come from the table in convops/core/activations.py.
//
// PyTorch compiles with IEEE arithmetic unless PYTORCH_MPS_FAST_MATH is set. For that case the functions
// are the precise ones, no exponential can overflow, and NaN is recognised by its bits.

inline bool is_nan(float z) { return (as_type<uint>(z) & 0x7fffffffu) > 0x7f800000u; }

inline float logistic(float z) {
  const float decay = metal::precise::exp(-metal::abs(z));
  return (z < 0.0f ? decay : 1.0f) / (1.0f + decay);
}

inline float logistic_slope(float z) {
  const float decay = metal::precise::exp(-metal::abs(z));
  return decay / ((1.0f + decay) * (1.0f + decay));
}

inline float bell(float z) { return metal::precise::exp(-0.5f * z * z); }

// Metal has no erf. The tail beyond |z| is t P(t) bell(z) with t = 1 / (1 + |z| / 4), where P is a
// least-squares fit on |z| <= 14 with a relative error under 1e-6, so small values keep their digits.
inline float normal_cdf(float z) {
  const float t = 1.0f / (1.0f + 0.25f * metal::abs(z));
  float p = -0.0304525662f;
  p = metal::fma(p, t, 0.0491986014f);
  p = metal::fma(p, t, 0.0696518794f);
  p = metal::fma(p, t, 0.0164757241f);
  p = metal::fma(p, t, 0.109718002f);
  p = metal::fma(p, t, 0.084634915f);
  p = metal::fma(p, t, 0.101125091f);
  p = metal::fma(p, t, 0.0996481031f);
  const float tail = t * p * bell(z);
  return z < 0.0f ? tail : 1.0f - tail;
}

// gelu_tanh(z) = z (1 + tanh u) / 2 = z logistic(2u), and 2u = z (LINEAR + CUBIC z^2).
constant constexpr float LINEAR = 1.5957691216f;
constant constexpr float CUBIC = 0.0713548163f;

inline float activate(float z, int activation, float slope) {
  if (activation == IDENTITY || is_nan(z)) return z;
  switch (activation) {
    case RELU: return metal::max(z, 0.0f);
    case RELU6: return metal::clamp(z, 0.0f, 6.0f);
    case LEAKY_RELU: return z > 0.0f ? z : z * slope;
    case SILU: return z * logistic(z);
    case GELU: return z * normal_cdf(z);
    case GELU_TANH: return z * logistic(z * (LINEAR + CUBIC * z * z));
    case SIGMOID: return logistic(z);
    case TANH: return metal::precise::tanh(z);
    case HARDSWISH: return z * metal::clamp(z + 3.0f, 0.0f, 6.0f) / 6.0f;
    default: return z;
  }
}

// The gradient of z, given that of activate(z). As in torch, a flat stretch gives 0 whatever `grad` holds.
inline float activation_gradient(float grad, float z, int activation, float slope) {
  switch (activation) {
    case RELU: return z <= 0.0f ? 0.0f : grad;
    case RELU6: return z <= 0.0f || z >= 6.0f ? 0.0f : grad;
    case LEAKY_RELU: return z > 0.0f ? grad : grad * slope;
    case SILU: return grad * (logistic(z) + z * logistic_slope(z));
    case GELU: return grad * (normal_cdf(z) + z * 0.3989422804f * bell(z));
    case GELU_TANH: {
      const float inner = z * (LINEAR + CUBIC * z * z);
      return grad * (logistic(inner) + z * logistic_slope(inner) * (LINEAR + 3.0f * CUBIC * z * z));
    }
    case SIGMOID: return grad * logistic_slope(z);
    case TANH: return grad * 4.0f * logistic_slope(2.0f * z);
    case HARDSWISH: return z <= -3.0f ? 0.0f : z < 3.0f ? grad * (z / 3.0f + 0.5f) : grad;
    default: return grad;
  }
}
