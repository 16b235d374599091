# mypy: ignore-errors
"""The activations and their derivatives, on fp32 tiles.

Everything is built from exp2 and rsqrt, which are one instruction each, where a division or a libdevice
call takes several. Each formula keeps its relative precision in the tails, gives no NaN for a finite
argument, and follows PyTorch at the kinks. ACTIVATION is a key of `activations.ACTIVATIONS`, or None.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / √(2π)
# gelu_tanh(z) = z · σ(linear · z + cubic · z³), since (1 + tanh u) / 2 = σ(2u).
_GELU_LINEAR = tl.constexpr(1.5957691216057308)
_GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _reciprocal(x):
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def _clamp(z, low, high):
    return tl.minimum(tl.maximum(z, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def _sigmoid(z):
    return _reciprocal(1.0 + tl.exp2(z * -_LOG2_E))


@triton.jit
def _sigmoid_gradient(z):
    """σ(z) σ(−z), from the side on which the exponential cannot overflow."""
    decay = tl.exp2(tl.abs(z) * -_LOG2_E)
    larger = _reciprocal(1.0 + decay)
    return decay * larger * larger


@triton.jit
def _tanh(z):
    decay = tl.exp2(tl.abs(z) * (-2 * _LOG2_E))
    magnitude = (1.0 - decay) * _reciprocal(1.0 + decay)
    # 1 − decay cancels near zero, where three terms of the series are exact to fp32.
    square = z * z
    series = z + z * square * (square * (2 / 15) - 1 / 3)
    return tl.where(tl.abs(z) < 0.125, series, tl.where(z < 0, -magnitude, magnitude))


@triton.jit
def _gaussian(z):
    return tl.exp2(z * z * (-0.5 * _LOG2_E))


@triton.jit
def _normal_cdf(z):
    """Φ(z). 1 + erf cancels for negative z, so this computes the tail Φ(−|z|) itself.

    The polynomial is a minimax fit of Φ(−a) · exp(a² / 2), within 9e-7 of it for a up to 14.
    """
    t = _reciprocal(1.0 + 0.36 * tl.abs(z))
    fit = 0.180974936 + t * (-0.179779977 + t * 0.0470607325)
    fit = 0.143713116 + t * (0.141771472 + t * (0.139724602 + t * (0.0265348183 + t * fit)))
    tail = t * fit * _gaussian(z)
    return tl.where(z < 0, tail, 1.0 - tail)


@triton.jit
def activate(z, ACTIVATION: tl.constexpr, slope):
    if ACTIVATION == "relu":
        z = tl.maximum(z, 0.0, tl.PropagateNan.ALL)
    elif ACTIVATION == "relu6":
        z = _clamp(z, 0.0, 6.0)
    elif ACTIVATION == "leaky_relu":
        z = tl.where(z > 0, z, z * slope)
    elif ACTIVATION == "silu":
        z = z * _sigmoid(z)
    elif ACTIVATION == "gelu":
        z = z * _normal_cdf(z)
    elif ACTIVATION == "gelu_tanh":
        z = z * _sigmoid(z * (_GELU_LINEAR + _GELU_CUBIC * z * z))
    elif ACTIVATION == "sigmoid":
        z = _sigmoid(z)
    elif ACTIVATION == "tanh":
        z = _tanh(z)
    elif ACTIVATION == "hardswish":
        z = z * (_clamp(z + 3.0, 0.0, 6.0) * (1 / 6))
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
    return z


@triton.jit
def activation_gradient(z, ACTIVATION: tl.constexpr, slope):
    """The derivative of `activate` at the pre-activation z."""
    if ACTIVATION == "relu":
        gradient = tl.where(z <= 0, 0.0, 1.0)
    elif ACTIVATION == "relu6":
        gradient = tl.where((z <= 0) | (z >= 6), 0.0, 1.0)
    elif ACTIVATION == "leaky_relu":
        gradient = tl.where(z > 0, 1.0, slope)
    elif ACTIVATION == "silu":
        gate = _sigmoid(z)
        gradient = gate + z * gate * (1.0 - gate)
    elif ACTIVATION == "gelu":
        gradient = _normal_cdf(z) + z * _NORMAL_PEAK * _gaussian(z)
    elif ACTIVATION == "gelu_tanh":
        z = _clamp(z, -16.0, 16.0)  # saturated by then, and z² must stay finite
        inner = z * (_GELU_LINEAR + _GELU_CUBIC * z * z)
        gradient = _sigmoid(inner) + z * (_GELU_LINEAR + 3 * _GELU_CUBIC * z * z) * _sigmoid_gradient(inner)
    elif ACTIVATION == "sigmoid":
        gradient = _sigmoid_gradient(z)
    elif ACTIVATION == "tanh":
        gradient = 4.0 * _sigmoid_gradient(2.0 * z)
    elif ACTIVATION == "hardswish":
        gradient = tl.where(z <= -3, 0.0, tl.where(z < 3, z * (1 / 3) + 0.5, 1.0))
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
        gradient = tl.full(z.shape, 1.0, tl.float32)
    return gradient
