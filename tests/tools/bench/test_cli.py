"""`python -m convops bench`. These check what it does and reports, never how fast anything is."""

import json

import pytest
import torch

from convops.__main__ import main
from convops.testing.compare import assert_near
from convops.tools.bench import cases, measure, mixers, networks, streams, suites, timing, workloads

ROW = {
    "name": "small",
    "x": [2, 8, 40],
    "weight": [8, 1, 4],
    "groups": 8,
    "padding": [[3, 0]],
    "activation": "silu",
}
CEILINGS = {"bytes_per_second": 1e9, "flops": 1e9}
CPU = torch.device("cpu")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "ceilings", lambda *_: CEILINGS)

    def run(*arguments):
        options = ["--device", "cpu", "--allocator", "system", "--seconds", "0.001", "--out", str(tmp_path)]
        return main(["bench", *options, *arguments]), json.loads((tmp_path / "results.json").read_text())

    return run


def test_a_users_shape_gives_a_table_json_and_a_chart(bench, tmp_path, capsys):
    status, results = bench("--shape", json.dumps(ROW), "--peers")
    assert status == 0
    assert list(results["cases"]["small"]) == ["forward", "forward+backward"]
    record = results["cases"]["small"]["forward"]
    assert record["peers"]["stock"]["speedup"] == record["peers"]["stock"]["seconds"] / record["seconds"]
    assert record["share_of_copy"] == pytest.approx((2 * 640 + 32) * 4 / record["seconds"] / 1e9)
    assert record["peak_bytes"] >= 640 * 4
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    captured = capsys.readouterr()
    assert "[1/1] small" in captured.err
    assert "fwd+bwd" in captured.out
    shares = record["share_of_copy"], record["share_of_matmul"]
    cells = [
        f"{record['peers']['stock']['speedup']:.2f}x",
        *(f"{share:.0%}" for share in (max(shares), *shares)),
    ]
    assert " ".join(cells) in " ".join(captured.out.split())


def test_wrong_values_of_ours_are_not_timed_and_fail_the_run(bench, monkeypatch, capsys):
    monkeypatch.setattr(cases, "reference", lambda op, *args, **kwargs: 2 * op(*args, **kwargs))
    status, results = bench("--shape", json.dumps(ROW), "--peers")
    assert (status, list(results["cases"]["small"]["forward"])) == (1, ["error"])
    assert "FAILED small, forward: AssertionError" in capsys.readouterr().out


def test_a_wrong_peer_is_noted_and_not_timed():
    case = cases.convolution(workloads.from_row(ROW), CPU, torch.float32)
    case.contenders["wrong"] = lambda *tensors: case.contenders["stock"](*tensors).flip(2)
    peers = measure.measure(case, measure.TRAINING, ["stock", "wrong"], 0.001, CEILINGS)["peers"]
    assert (list(peers["wrong"]), "speedup" in peers["stock"]) == (["error"], True)


def test_results_so_far_survive_an_interrupt(bench, tmp_path, monkeypatch):
    (tmp_path / "rows.json").write_text(json.dumps([ROW, ROW | {"name": "second"}]))
    build = cases.convolution

    def interrupted(row, *rest):
        if row.name == "second":
            raise KeyboardInterrupt
        return build(row, *rest)

    monkeypatch.setattr(cases, "convolution", interrupted)
    status, results = bench("--file", str(tmp_path / "rows.json"))
    assert (status, len(results["cases"]["small"])) == (130, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", json.dumps(ROW | {"stride": [0]})], "--shape: conv1d: stride must be positive"),
        (["--file", "absent.json"], "absent.json: cannot be read"),
        (["--only", "nothing*"], "no case matches 'nothing*'"),
        (["--seconds", "0"], "not positive"),
    ],
)
def test_bad_input_is_named(bench, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        bench(*arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "build",
    [
        lambda *on: cases.decode(2, 8, *on),
        lambda *on: streams.case([streams.Layer(2, 3, (4,), 2, transposed=True)], (5,), False, *on),
        lambda *on: streams.case([streams.Layer(2, 3, (4, 3, 5), 2)], (4, 5, 6), True, *on),
        lambda *on: mixers.gated(2, 5, *on),
        lambda *on: mixers.prefill(3, 40, *on),
        lambda *on: mixers.drafts(6, 4, *on),
        lambda *on: cases.fft((2, 3, 16), *on),
        lambda *on: cases.packed(workloads.from_row(ROW | {"x": [1, 8, 40]}), *on, sequences=3),
        *(
            lambda *on, fields=fields: cases.convolution(
                workloads.from_row({"x": [2, 4, 9], "weight": [4, 4, 3], "bias": True, **fields}), *on
            )
            for fields in (
                {"padding": [[0, 1]]},
                {"transposed": True, "padding": [[0, 2]]},
                {"transposed": True, "padding": [[-1, 2]]},
            )
        ),
    ],
)
def test_stock_computes_the_same_as_ours(build, monkeypatch):
    monkeypatch.setattr(mixers, "CHANNELS", 8)
    case = build(CPU, torch.float32)
    assert_near(
        *(
            case.contenders[name](*(t if t is None else t.clone() for t in case.tensors))
            for name in ("convops", "stock")
        )
    )


def test_every_built_in_row_is_a_case():
    assert list(suites.SUITES["workloads"](CPU)) == [row.name for row in workloads.load()]
    assert all(suite(CPU) for suite in suites.SUITES.values())


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_whole_model_is_timed_each_way_beside_stock(bench, monkeypatch, capsys, compiled):
    tiny = networks.Network(lambda: torch.nn.Conv1d(8, 8, 3, groups=8), (2, 8, 40))
    monkeypatch.setitem(networks.NETWORKS, "tiny", tiny)
    status, results = bench("--suite", "models", "--only", "tiny", *["--peers"] * (not compiled))
    assert status == 0
    for record in results["cases"]["tiny"].values():
        assert set(record["ratios"]) == {"convops", "eager faster", *["backend", "converted"] * compiled}
        if compiled:
            assert 0 < record["ways"]["Inductor"]["share_of_convolutions"] < 1
    assert "in convolutions" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", networks.NETWORKS)
def test_each_network_takes_its_input(name):
    network = networks.NETWORKS[name]
    with torch.no_grad():
        assert network.build().eval()(torch.randn(1, *network.input[1:])).isfinite().all()
