"""The structure of the sources. A plan and the C++ that reads it cannot disagree."""

import graphlib
import re
from typing import NamedTuple

import pytest

from convops.core.family import KernelUnavailable
from convops.cpu import build, launch, records
from convops.cpu.linear import products


def test_a_kernel_does_not_build_with_a_plan_that_lacks_a_field():
    fields = [(name.replace("length", "size"), kind) for name, kind, _ in records._fields(products.Plan)]
    plan = NamedTuple("Plan", fields)(launch.threads(1), 1, 1, 1, 1)
    with pytest.raises(KernelUnavailable, match=r"no member named .length"):
        launch.bind("linear/forward.cpp", "forward", plan, 3, ELEMENT="float")


def test_a_record_of_another_type_is_refused():
    with pytest.raises(AssertionError, match="threads must be a Threads"):
        records.pack(products.Plan(records.Activation.of(None), 1, 1, 1, 1))


def test_no_headers_include_each_other_in_a_circle_and_simd_stands_alone():
    includes = {
        path: {(path.parent / name).resolve() for name in re.findall(r'#include "(.+)"', path.read_text())}
        for path in build.SOURCES.resolve().rglob("*.h")
    }
    graphlib.TopologicalSorter(includes).prepare()  # raises CycleError, which names the circle
    assert {
        other.parent.name for path in includes if path.parent.name == "simd" for other in includes[path]
    } == {"simd"}
