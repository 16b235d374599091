"""The toolkit on other people's ops, right and wrong."""

import itertools

import pytest
import torch
from torch import Tensor

from convops.testing import opcheck
from convops.testing.compare import assert_near

numbers = itertools.count()


def define(real, fake):
    @torch.library.custom_op(f"downstream::op{next(numbers)}", mutates_args=())
    def op(grad: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
        return grad.sum(), real(grad, input).copy_(grad * input)

    op.register_fake(lambda grad, input: (grad.new_empty(()), fake(grad, input)))
    return op


def like_grad(grad, input):
    return torch.empty_like(grad)


def like_input(grad, input):
    return torch.empty_like(input)


def contiguous(grad, input):
    return input.new_empty(input.shape)


def test_a_right_op_passes():
    assert opcheck(define(contiguous, contiguous), (torch.randn(2, 3, 4), torch.randn(2, 3, 4))) is None


def test_a_result_laid_out_like_the_wrong_argument_is_caught_from_contiguous_samples():
    op, args = define(like_grad, like_input), (torch.randn(2, 3, 4), torch.randn(2, 3, 4))
    torch.library.opcheck(op, args)
    with pytest.raises(
        AssertionError,
        match=r"real result 1 .*\(12, 1, 3\).*\(12, 4, 1\).*grad channels_last.*input as given",
    ):
        opcheck(op, args)


def test_the_stride_of_a_dimension_of_size_one_counts():
    op = define(contiguous, lambda grad, input: input.new_empty_strided((2, 1, 4), (4, 1, 1)))
    with pytest.raises(AssertionError, match=r"\(4, 4, 1\).*\(4, 1, 1\)"):
        opcheck(op, (torch.randn(2, 1, 4), torch.randn(2, 1, 4)))


def test_a_layout_that_only_the_real_op_refuses_is_caught():
    op = define(lambda grad, input: input.view(-1).new_empty(input.shape), contiguous)
    with pytest.raises(AssertionError, match="the real op raises RuntimeError"):
        opcheck(op, (torch.randn(2, 3, 4), torch.randn(2, 3, 4)))


def test_torchs_own_findings_are_assertion_errors_and_arguments_are_not_written():
    op = define(lambda grad, input: contiguous(grad, input.zero_()), contiguous)
    args = torch.ones(1), torch.ones(1)
    with pytest.raises(AssertionError, match="test_schema"):
        opcheck(op, args)
    assert args[1].item() == 1


def test_a_size_may_depend_on_the_data():
    @torch.library.custom_op("downstream::positives", mutates_args=())
    def positives(x: Tensor) -> Tensor:
        return x[x > 0]

    positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    assert opcheck(positives, (torch.randn(3, 4),)) is None


@pytest.mark.parametrize("actual", [torch.zeros(4), torch.full((4,), torch.nan), torch.full((5,), 1e-9)])
def test_the_bound_is_relative_to_the_result(actual):
    with pytest.raises(AssertionError):
        assert_near(actual, torch.full((4,), 1e-9))
