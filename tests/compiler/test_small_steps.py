"""Small steps of streams, which the pass writes out as sums."""

import contextlib
import random

import pytest
import torch

import convops
from convops.compiler import streams
from convops.core.problem import Spec
from convops.testing import reference
from convops.testing.compare import assert_near
from tests.ops.test_stream import random_stream


@torch.no_grad()
def test_the_sums_give_the_values_and_strides_of_the_op():
    for seed in range(80):
        (x, w, b), _, options = random_stream(convops.stream_conv, random.Random(seed))
        if w.dim() == 3:
            del options["padding"]
            for state in (None, convops.stream_conv(x, w, b, **options)[1]):
                found, eager = (op(x, w, b, state, **options) for op in (streams.step, convops.stream_conv))
                assert [*map(Spec.of, found)] == [*map(Spec.of, eager)]
                assert_near(found[0], reference("stream_conv", x, w, b, state, **options)[0])


@pytest.mark.parametrize(
    ("frames", "trains", "kernel", "is_written_out"),
    [(1, False, None, True), (4000, False, None, False), (1, True, None, False), (1, False, "aten", False)],
)
def test_only_a_small_step_of_inference_is_written_out(frames, trains, kernel, is_written_out):
    def backend(module, inputs):
        streams.write_out(module.graph)
        found.append(any(node.target is streams.step for node in module.graph.nodes))
        module.recompile()
        return module

    torch.compiler.reset()
    layer, x, found = convops.nn.StreamConv1d(4, 4, 3), torch.randn(1, 4, frames), []
    with torch.set_grad_enabled(trains), convops.use_kernel(kernel) if kernel else contextlib.nullcontext():
        output = torch.compile(layer, backend=backend, fullgraph=True)(x)
    assert found == [is_written_out]
    assert_near(output, reference("stream_conv", x, *layer.parameters())[0])
