"""`python -m convops report`. The CUDA branch runs emulated, and in its quick form."""

import json

import pytest
import torch

import convops
from convops.__main__ import main
from convops.dispatch import plans
from convops.testing.target import Target, families_of
from convops.tools import workers
from convops.tools.bench import suites
from convops.tools.report import hardware, timings
from convops.tools.report.rig import survey

CHECKS = ["check", "random cases", "graph capture", "side streams", "measured selection", "huge tensors"]
TIMINGS = ["values at full size", "ceilings", "cases", "host", "models"]


def report(folder, *argv):
    status = main(["report", *argv, "--out", str(folder)])
    assert sorted(path.name for path in folder.iterdir()) == ["report.json", "summary.txt"]
    return status, json.loads((folder / "report.json").read_text()), (folder / "summary.txt").read_text()


@pytest.mark.triton
@pytest.mark.slow
def test_every_stage_of_the_cuda_branch_passes_under_emulation(tmp_path, capsys):
    status, document, summary = report(tmp_path, "--emulate", "cuda", "--jobs", "1")
    assert (status, document["verdict"]) == (0, "passed"), summary
    stages = document["stages"]
    assert list(stages) == CHECKS + TIMINGS
    assert {record["status"] for jobs in stages.values() for record in jobs.values()} == {"passed"}
    families = {family.name for family in plans.BACKENDS["cuda"].families() if family.kind != "composed"}
    assert {name.split()[0] for name in stages["random cases"]} == families
    for case in stages["cases"].values():
        for record in case["detail"].values():
            assert {"stock", "convops:aten"} <= {
                name for name, peer in record["peers"].items() if peer["seconds"]
            }
    assert "emulated" in document["machine"]["device"]
    assert summary in capsys.readouterr().out


class InThisProcess(workers.Pool):
    """Where a test's patches hold. It stops at the first job of a stage, as Ctrl-C would."""

    stops_at = None

    def run(self, jobs, deadline):
        for job in jobs:
            if job.stage == self.stops_at:
                raise KeyboardInterrupt
            try:
                yield workers.Outcome(job, workers.PASSED, job.work())
            except AssertionError as error:
                yield workers.Outcome(job, workers.FAILED, str(error))


@pytest.mark.slow
def test_a_wrong_family_is_named_and_not_timed_and_the_rest_go_on(tmp_path, monkeypatch):
    right = torch.convolution
    monkeypatch.setattr(torch, "convolution", lambda *args: right(*args) + 1)
    monkeypatch.setattr(workers, "Pool", InThisProcess)
    status, document, summary = report(tmp_path, "--device", "cpu", "--quick")
    assert (status, document["verdict"]) == (1, "failed")
    assert "FAILED values at full size: cases: causal_conv1d\n  the output of convops:aten is off" in summary
    assert list(document["stages"])[-3:] == ["ceilings", "host", "models"]


def test_an_interrupted_run_keeps_what_it_found(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "Pool", InThisProcess)
    monkeypatch.setattr(InThisProcess, "stops_at", "random cases")
    status, document, summary = report(tmp_path, "--device", "cpu", "--quick")
    assert (status, document["verdict"], list(document["stages"])) == (130, "interrupted", ["check"])
    assert [record["status"] for record in document["stages"]["check"].values()] == ["passed"] * 4
    assert "interrupted, after" in summary


@pytest.mark.triton
def test_a_capture_that_waits_for_the_device_or_misses_the_new_values_fails(monkeypatch):
    from convops.testing.cuda.streams import Graph

    jobs = hardware.jobs(survey(Target("cuda", emulated=True), quick=True))
    job = next(job for job in jobs if job.stage == "graph capture")
    monkeypatch.setattr(Graph, "replay", lambda self: None)
    with pytest.raises(AssertionError, match="is off by"):
        job.work()
    with Graph(), pytest.raises(RuntimeError, match="not permitted during a capture"):
        torch.ones(1).item()


@pytest.mark.triton
def test_the_probes_of_a_full_run_reach_every_cuda_family():
    rig, reached = survey(Target("cuda", emulated=True), quick=False), set()
    for probe in hardware._PROBES:
        _, *args = probe.tensors(rig, rig.dtype)
        for family in set(probe.families) & set(rig.families):
            with Target("cuda", family, emulated=True).active():
                assert families_of(getattr(convops, probe.op), args, probe.options) == {family}
            reached.add(family)
    assert reached == set(rig.families)


def test_the_cases_of_a_full_run_exist():
    named = ("workloads", "sequence", "families", "dense")
    known = {name for suite in named for name in suites.SUITES[suite](torch.device("cuda"))}
    assert {*timings._CASES, *timings._SMALLER_CASES} <= known


def test_a_folder_that_cannot_be_written_is_named_before_any_work(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(SystemExit) as stopped:
        main(["report", "--out", str(tmp_path / "file")])
    assert (stopped.value.code, (tmp_path / "file").read_text()) == (2, "mine")
    assert "file: cannot be written" in capsys.readouterr().err
