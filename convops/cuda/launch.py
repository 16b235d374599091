"""Launching a Triton kernel whose scalar arguments were all fixed when its plan was made."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from convops.core import settings
from convops.core.family import KernelUnavailable
from convops.cuda import building, triton_private

Tensors = Sequence[Tensor | None]
_Built = TypeVar("_Built")

# Triton publishes a loaded kernel before it has finished checking it, so first launches take turns.
_first_launch = threading.Lock()


class Interceptor(settings.Emulator):
    """Receives the launches and the workspace of tensors that are not on a GPU."""

    device = "cuda"

    def launch(self, launch: KernelLaunch, tensors: Tensors) -> None:
        raise NotImplementedError

    def note_scratch(self, tensor: Tensor) -> None:
        """`tensor` is workspace, and holds nothing yet."""


def scratch(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised, contiguous workspace. The emulator refuses to read an element that is unwritten."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if not tensor.is_cuda and isinstance(emulator := settings.current().emulator, Interceptor):
        emulator.note_scratch(tensor)
    return tensor


class KernelLaunch:
    """A kernel with its grid and scalar arguments. Call it with the leading pointers: a tensor or None each.

    `arguments` names every other parameter, and `options` are Triton's own, such as `maxnreg`, which AMD
    targets do without.
    """

    def __init__(
        self,
        kernel: Any,
        grid: Sequence[int],
        arguments: Mapping[str, Any],
        num_warps: int = 4,
        num_stages: int = 3,
        **options: Any,
    ) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[: max(3, len(grid))]
        self.pointers, self.scalars = _split_parameters(kernel, arguments)
        # Triton has announced that it will stop fusing multiply-adds unless it is asked to.
        self.options = {"num_warps": num_warps, "num_stages": num_stages, "enable_fp_fusion": True, **options}
        self._runners: dict[tuple[Any, ...], Callable[[Tensors], Any]] = {}

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    def __call__(self, *tensors: Tensor | None) -> None:
        if len(tensors) != len(self.pointers):
            raise TypeError(f"{self.name} takes the tensors {self.pointers}, but got {len(tensors)}")
        first = tensors[0] if tensors[0] is not None else next(t for t in tensors if t is not None)
        if not first.is_cuda:
            emulator = settings.current().emulator
            if not isinstance(emulator, Interceptor):
                raise RuntimeError(f"{self.name} needs CUDA tensors, but got one on {first.device}")
            emulator.launch(self, tensors)
        elif (device := first.get_device()) == torch.cuda.current_device():
            self._launch(device, tensors)
        else:
            with torch.cuda.device(device):  # Triton loads and launches on the current device
                self._launch(device, tensors)

    def _launch(self, device: int, tensors: Tensors) -> None:
        key = (device, *triton_private.pointer_traits(tensors))
        if runner := self._runners.get(key):
            runner(tensors)
        else:
            with _first_launch:
                first = functools.partial(self._launch_first, key, tensors)
                self._runners[key] = self.fitted(first, nvidia=torch.version.hip is None)

    def _launch_first(self, key: Any, tensors: Tensors, options: dict[str, Any]) -> Callable[[Tensors], Any]:
        """Build, and launch by Triton's public path. Returns the way to launch such tensors again."""

        def public(tensors: Tensors) -> Any:
            return self.kernel[self.grid](*tensors, *self.scalars, **options)

        names = self.kernel.arg_names[len(tensors) :]
        constants = repr([value for name, value in zip(names, self.scalars, strict=True) if name.isupper()])
        with building.build(self.name, (self.name, key, constants, *options.items())):
            self.kernel.warmup(*tensors, *self.scalars, grid=self.grid, **options)[self.grid]  # loads it too
        compiled = public(tensors)
        if settings.PLAIN or not triton_private.KNOWN_VERSION:  # it may specialise on more than our key holds
            return public
        return triton_private.direct_runner(compiled, self.grid, self.scalars)

    def fitted(self, build: Callable[[dict[str, Any]], _Built], nvidia: bool) -> _Built:
        """`build(options)`, with as many pipeline stages as shared memory holds."""
        known = {name: value for name, value in self.options.items() if nvidia or name != "maxnreg"}
        for stages in range(max(1, self.options["num_stages"]), 0, -1):
            try:
                return build({**known, "num_stages": stages})
            except triton.OutOfResources as error:
                needed, resource, limit = error.required, error.name, error.limit
        message = (
            f"{self.name} needs {needed} of {resource} even without pipelining, but the device has {limit}"
        )
        raise KernelUnavailable(message, subject=self.name)


def _split_parameters(kernel: Any, arguments: Mapping[str, Any]) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The names of the leading pointers, and the values of all later parameters in their order."""
    parameters = inspect.signature(kernel.fn).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    names, values = list(parameters), {**defaults, **arguments}
    if unknown := [name for name in arguments if name not in names]:
        raise TypeError(f"{kernel.__name__} has no parameter {', '.join(unknown)}")
    count = next((i for i, name in enumerate(names) if name in values), len(names))
    if missing := [name for name in names[count:] if name not in values]:
        raise TypeError(f"{kernel.__name__} is given no value for {', '.join(missing)}")
    return tuple(names[:count]), tuple(values[name] for name in names[count:])
