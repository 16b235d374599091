"""Every private torch API that convops uses, each behind a name that says what it is for."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

try:
    from torch._C import (  # type: ignore[attr-defined]
        _after_autograd_keyset,
        _are_functorch_transforms_active,
        _AutoDispatchBelowAutograd,
        _DisableAutocast,
        _get_obj_in_tls,
        _is_key_in_tls,
        _len_torch_dispatch_stack,
        _stash_obj_in_tls,
    )
    from torch._functorch.utils import enable_single_level_autograd_function
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.autograd.forward_ad import (  # type: ignore[attr-defined]
        _current_level,  # noqa: F401
        _is_fwd_grad_enabled,
        _set_fwd_grad_enabled,
    )
    from torch.autograd.function import _SingleLevelFunction
    from torch.autograd.profiler import _is_profiler_enabled  # noqa: F401
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map_only
    from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode
except ImportError as error:
    # Without these a gradient could be silently wrong, so there is no slower path to take.
    raise ImportError(
        f"convops does not support torch {torch.__version__}: {error}. Install torch 2.11 or a later "
        "release that the convops README lists, or upgrade convops."
    ) from error

TensorGuards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)  # or every call is dispatched

__all__ = ["FakeTensor", "FunctionalTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

Op = torch._ops.OpOverload
OpPacket = torch._ops.OpOverloadPacket
Keys = torch._C.DispatchKeySet


class _Function(_SingleLevelFunction):
    """Unlike torch.autograd.Function, it can run inside a dispatcher kernel under torch.func."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


Function: Any = _Function

SELECTIVE_CHECKPOINT_MODES = (_CachingTorchDispatchMode, _CachedTorchDispatchMode)

_HOOK_KEY = -1  # torch counts its own from 0

autocast_disabled = _DisableAutocast
forward_mode_set = _set_fwd_grad_enabled
symbolic_check = torch._check
assert_on_device = torch._assert_async
onednn_enabled = torch._C._get_mkldnn_enabled  # `torch.backends` takes ten times as long to say
has_storage = torch._C._has_storage
cudnn_enabled = torch._C._get_cudnn_enabled
nnpack_enabled = torch._C._get_nnpack_enabled
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
_remove_obj_from_tls = getattr(torch._C, "_remove_obj_from_tls", None)  # not in torch 2.11


def schema(op: Op) -> torch.FunctionSchema:
    return op._schema


def resolve_overload(op: Any, args: Any, kwargs: dict[str, Any]) -> Op:
    """The overload that a packet, or a `torch.library.custom_op`, would run for these arguments."""
    op = getattr(op, "_opoverload", op) if not isinstance(op, (Op, OpPacket)) else op
    if isinstance(op, OpPacket):
        op = getattr(op, torch._C._jit_resolve_packet(op._qualified_op_name, *args, **kwargs))
    if not isinstance(op, Op):
        raise TypeError(f"expected an op of torch.ops or a torch.library.custom_op, got {op!r}")
    return op


def fake_mode() -> FakeTensorMode:
    """Tensors made inside have no data. Real ones may be mixed in, and sizes may depend on values."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # slow to import

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


def thread_state(key: str, default: Any) -> Any:
    """Read torch's own thread-local state which, unlike a ContextVar, follows work to autograd threads."""
    if not _is_key_in_tls(key):
        return default
    value = _get_obj_in_tls(key)
    return default if value is None else value


@functools.cache
def _stashing_steals_a_reference() -> bool:
    """On torch 2.11 it does, and the object is then freed while in use."""
    probe = object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))  # so that the probe itself survives either way
    before = sys.getrefcount(probe)
    _stash_obj_in_tls("convops.probe", probe)
    steals = sys.getrefcount(probe) == before
    if _remove_obj_from_tls is not None:
        _remove_obj_from_tls("convops.probe")
    return steals


def _stash(key: str, value: Any) -> None:
    if _stashing_steals_a_reference():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _stash_obj_in_tls(key, value)


@contextlib.contextmanager
def thread_state_set(key: str, value: Any) -> Iterator[None]:
    previous = thread_state(key, None)
    _stash(key, value)
    try:
        yield
    finally:
        if previous is None and _remove_obj_from_tls is not None:
            _remove_obj_from_tls(key)
        else:
            _stash(key, previous)


_dual_level_was_compiled = False


def in_dual_level() -> bool:
    return bool(forward_ad._current_level >= 0)


def may_have_tangents(tensors: Sequence[torch.Tensor | None]) -> bool:
    """At the Autograd key, whether forward mode may be differentiating these. Asking each costs a view."""
    global _dual_level_was_compiled
    if forward_ad._current_level >= 0:
        _dual_level_was_compiled |= isinstance(tensors[0], FakeTensor)
        return True
    # A captured graph enters its dual level without telling the Python module.
    if _dual_level_was_compiled or _are_functorch_transforms_active():
        tracked = (t for t in tensors if t is not None and not t.is_inference())
        return any(forward_ad.unpack_dual(t, level=0).tangent is not None for t in tracked)
    return False


def below_autograd(op: Op, keys: Keys, args: tuple[Any, ...]) -> Any:
    with _AutoDispatchBelowAutograd():
        return op.redispatch(keys & _after_autograd_keyset, *args)


def unrecorded(work: Callable[..., Any], *args: Any) -> Any:
    """`work(*args)` below autograd and without grad mode, from wherever it is called."""
    with _AutoDispatchBelowAutograd(), torch.set_grad_enabled(False):
        return work(*args)


def apply_function(function: Any, work: Callable[..., Any], facts: Any, *tensors: Any) -> Any:
    """Record `work(*tensors)` with `function`, whose forward gets a way to run it, `facts` and `tensors`."""
    if not _are_functorch_transforms_active():
        return function.apply(work, facts, *tensors)
    reverse_mode, forward_mode = torch.is_grad_enabled(), _is_fwd_grad_enabled()

    def run(*tensors: Any) -> Any:
        # A Function turns both modes off, which would hide the call from outer torch.func levels.
        with (
            torch.set_grad_enabled(reverse_mode),
            _set_fwd_grad_enabled(forward_mode),
            _AutoDispatchBelowAutograd(),
        ):
            return work(*tensors)

    with enable_single_level_autograd_function():
        return function.apply(run, facts, *tensors)


_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_watched(input: Any) -> bool:
    """Whether something that `guards_if_plain` cannot see needs a call to go through the dispatcher."""
    return bool(
        is_dynamo_compiling()
        or TensorGuards is None
        or type(input) not in _PLAIN_TYPES
        or has_torch_function_unary(input)
        or _len_torch_dispatch_stack()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or _dual_level_was_compiled
    )


@functools.cache
def _plain_keys(autocast: bool) -> Keys:
    names = ["CPU", "CUDA", "MPS", "BackendSelect", "ADInplaceOrView", "AutogradFunctionality"]
    names += ["AutocastCPU", "AutocastCUDA", "AutocastMPS"] if autocast else []
    return functools.reduce(operator.or_, (Keys(getattr(torch._C.DispatchKey, name)) for name in names))


def guards_if_plain(tensors: Sequence[torch.Tensor], autocast: bool = False) -> Callable[..., bool] | None:
    """A test that other tensors have these types, shapes, strides, dtypes, devices and needs for gradients.

    It also holds them, with the thread's state, to the same dispatch keys. None if those keys lead anywhere
    but to autograd, a device and, if allowed, autocast: to torch.func, a tracer or resolving a lazy negation.
    """
    if any(type(tensor) not in _PLAIN_TYPES for tensor in tensors):
        return None
    keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors))
    keys = (keys | torch._C._dispatch_tls_local_include_set()) - torch._C._dispatch_tls_local_exclude_set()
    is_below_autograd = torch.is_grad_enabled() and not keys.has(torch._C.DispatchKey.AutogradFunctionality)
    if is_below_autograd or keys | _plain_keys(autocast) != _plain_keys(autocast):
        return None
    check: Callable[..., bool]
    check = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def has_values(tensor: torch.Tensor) -> bool:
    """Whether the host can read a CPU tensor: not while it is traced, nor if vmap maps it."""
    inner = stored(tensor)
    is_whole = inner is not None and inner.dim() == tensor.dim()
    return is_whole and tensor.is_cpu and not _len_torch_dispatch_stack()


def stored(tensor: torch.Tensor) -> torch.Tensor | None:
    """The dense tensor in memory that this is, or that torch.func wraps in it. None if it stands for one."""
    tensor = torch.func.debug_unwrap(tensor)
    is_ordinary = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return tensor if is_ordinary and has_storage(tensor) and not tensor.is_nested else None


def never_compile(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of a kernel that eager code calls from inside a compiled region, at no cost a call."""
    with contextlib.suppress(ImportError):
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

        set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def set_call_hooks(module: torch.nn.Module, hooks: tuple[Callable[..., None], ...] | None) -> None:
    """Set or remove our forward pre-hook, and our forward hook that also runs if the call raises.

    Registering them would give them a new key each time, and Dynamo guards on it.
    """
    tables: Any = (module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called)
    for at, table in enumerate(tables):
        if hooks is None:
            table.pop(_HOOK_KEY, None)
        else:
            table[_HOOK_KEY] = (*hooks, True)[at]


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    function._dynamo_marked_constant = True
    return function


def flop_formulas_in_use() -> list[dict[Any, Any]]:
    """Those of each open `FlopCounterMode`, which copied torch's table when it was made."""
    if not (count := _len_torch_dispatch_stack()):
        return []
    modes = map(torch._C._get_dispatch_stack_at, range(count))
    return [mode.counter.flop_registry for mode in modes if type(mode).__name__ == "_FlopCounterMode"]


def retype_traced_modules(retyped: Callable[[type], type]) -> None:
    """Change the class by which a non-strict export records the modules that are being called."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    stack = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", {})
    stack.update({key: (path, retyped(cls)) for key, (path, cls) in stack.items() if isinstance(cls, type)})


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether this processor has oneDNN convolutions in a 16-bit dtype."""
    name = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}[dtype]
    supported = getattr(torch.ops.mkldnn, name, None)
    return supported is not None and bool(supported())


def cpu_allocations(work: Callable[[], Any]) -> list[int]:
    """The bytes that a call takes from the CPU allocator, in order; what it gives back is negative."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
    with profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def c_function_address(name: str) -> int:
    """A function of torch's stable C ABI. The look-up covers the libraries that the extension links."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__)[name], ctypes.c_void_p).value or 0


def active_decompositions() -> Any:
    """The decomposition table of the trace in progress; empty if there is none."""
    from torch.fx.experimental import proxy_tensor

    if hasattr(proxy_tensor, "CURRENT_DECOMPOSITION_TABLE"):  # later releases keep it on the tracing mode
        return proxy_tensor.CURRENT_DECOMPOSITION_TABLE
    return getattr(proxy_tensor.get_proxy_mode(), "decomposition_table", {})


def inductor_convolution(kind: str) -> tuple[Any, list[Any]] | None:
    """Inductor's Triton template "conv2d", "conv3d" or "depthwise_conv1d", and its autotuner's tiles."""
    from torch._inductor.choices import CUDAConfigHeuristic  # type: ignore[attr-defined]
    from torch._inductor.kernel import conv

    if not hasattr(conv, f"{kind}_template"):
        return None
    tiles = "depthwise_conv_configs" if kind.startswith("depthwise") else "conv_configs"
    return getattr(conv, f"{kind}_template"), getattr(CUDAConfigHeuristic(), tiles)
