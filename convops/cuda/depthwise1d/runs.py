# mypy: ignore-errors
"""Moving runs of tokens between memory and windows, 128 bits at a time.

A run is the tokens of one aligned vector, all held by one thread. A tile of (rows, runs, tokens) is
taken apart into a window of (rows, runs) tiles, and put together again, without an instruction.
"""

import triton
import triton.language as tl

from convops.cuda.scalars import log2


@triton.jit
def split(tile):
    ROWS: tl.constexpr = tile.shape[0]
    RUNS: tl.constexpr = tile.shape[1]
    parts = (tile,)
    for _ in tl.static_range(log2(tile.shape[2])):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[i], (ROWS, RUNS, parts[i].shape[2] // 2, 2)))
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    window = ()
    for i in tl.static_range(len(parts)):
        window += (tl.reshape(parts[i], (ROWS, RUNS)),)
    return window


@triton.jit
def join(window):
    ROWS: tl.constexpr = window[0].shape[0]
    RUNS: tl.constexpr = window[0].shape[1]
    parts = window
    for level in tl.static_range(log2(len(window))):
        joined = ()
        for i in tl.static_range(len(parts) // 2):
            joined += (tl.reshape(tl.join(parts[i], parts[i + len(parts) // 2]), (ROWS, RUNS, 2 << level)),)
        parts = joined
    return parts[0]


@triton.jit
def _skip(window, skips, STEP: tl.constexpr):
    """`window[STEP:]` where `skips`, and elsewhere as much of its start."""
    kept = ()
    for i in tl.static_range(len(window) - STEP):
        kept += (tl.where(skips, window[i + STEP], window[i]),)
    return kept


@triton.jit
def _bits(value):
    return value.to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit
def shifted(window, phase, RUN: tl.constexpr):
    """`window[phase:]`, less RUN − 1 tokens in all, for a phase below RUN that is known only at run time.

    Registers cannot be indexed, so this is a barrel shifter. 16-bit tokens go through it in pairs, as they
    were loaded, and a funnel shift takes the last step.
    """
    DTYPE: tl.constexpr = window[0].dtype
    PER_WORD: tl.constexpr = 32 // DTYPE.primitive_bitwidth
    words = window
    if PER_WORD == 2:
        words = ()
        for i in tl.static_range(0, len(window), 2):
            words += (_bits(window[i]) | _bits(window[i + 1]) << 16,)
    for level in tl.static_range(1, log2(RUN // PER_WORD) + 1):
        words = _skip(words, phase & (RUN >> level) != 0, (RUN >> level) // PER_WORD)
    if PER_WORD == 2:
        distance = (phase & 1).to(tl.uint64) * 16
        tokens = ()
        for i in tl.static_range(len(words)):
            following = words[min(i + 1, len(words) - 1)]
            word = ((following.to(tl.uint64) << 32 | words[i]) >> distance).to(tl.uint32)
            tokens += (
                word.to(tl.uint16).to(DTYPE, bitcast=True),
                (word >> 16).to(tl.uint16).to(DTYPE, bitcast=True),
            )
        words = tokens[:-1]
    return words
