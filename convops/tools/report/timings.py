"""The timings. Many workers first rehearse the cases, which compiles and checks them; one then times them."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from convops.core import settings
from convops.testing.target import families_of
from convops.tools.bench import cases, measure, models, suites, timing, workloads
from convops.tools.bench.cases import OURS, Case, Function
from convops.tools.bench.measure import FORWARD, TRAINING
from convops.tools.bench.networks import NETWORKS, Network
from convops.tools.report.rig import GIB, Rig
from convops.tools.workers import Job

REHEARSAL, CEILINGS, CASES, HOST, MODELS = "values at full size", "ceilings", "cases", "host", "models"

# Of bench's suites, one case for each way in which a family can gain or lose, the commonest first.
_SEQUENCES = ("causal_silu_last", "causal_silu_first", "causal_packed", "decode_b32", "fft_gated_1024")
_CASES = (
    *(*_SEQUENCES, "hyena_dw_k3_full_pad"),
    *("mobilenetv3_dw3", "convnext_t_dw7_56", "conformer_dw_k31", "resnet50_3x3", "resnext50_g32"),
    *("mamba_130m", "mobilenetv3_dw5", "tf_effnet_b0_dw3_s2_same", "largek_dw31_56", "convmixer_dw9"),
    *("mvit_dw3d", "regnety032_gw24", "resnet50_1x1", "ldm_vae_down_asym", "hifigan_up_k16_s8"),
)
# At those sizes a large filter would cost a CPU up to 18 GB, and timing even a small 31×31 takes minutes.
_SMALLER_CASES = (
    *(*_SEQUENCES, "1d_k3_first", "3x3_last", "7x7_last", "1d_k31_first", "dense_3x3_64x56_last"),
    *("1d_k5_last", "3x3_first", "3x3_s2_same_last", "7x7_first", "3x3x3_first"),
    *("dense_3x3_g4_128x28_last", "dense_4x4_up_128x28_last"),
)
_CASE_GIBIBYTES = 4


def _tiny(x: list[int], weight: list[int], causal_op: bool = False, **fields: Any) -> Callable[..., Case]:
    row = {"x": x, "weight": weight, "groups": x[1] // weight[1], "bias": True, "layout": "channels_last"}
    return partial(cases.convolution, workloads.from_row(row | fields), causal_op=causal_op)


def _host_cases() -> dict[str, Callable[..., Case]]:
    """So small that the device is done before the host has prepared the next call."""
    return {
        "causal_conv1d": _tiny([1, 64, 16], [64, 1, 4], True, padding=[[3, 0]], activation="silu"),
        "causal_conv1d_update": partial(cases.decode, 1, 64),
        "depthwise conv2d": _tiny([1, 64, 8, 8], [64, 1, 3, 3], padding=1),
        "dense conv2d": _tiny([1, 16, 8, 8], [16, 16, 3, 3], padding=1),
    }


def _sized_for(rig: Rig) -> torch.device:
    """All but a large GPU get the sizes of a CPU."""
    return rig.device if rig.device.type == "cuda" and rig.memory > 12 * GIB else torch.device("cpu")


def _forced(family: str, function: Function, *tensors: Tensor) -> Tensor:
    with settings.changed(kernel=family):
        return function(*tensors)


def _case(rig: Rig, stage: str, name: str) -> Case:
    builders: dict[str, Callable[..., Any]] = _host_cases()
    for suite in ("workloads", "sequence", "families", "dense") * (name not in builders):
        builders |= suites.SUITES[suite](_sized_for(rig))
    case: Case = builders[name](rig.device, rig.dtype)
    ours = case.contenders[OURS]
    by_default = families_of(ours, case.tensors, {})
    for family in rig.families if stage == CASES else ():
        forced = partial(_forced, family, ours)
        if by_default != {family} and family in families_of(forced, case.tensors, {}):
            case.contenders[f"{OURS}:{family}"] = forced
    return case


def _others(case: Case) -> list[str]:
    return [name for name in case.contenders if name != OURS]


def _networks(rig: Rig) -> dict[str, Network]:
    if rig.quick:
        return {
            "tiny": Network(lambda: nn.Sequential(nn.Conv1d(64, 64, 4, groups=64), nn.SiLU()), (1, 64, 16))
        }
    names = ("convnext_tiny" if importlib.util.find_spec("timm") else "video", "filters_1d")
    return {name: NETWORKS[name] for name in names}


def _model(rig: Rig, name: str, budget: float) -> dict[str, Any]:
    # Over many layers, bf16 drifts too far from stock's roundings to be checked against them.
    dtype = torch.float16 if rig.device.type == "cuda" else torch.float32
    stock, input = models.build(_networks(rig)[name], True, _sized_for(rig), dtype)
    model = models.Model(stock.to(rig.device), input.to(rig.device))
    return {mode: models.measure(model, mode, (), budget) for mode in (FORWARD, TRAINING)}


def _rehearse(rig: Rig, stage: str, name: str) -> dict[str, Any]:
    """By mode, the peers that are wrong or refuse. If one of ours is, it raises."""
    if stage == MODELS:
        _model(rig, name, 0.0)
        return {}
    if not rig.quick:
        timing.return_freed_memory()
    case = _case(rig, stage, name)
    return {mode: measure.verify(case, mode, _others(case)) for mode in measure.modes(case)}


def rehearsals(rig: Rig) -> Iterator[Job]:
    """The models come first, since they have the most to compile."""
    small = list(_host_cases())[: 1 if rig.quick else None]
    large = _CASES if _sized_for(rig).type == "cuda" else _SMALLER_CASES
    for stage, names in ((MODELS, _networks(rig)), (CASES, small if rig.quick else large), (HOST, small)):
        for name in names:
            work = rig.work(_rehearse, stage, name)
            yield Job(REHEARSAL, f"{stage}: {name}", work, rig.width(0 if rig.quick else _CASE_GIBIBYTES))


def _budget(rig: Rig) -> float:
    return 0.0 if rig.quick else 0.1


def _ceilings(rig: Rig) -> dict[str, float]:
    return timing.ceilings(
        rig.device, rig.dtype if rig.device.type == "cuda" else torch.float32, _budget(rig)
    )


def ceilings(rig: Rig) -> Job:
    return Job(CEILINGS, "a copy and a product", rig.work(_ceilings), width=1)


def _time(rig: Rig, stage: str, name: str, wrong: dict[str, Any], ceilings: Any) -> dict[str, Any]:
    if rig.device.type == "cpu" and not rig.quick:
        timing.keep_freed_memory()
    if stage == MODELS:
        return _model(rig, name, 5 * _budget(rig))
    case = _case(rig, stage, name)
    if stage == HOST:
        return {
            mode: measure.host_seconds(case, mode, _others(case), _budget(rig), wrong[mode]) for mode in wrong
        }
    return {
        mode: measure.measure(case, mode, _others(case), _budget(rig), ceilings, wrong[mode])
        for mode in wrong
    }


def timings(rig: Rig, rehearsed: dict[str, Any], ceilings: Any) -> Iterator[Job]:
    """For the rehearsals that passed, given by name with their results."""
    for wanted in (CASES, HOST, MODELS):
        for job in rehearsals(rig):
            stage, _, name = job.name.partition(": ")
            if stage == wanted and job.name in rehearsed:
                yield Job(stage, name, rig.work(_time, stage, name, rehearsed[job.name], ceilings), width=1)
