"""Runs a kernel's IR for a batch of programs in lockstep, as a GPU runs the threads of a warp.

Where programs disagree on a branch or a trip count, each side runs with the others switched off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from convops.testing.cuda import ir, operations
from convops.testing.cuda.ir import Block, Op, Type
from convops.testing.cuda.operations import Array, along_programs, whole

# Enough elements in an array to hide the cost of a NumPy call, and few enough to stay in the cache.
_BATCH_ELEMENTS = 2**17


class Fault(Exception):
    """A program did something that would be wrong on a GPU. `op` is filled in on the way out."""

    op: Op | None = None


class Memory(Protocol):
    """The arrays hold one entry for each lane that is not masked off."""

    def load(self, addresses: Array, itemsize: int, programs: Callable[[], Array]) -> Array: ...

    def store(self, addresses: Array, bits: Array, programs: Callable[[], Array]) -> None: ...

    def barrier(self) -> None: ...


class _Step(NamedTuple):
    op: Op
    evaluate: operations.Evaluate | None
    hinted: bool
    last_uses: list[str]


def _uses(op: Op) -> set[str]:
    return {name for inner in op.walk() for name in inner.operands} if op.regions else set(op.operands)


def _in_order(blocks: list[Block]) -> list[Block]:
    """Each block after all that branch to it. Only early returns make blocks, so there are no cycles."""
    by_label, order = {block.label: block for block in blocks}, []

    def visit(block: Block) -> None:
        if block not in order:
            for label, _ in block.ops[-1].jumps():
                visit(by_label[label])
            order.append(block)

    visit(blocks[0])
    return order[::-1]


class Program:
    """A kernel's IR, ready to run."""

    def __init__(self, text: str) -> None:
        self.function = ir.parse(text)
        self.blocks = _in_order(self.function.op.regions[0])
        self.steps: dict[Block, list[_Step]] = {}
        needed_later: set[str] = set()
        for block in reversed(self.blocks):
            self._schedule(block, needed_later)
        tiles = [kind.shape for op in self.function.op.walk() if not op.regions for kind in op.types]
        self.batch = max(1, _BATCH_ELEMENTS // max(map(math.prod, set(tiles)), default=1))

    def _schedule(self, block: Block, needed_later: set[str]) -> None:
        """Note where each value dies: an unrolled kernel has thousands, too many to keep."""
        local = {name for op in block.ops for name in op.results}
        steps = []
        for op in reversed(block.ops):
            uses = _uses(op)
            last_uses = [name for name in uses if name in local and name not in needed_later]
            needed_later |= uses
            hinted = "{tt." in op.text or ", tt." in op.text
            steps.append(_Step(op, operations.evaluator(op), hinted and not op.regions, last_uses))
            for region in op.regions:
                self._schedule(region[0], set())
        self.steps[block] = steps[::-1]

    def run(self, arguments: Sequence[Any], grid: Sequence[int], programs: Array, memory: Memory) -> None:
        """Run the programs with these linear ids. `arguments` has an address for each pointer."""
        kinds = self.function.parameter_types
        with np.errstate(all="ignore"):
            values = [
                np.array([value]).astype(operations.dtype_of(kind))
                for value, kind in zip(arguments, kinds, strict=True)
            ]
            for start in range(0, len(programs), self.batch):
                _Batch(self, grid, programs[start : start + self.batch], memory).run(values)
                memory.barrier()


def _merge(chosen: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    return [np.where(along_programs(chosen, a.ndim), a, b) for a, b in zip(new, old, strict=True)]


class _Batch:
    def __init__(self, program: Program, grid: Sequence[int], ids: Array, memory: Memory) -> None:
        self.program, self.grid, self.ids, self.memory = program, grid, ids, memory
        self.values: dict[str, Array] = {}
        self.active = np.ones(1, bool)  # by program, or one entry for all

    def run(self, arguments: list[Array]) -> None:
        arrivals = {self.program.blocks[0].label: (self.active, arguments)}
        for block in self.program.blocks:
            if block.label not in arrivals:
                continue
            active, arguments = arrivals[block.label]
            operands, end = self._block(block, arguments, active), block.ops[-1]
            for side, (label, names) in enumerate(end.jumps()):
                taking = active & (operands[0] != side) if end.name == "cf.cond_br" else active
                if taking.any():
                    passed = [operands[end.operands.index(name)] for name in names]
                    others, theirs = arrivals.get(label, (taking, passed))
                    arrivals[label] = taking | others, _merge(taking, passed, theirs)

    def _block(self, block: Block, arguments: Sequence[Array], active: Array) -> list[Array]:
        """Run a block with only some programs active, and return the operands of its terminator."""
        values, outer, self.active = self.values, self.active, active
        values.update(zip(block.parameters, arguments, strict=True))
        result: Any = []
        try:
            for op, evaluate, hinted, last_uses in self.program.steps[block]:
                operands = [values[name] for name in op.operands]
                if evaluate is not None:
                    result = evaluate(*operands)
                elif op.name in _HANDLERS:
                    result = _HANDLERS[op.name](self, op, *operands)
                else:
                    raise NotImplementedError(f"the emulator cannot run {op.name}")
                if type(result) is np.ndarray:
                    values[op.results[0]] = result
                    if hinted:
                        self._check_hints(op, result)
                elif op.results:
                    values.update(zip(op.results, result, strict=True))
                for name in last_uses:
                    del values[name]
        except Fault as fault:
            fault.op = fault.op or op
            raise
        self.active = outer
        return result if block.ops and block.ops[-1].name in _TERMINATORS else []

    def _anywhere(self, wrong: Array) -> bool:
        return bool((wrong & along_programs(self.active, wrong.ndim)).any())

    def _check_hints(self, op: Op, value: Array, suffix: str = "") -> None:
        """The compiler believes a hint, and turns a false one into a misaligned or a wrong access."""
        kind = Type((), "i32", False)
        if value.ndim > 1 or not suffix:
            kind = op.types[0 if op.name == "tt.addptr" else -1]
        unit = kind.itemsize if kind.pointer and op.name != "tt.load" else 1
        value = whole(value, kind.shape) if value.ndim > 1 else value[:, None]
        for name, hint in (("divisibility", "multiple_of"), *_RUNS):
            for axis, n in enumerate(op.attribute(f"tt.{name}{suffix}") or ()):
                if n == 1:
                    continue
                lines = np.moveaxis(value, 1 + axis, -1)
                rise = np.diff(lines, prepend=lines[..., :1])
                if name == "divisibility":  # it speaks of the first of each run of consecutive values
                    wrong = (lines % n != 0) & (rise != unit)
                else:
                    inside_a_run = np.arange(lines.shape[-1]) % n != 0
                    wrong = inside_a_run & (rise != (unit if name == "contiguity" else 0))
                if self._anywhere(wrong):
                    raise Fault(f"makes a false promise with tl.{hint}: {n} along axis {axis}")

    def assume(self, op: Op, condition: Array) -> None:
        if self._anywhere(~condition):
            raise Fault("makes a false promise with tl.assume")

    def program_id(self, op: Op) -> Array:
        axis = "xyz".index(op.text.split()[0])
        if op.name == "tt.get_num_programs":
            return np.array([self.grid[axis]], np.int32)
        ids = self.ids if self.grid[axis] > 1 else self.ids[:1]
        return (ids // math.prod(self.grid[:axis]) % self.grid[axis]).astype(np.int32)

    def if_(self, op: Op, condition: Array) -> list[Array]:
        sides = [
            self._block(region[0], (), active)
            for region, active in zip(op.regions, (self.active & condition, self.active & ~condition))  # noqa: B905
            if active.any()
        ]
        return _merge(condition, *sides) if len(sides) == 2 else sides[0] if sides else []

    def for_(self, op: Op, index: Array, end: Array, step: Array, *initial: Array) -> Sequence[Array]:
        carried: Sequence[Array] = initial
        going = self.active & (index < end)
        while going.any():
            if "_arg0" in op.text:
                self._check_hints(op, np.where(going, index, 0), "_arg0")
            after = self._block(op.regions[0][0], (index, *carried), going)
            carried = _merge(going, after, carried) if len(going) > 1 and not going.all() else after
            previous, index = index, index + step
            if (going & (index <= previous)).any():
                raise Fault("has a loop whose index overflows, or does not advance")
            going = going & (index < end)
        return carried

    def while_(self, op: Op, *initial: Array) -> Sequence[Array]:
        (test,), (body,) = op.regions
        condition, *results = self._block(test, initial, self.active)
        going = self.active & condition
        while going.any():
            condition, *after = self._block(test, self._block(body, results, going), going)
            results, going = _merge(going, after, results), going & condition
        return results

    def _lines(self, op: Op, operands: Sequence[Array]) -> list[Array]:
        """The operands of a reduction or a scan, with its axis first."""
        shape, axis = op.types[0].shape, 1 + op.integer("axis")
        return [np.moveaxis(x, axis, 0) for x in np.broadcast_arrays(*(whole(x, shape) for x in operands))]

    def _combine(self, op: Op, lines: list[Array], left: slice, right: slice) -> list[Array]:
        halves = [x[side] for side in (left, right) for x in lines]
        return self._block(op.regions[0][0], halves, self.active)

    def reduce(self, op: Op, *operands: Array) -> list[Array]:
        lines = self._lines(op, operands)
        while half := len(lines[0]) // 2:
            lines = self._combine(op, lines, slice(half), slice(half, None))
        return [x[0] for x in lines]

    def scan(self, op: Op, *operands: Array) -> list[Array]:
        direction = -1 if "reverse = true" in op.text else 1
        lines, reach = [x[::direction] for x in self._lines(op, operands)], 1
        while reach < len(lines[0]):
            combined = self._combine(op, lines, slice(-reach), slice(reach, None))
            lines = [np.concatenate([x[:reach], tail]) for x, tail in zip(lines, combined, strict=True)]
            reach *= 2
        return [np.moveaxis(x[::direction], 0, 1 + op.integer("axis")) for x in lines]

    def _lanes(self, shape: tuple[int, ...], mask: Array | None) -> tuple[Array | None, Callable[..., Array]]:
        """Which lanes of an access are live (None for all), and a function that picks their entries."""
        live = along_programs(self.active, len(shape))
        live = live if mask is None else live & mask
        if live.all():
            return None, lambda x: _spread(x, shape).ravel()
        live = _spread(live, shape)
        return live, lambda x: _spread(x, shape)[live]

    def load(self, op: Op, pointers: Array, mask: Array | None = None, other: Array | None = None) -> Array:
        kind = op.types[0]
        shape = (len(self.ids), *kind.shape)
        live, pick = self._lanes(shape, mask)
        bits = self.memory.load(
            pick(pointers), kind.itemsize, lambda: pick(along_programs(self.ids, len(shape)))
        )
        found = operations.from_bits(bits, kind.element)
        if live is None:
            return found.reshape(shape)
        result = np.empty(shape, found.dtype)
        result[...] = operations.undefined(kind._replace(pointer=False)) if other is None else other
        result[live] = found
        return result

    def store(self, op: Op, pointers: Array, value: Array, mask: Array | None = None) -> None:
        kind = op.types[0]
        shape = (len(self.ids), *kind.shape)
        _, pick = self._lanes(shape, mask)
        bits = operations.to_bits(pick(value), kind.element)
        self.memory.store(pick(pointers), bits, lambda: pick(along_programs(self.ids, len(shape))))


def _spread(x: Array, shape: tuple[int, ...]) -> Array:
    if x.shape == shape:
        return x
    spread = np.empty(shape, x.dtype)
    spread[...] = x
    return spread


_RUNS = (("contiguity", "max_contiguous"), ("constancy", "max_constancy"))
_TERMINATORS = {"scf.yield", "scf.condition", "cf.br", "cf.cond_br"}
_TERMINATORS |= {"tt.return", "tt.reduce.return", "tt.scan.return"}

_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_TERMINATORS, lambda batch, op, *operands: list(operands)),
    **dict.fromkeys(("gpu.barrier", "ttg.barrier"), lambda batch, op: batch.memory.barrier()),
    "llvm.intr.assume": _Batch.assume,
    "scf.for": _Batch.for_,
    "scf.if": _Batch.if_,
    "scf.while": _Batch.while_,
    "tt.get_num_programs": _Batch.program_id,
    "tt.get_program_id": _Batch.program_id,
    "tt.load": _Batch.load,
    "tt.reduce": _Batch.reduce,
    "tt.scan": _Batch.scan,
    "tt.store": _Batch.store,
}
