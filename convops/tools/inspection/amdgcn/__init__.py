"""AMD's machine code, as read from a compiled kernel."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from convops.tools.inspection.amdgcn.registers import AmdWalk, Operand, parse_operand
from convops.tools.inspection.amdgcn.semantics import semantics
from convops.tools.inspection.traffic import Traffic
from convops.tools.inspection.walk import Instruction, Value, Walk, pack_parameters

_LOCAL_MEMORY = 64 * 1024


class Code:
    """A compiled kernel's instructions and resources."""

    def __init__(self, kernel: Any) -> None:
        self._text: str = kernel.asm["amdgcn"]
        self.warps: int = kernel.metadata.num_warps
        self.shared: int = kernel.metadata.shared
        self.registers, self.spilled = self.setting("; TotalNumVgprs:"), self.setting("; ScratchSize:")
        body = self._text.partition(f"\n{kernel.name}:")[2].partition(".amdhsa_kernel")[0]
        if self.setting("kernarg_preload_length"):  # the hardware skips the code that stands in for that
            body = body.partition("s_branch")[2]
        self._lines: list[tuple[str, str]] = []
        self._labels: dict[str, int] = {}
        for label, name, rest in re.findall(r"(?m)^(?:(\.L\w+):|\t([a-z]\w+)([^;\n]*))", body):
            if label:
                self._labels[label] = len(self._lines)
            else:
                self._lines.append((name, rest))
        self.names = [name for name, _ in self._lines]

    def setting(self, name: str) -> int:
        found = re.search(rf"{name} (\d+)", self._text)
        return int(found[1]) if found else 0

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        instructions = []
        for name, rest in self._lines:
            fields = re.findall(r"(?:[^\s,\[]|\[[^\]]*\])+", rest)
            modifiers = [
                field
                for field in fields
                if re.match(r"\w+:|(offen|idxen|sc\d|nt|lds|clamp|row_\w+)$|\w+cnt\(", field)
            ]
            operands = [
                Operand("number", self._labels[field]) if field in self._labels else parse_operand(field)
                for field in fields
                if field not in modifiers
            ]
            opcode = re.sub(r"_(e32|e64|sdwa|dpp)$", "", name)
            run = semantics(opcode)
            instructions.append(Instruction(opcode, run, modifiers, operands, gathers=name == "s_barrier"))
        return instructions

    @staticmethod
    def multiply_adds(name: str) -> int | None:
        found = re.match(r"v_mfma_\w+?_(\d+)x(\d+)x(\d+)(?:_(\d+)b)?", name)
        return math.prod(int(size or 1) for size in found.groups()) if found else 0

    def resident(self, threads: int, shared: int) -> int:
        """How many programs a compute unit holds. The compiler notes the waves for each of its 4 SIMDs."""
        return min(4 * self.setting("; Occupancy:") // self.warps, _LOCAL_MEMORY // max(1, self.shared))

    def start(self, arguments: Sequence[Any], grid: Sequence[int], programs: Value, traffic: Traffic) -> Walk:
        walk = AmdWalk(self, grid, programs, traffic)
        declared = re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(?:global_buffer|by_value)", self._text)
        words = pack_parameters([int(size) for size in declared], arguments)
        walk.arguments[: len(words) + 3] = [*words, *grid]
        users = self.setting("user_sgpr_count")
        preloaded = self.setting("kernarg_preload_length")
        ids = [
            ids for axis, ids in zip("xyz", walk.program_ids, strict=True) if self.setting(f"group_id_{axis}")
        ]
        for number, value in enumerate([*walk.arguments[:preloaded], *ids], users - preloaded):
            walk.registers["s", number] = value
        walk.registers["v", 0] = walk.thread
        walk.write_pair(walk.EXEC, np.int64(-1))
        return walk
