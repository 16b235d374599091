"""The toolkit on other people's ops, right and wrong."""

import functools
import itertools
import random

import pytest
import torch
from expecttest import assert_expected_inline
from torch import Tensor

import convops
from convops.testing import layout_table, opcheck, sample_inputs
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.strides import assert_strides_agree

numbers = itertools.count()
QUICK = {"test_utils": "test_schema"}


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
    assert opcheck(op, (torch.randn(2, 1, 4), torch.randn(2, 1, 4)), size_one_strides=False, **QUICK) is None
    with pytest.raises(AssertionError, match="real result 1"):
        opcheck(define(like_grad, like_input), (torch.randn(2, 1, 4),) * 2, size_one_strides=False)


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


def unary(real, fake=lambda x: x.new_empty(x.shape)):
    @torch.library.custom_op(f"downstream::op{next(numbers)}", mutates_args=())
    def op(x: Tensor) -> Tensor:
        return real(x).clone(memory_format=torch.contiguous_format)

    op.register_fake(fake)
    return op


def as_if_contiguous(x):
    is_dense = x.untyped_storage().nbytes() == x.nbytes
    return x.as_strided((x.numel(),), (1,)).view(x.shape) if is_dense else x


@pytest.mark.parametrize("values", [torch.randn(3, 4), 1e-9 * torch.randn(3, 4), torch.arange(12).view(3, 4)])
def test_an_op_that_reads_a_transposed_input_as_contiguous_is_caught(values):
    with pytest.raises(AssertionError, match=r"result 0 has other values .* x channels_last"):
        opcheck(unary(as_if_contiguous), (values,), **QUICK)


def test_what_an_op_writes_is_compared_too():
    @torch.library.custom_op("downstream::count_", mutates_args=["x"])
    def count_(x: Tensor) -> None:
        as_if_contiguous(x).copy_(torch.arange(x.numel()).view(x.shape))

    with pytest.raises(AssertionError, match="other values"):
        opcheck(count_, (torch.zeros(3, 4),), **QUICK)


@pytest.mark.parametrize(
    "real",
    [torch.rand_like, lambda x: x + random.random(), lambda x: x.log(), lambda x: x.sum().expand_as(x)],
)
@pytest.mark.filterwarnings("ignore:.*SKIPPED")
def test_randomness_nan_and_the_order_of_a_sum_are_no_faults(real):
    assert opcheck(unary(real), (torch.randn(30, 40),), **QUICK) is None


def test_tolerances_are_torchs_keywords():
    op, args = unary(lambda x: x + 1e-4 * x.is_contiguous()), (torch.randn(3, 4),)
    assert opcheck(op, args, atol=1e-3, rtol=0, **QUICK) is None
    with pytest.raises(AssertionError, match="other values"):
        opcheck(op, args, atol=1e-6, rtol=0, **QUICK)


def test_findings_can_be_returned():
    results = opcheck(unary(as_if_contiguous), (torch.randn(3, 4),), raise_exception=False, **QUICK)
    assert list(results) == ["test_schema", "test_layouts"]
    assert results["test_schema"] == "SUCCESS" and isinstance(results["test_layouts"], AssertionError)


def test_raising_on_every_path_is_no_agreement():
    op = unary(lambda x: x.view(-1).view(x.shape), lambda x: x.view(-1).new_empty(x.shape))
    assert opcheck(op, (torch.randn(3, 4),), **QUICK) is None
    with pytest.raises(AssertionError, match="the op raises RuntimeError"):
        opcheck(op, (torch.randn(3, 4).T,), **QUICK)
    with pytest.raises(AssertionError, match="the op raises RuntimeError"):
        assert_strides_agree(op, (torch.randn(3, 4),), {})


@pytest.mark.parametrize("noise", [lambda x: 1e-7 * torch.randn_like(x), lambda x: 0.003 * random.random()])
def test_noise_is_measured_and_hides_no_fault(noise):
    x = torch.randn(2, 3, 4)
    assert set(opcheck(unary(lambda x: x + noise(x)), (x,), raise_exception=False).values()) == {"SUCCESS"}
    with pytest.raises(AssertionError, match=r"result 0 has other values .* x channels_last"):
        opcheck(unary(lambda x: as_if_contiguous(x) + noise(x)), (x,), **QUICK)


def test_a_check_that_is_skipped_says_so():
    op, args = unary(torch.rand_like), (torch.randn(3, 4),)
    assert opcheck(op, args, raise_exception=False, **QUICK)["test_layouts"].startswith("SKIPPED result 0")
    with pytest.warns(UserWarning, match="test_layouts SKIPPED result 0: its values vary"):
        opcheck(op, args, **QUICK)


def test_every_mismatch_is_reported():
    op = define(like_grad, like_input)
    with pytest.raises(AssertionError) as caught:
        opcheck(op, (torch.randn(2, 3, 4), torch.randn(2, 3, 4)), **QUICK)
    for culprit in ("grad channels_last", "input channels_last", "grad permuted", "input channel_slice"):
        assert culprit in str(caught.value)


def test_a_bare_assert_is_shown_with_its_layout():
    def picky(x):
        if not x.is_contiguous():
            raise AssertionError  # pytest would give an assert statement a message
        return x

    with pytest.raises(AssertionError, match=r"`raise AssertionError.* at \S+test_opcheck.py:\d+.* x sliced"):
        opcheck(unary(picky), (torch.randn(3, 4),), **QUICK)
    assert opcheck(unary(picky, lambda x: picky(x).clone()), (torch.randn(3, 4),), **QUICK) is None


def test_a_layout_table_lists_the_layouts_that_share_an_outcome():
    op = unary(lambda x: x.view(-1).view(x.shape))
    op.register_autograd(lambda ctx, grad: grad.clone())
    assert_expected_inline(
        layout_table(op, (torch.randn(2, 3, requires_grad=True),)),
        """\
as given: all
contiguous: x
sliced: grad_output
expanded: grad_output
odd_unit_strides: x, grad_output
    result 0: (2, 3) float32, strides (3, 1)
    the gradient of x from result 0: (2, 3) float32, strides (3, 1)
channels_last: x
permuted: x
sliced: x
channel_slice: x
expanded: x
    the op raises RuntimeError
channels_last: grad_output
permuted: grad_output
channel_slice: grad_output
    result 0: (2, 3) float32, strides (3, 1)
    the gradient of x from result 0: (2, 3) float32, strides (1, 2)
""",
    )
    with pytest.raises(RuntimeError, match="view"):
        layout_table(op, (torch.randn(2, 3).T,))


@pytest.mark.parametrize(
    "op", [torch.nn.functional.conv2d, torch.ops.aten.conv2d, torch.ops.aten.conv2d.default]
)
def test_there_are_no_samples_for_a_namesake_of_ours(op):
    with pytest.raises(ValueError, match="not a convops op"):
        sample_inputs(op)


def test_the_public_names():
    assert convops.testing.__all__ == [
        "compile_for",
        "emulate",
        "layout_table",
        "opcheck",
        "reference",
        "sample_inputs",
    ]


def test_a_detached_convolution_does_not_match_the_reference():
    detached = functools.wraps(convops.conv1d)(lambda x, w: convops.conv1d(x, w).detach())
    with pytest.raises(AssertionError, match="cut off from the graph"):
        assert_matches_reference(detached, (torch.randn(1, 2, 5), torch.randn(2, 2, 3)))
