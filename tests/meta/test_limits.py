"""Unusual but valid use: lazy views, non-finite values, threads, inference mode and long runs."""

import concurrent.futures
import subprocess
import sys
import textwrap

import pytest
import torch

import convops
from convops.core.activations import ACTIVATIONS
from convops.ops import shortcut
from convops.testing import reference, sample_inputs
from convops.testing.compare import assert_matches_reference, assert_near, tensors_in


def negated(tensor):
    """The same values behind a lazy negation."""
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.slow_on_triton
def test_lazily_negated_views(target, groups):
    x, w = target.randn(2, 4, 9), target.randn(4, 4 // groups, 3)
    assert_matches_reference(
        convops.conv1d, (negated(x), negated(w)), {"groups": groups}, arrange_grad=negated
    )
    target.check(convops.causal_conv1d_update, negated(x), negated(target.randn(2, 4, 3)), w[:, 0])


def test_lazily_conjugated_views():
    x, w = torch.randn(2, 4, 9, dtype=torch.complex64), torch.randn(4, 4, 3, dtype=torch.complex64)
    assert_matches_reference(convops.conv_transpose1d, (x.conj(), w.conj()), arrange_grad=torch.conj)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("shape", "taps", "groups", "stride"),
    [
        ((2, 4, 40), 3, 4, 1),
        ((1, 2, 90), 31, 2, 1),
        ((1, 4, 9, 9), 3, 4, 2),
        ((1, 2, 30, 30), 13, 2, 1),
        ((2, 4, 9, 9), 3, 2, 1),
    ],
    ids=str,
)
@pytest.mark.slow_on_triton
def test_a_non_finite_value_reaches_only_the_windows_that_hold_it(
    target, shape, taps, groups, stride, poison
):
    rank = len(shape) - 2
    x, w = (
        target.randn(*shape, dtype=torch.bfloat16),
        target.randn(shape[1], shape[1] // groups, *[taps] * rank, dtype=torch.bfloat16),
    )
    x[(0, 1, *[4] * rank)] = poison
    for op in (getattr(convops, f"conv{rank}d"), getattr(convops, f"conv_transpose{rank}d")):
        kwargs = {"stride": stride, "padding": "same", "groups": groups}
        actual, expected = op(x, w, **kwargs).cpu(), reference(op, x, w, **kwargs)
        assert torch.equal(actual.isfinite(), expected.isfinite())
        assert_near(actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_nan_and_stay_finite_on_large_values(target, activation):
    x = torch.tensor([[[-1e30, -200, -45, -1e-20, 0, 45, 200, 1e30, torch.nan]]], device=target.device)
    w = torch.ones(1, 1, 1, device=target.device)
    actual, expected = (
        convops.conv1d(x, w, activation=activation),
        reference("conv1d", x, w, activation=activation),
    )
    torch.testing.assert_close(actual.cpu(), expected.float(), equal_nan=True)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"stride": 2**31 - 1},
        {"dilation": 2**30 - 1, "padding": "same"},
        {"stride": 2**30, "padding": 2**31 - 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("groups", [1, 2])
def test_steps_at_the_limit_cost_no_memory(target, groups, kwargs):
    x, w = (target.randn(*shape).requires_grad_() for shape in ((1, 2, 5), (2, 2 // groups, 3)))
    y = convops.conv1d(x, w, groups=groups, **kwargs)
    if "dilation" in kwargs:  # only the middle tap meets the input
        expected = reference("conv1d", x, w[..., 1:2], groups=groups)
    elif "padding" in kwargs:  # only the third window does, from the second element on
        expected = torch.nn.functional.pad(reference("conv1d", x[..., 1:4], w, groups=groups), (2, 2))
    else:
        expected = reference("conv1d", x[..., :3], w, groups=groups)
    assert_near(y, expected)
    for pair in zip(*(torch.autograd.grad(result.sum(), (x, w)) for result in (y, expected)), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("op", [convops.conv1d, convops.causal_conv1d, convops.causal_conv1d_update])
def test_inference_mode(target, op):
    with torch.inference_mode():
        for args, kwargs in sample_inputs(op, target.device)[:2]:
            assert_matches_reference(op, args, kwargs, gradients=False)


def results_and_gradients(op, args, kwargs):
    outputs = tensors_in(op(*args, **kwargs))
    leaves = [t for t in tensors_in((args, kwargs)) if t.requires_grad]
    return [*outputs, *torch.autograd.grad(sum(t.square().sum() for t in outputs), leaves)]


@pytest.mark.slow_on_triton
def test_threads_at_once_and_repeated_runs_give_the_same_bits(target):
    ops = convops.conv2d, convops.causal_conv1d
    calls = [
        (op, *sample) for op in ops for sample in sample_inputs(op, target.device, requires_grad=True)[:3]
    ]

    def run(_):
        with target.active():
            return [results_and_gradients(*call) for call in calls]

    shortcut.forget()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(run, range(4)))
    for other in runs:
        torch.testing.assert_close(other, run(None), rtol=0, atol=0)


def in_a_child(code):
    child = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and needs RLIMIT_AS")
@pytest.mark.slow
def test_memory_stays_flat_over_changing_shapes_and_absurd_sizes_are_refused_under_a_cap():
    output = in_a_child("""
        import resource, torch, convops
        def pages(field):
            return int(open("/proc/self/statm").read().split()[field]) * resource.getpagesize()
        room, w = torch.randn(50, 2, 260), torch.randn(2, 1, 3)
        for call in range(50_000):
            shape = call // 4  # 12,500 shapes, three times what the caches hold
            convops.conv1d(room[: 1 + shape % 50, :, : 3 + shape // 50], w, groups=2)
            if call == 25_000:
                before = pages(1)
        print(pages(1) - before)
        resource.setrlimit(resource.RLIMIT_AS, (pages(0) + 2**28,) * 2)
        for kwargs in ({"padding": 2**62}, {"stride": 2**70}, {"dilation": 2**62, "padding": "same"}):
            for op in (convops.conv1d, convops.conv_transpose1d):
                try:
                    op(room, w, groups=2, **kwargs)
                except RuntimeError as error:
                    print(error)
    """)
    growth, *errors = output.splitlines()
    assert int(growth) < 2**23
    assert [error for error in errors if "beyond the limit" in error] == errors
    assert len(errors) == 6


def test_a_torch_without_a_private_api_is_refused_with_a_clear_message():
    output = in_a_child("""
        import torch, torch._functorch.utils
        del torch._functorch.utils.enable_single_level_autograd_function
        try:
            import convops
        except ImportError as error:
            print(error)
    """)
    assert output.startswith(f"convops does not support torch {torch.__version__}")
