# mypy: ignore-errors
"""The activations and their derivatives, on fp32 tiles.

Everything is built from exp2 and rsqrt, which are one instruction each, where a division or a libdevice
call takes several. Each formula keeps its relative precision in the tails, gives no NaN for a finite
argument, and follows PyTorch at the kinks. ACTIVATION is a key of `activations.ACTIVATIONS`, or None.
"""

import triton
import triton.language as tl

from convops.core.activations import CONSTANTS, NORMAL_TAIL

_LOG2_E = tl.constexpr(1.4426950408889634)
_GELU_LINEAR = tl.constexpr(CONSTANTS["GELU_LINEAR"])
_GELU_CUBIC = tl.constexpr(CONSTANTS["GELU_CUBIC"])
_NORMAL_PEAK = tl.constexpr(CONSTANTS["NORMAL_PEAK"])
_NORMAL_SCALE = tl.constexpr(CONSTANTS["NORMAL_SCALE"])
_P6, _P5, _P4, _P3, _P2, _P1, _P0 = map(tl.constexpr, NORMAL_TAIL)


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
def _elu(z):
    # exp(z) − 1 cancels near zero too.
    series = z + z * z * (0.5 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120))))
    return tl.where(z < -0.125, tl.exp2(z * _LOG2_E) - 1.0, tl.where(z < 0, series, z))


@triton.jit
def _gaussian(z):
    return tl.exp2(z * z * (-0.5 * _LOG2_E))


@triton.jit
def _normal_cdf(z):
    t = _reciprocal(1.0 + _NORMAL_SCALE * tl.abs(z))
    fit = _P0 + t * (_P1 + t * (_P2 + t * (_P3 + t * (_P4 + t * (_P5 + t * _P6)))))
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
    elif ACTIVATION == "elu":
        z = _elu(z)
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
    return z


@triton.jit
def activate_backward(grad, z, ACTIVATION: tl.constexpr, slope):
    """The gradient of z, given that of `activate(z)`. A flat stretch gives 0 whatever `grad` holds."""
    if ACTIVATION == "relu":
        grad = tl.where(z <= 0, 0.0, grad)
    elif ACTIVATION == "relu6":
        grad = tl.where((z <= 0) | (z >= 6), 0.0, grad)
    elif ACTIVATION == "leaky_relu":
        grad = tl.where(z > 0, grad, grad * slope)
    elif ACTIVATION == "silu":
        gate = _sigmoid(z)
        grad *= gate + z * gate * (1.0 - gate)
    elif ACTIVATION == "gelu":
        grad *= _normal_cdf(z) + z * _NORMAL_PEAK * _gaussian(z)
    elif ACTIVATION == "gelu_tanh":
        square = tl.minimum(z * z, 256.0)  # saturated by then, and it must stay finite
        inner = z * (_GELU_LINEAR + _GELU_CUBIC * square)
        grad *= _sigmoid(inner) + z * _sigmoid_gradient(inner) * (_GELU_LINEAR + 3 * _GELU_CUBIC * square)
    elif ACTIVATION == "sigmoid":
        grad *= _sigmoid_gradient(z)
    elif ACTIVATION == "tanh":
        grad *= 4.0 * _sigmoid_gradient(2.0 * z)
    elif ACTIVATION == "hardswish":
        grad = tl.where(z <= -3, 0.0, tl.where(z < 3, grad * (z * (1 / 3) + 0.5), grad))
    elif ACTIVATION == "elu":
        grad = tl.where(z < 0, grad * tl.exp2(z * _LOG2_E), grad)
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
    return grad
