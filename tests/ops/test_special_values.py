"""One table of special values, which every activation is held to on every device and route."""

from math import inf, nan

import pytest
import torch

import convops
from convops.core.activations import ACTIVATIONS

POINTS = (0.0, -0.0, 1, -1, 3, -3, 6, 1e4, -1e4, 1e13, -1e13, 1e20, -1e20, 5e37, -3e38, inf, -inf, nan)
GRADS = (1, -0.0, -2e38, inf, -inf, nan)
Z, GRAD = torch.cartesian_prod(torch.tensor(POINTS), torch.tensor(GRADS)).T.contiguous()


def stock(name):
    """In float64, and one element at a time: ATen's vector loops differ from its scalar ones at NaN."""
    points = [z.double().requires_grad_() for z in Z]
    values = [ACTIVATIONS[name].apply(z, 0.01) for z in points]
    grads = torch.autograd.grad(values, points, list(GRAD.double()))
    return torch.stack(values).detach().float(), torch.stack(grads).float()


def assert_as_stock(name, values, grads=None, on_aten=False):
    if on_aten and name == "gelu":  # with AVX-512, oneDNN's gives NaN at +Inf
        values = values.cpu().flatten().masked_fill(Z.isposinf() & torch.nn.functional.gelu(Z).isnan(), inf)
    for what, found, expected in zip(("value", "gradient"), (values, grads), stock(name), strict=True):
        if found is not None:
            found = found.detach().cpu().flatten()
            slack = 1e-6 * (1 if what == "value" else GRAD.abs().nan_to_num(0, 0))
            right = found.isclose(expected, 2e-5, 0, equal_nan=True) | ((found - expected).abs() <= slack)
            assert right.all(), (
                f"z, g, {what}, stock's:\n{torch.stack([Z, GRAD, found, expected], 1)[~right]}"
            )


def causal(z, ones, **options):
    return convops.causal_conv1d(z, ones.expand(-1, 2), **options)


def masked(z, ones, **options):
    return causal(z, ones, seq_idx=z.new_zeros(1, 1, dtype=torch.int64), **options)


def depthwise(z, ones, **options):
    return convops.conv1d(z, ones[..., None], groups=len(ones), **options)


def dense(z, ones, **options):
    """z goes in as a residual, which reaches no other channel."""
    return convops.conv1d(torch.zeros_like(z[:, :2]), ones[..., None].expand(-1, 2, 1), residual=z, **options)


def check(target, name, route):
    z = Z.to(target.device).view(1, -1, 1).requires_grad_()
    values = route(z, z.new_ones(len(Z), 1, requires_grad=True), activation=name)
    (grads,) = torch.autograd.grad(values, z, GRAD.to(z.device).view_as(z))
    assert_as_stock(name, values, grads, on_aten=route is dense or target.kernel == "aten")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_on_every_device(target, name):
    check(target, name, causal)


@pytest.mark.parametrize("route", [masked, depthwise, dense])
def test_every_route_on_every_device(target, route):
    for name in ["relu6"] if target.emulated else ACTIVATIONS:  # an emulated variant is a compile
        check(target, name, route)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_decoding_step(name):
    values = convops.causal_conv1d_update(
        Z[None], torch.zeros(1, len(Z), 1), torch.ones(len(Z), 2), activation=name
    )
    assert_as_stock(name, values)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_forward_mode(name):
    primals, tangents = (Z.view(1, -1, 1),), (GRAD.view(1, -1, 1),)
    found = torch.func.jvp(lambda z: dense(z, torch.ones(len(Z), 1), activation=name), primals, tangents)
    assert_as_stock(name, *found, on_aten=True)
