"""Kernels of liger-kernel and fla-core, run through their own launchers, against plain formulas."""

from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from convops.testing import compile_for, emulate
from convops.testing.compare import assert_near, tensors_in

pytestmark = [
    pytest.mark.slow,
    pytest.mark.models,
    pytest.mark.filterwarnings("ignore:Triton is not supported"),
]

ROWS, TOKENS = (6, 40), (2, 70, 2, 16)  # neither fills its tiles
LABELS = torch.tensor([3, 39, -100, 0, 7, 7])


def rms_norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-5)


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def sparsemax(x):
    thresholds = (x.sort(descending=True)[0].cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
    return (x - thresholds.amax(-1, keepdim=True)).relu()


ANGLES = torch.linspace(0, 9, 40).view(1, 5, 8).repeat(1, 1, 2)


def rotated(x):
    return x * ANGLES.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * ANGLES.sin()


TARGET = torch.linspace(-2, 2, 240).view(ROWS).softmax(-1)

# Each has a call of the library, a formula, and the shapes of its arguments.
LIGER = {
    "softmax": (lambda L, x: L.liger_softmax(x), lambda x: x.softmax(-1), [ROWS]),
    "sparsemax": (lambda L, x: L.liger_sparsemax(x), sparsemax, [ROWS]),
    "swiglu": (lambda L, a, b: L.liger_swiglu(a, b), lambda a, b: F.silu(a) * b, [ROWS] * 2),
    "geglu": (
        lambda L, a, b: L.liger_geglu(a, b),
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        [ROWS] * 2,
    ),
    "relu_squared": (lambda L, x: L.liger_relu_squared(x), lambda x: x.relu() ** 2, [ROWS]),
    "rms_norm": (lambda L, x, w: L.liger_rms_norm(x, w, 1e-5), rms_norm, [ROWS, (40,)]),
    "add_rms_norm": (
        lambda L, x, r, w: L.liger_fused_add_rms_norm(x, r, w, 1e-5),
        lambda x, r, w: (rms_norm(x + r, w), x + r),
        [ROWS, ROWS, (40,)],
    ),
    "layer_norm": (lambda L, *a: L.liger_layer_norm(*a, 1e-5), layer_norm, [ROWS, (40,), (40,)]),
    "group_norm": (
        lambda L, *a: L.liger_group_norm(*a, 6, 3, 1e-5),
        lambda x, w, b: F.group_norm(x, 3, w, b),
        [(2, 6, 20), (6,), (6,)],
    ),
    "rope": (
        lambda L, q, k: L.liger_rope(q, k, ANGLES.cos(), ANGLES.sin()),
        lambda q, k: (rotated(q), rotated(k)),
        [(2, 3, 5, 16)] * 2,
    ),
    "cross_entropy": (
        lambda L, x: L.liger_cross_entropy(x, LABELS, label_smoothing=0.1),
        lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1),
        [ROWS],
    ),
    "kl_div": (
        lambda L, x: L.liger_kl_div(x, TARGET, reduction="batchmean"),
        lambda x: F.kl_div(x, TARGET.double(), reduction="batchmean"),
        [ROWS],
    ),
    "tvd": (
        lambda L, x: L.liger_tvd(x, TARGET, reduction="sum"),
        lambda x: (x - TARGET).abs().sum() / 2,
        [ROWS],
    ),
}


def decayed(x, g):
    """h[t] = exp(g[t]) h[t - 1] + x[t], along the second dimension."""
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(g[:, t].exp() * states[-1] + x[:, t])
    return torch.stack(states, 1)


def gated_attention(q, k, v, g):
    return (q[..., None] * decayed(k[..., None] * v[..., None, :], F.logsigmoid(g)[..., None])).sum(-2) / 4


def attention(q, k, v):
    return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True).transpose(
        1, 2
    )


def delta_rule(q, k, v, g, beta):
    state, outputs, k = 0 * q[:, 0, :, :, None], [], F.normalize(k, dim=-1)[..., None]
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].sigmoid()
        error = v[:, t, :, None] - (k[:, t] * state).sum(-2, keepdim=True)
        state = state + beta[:, t, :, None, None].sigmoid() * k[:, t] * error
        outputs.append((q[:, t, :, :, None] * state).sum(-2) / 4)
    return torch.stack(outputs, 1)


def fla(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"fla.{module}"), name)


FLA = {
    "modules.activations.swish": (lambda f, x: f(x), F.silu, [ROWS]),
    "modules.activations.logsigmoid": (lambda f, x: f(x), F.logsigmoid, [ROWS]),
    "modules.norm.l2norm.l2norm": (lambda f, x: f(x), F.normalize, [ROWS]),
    "modules.norm.layernorm.layer_norm": (lambda f, *a: f(*a), layer_norm, [ROWS, (40,), (40,)]),
    "modules.token_shift.token_shift": (
        lambda f, x: f(x),
        lambda x: F.pad(x, (0, 0, 1, -1)) - x,
        [(2, 9, 40)],
    ),
    "modules.causal_conv1d.causal_conv1d": (
        lambda f, x, w: f(x, w, activation="silu")[0],
        lambda x, w: F.silu((F.pad(x, (0, 0, 3, 0)).unfold(1, 4, 1) * w).sum(-1)),
        [(2, 70, 40), (40, 4)],
    ),
    "ops.utils.chunk_global_cumsum": (lambda f, x: f(x.detach()), lambda x: x.cumsum(1), [TOKENS]),
    "ops.utils.logsumexp_fwd": (lambda f, x: f(x.detach()), lambda x: x.logsumexp(-1), [ROWS]),
    "ops.hgrn.chunk_hgrn": (
        lambda f, x, g: f(x, F.logsigmoid(g))[0],
        lambda x, g: decayed(x, F.logsigmoid(g)),
        [(2, 140, 40)] * 2,
    ),
    "ops.gla.fused_recurrent_gla": (
        lambda f, *a: f(*a[:3], F.logsigmoid(a[3]))[0],
        gated_attention,
        [TOKENS] * 4,
    ),
    "ops.gla.chunk_gla": (lambda f, *a: f(*a[:3], F.logsigmoid(a[3]))[0], gated_attention, [TOKENS] * 4),
    "ops.attn.parallel_attn": (lambda f, *a: f(*a), attention, [TOKENS] * 3),
    "ops.gated_delta_rule.chunk_gated_delta_rule": (
        lambda f, q, k, v, g, beta: f(q, F.normalize(k, dim=-1), v, F.logsigmoid(g), beta.sigmoid())[0],
        delta_rule,
        [TOKENS] * 3 + [TOKENS[:3]] * 2,
    ),
}


def check(theirs, formula, shapes):
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    expected = tensors_in(formula(*leaves))
    grads = [torch.randn_like(t) for t in expected]
    limit = 5e-3 if TOKENS in shapes else 2e-5  # these multiply in TF32
    with emulate("cuda"):
        actual = tensors_in(theirs(*(leaf.float() for leaf in leaves)))
        for got, wanted in zip(actual, expected, strict=True):
            assert_near(got, wanted, limit)
        if actual[0].requires_grad:
            found = torch.autograd.grad(actual, leaves, [grad.float() for grad in grads])
            for got, wanted in zip(found, torch.autograd.grad(expected, leaves, grads), strict=True):
                assert_near(got, wanted, limit, "a gradient")


@pytest.mark.parametrize("name", LIGER)
def test_liger_kernel(name):
    (call, *rest), functions = LIGER[name], import_module("liger_kernel.transformers.functional")
    check(lambda *tensors: call(functions, *tensors), *rest)


@pytest.mark.parametrize("name", FLA)
def test_fla_core(name):
    (call, *rest), function = FLA[name], fla(name)
    check(lambda *tensors: call(function, *tensors), *rest)


@pytest.mark.parametrize(("card", "binary"), [("sm_80", "cubin"), ("gfx942", "hsaco")])
def test_their_kernels_compile(card, binary):
    softmax = import_module("liger_kernel.transformers.functional").liger_softmax
    with compile_for(card) as launches:
        softmax(torch.randn(ROWS, requires_grad=True)).sum().backward()
    assert [binary in launch.kernel.asm for launch in launches] == [True, True]
