"""CPU tensors that pass for a GPU's all the way to Triton's launcher, which notes each launch and runs none.

`python -m tests.cuda.absent_gpu` times the Python of repeated calls on them.
"""

import contextlib
import itertools
import timeit
from typing import NamedTuple
from unittest import mock

import torch
import triton

import convops
from convops import cuda
from convops.core import torch_private
from convops.cuda import building
from convops.dispatch import plans
from convops.ops import shortcut


class Launched(NamedTuple):
    name: str
    compiled_for: tuple  # the device, and whether each pointer is aligned
    device: int
    stream: str
    addresses: tuple
    is_public: bool  # whether it went through `kernel[grid]`


class Gpu:
    """Stands in for Triton's compiler and launcher, and for the thread's current device and stream."""

    def __init__(self):
        self.current, self.stream, self.launches, self.fails = 0, "default", [], lambda aligned: False

    @contextlib.contextmanager
    def on(self, device):
        with mock.patch.object(self, "current", device):
            yield

    def launcher(self, name, compiled_for, pointers, is_public=False):
        return lambda *arguments: self.launches.append(
            Launched(name, compiled_for, self.current, self.stream, arguments[:pointers], is_public)
        )

    def run(self, kernel, *arguments, grid, warmup, **options):
        tensors = itertools.takewhile(lambda a: a is None or isinstance(a, torch.Tensor), arguments)
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        compiled_for = self.current, tuple(address % 16 == 0 for address in filter(None, addresses))
        if self.fails(all(compiled_for[1])):
            raise RuntimeError("ptxas has failed")
        if not warmup:
            self.launcher(kernel.__name__, compiled_for, len(addresses), True)(*addresses)
        return {grid: self.launcher(kernel.__name__, compiled_for, len(addresses))}


@contextlib.contextmanager
def absent_gpu():
    gpu = Gpu()
    shortcut.forget()
    with (
        mock.patch.dict(plans.BACKENDS, cpu=cuda.BACKEND),
        mock.patch.dict(building._failures),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.cuda, "current_device", lambda: gpu.current),
        mock.patch.object(torch.cuda, "device", gpu.on),
        mock.patch.object(triton.runtime.driver, "_active", mock.Mock()),
        mock.patch.object(triton.JITFunction, "run", lambda *args, **options: gpu.run(*args, **options)),
        mock.patch.object(torch_private, "_dual_level_was_compiled", False),
    ):
        yield gpu
    shortcut.forget()


def calls(dtype=torch.bfloat16):
    """By name: a function, and the tensors that it takes."""

    def randn(*shape):
        return torch.randn(shape, dtype=dtype)

    image, tokens = randn(8, 32, 32, 64).movedim(-1, 1), randn(2, 64, 64).mT
    layer = convops.nn.Conv2d(64, 64, 3, padding=1, groups=64, dtype=dtype)
    causal = convops.nn.CausalConv1d(64, 4, activation="silu", dtype=dtype)
    short, state, rows = (randn(64, 4), randn(64)), randn(2, 64, 3), torch.tensor([1, 0])
    return {
        "conv1d": (
            lambda *ts: convops.conv1d(*ts, padding=1, groups=64),
            (tokens, randn(64, 1, 3), randn(64)),
        ),
        "conv2d": (
            lambda *ts: convops.conv2d(*ts, padding=1, groups=64, activation="relu"),
            (image, randn(64, 1, 3, 3), randn(64)),
        ),
        "nn.Conv2d": (layer, (image,)),
        "causal_conv1d": (lambda *ts: convops.causal_conv1d(*ts, activation="silu"), (tokens, *short)),
        "nn.CausalConv1d": (causal, (tokens,)),
        "causal_conv1d_update": (
            lambda x, *ts: convops.causal_conv1d_update(x, state, *ts, state_indices=rows),
            (randn(2, 64), *short),
        ),
        "nn.CausalConv1d.step": (lambda x: causal.step(x, state), (randn(2, 64),)),
    }


def microseconds(work):
    work()
    return f"{min(timeit.repeat(work, number=10, repeat=300)) / 10 * 1e6:10.1f}"


def main():
    print(f"{'µs':24}{'no_grad':>10}{'recorded':>10}{'backward':>10}{'autocast':>10}")
    with absent_gpu() as gpu:
        gpu.current, gpu.launcher = -1, lambda *_: lambda *arguments: None  # a CPU tensor's device is -1
        for name, (function, tensors) in calls().items():
            with torch.no_grad():
                plain = microseconds(lambda: function(*tensors))  # noqa: B023
                with torch.autocast("cpu", torch.bfloat16):
                    cast = microseconds(lambda: function(*tensors))  # noqa: B023
            trained = " " * 20
            if "update" not in name and "step" not in name:
                leaves = [t.detach().requires_grad_() for t in tensors]
                trained = microseconds(lambda: function(*leaves))  # noqa: B023
                output = function(*leaves)
                grads = (torch.empty_like(output), None)[: 2 if "causal" in name.lower() else 1]
                with torch.no_grad():  # the node alone, without the engine that calls it
                    trained += microseconds(lambda: output.grad_fn.apply(*grads))  # noqa: B023
            print(f"{name:24}{plain}{trained}{cast}")


if __name__ == "__main__":
    main()
