"""The memory that emulated kernels see, with every access checked.

Each pointer argument gets an address range of its own, far from the others, so an access that strays from
its tensor can never land in another and pass.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from convops.core.problem import Spec
from convops.testing.cuda.machine import Fault
from convops.testing.cuda.operations import Array

_RANGE_BITS = 44

# By item size. Each is a NaN in every floating type of its size, so it shows if a torch op reads it.
_UNWRITTEN = {1: 0xA5, 2: 0x7FA5, 4: 0x7FA5A5A5, 8: 0x7FF5A5A5A5A5A5A5}
_SEVERAL = -1


def base_address(slot: int) -> int:
    """The middle of a pointer argument's range."""
    return (2 * slot + 1) << (_RANGE_BITS - 1)


def slot_of(address: Any) -> Any:
    return address >> _RANGE_BITS


class Buffer:
    """The elements that one tensor owns, and which programs of the present launch have touched each."""

    def __init__(self, name: str, tensor: Tensor, writable: bool) -> None:
        self.name, self.tensor, self.writable = name, tensor, writable
        self.spec, self.itemsize = Spec.of(tensor), tensor.itemsize
        self.extent = self.spec.extent if tensor.numel() else 0
        raw: Any = (ctypes.c_char * (self.extent * self.itemsize)).from_address(tensor.data_ptr())
        self.elements = np.frombuffer(raw, f"u{self.itemsize}")
        self.unwritten: Array | None = None
        self.furthest = -1
        self.begin_launch()

    def begin_launch(self) -> None:
        # Program ids plus one, so that the untouched pages of a large array of zeros mean "nobody".
        self._writer: Array | None = None
        self._reader: Array | None = None
        self.fence()

    def fence(self) -> None:
        self._unfenced: dict[str, list[Array]] = {"reads": [], "writes": []}

    def mark_unwritten(self) -> None:
        """For dense tensors. An element counts as written once a kernel stores to it or its bits change."""
        self.elements[:] = _UNWRITTEN[self.itemsize]
        self.unwritten = np.ones(self.extent, bool)

    def first_unwritten(self, index: Array | None = None) -> int | None:
        if self.unwritten is None:
            return None
        suspects = np.flatnonzero(self.unwritten) if index is None else index[self.unwritten[index]]
        suspects = suspects[self.elements[suspects] == _UNWRITTEN[self.itemsize]]
        return int(suspects[0]) if len(suspects) else None

    @functools.cached_property
    def _dimensions(self) -> list[tuple[int, int]]:
        """(stride, size), innermost first, with neighbours merged where no gap lies between them."""
        merged = [(1, 1)]
        for stride, size in sorted(zip(self.spec.strides, self.spec.shape, strict=True)):
            if stride == merged[-1][0] * merged[-1][1]:
                merged[-1] = (merged[-1][0], merged[-1][1] * size)
            elif stride and size > 1:
                merged.append((stride, size))
        return merged

    @functools.cached_property
    def _owned(self) -> Array | None:
        """A map of the view's elements, if its dimensions interleave so that division cannot find them."""
        strides, sizes = zip(*self._dimensions, strict=True)
        reach = np.cumsum([(size - 1) * stride for stride, size in self._dimensions])
        if all(reach[:-1] < strides[1:]):
            return None
        owned = np.zeros(self.extent, bool)
        np.lib.stride_tricks.as_strided(owned, sizes, strides)[...] = True
        return owned

    def _in_gaps(self, index: Array) -> Array:
        if self._owned is not None:
            return ~self._owned[index]
        outside = np.zeros(len(index), bool)
        for stride, size in reversed(self._dimensions):
            position = index // stride
            outside |= position >= size
            index = index - position * stride
        return outside

    def describe(self, element: int) -> str:
        shape, strides, _ = self.spec
        return f"element {element} of {self.name}, of shape {shape} and strides {strides}"

    def check_bounds(self, verb: str, index: Array, low: int, high: int) -> None:
        if low < 0 or high >= self.extent:
            raise Fault(f"{verb} outside its tensor: {self.describe(low if low < 0 else high)}")
        if len(self._dimensions) > 1 and (outside := self._in_gaps(index)).any():
            raise Fault(f"{verb} in a gap of its tensor: {self.describe(index[outside][0])}")
        self.furthest = max(self.furthest, high)

    def _refuse_others(self, touched: Array | None, index: Array, ids: Array, race: str) -> None:
        if touched is not None:
            found = touched[index]
            if (clash := (found != 0) & (found != ids)).any():
                raise Fault(f"has a race: {race} {self.describe(index[clash][0])}")

    def _refuse_unfenced(self, verb: str, index: Array, earlier: str) -> None:
        """A program's threads run apart between barriers. Only an access with the same lanes is in order."""
        self._unfenced[verb].append(index)
        others = [other for other in self._unfenced[earlier] if not np.array_equal(other, index)]
        if others and (clash := np.isin(index, np.concatenate(others))).any():
            where = self.describe(index[clash][0])
            raise Fault(f"has a race: with no barrier between, one lane {earlier} and another {verb} {where}")

    def note_read(self, index: Array, programs: Array) -> None:
        ids = programs + 1
        self._refuse_others(self._writer, index, ids, "one program writes, and another reads,")
        self._refuse_unfenced("reads", index, "writes")
        if (element := self.first_unwritten(index)) is not None:
            raise Fault(f"reads what nothing has written: {self.describe(element)}")
        if self._reader is None:
            self._reader = np.zeros(self.extent, np.int32)
        before = self._reader[index]
        self._reader[index] = ids
        self._reader[index[(self._reader[index] != ids) | ((before != 0) & (before != ids))]] = _SEVERAL

    def note_write(self, index: Array, programs: Array) -> None:
        ids = programs + 1
        self._refuse_others(self._reader, index, ids, "one program reads, and another writes,")
        self._refuse_others(self._writer, index, ids, "two programs write")
        if self._writer is None:
            self._writer = np.zeros(self.extent, np.int32)
        self._writer[index] = ids
        self._refuse_others(self._writer, index, ids, "two programs write")
        self._refuse_unfenced("writes", index, "reads")
        if self.unwritten is not None:
            self.unwritten[index] = False


class CheckedMemory:
    """The memory of one launch. Without `tracked`, only bounds and write permissions are checked."""

    def __init__(self, tracked: bool) -> None:
        self.tracked = tracked
        self._slots: list[tuple[Buffer, int]] = []  # with the address of the buffer's first element

    def map(self, buffer: Buffer, pointer: Tensor) -> int:
        """The address of `pointer`, a view of `buffer`. It is aligned as the real one is."""
        origin = base_address(len(self._slots)) + buffer.tensor.data_ptr() % 64
        self._slots.append((buffer, origin))
        buffer.begin_launch()
        return origin + pointer.data_ptr() - buffer.tensor.data_ptr()

    def barrier(self) -> None:
        for buffer, _ in self._slots:
            buffer.fence()

    def _locate(self, verb: str, addresses: Array, itemsize: int) -> Iterator[tuple[Buffer, Any, Array]]:
        """For each tensor that an access touches: the lanes that do, and the index of their elements."""
        if not len(addresses):
            return
        low, high = int(addresses.min()), int(addresses.max())
        if slot_of(low) < 0 or slot_of(high) >= len(self._slots):
            raise Fault(f"{verb} outside every tensor")
        groups: Sequence[Any] = [slice(None)]
        if slot_of(low) != slot_of(high):
            groups = [slot_of(addresses) == slot for slot in np.unique(slot_of(addresses))]
        for lanes in groups:
            chosen = addresses[lanes]
            if len(groups) > 1:
                low, high = int(chosen.min()), int(chosen.max())
            buffer, origin = self._slots[slot_of(low)]
            width, shift = itemsize // buffer.itemsize, buffer.itemsize.bit_length() - 1
            index = (chosen - origin) >> shift
            if width == 0:
                raise NotImplementedError(f"the emulator cannot address part of an element of {buffer.name}")
            if width > 1:
                if (misaligned := chosen % itemsize != 0).any():
                    where = buffer.describe(index[misaligned][0])
                    raise Fault(f"{verb} {itemsize} bytes at a misaligned address: {where}")
                index = (index[:, None] + np.arange(width)).ravel()
            buffer.check_bounds(verb, index, (low - origin) >> shift, ((high - origin) >> shift) + width - 1)
            yield buffer, lanes, index

    def load(self, addresses: Array, itemsize: int, programs: Callable[[], Array]) -> Array:
        bits = np.empty(len(addresses), f"u{itemsize}")
        for buffer, lanes, index in self._locate("reads", addresses, itemsize):
            if self.tracked and buffer.writable:
                buffer.note_read(index, programs()[lanes].repeat(itemsize // buffer.itemsize))
            bits[lanes] = buffer.elements.take(index).view(bits.dtype)
        return bits

    def store(self, addresses: Array, bits: Array, programs: Callable[[], Array]) -> None:
        for buffer, lanes, index in self._locate("writes", addresses, bits.itemsize):
            if not buffer.writable:
                raise Fault(f"writes to an operand: {buffer.describe(index[0])}")
            if self.tracked:
                buffer.note_write(index, programs()[lanes].repeat(bits.itemsize // buffer.itemsize))
            buffer.elements[index] = values = bits[lanes].view(buffer.elements.dtype)
            if self.tracked and (lost := buffer.elements[index] != values).any():
                raise Fault(
                    f"has a race: two lanes write different values to {buffer.describe(index[lost][0])}"
                )
