"""vmap over a dimension of size 0."""

import pytest
import torch
from torch.utils import _pytree as pytree

import convops
from convops.testing import sample_inputs
from convops.testing.compare import tensors_in

OPS = ["conv1d", "conv_transpose2d", "causal_conv1d", "causal_conv1d_update", "fft_conv1d", "stream_conv"]


@pytest.mark.parametrize("name", OPS)
def test_no_samples_give_no_results_and_gradients_of_zero(name):
    op, updates = getattr(convops, name), name.endswith("update")
    for args, kwargs in sample_inputs(name):
        leaves, tree = pytree.tree_flatten((args, kwargs))
        floats = [i for i, t in enumerate(leaves) if torch.is_tensor(t) and t.is_floating_point()]
        shape = tensors_in(op(*args, **kwargs))[0].shape

        def call(mapped, leaves=leaves, tree=tree):
            args, kwargs = pytree.tree_unflatten([mapped.get(i, t) for i, t in enumerate(leaves)], tree)
            return tensors_in(op(*args, **kwargs))[0]

        # An update writes its state, which must therefore be mapped if anything is.
        for places in [floats] if updates else [floats, floats[:1], floats[1:2]]:
            mapped = {i: leaves[i].new_empty(0, *leaves[i].shape) for i in places}
            assert torch.vmap(call)(mapped).shape == (0, *shape)
        if not updates:
            weight = leaves[1].detach().requires_grad_()
            torch.vmap(lambda x: call({0: x, 1: weight}))(args[0][None][:0]).sum().backward()  # noqa: B023
            assert torch.equal(weight.grad, torch.zeros_like(weight))
