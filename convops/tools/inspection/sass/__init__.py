"""NVIDIA's machine code, as read from a compiled kernel."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from convops.cuda import triton_private
from convops.tools.inspection.sass import arithmetic, movement  # noqa: F401  (they fill the table of semantics)
from convops.tools.inspection.sass.registers import SassWalk, parse_operand
from convops.tools.inspection.sass.semantics import semantics
from convops.tools.inspection.traffic import Traffic
from convops.tools.inspection.walk import Instruction, Value, Walk, pack_parameters

# Some disassemblers end a line with notes on scheduling, each of which starts with & or ?.
_LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@(!?U?P\w+)\s+)?([A-Z][\w.]*)\s*([^;&?]*)[^;]*;")


class Code:
    """A compiled kernel's instructions and resources."""

    def __init__(self, kernel: Any) -> None:
        self._cubin: bytes = kernel.asm["cubin"]
        text = triton_private.disassemble(self._cubin, "res-usage")
        self.arch: int = kernel.metadata.target.arch
        self.warps: int = kernel.metadata.num_warps
        self.shared: int = kernel.metadata.shared
        self.registers, frame = (int(re.findall(rf"{key}:(\d+)", text)[0]) for key in ("REG", "STACK"))
        # ptxas sometimes reserves a frame and then stores nothing in it.
        self.spilled = frame if frame and any(name.startswith("STL") for name in self.names) else 0
        header = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
        self.parameter_sizes = [max(1, int(bits) // 8) for bits in re.findall(r"\.param \.\w(\d+)", header)]

    @functools.cached_property
    def _lines(self) -> list[tuple[str, str, str]]:
        return _LINE.findall(triton_private.disassemble(self._cubin, "sass"))

    @property
    def names(self) -> list[str]:
        return [name for _, name, _ in self._lines]

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        instructions = []
        for guard, name, rest in self._lines:
            opcode, *modifiers = name.split(".")
            operands = [parse_operand(text) for text in re.split(r",| (?=0x)", rest) if text.strip()]
            run, gathers = semantics(opcode), opcode in ("BAR", "BSYNC")
            instructions.append(
                Instruction(name, run, modifiers, operands, parse_operand(guard) if guard else None, gathers)
            )
        return instructions

    @staticmethod
    def multiply_adds(name: str) -> int | None:
        """What one warp's tensor-core instruction computes: 0 for any other, and None if unknown."""
        if found := re.match(r"HGMMA\.(\d+)x(\d+)x(\d+)", name):
            return math.prod(map(int, found.groups())) // 4  # four warps share it
        if found := re.match(r"HMMA\.168(\d+)", name):
            return 16 * 8 * int(found[1])
        return None if "MMA" in name.partition(".")[0] else 0

    def resident(self, threads: int, shared: int) -> int:
        """How many programs a multiprocessor holds, given its threads and one program's shared memory."""
        # Each of 4 schedulers has 16K registers, handed out 8 to a thread. Each program takes 1 KB more
        # shared memory than it asks for.
        by_registers = 4 * (16384 // (32 * -(-self.registers // 8) * 8)) // self.warps
        by_shared = (shared + 1024) // (self.shared + 1024)
        slots = {86: 16, 89: 24, 120: 24}.get(self.arch, 32)
        return min(by_registers, by_shared, threads // (32 * self.warps), slots)

    def start(self, arguments: Sequence[Any], grid: Sequence[int], programs: Value, traffic: Traffic) -> Walk:
        walk = SassWalk(self, grid, programs, traffic)
        # Where the driver puts the sizes of a program and of the grid, and the arguments.
        sizes, parameters = (0x360, 0x380) if self.arch >= 100 else (0, 0x210 if self.arch >= 90 else 0x160)
        block = (32 * self.warps, 1, 1, *[0] * (self.arch >= 100))
        for start, words in (
            (sizes, (*block, *grid)),
            (parameters, pack_parameters(self.parameter_sizes, arguments)),
        ):
            walk.constants[start // 4 : start // 4 + len(words)] = words
        return walk
