"""A plan and the C++ that reads it cannot disagree."""

from typing import NamedTuple

import pytest

from convops.core.family import KernelUnavailable
from convops.cpu import launch, records
from convops.cpu.linear import products


def test_a_kernel_does_not_build_with_a_plan_that_lacks_a_field():
    fields = [(name.replace("length", "size"), kind) for name, kind, _ in records._fields(products.Plan)]
    plan = NamedTuple("Plan", fields)(launch.threads(1), 1, 1, 1, 1)
    with pytest.raises(KernelUnavailable, match=r"no member named .length"):
        launch.bind("linear/forward.cpp", "forward", plan, 3, ELEMENT="float")


def test_a_record_of_another_type_is_refused():
    with pytest.raises(AssertionError, match="threads must be a Threads"):
        records.pack(products.Plan(records.Activation.of(None), 1, 1, 1, 1))
