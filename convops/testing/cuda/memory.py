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
from convops.testing.cuda import races
from convops.testing.cuda.ir import Op
from convops.testing.cuda.operations import Array
from convops.testing.cuda.races import ATOMIC, READ, WRITE

_RANGE_BITS = 44

# By item size. Each is a NaN in every floating type of its size, so it shows if a torch op reads it.
_UNWRITTEN = {1: 0xA5, 2: 0x7FA5, 4: 0x7FA5A5A5, 8: 0x7FF5A5A5A5A5A5A5}

Stamps = Callable[[], Array]  # one for each lane of an access that is not masked off


class Fault(Exception):
    """A program did something that would be wrong on a GPU. `op` is filled in on the way out."""

    def __init__(self, message: str, program: int) -> None:
        super().__init__(message)
        self.program = program
        self.op: Op | None = None


def base_address(slot: int) -> int:
    """The middle of a pointer argument's range."""
    return (2 * slot + 1) << (_RANGE_BITS - 1)


def slot_of(address: Any) -> Any:
    return address >> _RANGE_BITS


class Buffer:
    """The elements that one tensor owns."""

    def __init__(self, name: str, tensor: Tensor, writable: bool) -> None:
        self.name, self.tensor, self.writable = name, tensor, writable
        self.spec, self.itemsize = Spec.of(tensor), tensor.itemsize
        self.extent = self.spec.extent if tensor.numel() else 0
        raw: Any = (ctypes.c_char * (self.extent * self.itemsize)).from_address(tensor.data_ptr())
        self.elements = np.frombuffer(raw, f"u{self.itemsize}")
        self.unwritten: Array | None = None
        self.furthest = -1
        # Views of one storage can race with each other.
        storage = tensor.untyped_storage()
        self.memory, self.size = (storage.data_ptr(), self.itemsize), storage.nbytes() // self.itemsize
        self.offset = tensor.storage_offset()

    def mark_unwritten(self) -> None:
        """For dense tensors. An element counts as written once a kernel stores to it or its bits change."""
        self.elements[:] = _UNWRITTEN[self.itemsize]
        self.unwritten = np.ones(self.extent, bool)

    def is_unwritten(self, index: Array | slice) -> Array:
        assert self.unwritten is not None
        suspects = self.unwritten[index]
        return suspects & (self.elements[index] == _UNWRITTEN[self.itemsize]) if suspects.any() else suspects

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

    def in_gaps(self, index: Array) -> Array | None:
        if len(self._dimensions) == 1:
            return None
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


class _Access:
    """The lanes of a load, a store or an atomic that touch one tensor, and the index of their elements."""

    def __init__(self, buffer: Buffer, lanes: Any, index: Array, width: int, stamps: Stamps) -> None:
        self.buffer, self.lanes, self.index = buffer, lanes, index
        self.stamps = lambda: stamps()[lanes].repeat(width) if width > 1 else stamps()[lanes]

    def refuse(self, wrong: Array | None, what: str) -> None:
        if wrong is not None and wrong.any():
            at = wrong.argmax()
            raise Fault(f"{what} {self.buffer.describe(self.index[at])}", races.program_of(self.stamps()[at]))


class CheckedMemory:
    """The memory of one launch. Without `tracked`, only bounds and write permissions are checked.

    Without `strict`, programs may store the same value in one place.
    """

    def __init__(self, programs: int, tracked: bool, strict: bool) -> None:
        self.order, self.tracked, self.strict = races.Order(programs), tracked, strict
        self._slots: list[tuple[Buffer, int]] = []  # with the address of the buffer's first element

    def map(self, buffer: Buffer, pointer: Tensor) -> int:
        """The address of `pointer`, a view of `buffer`. It is aligned as the real one is."""
        origin = base_address(len(self._slots)) + buffer.tensor.data_ptr() % 64
        self._slots.append((buffer, origin))
        return origin + pointer.data_ptr() - buffer.tensor.data_ptr()

    def _locate(self, verb: str, addresses: Array, itemsize: int, stamps: Stamps) -> Iterator[_Access]:
        if not len(addresses):
            return
        low, high = int(addresses.min()), int(addresses.max())
        if slot_of(low) < 0 or slot_of(high) >= len(self._slots):
            at = addresses.argmin() if slot_of(low) < 0 else addresses.argmax()
            raise Fault(f"{verb} outside every tensor", races.program_of(stamps()[at]))
        groups: Sequence[Any] = [slice(None)]
        if slot_of(low) != slot_of(high):
            groups = [slot_of(addresses) == slot for slot in np.unique(slot_of(addresses))]
        for lanes in groups:
            chosen = addresses[lanes]
            if len(groups) > 1:
                low, high = int(chosen.min()), int(chosen.max())
            buffer, origin = self._slots[slot_of(low)]
            width, shift = itemsize // buffer.itemsize, buffer.itemsize.bit_length() - 1
            if width == 0:
                raise NotImplementedError(f"the emulator cannot address part of an element of {buffer.name}")
            index = (chosen - origin) >> shift
            if width > 1:
                index = (index[:, None] + np.arange(width)).ravel()
            access = _Access(buffer, lanes, index, width, stamps)
            if width > 1:
                misaligned = (chosen % itemsize != 0).repeat(width)
                access.refuse(misaligned, f"{verb} {itemsize} bytes at a misaligned address:")
            last = ((high - origin) >> shift) + width - 1
            if low < origin or last >= buffer.extent:
                access.refuse((index < 0) | (index >= buffer.extent), f"{verb} outside its tensor:")
            access.refuse(buffer.in_gaps(index), f"{verb} in a gap of its tensor:")
            buffer.furthest = max(buffer.furthest, last)
            if verb != READ and not buffer.writable:
                access.refuse(index >= 0, "writes to an operand:")
            yield access

    def _track(self, verb: str, access: _Access) -> list[Any]:
        """Refuse a race with another kind of access, and note this one."""
        buffer, stamps = access.buffer, access.stamps()
        index = access.index + buffer.offset if buffer.offset else access.index
        clashes = [
            (earlier, found)
            for earlier in (READ, WRITE, ATOMIC)
            if earlier != verb and (found := self.order.clashes(buffer.memory, earlier, index, stamps))
        ]
        for earlier, (programs, _) in clashes:
            access.refuse(programs, f"has a race: one program {earlier}, and another {verb},")
        for earlier, (_, lanes) in clashes:
            access.refuse(
                lanes, f"has a race: with no barrier between, one lane {earlier} and another {verb}"
            )
        if buffer.unwritten is not None:
            if verb != WRITE:
                access.refuse(buffer.is_unwritten(access.index), "reads what nothing has written:")
            if verb != READ:
                buffer.unwritten[access.index] = False
        return self.order.note(buffer.memory, buffer.size, verb, index, stamps)

    def load(self, addresses: Array, itemsize: int, stamps: Stamps, verb: str = READ) -> Array:
        bits = np.empty(len(addresses), f"u{itemsize}")
        for access in self._locate(verb, addresses, itemsize, stamps):
            if self.tracked and access.buffer.writable:
                self._track(verb, access)
            bits[access.lanes] = access.buffer.elements.take(access.index).view(bits.dtype)
        return bits

    def store(self, addresses: Array, bits: Array, stamps: Stamps, verb: str = WRITE) -> None:
        for access in self._locate(verb, addresses, bits.itemsize, stamps):
            elements, index = access.buffer.elements, access.index
            values = bits[access.lanes].view(elements.dtype)
            if not self.tracked or verb == ATOMIC:  # its load was tracked
                elements[index] = values
                continue
            before, now = self._track(WRITE, access)
            changed = self.strict or elements[index] != values
            elements[index] = values
            lost = elements[index] != values
            access.refuse(before & changed | now & (self.strict or lost), "has a race: two programs write")
            access.refuse(lost, "has a race: two lanes write different values to")
