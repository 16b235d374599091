"""Every integer argument may be symbolic, in every spelling."""

import pytest
import torch

import convops
from convops.testing.compare import assert_near, tensors_in

ops = torch.ops.convops

# Each takes a (7, 12, 29, 29) input, a (12, 12 / n, k, k) weight, and n, which is 3 or 4.
CALLS = {
    "bare": lambda x, w, n: convops.conv2d(x, w, None, n, w.shape[-1] // 2, n, n),
    "tuples": lambda x, w, n: convops.conv2d(x, w, None, (n, 1), (1, n), (n,), groups=n),
    "lists": lambda x, w, n: convops.conv2d(x, w, None, [1, n], [n], [n, n - 1], groups=n),
    "a size": lambda x, w, n: convops.conv2d(x, w, stride=w.shape[2:], padding=w.shape[2:], groups=n),
    "pairs": lambda x, w, n: convops.conv2d(x, w, padding=((n, 0), [-n, w.shape[2]]), groups=n),
    "a pair and an int": lambda x, w, n: convops.conv2d(x, w, padding=[n, (n, 1)], groups=n),
    "same": lambda x, w, n: convops.conv2d(x, w, None, n, "same", n, n, activation="silu"),
    "a mode": lambda x, w, n: convops.conv2d(x, w, padding=n, groups=n, padding_mode="reflect"),
    "unbatched": lambda x, w, n: convops.conv1d(x[0, :, 0], w[:, :, 0], padding=w.shape[-1] // 2, groups=n),
    "transposed": lambda x, w, n: convops.conv_transpose2d(x, w, None, n, n, n - 1, n, n),
    "transposed lists": lambda x, w, n: convops.conv_transpose2d(x, w, None, [n], [(n, 0)], (0, n - 1), n),
    "transposed same": lambda x, w, n: convops.conv_transpose2d(x, w, stride=n, padding="same", groups=n),
    "the op": lambda x, w, n: ops.conv2d(x, w, None, [n, n], [n, 1], [1, n], n, padding_after=[0, n]),
    "causal": lambda x, w, n: convops.causal_conv1d(
        x[:, :, 0], w[:, 0, 0], dilation=n, return_final_state=True
    ),
    "causal state": lambda x, w, n: convops.causal_conv1d(
        x[:, :, 0], w[:, 0, 0], dilation=n, initial_state=x[:, :, 1]
    ),
    "update": lambda x, w, n: convops.causal_conv1d_update(
        x[:, :, 0, 0].detach(), x[:, :, 1].detach().clone(), w[:, 0, 0].detach(), dilation=n
    ),
}


def arguments(n):
    shapes = (7, 12, 29, 29), (12, 12 // n, n + 2, n + 2)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same(found, expected):
    for pair in zip(tensors_in(found), tensors_in(expected), strict=True):
        assert_near(*pair)


QUICK = ("a pair and an int", "unbatched", "transposed", "update")
each_call = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CALLS]
)


@each_call
def test_an_int_argument_under_compile(name):
    torch.compiler.reset()
    backend = "aot_eager" if name in ("bare", "causal") else "eager"  # tracing the backward takes seconds
    compiled = torch.compile(CALLS[name], backend=backend, dynamic=True, fullgraph=True)
    for n, stance in ((3, "default"), (4, "fail_on_recompile")):
        args = (*arguments(n), n)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(*args), CALLS[name](*args))


class FromSizes(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x, w, ruler):
        return self.call(x, w, ruler.shape[0])


@each_call
def test_a_size_under_export(name):
    module, auto = FromSizes(CALLS[name]), torch.export.Dim.AUTO
    shapes = ({}, {1: auto, 2: auto, 3: auto}, {0: torch.export.Dim.DYNAMIC})
    program = torch.export.export(
        module, (*arguments(3), torch.empty(3)), dynamic_shapes=shapes, strict=name == "bare"
    )
    args = (*arguments(4), torch.empty(4))
    assert_same(program.module()(*args), module(*args))
