"""Which problems reach MPSGraph, in what form, and what happens when a shader does not build."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import convops
from convops.core import settings
from convops.core.family import KernelUnavailable
from convops.dispatch import plans, selection
from convops.mps import vendor
from convops.ops import shortcut
from convops.testing import emulate
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS


def routes(op, x, w, dtype=torch.float32, **kwargs):
    """The family of each primitive of the call and its backward, for tensors of these shapes."""
    tensors = (torch.empty(shape, dtype=dtype, device="meta") for shape in (x, w))
    with emulate("mps"):
        steps = convops.explain(op, *tensors, **kwargs).steps
    return {step.op: step.family for step in steps if step.kind != "composed"}


@pytest.mark.parametrize(
    ("op", "x", "w", "kwargs"),
    [
        (convops.conv2d, (2, 8, 9, 9), (4, 8, 3, 3), {}),
        (convops.conv2d, (2, 8, 9, 9), (4, 4, 3, 3), {"groups": 2}),
        (convops.conv_transpose3d, (2, 8, 4, 4, 4), (8, 4, 3, 3, 3), {"stride": 2}),
        (convops.conv1d, (1, 2, 300), (2, 2, 255), {}),
        (convops.conv1d, (65535, 2, 4), (2, 2, 3), {}),
        (convops.conv1d, (1, 2, 65536), (2, 2, 3), {"padding": 1}),
        (convops.conv1d, (1, 2, 4), (65536, 2, 3), {}),
    ],
    ids=["dense", "grouped", "transposed", "255 taps", "batch", "length", "channels"],
)
def test_problems_up_to_each_limit_go_to_aten(op, x, w, kwargs):
    assert set(routes(op, x, w, **kwargs).values()) == {"aten"}


@pytest.mark.parametrize(
    ("op", "x", "w", "kwargs"),
    [
        (convops.conv1d, (1, 2, 300), (2, 2, 256), {}),
        (convops.conv2d, (1, 2, 256, 3), (2, 2, 256, 1), {}),
        (convops.conv1d, (65536, 2, 4), (2, 2, 3), {}),
        (convops.conv1d, (1, 2, 65537), (2, 2, 3), {}),
        (convops.conv1d, (1, 2, 65536), (2, 2, 3), {"padding": "causal"}),
        (convops.conv1d, (1, 2, 65536), (2, 2, 3), {"padding": 2}),
        (convops.conv_transpose1d, (1, 2, 40000), (2, 2, 2), {"stride": 2}),
        (convops.conv1d, (1, 2, 4), (65537, 2, 3), {}),
        (convops.conv1d, (1, 65537, 4), (2, 65537, 3), {}),
        (convops.conv2d, (8, 64, 2048, 2048), (2, 64, 3, 3), {}),
    ],
    ids=[
        "taps",
        "taps in 2d",
        "batch",
        "length",
        "length with our padding",
        "output length",
        "transposed length",
        "output channels",
        "input channels",
        "elements",
    ],
)
def test_each_fault_of_mpsgraph_goes_to_the_direct_kernel(op, x, w, kwargs):
    assert set(routes(op, x, w, **kwargs).values()) == {"direct"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", [convops.conv3d, convops.conv_transpose3d])
def test_a_16_bit_3d_adjoint_goes_to_the_direct_kernel(op, dtype):
    found = routes(op, (1, 2, 4, 4, 4), (2, 2, 3, 3, 3), dtype)
    assert found == {"conv_forward": "aten", "conv_adjoint": "direct", "conv_weight_grad": "aten"}


@pytest.mark.parametrize("darwin, family", [("24.6.0", "aten"), ("25.2.0", "direct"), ("25.3.0", "aten")])
def test_a_1d_or_3d_forward_avoids_aten_on_macos_26_2(monkeypatch, darwin, family):
    monkeypatch.setattr(vendor, "platform", SimpleNamespace(system=lambda: "Darwin", release=lambda: darwin))
    shortcut.forget()
    volume = (1, 16, 8, 8, 8), (16, 16, 3, 3, 3)
    try:
        assert routes(convops.conv3d, *volume)["conv_forward"] == family
        assert routes(convops.conv_transpose3d, *volume)["conv_forward"] == family  # the input's gradient
        assert routes(convops.conv1d, (1, 16, 8), (16, 16, 3))["conv_forward"] == family
        assert routes(convops.conv2d, (1, 16, 8, 8), (16, 16, 3, 3))["conv_forward"] == "aten"
    finally:
        shortcut.forget()


def test_the_weight_gradient_of_a_batch_of_65536_is_right():
    x, w = torch.ones(65536, 1, 1), torch.ones(2, 1, 1, requires_grad=True)
    with emulate("mps"):
        convops.conv1d(x, w).mean().backward()
    assert w.grad.flatten().tolist() == [0.5, 0.5]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_aten_gets_only_contiguous_tensors_that_start_their_storage(monkeypatch, layout, rank):
    calls = []

    def spy(function):
        def call(*args):
            calls.append(args)
            return function(*args)

        return call

    monkeypatch.setattr(torch, "convolution", spy(torch.convolution))
    backward = torch.ops.aten.convolution_backward
    monkeypatch.setattr(backward, "default", spy(backward.default))

    def arrange(tensor):
        return LAYOUTS[layout](torch.cat([tensor, tensor]))[len(tensor) :]

    x, w, b = map(arrange, (torch.randn(1, 2, *[5] * rank), torch.randn(2, 2, *[2] * rank), torch.randn(2)))
    with emulate("mps"):
        op, transposed = (getattr(convops, f"conv{kind}{rank}d") for kind in ("", "_transpose"))
        assert_matches_reference(op, (x, w, b), {"stride": 2}, arrange_grad=arrange)
        assert_matches_reference(transposed, (x, w, b), {"dilation": 3, "output_padding": 2})
    assert len(calls) >= 4  # two forwards, and one call or two for each backward
    for *tensors, stride, _, _, _, output_padding, _ in (
        args[:-1] if len(args) > 9 else args for args in calls
    ):
        assert all(extra < step for extra, step in zip(output_padding, stride, strict=True))
        for tensor in filter(torch.is_tensor, tensors):
            assert (tensor.stride(), tensor.storage_offset()) == (torch.empty(tensor.shape).stride(), 0)


@pytest.mark.parametrize(("taps", "family"), [(3, "aten"), (256, "host")])
def test_complex_numbers_go_through_aten_as_real_parts(taps, family):
    shapes = (1, 2, 260), (2, 1, taps)
    assert set(routes(convops.conv1d, *shapes, torch.complex64, groups=2).values()) == {family}
    with emulate("mps"):
        tensors = [torch.randn(shape, dtype=torch.complex64) for shape in shapes]
        assert_matches_reference(convops.conv1d, tensors, {"groups": 2})


@pytest.mark.parametrize("op", [convops.conv1d, convops.causal_conv1d])
def test_float64_is_refused(op):
    with emulate("mps"), pytest.raises(RuntimeError, match="MPS has no 64-bit floats; use float32"):
        op(torch.randn(1, 1, 5, dtype=torch.float64), torch.randn(1, 1, 3, dtype=torch.float64))


def rejects_the_source(source):
    raise SyntaxError(f"program_source:{len(source)}: error: Apple's compiler disagrees")


class FailsToLink:
    def __init__(self, source):
        pass

    def __getattr__(self, name):
        raise RuntimeError("Failed to created pipeline state object")


class AllowsFewThreads(FailsToLink):
    def __getattr__(self, name):
        return SimpleNamespace(max_threads_per_threadgroup=64)


@pytest.fixture(params=[rejects_the_source, FailsToLink, AllowsFewThreads])
def attempts(request, monkeypatch):
    """CPU tensors take the real MPS path, on which no shader builds. Yields the sources that were tried."""
    sources = []

    def compile_shader(source):
        sources.append(source)
        return request.param(source)

    monkeypatch.setattr(torch.mps, "compile_shader", compile_shader)
    monkeypatch.setitem(plans.BACKENDS, "cpu", plans.BACKENDS["mps"])
    monkeypatch.setattr(selection, "_warned", set())
    shortcut.forget()
    yield sources
    shortcut.forget()


def test_a_shader_that_fails_to_build_warns_once_and_falls_back(attempts):
    with settings.changed(strict=False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length, dtype in [(9, torch.float32), (10, torch.float32), (9, torch.bfloat16)]:
            x, w, state = (torch.randn(shape).to(dtype) for shape in [(2, 3, length), (3, 1, 4), (2, 3, 3)])
            assert_matches_reference(convops.conv1d, (x, w), {"groups": 3, "activation": "silu"})
            assert_matches_reference(convops.causal_conv1d, (x, w), {"initial_state": state})
            assert_matches_reference(convops.causal_conv1d_update, (x, state, w))
    shaders = sorted(str(warning.message).split("Metal shader ")[1].split()[0] for warning in caught)
    causal = ["causal_backward", "causal_forward", "causal_update"]
    assert shaders == [*causal, "convolve", "depthwise_backward", "weight_grad"]
    assert len(attempts) == len(set(attempts))


def test_without_shaders_a_fault_of_mpsgraph_goes_to_the_cpu(attempts):
    x, w = torch.randn(1, 2, 260), torch.randn(3, 2, 256)
    with settings.changed(strict=False), pytest.warns(RuntimeWarning, match="failed to build"):
        assert {step.family for step in convops.explain(convops.conv1d, x, w).steps} == {"composed", "host"}
        assert_matches_reference(convops.conv1d, (x, w, torch.randn(3)), {"activation": "relu"})


def test_a_shader_that_fails_to_build_is_an_error_when_strict_or_forced(attempts):
    x, w = torch.randn(1, 1, 5), torch.randn(1, 1, 3)
    with pytest.raises(KernelUnavailable, match="convolve failed to build"):
        convops.conv1d(x, w)
    with settings.changed(strict=False), convops.use_kernel("native"), pytest.raises(KernelUnavailable):
        convops.conv1d(x, w)
