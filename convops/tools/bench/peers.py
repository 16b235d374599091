"""The peers that are built from stock's code: torch.compile and ONNX Runtime."""

from __future__ import annotations

import contextlib
import io
import warnings
from typing import Any

import torch
from torch import Tensor

from convops.tools.bench.cases import STOCK, Case, Function

COMPILE, ONNX = "torch.compile", "onnxruntime"


class Unavailable(Exception):
    """A peer does not serve this case."""


def compiled(case: Case) -> Function:
    torch.compiler.reset()
    # Without CUDA graphs, which no other contender gets and which would copy each rotated input.
    mode = "max-autotune-no-cudagraphs" if case.tensors[0].is_cuda else None
    return torch.compile(case.contenders[STOCK], mode=mode, dynamic=False)


class _WithConstantWeights(torch.nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.function, self.rest = case.contenders[STOCK], case.tensors[1:]

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.rest)


def onnx_runtime(case: Case) -> Function:
    if case.state is not None:
        raise Unavailable("it keeps no state")
    return in_onnx_runtime(_WithConstantWeights(case).eval(), case.tensors[0])


def in_onnx_runtime(model: torch.nn.Module, x: Tensor) -> Function:
    """Forward only. It has one layout, so a channels-last input is copied within the timed call."""
    if x.device.type != "cpu" or x.dtype != torch.float32:
        raise Unavailable("float32 on the CPU only")
    try:
        import onnxruntime
    except ImportError:
        raise Unavailable("not installed") from None
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
        warnings.simplefilter("ignore")
        program: Any = torch.onnx.export(model, (x.contiguous(),), verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or it slows the next contender
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    name = session.get_inputs()[0].name
    return lambda x, *_: torch.from_numpy(session.run(None, {name: x.detach().contiguous().numpy()})[0])


BUILT = {COMPILE: compiled, ONNX: onnx_runtime}
