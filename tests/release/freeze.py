"""`python -m tests.release.freeze NAME` stores, in a new folder beside this file, what a release promises."""

import json
import pickle
import sys
from pathlib import Path

import torch

import convops
from tests.release import interface, stored


def _save_program(program, path):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the files of this checkout
        node.meta.pop("from_node", None)
    torch.export.save(program, path)


def _freeze_streams(folder):
    calls, pickles = {}, {}
    for name, (model, first, chunk) in stored.streams().items():
        with convops.stream(model) as s:
            model(first)
            in_use = pickle.dumps(model)
        states, paused = s.states, pickle.dumps((model, s))
        with s:
            output = model(chunk)
        calls[name] = {"weights": model.state_dict(), "states": states, "chunk": chunk, "output": output}
        calls[name]["next_states"] = s.states

        s.reset([1])  # the row now waits for a first frame
        restarted = pickle.dumps((model, s))
        with s:
            calls[name]["restarted_output"] = model(chunk)
        calls[name]["alone"] = model(chunk)
        pickles[name] = {"in_use": in_use, "paused": paused, "restarted": restarted}
    torch.save(calls, folder / "stream_states.pt")
    torch.save(pickles, folder / "stream_pickles.pt")
    _save_program(torch.export.export(stored.Step(model), (chunk, states)), folder / "stream_step.pt2")


@torch.no_grad()
def freeze(folder):
    folder.mkdir()
    torch.manual_seed(0)
    promised = {
        "torch": torch.__version__.partition("+")[0],
        "signatures": interface.signatures(),
        "flags": interface.flags(),
        "schemas": interface.schemas(),
    }
    sections = (
        f'"{name}": '
        + (
            json.dumps(entries)
            if isinstance(entries, str)
            else "{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}"
        )
        for name, entries in promised.items()
    )
    (folder / "interface.json").write_text("{" + ",\n".join(sections) + "}\n")

    models = stored.models()
    torch.save({name: model for name, (model, _) in models.items()}, folder / "pickles.pt")
    torch.save({name: model.state_dict() for name, (model, _) in models.items()}, folder / "state_dicts.pt")
    calls = {name: ((x,), model(x)) for name, (model, x) in models.items()}

    every_op, inputs = stored.EveryOp(), stored.EveryOp.inputs()
    program = torch.export.export(every_op, inputs)
    _save_program(program.run_decompositions(), folder / "primitives.pt2")
    _save_program(program, folder / "public_ops.pt2")
    torch.save(calls | {"programs": (inputs, every_op(*inputs))}, folder / "calls.pt")
    _freeze_streams(folder)


if __name__ == "__main__":
    freeze(Path(__file__).parent / sys.argv[1])
