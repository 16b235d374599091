import json

import pytest
import torch

import convops
from convops.testing import reference
from convops.testing.compare import assert_near
from convops.tools.bench import cases
from convops.tools.bench.workloads import WorkloadError, from_row, load

ROW = {"x": [2, 4, 9, 9], "weight": [6, 4, 3, 3]}


def write(folder, rows, encoding="utf-8"):
    path = folder / "rows.json"
    path.write_text(json.dumps(rows), encoding=encoding)
    return path


def test_built_in_rows_run_on_meta_in_their_layout():
    workloads = load()
    assert len(workloads) > 30
    for workload in workloads:
        op, args, kwargs = workload.call("meta", torch.bfloat16)
        output = op(*args, **kwargs)
        assert output.is_meta and output.dtype == torch.bfloat16
        assert (output.stride(1) == 1) == (workload.layout == "channels_last"), workload.name


def test_defaults_give_a_plain_convolution_with_seeded_values_of_unit_variance():
    workload = from_row(ROW)
    op, args, kwargs = workload.call("cpu", torch.float32)
    assert op is convops.conv2d and args[2] is None
    output = op(*args, **kwargs)
    assert output.shape == (2, 6, 7, 7) and 0.7 < output.std() < 1.4
    assert torch.equal(args[1], workload.call("cpu", torch.float32)[1][1])


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_weight_is_channels_last_from_2d_on(rank):
    row = {"x": [2, 4] + [5] * rank, "weight": [6, 4] + [3] * rank, "layout": "channels_last"}
    _, (input, weight, _), _ = from_row(row).call("meta", torch.float32)
    assert input.stride(1) == 1 and (weight.stride(1) == 1) == (rank > 1)


@pytest.mark.parametrize(
    "arguments",
    [
        {"padding": 1, "stride": 2},
        {"padding": [1, 2], "dilation": [2]},
        {"padding": [[2, -1], 1]},
        {"padding": "same", "stride": [2, 3]},
        {"padding": "causal", "padding_mode": "replicate"},
        {"padding": 1, "padding_mode": "reflect", "activation": "leaky_relu", "negative_slope": 0.5},
        {"transposed": True, "stride": 2, "padding": "same"},
        {"transposed": True, "stride": 2, "padding": 1, "output_padding": 1},
    ],
    ids=str,
)
def test_a_row_means_what_the_function_does_to_us_and_to_stock(arguments):
    case = cases.convolution(
        from_row({**ROW, "weight": [4, 4, 3, 3], **arguments}), torch.device("cpu"), torch.float32
    )
    keywords = {key: value for key, value in arguments.items() if key != "transposed"}
    op = convops.conv_transpose2d if "transposed" in arguments else convops.conv2d
    for contender in case.contenders.values():
        assert_near(contender(*case.tensors), reference(op, *case.tensors, **keywords))


def test_numbers_and_names_may_be_spelled_as_people_do():
    loose = {
        "x": [4.0, 9, 9],
        "stride": 2.0,
        "groups": 1.0,
        "activation": "SiLU",
        "padding": "SAME",
        "bias": None,
    }
    strict = {"x": [1, 4, 9, 9], "stride": [2, 2], "activation": "silu", "padding": [[1, 1], [1, 1]]}
    assert from_row(ROW | loose | {"name": "a"}) == from_row(ROW | strict | {"name": "a"})


def test_a_lone_row_loads_and_unnamed_rows_get_names_of_their_own(tmp_path):
    assert load(write(tmp_path, ROW)) == [from_row(ROW)]
    rows = load(write(tmp_path, [ROW, ROW | {"stride": 2}]))
    assert [(row.name, row.stride) for row in rows] == [
        ("2x4x9x9_6x4x3x3", (1, 1)),
        ("2x4x9x9_6x4x3x3_row2", (2, 2)),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_any_editor_load(tmp_path, encoding):
    assert load(write(tmp_path, [ROW], encoding)) == [from_row(ROW)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strides": [1, 1]}, "unknown field 'strides'"),
        ({"x": None}, "x is None"),
        ({"x": [2, 4, 9.5, 9]}, "x is .* positive integers"),
        ({"weight": [6, 4, 3]}, "x is .* like weight"),
        ({"stride": 1.5}, "stride holds 1.5"),
        ({"padding": [1, 1, 1, 1]}, "one pair per dimension"),
        ({"padding": "full"}, "padding 'full' is not one of"),
        ({"padding": {"left": 1}}, "padding holds"),
        ({"activation": "mish"}, "activation 'mish'"),
        ({"transposed": True, "padding_mode": "reflect"}, "padding_mode is 'reflect'"),
        ({"stride": 10**30}, "stride"),
        ({"stride": True}, "stride is True"),
        ({"dilation": [1, True]}, r"dilation is \[1, True\]"),
        ({"padding": [[1, False], [1, 1]]}, "padding is .* not of true or false"),
        ({"transposed": True, "stride": 2, "output_padding": True}, "output_padding is True"),
        ({"negative_slope": float("nan")}, "negative_slope is nan"),
        ({"groups": True}, "groups is True"),
        ({"groups": 4}, "groups=4 does not divide"),
        ({"bias": "yes"}, "bias is 'yes'"),
        ({"activation": ["relu"]}, "activation is"),
        ({"layout": "nhwc"}, "layout is 'nhwc'"),
        ({"output_padding": [1, 0]}, "output_padding is .* transposed"),
        ({"dilation": [9, 9]}, "conv2d: "),
        ({"x": [2**31 - 1] * 4}, "x is .* a product up to"),
    ],
)
def test_a_bad_row_is_named_with_its_field(tmp_path, change, message):
    with pytest.raises(WorkloadError, match=rf"rows.json: row 2 \(mine\): .*{message}"):
        load(write(tmp_path, [ROW, {**ROW, "name": "mine", **change}]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[{", "not valid JSON"),
        (b"\x80\x81", "not valid JSON"),
        (b'{"stride": 1, "stride": 2}', "'stride' twice, as 1 and as 2"),
        (b"[]", "one or more rows"),
        (b"{}", "one or more rows"),
        (b"[3]", "row 1: a row must be an object"),
        (b'[{"x": [1, 1, 4]}]', "row 1: weight is missing"),
        (json.dumps([ROW | {"name": "a"}] * 2).encode(), r"row 2 \(a\): name .* is taken"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    path = tmp_path / "rows.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(WorkloadError, match=message):
        load(path)
