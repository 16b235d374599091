// The activations and their gradients, in fp32. Codes and macros come from convops/core/activations.py.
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

// Metal has no expm1, and exp(z) - 1 cancels near 0.
inline float elu(float z) {
  if (z >= 0.0f) return z;
  if (z < -0.125f) return metal::precise::exp(z) - 1.0f;
  return z * (1.0f + z * (0.5f + z * (1.0f / 6.0f + z * (1.0f / 24.0f + z * (1.0f / 120.0f)))));
}

inline float bell(float z) { return metal::precise::exp(-0.5f * z * z); }

constant constexpr float TAIL_FIT[] = {NORMAL_TAIL};
constant constexpr int TAIL_TERMS = int(sizeof(TAIL_FIT) / sizeof(float));

inline float normal_cdf(float z) {
  const float t = 1.0f / (1.0f + NORMAL_SCALE * metal::abs(z));
  float p = TAIL_FIT[0];
#pragma unroll
  for (int i = 1; i < TAIL_TERMS; ++i) p = metal::fma(p, t, TAIL_FIT[i]);
  const float tail = t * p * bell(z);
  return z < 0.0f ? tail : 1.0f - tail;
}

inline float activate(float z, int activation, float slope) {
  if (activation == IDENTITY || is_nan(z)) return z;
  switch (activation) {
    case RELU: return metal::max(z, 0.0f);
    case RELU6: return metal::clamp(z, 0.0f, 6.0f);
    case LEAKY_RELU: return z > 0.0f ? z : z * slope;
    case SILU: return z * logistic(z);
    case GELU: return z * normal_cdf(z);
    case GELU_TANH: return z * logistic(z * (GELU_LINEAR + GELU_CUBIC * z * z));
    case SIGMOID: return logistic(z);
    case TANH: return metal::precise::tanh(z);
    case HARDSWISH: return z * (metal::clamp(z + 3.0f, 0.0f, 6.0f) / 6.0f);
    case ELU: return elu(z);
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
    case GELU: return grad * (normal_cdf(z) + z * NORMAL_PEAK * bell(z));
    case GELU_TANH: {
      const float square = metal::min(z * z, 256.0f);  // saturated by then, and it must stay finite
      const float inner = z * (GELU_LINEAR + GELU_CUBIC * square);
      const float rate = GELU_LINEAR + 3.0f * GELU_CUBIC * square;
      return grad * (logistic(inner) + z * logistic_slope(inner) * rate);
    }
    case SIGMOID: return grad * logistic_slope(z);
    case TANH: return grad * (4.0f * logistic_slope(2.0f * z));
    case HARDSWISH: return z <= -3.0f ? 0.0f : z < 3.0f ? grad * (z / 3.0f + 0.5f) : grad;
    case ELU: return z < 0.0f ? grad * metal::precise::exp(z) : grad;
    default: return grad;
  }
}
