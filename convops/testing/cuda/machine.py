"""Runs a kernel's IR for a batch of programs in lockstep, as a GPU runs the threads of a warp.

Where programs disagree on a branch or a trip count, each side runs with the others switched off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convops.testing.cuda import ir, operations
from convops.testing.cuda.ir import Block, Op, Type
from convops.testing.cuda.memory import CheckedMemory, Fault, Stamps
from convops.testing.cuda.operations import Array, along_programs, whole
from convops.testing.cuda.races import ATOMIC

# Enough elements in an array to hide the cost of a NumPy call, and few enough to stay in the cache.
_BATCH_ELEMENTS = 2**17
_LONGEST_WAIT = 2**13  # turns of a loop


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


def _listens(op: Op, used: set[str]) -> bool:
    """Whether a program may learn from it what another has done."""
    return "isVolatile = true" in op.text or (op.name.startswith("tt.atomic") and op.results[0] in used)


class Program:
    """A kernel's IR, ready to run."""

    def __init__(self, text: str) -> None:
        self.module = ir.parse(text)
        self.bodies = {function.symbol: _in_order(function.regions[0]) for function in self.module.functions}
        self.steps: dict[Block, list[_Step]] = {}
        for blocks in self.bodies.values():
            needed_later: set[str] = set()
            for block in reversed(blocks):
                self._schedule(block, needed_later)
        ops = [op for function in self.module.functions for op in function.walk()]
        names, used = {op.name for op in ops}, {name for op in ops for name in op.operands}
        if "tt.int_to_ptr" in names and "tt.ptr_to_int" not in names:
            raise NotImplementedError("the emulator cannot run tt.int_to_ptr on an address from the host")
        # In lockstep, a program that has taken a lock would wait for those that wait for it.
        self.one_at_a_time = any(_listens(op, used) for op in ops)
        tiles = {kind.shape for op in ops if not op.regions for kind in op.types}
        largest = max(map(math.prod, tiles), default=1)
        self.batch = 1 if self.one_at_a_time else max(1, _BATCH_ELEMENTS // largest)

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

    def run(
        self, arguments: Sequence[Any], grid: Sequence[int], programs: Array, memory: CheckedMemory
    ) -> None:
        """Run the programs with these linear ids. `arguments` has an address for each pointer."""
        kinds, kernel = self.module.parameter_types, self.module.functions[0]
        with np.errstate(all="ignore"):
            values = [
                np.array([value]).astype(operations.dtype_of(kind))
                for value, kind in zip(arguments, kinds, strict=True)
            ]
            for start in range(0, len(programs), self.batch):
                memory.order.start()
                _Batch(self, grid, programs[start : start + self.batch], memory).call(kernel, *values)


def _merge(chosen: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    return [np.where(along_programs(chosen, a.ndim), a, b) for a, b in zip(new, old, strict=True)]


class _Batch:
    def __init__(self, program: Program, grid: Sequence[int], ids: Array, memory: CheckedMemory) -> None:
        self.program, self.grid, self.ids, self.memory = program, grid, ids, memory
        self.values: dict[str, Array] = {}
        self.active = np.ones(1, bool)  # by program, or one entry for all

    def call(self, op: Op, *arguments: Array) -> Sequence[Array]:
        blocks, outer, self.values = self.program.bodies[op.symbol], self.values, {}
        arrivals: dict[str, tuple[Array, Sequence[Array]]] = {blocks[0].label: (self.active, arguments)}
        returned: list[Array] = []
        for block in blocks:
            if block.label not in arrivals:
                continue
            active, passed = arrivals[block.label]
            operands, end = self._block(block, passed, active), block.ops[-1]
            if end.name == "tt.return":
                returned = _merge(active, operands, returned) if returned else operands
            for side, (label, names) in enumerate(end.jumps()):
                taking = active & (operands[0] != side) if end.name == "cf.cond_br" else active
                if taking.any():
                    passed = [operands[end.operands.index(name)] for name in names]
                    others, theirs = arrivals.get(label, (taking, passed))
                    arrivals[label] = taking | others, _merge(taking, passed, theirs)
        self.values = outer
        return returned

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
                    if op.name == "tt.dot":
                        self._exchange()
                elif op.name in _HANDLERS:
                    result = _HANDLERS[op.name](self, op, *operands)
                else:
                    where = self.program.module.source_line(op)
                    raise NotImplementedError(
                        f"the emulator cannot run {operations.describe(op)} (at {where})"
                    )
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

    def _refuse(self, wrong: Array, what: str) -> None:
        if (wrong := wrong & along_programs(self.active, wrong.ndim)).any():
            raise Fault(what, self.ids[np.nonzero(wrong)[0][0]])

    def _check_hints(self, op: Op, value: Array, suffix: str = "") -> None:
        """The compiler believes a hint, and turns a false one into a misaligned or a wrong access."""
        if value.ndim > 1 and not self.memory.strict:
            return  # Kernels that clamp a ragged tile's indices commonly overstate them, to no harm.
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
                self._refuse(wrong, f"makes a false promise with tl.{hint}: {n} along axis {axis}")

    def assume(self, op: Op, condition: Array) -> None:
        self._refuse(~condition, "makes a false promise with tl.assume")

    def assert_(self, op: Op, condition: Array) -> None:
        self._refuse(~condition, f"fails its assertion {op.text.partition(', ')[2].rpartition(' : ')[0]}")

    def print_(self, op: Op, *values: Array) -> None:
        for at in np.flatnonzero(_spread(self.active, self.ids.shape)):
            print(f"program {self.ids[at]}", op.text.split('"')[1], *(x[at % len(x)] for x in values))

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
            self._refuse(going & (index <= previous), "has a loop whose index overflows, or does not advance")
            going = going & (index < end)
        return carried

    def while_(self, op: Op, *initial: Array) -> Sequence[Array]:
        (test,), (body,) = op.regions
        condition, *results = self._block(test, initial, self.active)
        going, turns = self.active & condition, 0
        while going.any():
            if (turns := turns + 1) > _LONGEST_WAIT and self.program.one_at_a_time:
                raise NotImplementedError(
                    "the emulator cannot run a wait for a later program, or for a lock that is never freed "
                    f"(at {self.program.module.source_line(op)})"
                )
            condition, *after = self._block(test, self._block(body, results, going), going)
            results, going = _merge(going, after, results), going & condition
        return results

    def _exchange(self) -> None:
        """Threads that exchange values wait for each other, but whether all do depends on the layout."""
        if not self.memory.strict:
            self.memory.order.barrier()

    def _lines(self, op: Op, operands: Sequence[Array]) -> list[Array]:
        """The operands of a reduction or a scan, with its axis first."""
        self._exchange()
        shape, axis = op.types[0].shape, 1 + op.integer("axis")
        return [np.moveaxis(x, axis, 0) for x in np.broadcast_arrays(*(whole(x, shape) for x in operands))]

    def _combine(self, op: Op, lines: list[Array], left: slice, right: slice) -> list[Array]:
        halves = [x[side] for side in (left, right) for x in lines]
        body, shape = op.regions[0][0], halves[0].shape
        if len(body.ops) == 2 and body.ops[0].name.startswith("arith."):
            return self._block(body, halves, self.active)
        # Each pair passes for a program, so that the function may branch.
        results = self._block(body, [x.ravel() for x in halves], np.ones(1, bool))
        return [_spread(x, (math.prod(shape),)).reshape(shape) for x in results]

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

    def _lanes(self, kind: Type, mask: Array | None) -> _Lanes:
        live = along_programs(self.active, 1 + len(kind.shape))
        return _Lanes(self, kind, live if mask is None else live & mask)

    def load(self, op: Op, pointers: Array, mask: Array | None = None, other: Array | None = None) -> Array:
        kind = op.types[0]
        lanes = self._lanes(kind, mask)
        addresses = lanes.pick(pointers)
        if self.program.one_at_a_time and "isVolatile = true" in op.text:
            bits = self.memory.load(addresses, kind.itemsize, lanes.stamps, ATOMIC)
            self.memory.order.synchronize(self.ids[0], addresses, acquire=True, release=False)
        else:
            bits = self.memory.load(addresses, kind.itemsize, lanes.stamps)
        return lanes.scatter(operations.from_bits(bits, kind.element), other)

    def store(self, op: Op, pointers: Array, value: Array, mask: Array | None = None) -> None:
        lanes = self._lanes(op.types[0], mask)
        bits = operations.to_bits(lanes.pick(value), op.types[0].element)
        self.memory.store(lanes.pick(pointers), bits, lanes.stamps)

    def atomic(self, op: Op, pointers: Array, *operands: Array) -> Array:
        kind, update = op.types[-1], operations.atomic(op)
        has_mask = op.name == "tt.atomic_rmw" and len(operands) == 2
        lanes = self._lanes(kind, operands[1] if has_mask else None)
        addresses, values = lanes.pick(pointers), [lanes.pick(x) for x in operands[: 1 if has_mask else 2]]
        old, stamps = np.empty(len(addresses), operations.dtype_of(kind)), lanes.stamps()
        for turn in _turns(addresses):
            own: Stamps = stamps[turn].view
            bits = self.memory.load(addresses[turn], kind.itemsize, own, ATOMIC)
            old[turn] = operations.from_bits(bits, kind.element)
            new = update(old[turn], *(x[turn] for x in values))
            self.memory.store(addresses[turn], operations.to_bits(new, kind.element), own, ATOMIC)
        if self.program.one_at_a_time:
            acquire, release = (
                f" {one}," in op.text or " acq_rel," in op.text for one in ("acquire", "release")
            )
            self.memory.order.synchronize(self.ids[0], addresses, acquire, release)
        return lanes.scatter(old, None)


class _Lanes:
    """The lanes of an access that are not masked off."""

    def __init__(self, batch: _Batch, kind: Type, live: Array) -> None:
        self.batch, self.kind, self.shape = batch, kind, (len(batch.ids), *kind.shape)
        self.live = None if live.all() else _spread(live, self.shape)

    def pick(self, x: Array) -> Array:
        return _spread(x, self.shape).ravel() if self.live is None else _spread(x, self.shape)[self.live]

    def stamps(self) -> Array:
        stamps = self.batch.memory.order.stamps(
            self.batch.ids[:, None], np.arange(math.prod(self.kind.shape))
        )
        return self.pick(stamps.reshape(self.shape))

    def scatter(self, found: Array, other: Array | None) -> Array:
        """Triton promises nothing of a masked lane that has no `other`, but gives it 0 on NVIDIA and AMD."""
        if self.live is None:
            return found.reshape(self.shape)
        if other is None and self.batch.memory.strict:
            other = operations.undefined(self.kind._replace(pointer=False))
        result = np.empty(self.shape, found.dtype)
        result[...] = 0 if other is None else other
        result[self.live] = found
        return result


def _turns(addresses: Array) -> list[Array]:
    """Groups of lanes in which no address comes twice. Lanes that share one take their turns in order."""
    order = np.argsort(addresses, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.bincount(turn).cumsum()[:-1])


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
    **dict.fromkeys(("gpu.barrier", "ttg.barrier"), lambda batch, op: batch.memory.order.barrier()),
    "llvm.intr.assume": _Batch.assume,
    "scf.for": _Batch.for_,
    "scf.if": _Batch.if_,
    "scf.while": _Batch.while_,
    "tt.assert": _Batch.assert_,
    "tt.atomic_cas": _Batch.atomic,
    "tt.atomic_rmw": _Batch.atomic,
    "tt.call": _Batch.call,
    "tt.get_num_programs": _Batch.program_id,
    "tt.get_program_id": _Batch.program_id,
    "tt.load": _Batch.load,
    "tt.print": _Batch.print_,
    "tt.reduce": _Batch.reduce,
    "tt.scan": _Batch.scan,
    "tt.store": _Batch.store,
}
