"""A CUDA-only Triton op, tested on a machine without a GPU. Run it with pytest, or as a script."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from convops.testing import compile_for, emulate, opcheck


@triton.jit
def multiply_kernel(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, i < n) * tl.load(b + i, i < n), i < n)


@torch.library.custom_op("example::multiply", mutates_args=(), device_types="cuda")
def multiply(a: Tensor, b: Tensor) -> Tensor:
    out, n = a.new_empty(a.shape), a.numel()
    multiply_kernel[triton.cdiv(n, 128),](a.contiguous(), b.contiguous(), out, n, BLOCK=128)
    return out


multiply.register_fake(lambda a, b: a.new_empty(a.shape))
multiply.register_autograd(
    lambda ctx, grad: tuple(multiply(grad, other) for other in reversed(ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_multiply():
    a, b = (torch.randn(3, 5, 11, requires_grad=True) for _ in range(2))  # the last block is ragged
    with emulate("cuda"):  # stray accesses and races raise
        torch.testing.assert_close(multiply(a, b), a * b)
        opcheck(multiply, (a, b))  # strides, layouts and gradients
    for card in ("sm_90", "gfx942"):
        with compile_for(card):
            multiply(a, b)


if __name__ == "__main__":
    test_multiply()
    print("multiply passes")
