"""Every op's schema. Exported programs name these, so only arguments with defaults may be appended."""

from typing import Any

from convops.core import family, problem

Values = tuple[Any, ...]

# A primitive takes its tensors in the order of its problem's operands.
PRIMITIVES: dict[str, type[problem.Problem]] = {
    family.FORWARD: problem.Conv,
    family.ADJOINT: problem.Conv,
    family.WEIGHT_GRAD: problem.WeightGrad,
    family.BACKWARD: problem.Backward,
    family.CAUSAL: problem.Causal,
    family.CAUSAL_BACKWARD: problem.CausalBackward,
    family.CAUSAL_GATED_BACKWARD: problem.CausalBackward,
    family.CAUSAL_UPDATE: problem.CausalUpdate,
    family.FFT: problem.Fft,
    family.FFT_BACKWARD: problem.FftBackward,
}

_GEOMETRY = "SymInt[] stride, SymInt[] offset, SymInt[] dilation, SymInt groups"
_CONV = (
    f"(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, SymInt[] size, {_GEOMETRY}, "
    "bool channels_last, str? activation, float negative_slope) -> Tensor"
)
_CAUSAL = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? seq_idx, "
    "SymInt dilation, str? activation"
)
_GATES = ", ".join(f"Tensor? {name}=None" for name in problem.GATES)
_SERVING = ", ".join(f"Tensor? {name}=None" for name in problem.SERVING)
_FFT = "Tensor input, Tensor weight, Tensor? pre_gate, Tensor? post_gate, Tensor? skip, bool circular"
_EPILOGUE = "Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None"

SCHEMAS = {
    "conv_forward": _CONV,
    "conv_adjoint": _CONV,
    "conv_weight_grad": (
        f"(Tensor input, Tensor grad_output, SymInt[] size, {_GEOMETRY}, bool channels_last, "
        "ScalarType dtype) -> Tensor"
    ),
    "conv_backward": (
        f"(Tensor grad_output, Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}, str? activation, "
        "float negative_slope, bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
    ),
    "causal_forward": f"({_CAUSAL}, bool return_final_state, {_GATES}) -> (Tensor, Tensor)",
    "causal_backward": (
        f"(Tensor grad_output, Tensor? grad_final_state, {_CAUSAL}) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    "causal_gated_backward": (
        f"(Tensor grad_output, Tensor? grad_final_state, {_CAUSAL}, bool has_residual, "
        f"Tensor? pre_gate=None, Tensor? post_gate=None) -> ({', '.join(['Tensor'] * 7)})"
    ),
    "causal_update": (
        "(Tensor input, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor? state_indices, "
        f"Tensor? cache_seqlens, SymInt dilation, str? activation, {_GATES}, {_SERVING}) -> Tensor"
    ),
    "fft_forward": f"({_FFT}) -> Tensor",
    "fft_backward": f"(Tensor grad_output, {_FFT}, bool[5] output_mask) -> ({', '.join(['Tensor'] * 5)})",
    "causal_conv1d": (
        "(Tensor input, Tensor weight, Tensor? bias=None, *, SymInt dilation=1, str? activation=None, "
        "Tensor? initial_state=None, bool return_final_state=False, Tensor? cu_seqlens=None, "
        f"Tensor? seq_idx=None, {_GATES}) -> (Tensor, Tensor)"
    ),
    "causal_conv1d_update": (
        "(Tensor input, Tensor(a!) state, Tensor weight, Tensor? bias=None, *, SymInt dilation=1, "
        "str? activation=None, Tensor? state_indices=None, Tensor? cache_seqlens=None, "
        f"{_GATES}, {_SERVING}) -> Tensor"
    ),
    "fft_conv1d": (
        "(Tensor input, Tensor weight, *, bool circular=False, Tensor? pre_gate=None, "
        "Tensor? post_gate=None, Tensor? skip=None) -> Tensor"
    ),
}


def _convolutions(rank: int) -> dict[str, str]:
    ints = f"SymInt[{rank}]"
    schemas = {}
    for overload, padding, after in (
        ("", f"{ints} padding=0", "SymInt[]? padding_after=None, "),
        (".padding", 'str padding="valid"', ""),
    ):
        head = f"Tensor input, Tensor weight, Tensor? bias=None, {ints} stride=1, {padding}"
        schemas[f"conv{rank}d{overload}"] = (
            f'({head}, {ints} dilation=1, SymInt groups=1, *, {after}str padding_mode="zeros", '
            f"{_EPILOGUE}) -> Tensor"
        )
        schemas[f"conv_transpose{rank}d{overload}"] = (
            f"({head}, {ints} output_padding=0, SymInt groups=1, {ints} dilation=1, *, {after}"
            f"{_EPILOGUE}) -> Tensor"
        )
    return schemas


def _streams() -> dict[str, str]:
    schemas = {}
    for overload, padding in (
        ("", "SymInt[]? padding=None, SymInt[]? padding_after=None"),  # None stands for "same"
        (".padding", 'str padding="same"'),
    ):
        head = (
            "Tensor input, Tensor weight, Tensor? bias=None, Tensor? state=None, *, SymInt[] stride=[1], "
            f"{padding}, SymInt[] dilation=[1], SymInt groups=1"
        )
        for name, modes in (("", 'str start="zeros", str padding_mode="zeros", '), ("_transpose", "")):
            schemas[f"stream_conv{name}{overload}"] = (
                f"({head}, {modes}str? activation=None, float negative_slope=0.01) -> (Tensor, Tensor)"
            )
    return schemas


SCHEMAS |= _convolutions(1) | _convolutions(2) | _convolutions(3) | _streams()


def _places(op: str) -> tuple[int, int, int]:
    """Where a primitive's scalars start and end, and where its arguments do."""
    arguments = SCHEMAS[op].partition(" -> ")[0][1:].split(", ")
    scalars = [at for at, argument in enumerate(arguments) if not argument.startswith("Tensor")]
    return scalars[0], scalars[-1] + 1, len(arguments)


_PLACES = {op: _places(op) for op in PRIMITIVES}
_ABSENT = {op: (None,) * len(kind.OPERANDS) for op, kind in PRIMITIVES.items()}


def split(op: str, args: Values) -> tuple[Values, Values]:
    """A primitive's arguments as all its problem's operands, and its scalars.

    Tensors that were appended to a schema follow the scalars, and the dispatcher drops trailing defaults.
    """
    start, end, _ = _PLACES[op]
    tensors = args[:start] + args[end:]
    return tensors + _ABSENT[op][len(tensors) :], args[start:end]


def joined(op: str, tensors: Values, scalars: Values) -> Values:
    """The inverse of `split`."""
    start, _, count = _PLACES[op]
    return (*tensors[:start], *scalars, *tensors[start:])[:count]
