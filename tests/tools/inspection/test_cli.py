"""`python -m convops inspect`, as a user runs it."""

import json

import pytest

from convops.__main__ import main

CAUSAL = {
    "x": [2, 64, 512],
    "weight": [64, 1, 4],
    "groups": 64,
    "padding": [[3, 0]],
    "layout": "channels_last",
}
DENSE = {"name": "dense", "x": [2, 16, 8, 8], "weight": [16, 16, 3, 3], "layout": "channels_last"}


def inspect(tmp_path, *argv, status=0):
    path = tmp_path / "figures.json"
    assert main(["inspect", *argv, "--json", str(path)]) == status
    return json.loads(path.read_text())["results"]


def test_a_shape_gets_every_figure_on_each_target(tmp_path, capsys):
    targets = ["--target", "sm_90", "--target", "gfx942"]
    results = inspect(tmp_path, "--shape", json.dumps(CAUSAL), "--op", "conv_forward", "--details", *targets)
    assert [result["target"] for result in results] == ["sm_90", "gfx942"]
    text = capsys.readouterr().out
    for result in results:
        (forward,) = result["primitives"]
        assert forward["minimum_bytes"] == 2 * (2 * 2 * 64 * 512 + 64 * 4)
        assert forward["instructions_per_output"] > 2  # 4 taps, at best two to an instruction
        assert forward["requested_over_minimum"] >= 1
        launch = forward["launches"][-1]
        assert sum(launch["stores"]["output"]["requested_by_bits"].values()) == 2 * 2 * 64 * 512
        assert min(launch[key] for key in ("registers", "occupancy", "waves", "bytes_in_flight")) > 0
        assert f"{forward['instructions_per_output']:.1f}" in text
        assert launch["kernel"] in text
    assert results[0]["primitives"][0]["budget"] == pytest.approx(44.4, rel=0.01)


@pytest.mark.slow
def test_a_dense_row_shows_the_vendor_unless_ours_is_forced_and_then_has_peers(tmp_path, capsys):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([DENSE, CAUSAL]))
    (result,) = inspect(tmp_path, "d*", "--workloads", str(path))
    assert [(p["op"], p["family"], p["launches"]) for p in result["primitives"]] == [
        (op, "aten", []) for op in ("conv_forward", "conv_backward")
    ]
    assert "--kernel native" in capsys.readouterr().out

    forced = ["--kernel", "native", "--op", "conv_forward", "--peers"]
    (result,) = inspect(tmp_path, "dense", "--workloads", str(path), *forced)
    assert [p["family"] for p in result["primitives"]] == ["gemm", "Inductor"]
    for primitive in result["primitives"]:
        assert 0 < primitive["tile_use"] <= 1
        stores = primitive["launches"][-1]["stores"]["output"]
        assert sum(stores["requested_by_bits"].values()) == 2 * 2 * 16 * 6 * 6


def test_a_row_that_the_forced_family_declines_is_reported_and_the_rest_go_on(tmp_path, capsys):
    results = inspect(tmp_path, "resnet50_?x?", "--kernel", "depthwise", status=1)
    assert [result["row"] for result in results] == ["resnet50_1x1", "resnet50_3x3"]
    assert all("use_kernel('depthwise') cannot serve" in result["error"] for result in results)
    assert "resnet50_3x3: conv_forward" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["nothing*"], "no row is named 'nothing*'; the rows are hyena"),
        (["--target", "h100"], "target is 'h100', but must be one of sm_80"),
        (["--kernel", "best"], "'best' is not one of"),
        (["--shape", "{x"], "--shape: Expecting property name"),
        (["--shape", '{"x": [1, 2, 3]}'], "--shape: weight is missing"),
        (["--workloads", "absent.json"], "absent.json: cannot be read"),
        (["--json", "absent/figures.json"], "figures.json: cannot be written"),
    ],
)
def test_bad_input_is_named_before_any_work(argv, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        main(["inspect", *argv])
    printed = capsys.readouterr()
    assert (stopped.value.code, printed.out) == (2, "")
    assert message in printed.err
    assert not list(tmp_path.iterdir())
