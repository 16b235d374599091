"""Short depthwise 1d filters at stride 1, which are bound by memory."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from convops.core.family import ADJOINT, BACKWARD, FORWARD, WEIGHT_GRAD, Family, Launch
from convops.core.problem import Backward, Conv, WeightGrad
from convops.cuda import limits
from convops.cuda.depthwise1d.plans import OTHER_SCALES, Plan, Task, plan_sums, too_long
from convops.cuda.depthwise1d.taps import Filter


def _filter(problem: Conv | WeightGrad | Backward) -> Filter:
    (dilation,), (offset,) = problem.dilation, problem.offset
    if isinstance(problem, WeightGrad):
        return Filter(problem.grad_weight.shape[2], dilation, offset)
    filter = Filter(problem.weight.shape[2], dilation, offset, problem.activation)
    if isinstance(problem, Conv) and problem.transposed:
        return Filter(filter.taps, dilation, filter.span - offset, filter.activation, flipped=True)
    return filter


def _declines(problem: Conv | WeightGrad | Backward) -> str | None:
    if problem.stride != (1,) or not (isinstance(problem, Backward) or problem.depthwise):
        return "takes only depthwise 1d filters at stride 1"
    filter = _filter(problem)
    if isinstance(problem, Backward) and problem.grad_bias and not 0 <= filter.offset <= filter.span:
        return f"sums the bias's gradient only with 0 to {filter.span} of padding before, not {filter.offset}"
    return limits.unsupported_dtype(problem) or too_long(filter)


def _plan_conv(problem: Conv, scale: float = 1.0) -> Launch:
    operands = (problem.input, problem.weight, problem.bias, problem.residual)
    plan = Plan(Task(_filter(problem), problem.negative_slope, False, *operands, None, problem.output), scale)
    return lambda input, weight, bias, residual, output: plan(input, weight, bias, residual, None, output)


def _plan_weight_grad(problem: WeightGrad, scale: float = 1.0) -> Launch:
    plan = Plan(
        Task(_filter(problem), 0.0, True, problem.input, None, None, problem.grad_output, None, None), scale
    )
    summed = plan_sums(plan.parts, problem.grad_weight, None, problem.device)

    def launch(input: Tensor, grad_output: Tensor, grad_weight: Tensor) -> None:
        summed(partial(plan, input, None, None, grad_output, None, None), grad_weight, None)

    return launch


def _plan_backward(problem: Backward, scale: float = 1.0) -> Launch:
    specs = (problem.input, problem.weight, problem.bias, problem.grad_output, None, problem.grad_input)
    plan = Plan(Task(_filter(problem), problem.negative_slope, True, *specs), scale)
    summed = plan_sums(plan.parts, problem.grad_weight, problem.grad_bias, problem.device)

    def launch(
        grad_output: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None, *grads: Tensor | None
    ) -> None:
        summed(partial(plan, input, weight, bias, grad_output, None, grads[0]), *grads[1:])

    return launch


def _family(ops: tuple[str, ...], plan: Launch) -> Family:
    return Family(
        "depthwise1d", ops, plan, _declines, variants=lambda problem: [plan(problem, s) for s in OTHER_SCALES]
    )


FAMILIES = (
    _family((FORWARD, ADJOINT), _plan_conv),
    _family((WEIGHT_GRAD,), _plan_weight_grad),
    _family((BACKWARD,), _plan_backward),
)
