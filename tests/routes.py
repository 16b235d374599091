"""Seeing which ops a whole model really runs."""

import collections
import contextlib

from convops.core.torch_private import TorchDispatchMode


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def recorded_ops():
    """Yields a count of calls by op name. What a kernel calls inside itself is not counted."""
    with _Counter() as counter:
        yield counter.counts
