"""A back end that runs the pass without Inductor's minutes, and a check of what it gives."""

import torch

from convops.compiler import rewrite
from convops.testing.compare import assert_near, tensors_in


class Rewriting:
    def __init__(self, stock=True, freezing=False):
        self.stock, self.freezing, self.graphs, self.report = stock, freezing, 0, []

    def __call__(self, module, inputs):
        self.graphs += 1
        for graph in module.modules():
            self.report += rewrite.rewrite(graph.graph, self.stock, self.freezing)
            graph.recompile()
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    @property
    def absorbed(self):
        """For each convolution that went to our kernel, what it took with it."""
        return [entry.absorbed for entry in self.report if entry.route == "ours"]


def _results(function, tensors, training, dtype=None):
    leaves = [
        torch.empty_strided(t.shape, t.stride(), dtype=dtype or t.dtype, device=t.device).copy_(t)
        for t in tensors
    ]
    with torch.set_grad_enabled(training):
        outputs = tensors_in(function(*(t.requires_grad_(training) for t in leaves)))
        if not training:
            return outputs, []
        loss = sum((t * torch.arange(t.numel(), device=t.device).cos().view(t.shape)).sum() for t in outputs)
        return outputs, torch.autograd.grad(loss, leaves, materialize_grads=True)


def _strides(tensor):
    return [stride for stride, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]


def assert_as_eager(compiled, function, tensors, training=True, limit=1e-4):
    """Values and gradients as in float64, and the outputs with eager's strides."""
    outputs, gradients = _results(compiled, tensors, training)
    for got, eager in zip(outputs, _results(function, tensors, False)[0], strict=True):
        assert (got.dtype, _strides(got)) == (eager.dtype, _strides(eager))
    exact, exact_gradients = _results(function, [t.cpu() for t in tensors], training, torch.float64)
    for got, wanted in zip(outputs, exact, strict=True):
        assert_near(got, wanted, limit)
    if training:
        assert_near(*(torch.cat([g.flatten() for g in gs]) for gs in (gradients, exact_gradients)), limit)
