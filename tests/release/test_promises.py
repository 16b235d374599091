"""Programs written against a release keep working, and what it stored opens and gives what it gave."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import convops
from tests.release import interface, stored

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
WITH_STREAMS = [folder for folder in RELEASES if (folder / "stream_states.pt").exists()]
with_streams = pytest.mark.parametrize("release", WITH_STREAMS, ids=lambda folder: folder.name)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def promised(release):
    return json.loads((release / "interface.json").read_text())


def assert_gives(module, inputs, expected):
    with torch.no_grad():
        torch.testing.assert_close(module(*inputs), expected, rtol=2e-5, atol=2e-5)


def test_every_release_is_there():
    assert {"586c943", "3263bcd"} <= {folder.name for folder in RELEASES}
    assert "3263bcd" in [folder.name for folder in WITH_STREAMS]


def test_signatures_only_gain_parameters_with_defaults(promised):
    present = interface.signatures()
    for name, old in promised["signatures"].items():
        positional = [parameter for parameter in old if parameter[1].startswith("POSITIONAL")]
        assert present[name][: len(positional)] == positional, name
        assert all(parameter in present[name] for parameter in old), name
        added = [parameter for parameter in present[name] if parameter not in old]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


@pytest.mark.triton
def test_flags_keep_their_values(promised):
    present = interface.flags()
    for flag, old in promised["flags"].items():
        assert present[flag]["nargs"] == old["nargs"], flag
        assert set(present[flag]["choices"]) >= set(old["choices"]), flag


def test_schemas_only_gain_arguments_with_defaults(promised):
    present = interface.schemas()
    for name, text in promised["schemas"].items():
        old, new = torch._C.parse_schema(text), torch._C.parse_schema(present[name])
        assert new.is_backward_compatible_with(old), name


def test_pickled_models_open(release):
    calls = torch.load(release / "calls.pt")
    for name, model in torch.load(release / "pickles.pt", weights_only=False).items():
        assert_gives(model, *calls[name])
        assert convops.explain(model, *calls[name][0]).steps, f"{name} no longer runs our ops"


def test_state_dicts_load(release):
    calls, models = torch.load(release / "calls.pt"), stored.models()
    for name, state_dict in torch.load(release / "state_dicts.pt").items():
        models[name][0].load_state_dict(state_dict)
        assert_gives(models[name][0], *calls[name])


def test_exported_programs_run_and_lower_and_name_every_op(release, promised):
    if torch.__version__ < promised["torch"]:
        pytest.skip("torch does not open the programs of a later torch")
    call, named = torch.load(release / "calls.pt")["programs"], set()
    for file in ("public_ops.pt2", "primitives.pt2"):
        program = torch.export.load(release / file)
        assert_gives(program.module(), *call)
        assert_gives(program.run_decompositions(convops.export.decompositions()).module(), *call)
        for node in program.graph.nodes:  # an op that writes is an argument of its wrapper
            named |= {
                op.name() for op in (node.target, *node.args[:1]) if isinstance(op, torch._ops.OpOverload)
            }
    assert named >= set(promised["schemas"])


@with_streams
def test_stream_states_continue(release):
    models = stored.streams()
    for name, call in torch.load(release / "stream_states.pt").items():
        models[name][0].load_state_dict(call["weights"])
        inputs, expected = (call["chunk"], call["states"]), (call["output"], call["next_states"])
        assert_gives(stored.Step(models[name][0]), inputs, expected)


@with_streams
def test_pickled_streams_continue_and_models_pickled_inside_one_open(release):
    calls = torch.load(release / "stream_states.pt")
    for name, pickles in torch.load(release / "stream_pickles.pt", weights_only=False).items():
        call, model = calls[name], pickle.loads(pickles["in_use"])
        assert_gives(model, [call["chunk"]], call["alone"])
        with convops.stream(model, call["states"]):
            assert_gives(model, [call["chunk"]], call["output"])
        for when, output in (("paused", "output"), ("restarted", "restarted_output")):
            model, s = pickle.loads(pickles[when])
            with s:
                assert_gives(model, [call["chunk"]], call[output])


@with_streams
def test_an_exported_step_continues(release, promised):
    if torch.__version__ < promised["torch"]:
        pytest.skip("torch does not open the programs of a later torch")
    *_, call = torch.load(release / "stream_states.pt").values()
    step = torch.export.load(release / "stream_step.pt2").module()
    assert_gives(step, (call["chunk"], call["states"]), (call["output"], call["next_states"]))
