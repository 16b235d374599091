"""A pool of states, used as a server uses it, and with indices that a faulty one would pass."""

import dataclasses
import itertools
import random

import pytest
import torch

from convops import causal_conv1d, causal_conv1d_update
from convops.core.problem import GATES
from convops.testing import reference
from convops.testing.compare import assert_near

SLOTS, BUFFER, DRAFTS, WIDTH = 4, 48, 4, 3
PREFIX_ROW = SLOTS


@dataclasses.dataclass
class Request:
    tokens: torch.Tensor  # (length, 4, channels): the input, both gates and the residual
    alone: torch.Tensor  # (length, channels)
    row: int
    source: int | None  # the row that holds its past, if it has one
    done: int
    rejected: int = 0

    def upcoming(self, count):
        return self.tokens[self.done : self.done + count]


class Server:
    """Continuous batching, on buffers of a fixed size. Whatever must not be read holds NaN."""

    def __init__(self, target, dtype, is_gated, channels_last):
        self.rng, self.device, self.dtype, self.seen = random.Random(0), target.device, dtype, set()
        self.accepted = {kind: itertools.cycle([DRAFTS, 0, 1, DRAFTS, 2]) for kind in ("chain", "tree")}
        self.channels = 8 if target.emulated else 256
        self.is_gated, self.channels_last = is_gated, channels_last
        # ATen's sums and activations depend on an element's place, so there all values are made exact.
        self.is_exact = target.kernel == "aten"
        self.filter = {
            "weight": self.draw(self.channels, WIDTH),
            "bias": self.draw(self.channels),
            "activation": "relu" if self.is_exact else "silu",
        }
        self.pool = self.unread(SLOTS + 1, self.channels, WIDTH - 1 + DRAFTS)
        self.slots, self.prefix = [None] * SLOTS, self.draw(5, 4, self.channels)
        self.slots[0] = self.request(self.prefix, PREFIX_ROW)
        self.pack([len(self.prefix), 0, 0, 0], [0] * SLOTS)
        self.kept_prefix = self.pool[PREFIX_ROW].clone()

    def draw(self, *shape):
        values = torch.randn(shape)
        return (values.round() if self.is_exact else values).to(self.device, self.dtype)

    def unread(self, *shape):
        return torch.full(shape, torch.nan, device=self.device, dtype=self.dtype)

    def operands(self, tokens):
        """Slices of one (batch, length, 4, channels) projection."""
        projection = tokens.flatten(2).mT
        input, *gates = (projection if self.channels_last else projection.contiguous()).chunk(4, 1)
        return {"input": input, **dict(zip(GATES * self.is_gated, gates, strict=False))}

    def request(self, tokens, row, source=None, done=0):
        padded = torch.cat([tokens, self.unread(BUFFER, 4, self.channels)])[None, :BUFFER]
        alone = causal_conv1d(**self.operands(padded), **self.filter)[0].mT
        return Request(tokens, alone, row, source, done)

    def admit(self):
        for slot, request in enumerate(self.slots):
            if request is not None and request.done == len(request.tokens):
                self.slots[slot] = None
                self.seen.add("left")
            if self.slots[slot] is None and self.rng.random() < 0.4:
                self.pool[slot], tokens = torch.nan, self.draw(self.rng.randint(1, 30), 4, self.channels)
                shared = (torch.cat([self.prefix, tokens]), slot, PREFIX_ROW, len(self.prefix))
                self.slots[slot] = self.request(*self.rng.choice([shared, (tokens, slot)]))

    def call(self, tokens, requests, *names, **more):
        """The outputs, as (batch, length, channels). A padded row has indices that would be wrong."""

        def each(of, padding):
            return torch.tensor([of(r) if r else padding for r in requests], device=self.device)

        indices = {
            "state_indices": each(lambda r: r.row if r.source is None else r.source, -1).int(),
            "has_initial_state": each(lambda r: r.source is not None, True),
            "write_indices": each(lambda r: r.row, PREFIX_ROW),
            "rewind": each(lambda r: r.rejected, 99).int(),
        }
        more = {name: torch.tensor(values, device=self.device) for name, values in more.items()}
        more |= {name: indices[name] for name in names or indices}
        return causal_conv1d_update(**self.operands(tokens), state=self.pool, **self.filter, **more).mT

    def verify(self, request, outputs):
        assert torch.equal(outputs, request.alone[request.done : request.done + len(outputs)])

    def advance(self, request, outputs, rejected):
        self.verify(request, outputs)
        self.seen.add("shared" if request.source == PREFIX_ROW else "own")
        request.done, request.source, request.rejected = request.done + len(outputs), request.row, rejected

    def chain(self, request, accepted, rejected):
        return torch.cat([request.upcoming(accepted), self.draw(rejected, 4, self.channels)])

    def pack(self, accepted, rejected):
        chains = [
            self.chain(r, a, n) if r else self.unread(a + n, 4, self.channels)
            for r, a, n in zip(self.slots, accepted, rejected, strict=True)
        ]
        offsets = [0, *itertools.accumulate(map(len, chains))]
        buffer = torch.cat([*chains, self.unread(BUFFER - offsets[-1], 4, self.channels)])
        (outputs,) = self.call(buffer[None], self.slots, cu_seqlens=offsets)
        assert not outputs[offsets[-1] :].any()
        for request, (start, end), n in zip(self.slots, itertools.pairwise(offsets), rejected, strict=True):
            if request is None:
                assert not outputs[start:end].any()
            elif start < end:
                self.advance(request, outputs[start : end - n], n)

    def mixture(self):
        """Chunks of prefill, single tokens, chains of drafts and idle sequences in one call."""
        kinds = [(0, 0), (1, 0), (self.rng.randint(2, BUFFER // SLOTS), 0), (1, DRAFTS - 1), (0, 2)]
        self.pack(*zip(*self.rng.choices(kinds, [1, 1, 4, 1, 1], k=SLOTS), strict=True))

    def batch(self, requests, rows, *names, **more):
        blank = self.unread(*next(row for row in rows if row is not None).shape)
        tokens = torch.stack([blank if row is None else row for row in rows])
        outputs = self.call(tokens, requests, *names, **more)
        assert not any(output.any() for r, output in zip(requests, outputs, strict=True) if r is None)
        return [(n, r, outputs[n]) for n, r in enumerate(requests) if r]

    def decode(self):
        requests = [r if r and r.source == r.row and not r.rejected else None for r in self.slots]
        if any(requests):
            self.seen.add("decode")
            for _, r, outputs in self.batch(
                requests, [r and r.upcoming(1) for r in requests], "state_indices"
            ):
                self.advance(r, outputs, 0)

    def acceptances(self, kind):
        counts = [r and len(r.upcoming(next(self.accepted[kind]))) for r in self.slots]
        self.seen |= {(kind, count) for count in counts}
        return counts

    def chains(self):
        counts = self.acceptances("chain")
        rows = [r and self.chain(r, a, DRAFTS - a) for r, a in zip(self.slots, counts, strict=True)]
        for n, request, outputs in self.batch(self.slots, rows):
            self.advance(request, outputs[: counts[n]], DRAFTS - counts[n])

    def trees(self):
        counts, size = self.acceptances("tree"), DRAFTS + 3
        paths = [sorted(self.rng.sample(range(size), count or 0)) for count in counts]
        parents = [[self.rng.randint(-1, t - 1) for t in range(size)] for _ in paths]
        rows = [r and self.draw(size, 4, self.channels) for r in self.slots]
        for request, row, path, tree in zip(self.slots, rows, paths, parents, strict=True):
            for step, (parent, t) in enumerate(itertools.pairwise([-1, *path])):
                row[t], tree[t] = request.tokens[request.done + step], parent
        names = ("state_indices", "has_initial_state", "rewind")
        for n, request, outputs in self.batch(self.slots, rows, *names, parents=parents):
            self.verify(request, outputs[paths[n]])
        self.pack(list(map(len, paths)), [0] * SLOTS)


@pytest.mark.parametrize(
    ("dtype", "is_gated", "channels_last"),
    [(torch.float32, True, True), (torch.bfloat16, True, False), (torch.float32, False, True)],
    ids=["gated", "gated-bfloat16-contiguous", "plain"],
)
@pytest.mark.slow_on_triton
def test_continuous_batching_gives_the_bits_of_each_request_alone(target, dtype, is_gated, channels_last):
    server = Server(target, dtype, is_gated, channels_last)
    for step in [server.mixture, server.decode, server.chains, server.trees] * (5 if target.emulated else 12):
        server.admit()
        if any(server.slots):
            step()
    assert torch.equal(server.pool[PREFIX_ROW], server.kept_prefix)
    extremes = itertools.product(("chain", "tree"), (0, DRAFTS, None))
    assert server.seen >= {"left", "shared", "own", "decode", *extremes}


BIG = 2**31 - 1
# What is passed; what the CPU says; and the valid indices that a GPU takes it for.
WRONG = {
    "read": ({"state_indices": [4, 1, BIG]}, "state has 4 rows", {"state_indices": [-1, 1, -1]}),
    "write": ({"write_indices": [4, 3, 2**40]}, "state has 4 rows", {"write_indices": [-1, 3, -1]}),
    "rewind": ({"rewind": [-BIG, 3, 2**40]}, "rewind holds", {"rewind": [0, 2, 2]}),
    "parents": (
        {"parents": [[0, 1, 2], [2, -BIG, 0], [2**40, 0, BIG]]},
        "parents",
        {"parents": [[-1, -1, -1], [-1, -1, 0], [-1, 0, -1]]},
    ),
    "falling offsets": ({"cu_seqlens": [0, 8, 2, 9]}, "cu_seqlens", None),
    "distant offsets": ({"cu_seqlens": [-5, 4, BIG, 2**40]}, "cu_seqlens", None),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_indices_raise_on_the_cpu_before_any_write_and_stay_in_bounds_elsewhere(target, name):
    def indices(values):
        values = {"state_indices": [0, 1, 2]} | values
        return {name: torch.tensor(value, device=target.device) for name, value in values.items()}

    wrong, complaint, taken_for = WRONG[name]
    x = target.randn(1, 9, 8).mT if "cu_seqlens" in wrong else target.randn(3, 3, 8).mT
    pool, weight = target.randn(4, 8, 4), target.randn(8, WIDTH)
    before = pool.clone()
    if target.backend == "cpu":
        with pytest.raises(RuntimeError, match=complaint):
            causal_conv1d_update(x, pool, weight, **indices(wrong))
        assert torch.equal(pool, before)
        return
    output = causal_conv1d_update(x, pool, weight, **indices(wrong))  # the emulators fail on a stray access
    if taken_for is None:
        assert torch.equal(pool[3], before[3])
    else:
        expected, after = reference(causal_conv1d_update, x, before, weight, **indices(taken_for))
        assert_near(output, expected)
        assert_near(pool, after, 0)
