"""Exported programs name these schemas. A change may only append arguments that have defaults."""

from expecttest import assert_expected_inline

from convops import torch_private
from tests.ops import OPS


def test_schemas_are_frozen():
    assert_expected_inline("\n".join(str(torch_private.schema(op)) for op in OPS), """""")
