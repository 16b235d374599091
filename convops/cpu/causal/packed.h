// Any slice, whatever its filter, strides and types. It is cut into chunks, and a few blocks at a time each
// is packed into panels, along with its halo: its neighbours, the initial state, or zeros.
//
// Compiled with:
//   POLYPHASE  1 for the microkernels of polyphase.h, 0 for those of direct.h
#pragma once
#include "polyphase.h"
#include "tiles.h"

// The scratch of a slice, as panels that each take a chunk with a halo on both sides, and a last whole run.
class Panels {
 public:
  enum Which { INPUTS, GRADS, RESULTS, SPARE, SPLIT, ALL = SPLIT + 2 * POLYPHASE };

  INLINE Panels(const Plan& plan, Floats* scratch) : plan_(plan), scratch_(scratch) {}
  INLINE Int pitch() const {
    return (plan_.chunk + 2 * span_of(plan_)) / TOKENS_PER_VECTOR + (POLYPHASE ? 16 : 4);
  }
  INLINE Int size() const { return plan_.panel_blocks * pitch(); }
  INLINE Floats* operator[](Which which) const { return scratch_ + which * size(); }

  // Some tokens of a slice's blocks, in a panel that starts with token `first`.
  INLINE Chunk chunk(const Slice& slice, Which which, Range tokens, Int first) const {
    return {slice.sequence, {slice.blocks, (*this)[which], first, pitch()}, tokens, (*this)[SPARE]};
  }

 private:
  const Plan& plan_;
  Floats* scratch_;
};

static Int scratch_vectors(const Plan& plan) { return Panels::ALL * Panels(plan, nullptr).size(); }

// The tokens of x that some of y read, and the reverse.
INLINE Range read_by(const Plan& plan, Range y) {
  return Range{y.begin, y.end + span_of(plan)} - plan.offset;
}
INLINE Range readers_of(const Plan& plan, Range x) {
  return Range{x.begin - span_of(plan), x.end} + plan.offset;
}

// What computes a chunk of a few blocks.
struct PackedChunk {
  const Call& call;
  const Slice slice;
  const Panels panels;
  Prefetcher& prefetcher;

  INLINE Chunk chunk(Panels::Which which, Range tokens) const {
    return panels.chunk(slice, which, tokens, tokens.begin);
  }

  INLINE auto microkernels() const {
    if constexpr (POLYPHASE) return Polyphase{panels[Panels::SPLIT], prefetcher};
    else return Direct{slice.sequence, prefetcher};
  }

  INLINE Terms terms(Int block, bool adjoint) const {
    const Plan& plan = call.plan;
    const Blocks& blocks = slice.blocks;
    const Floats* filter = blocks.filter(call.filters, block);
    if (adjoint)
      return {blocks,        filter + plan.taps - 1,      -1,      plan.taps,
              plan.dilation, plan.offset - span_of(plan), Floats{}};
    return {blocks, filter, 1, plan.taps, plan.dilation, -plan.offset, blocks.factor(filter[plan.taps])};
  }

  INLINE void convolve(const Chunk& source, const Chunk& target, bool adjoint = false) const {
    for (Int block = 0; block < slice.blocks.count(); block++) {
      microkernels().convolve(terms(block, adjoint), source.panel[block], target.tokens, target.panel[block]);
    }
  }
};

struct Access {
  Direction direction;
  const Tensor& tensor;
};

// Starts to fetch the chunk that follows some tokens of a slice in memory.
template <int COUNT>
OUT_OF_LINE void prefetch_after(const Plan& plan, const Slice& slice, Int end,
                                const Access (&accesses)[COUNT], Prefetcher& prefetcher) {
  const Int length = min(plan.x_length, plan.y_length);
  Int row = slice.sequence.row, first = slice.sequence.start + max(end, 0);
  Range channels = slice.blocks.channels;
  if (first >= length) {
    first = 0;
    if (PLANAR && channels.end < plan.channels) channels = channels + 1;
    else row++;
  }
  const Box box{{{0, 1}, {0, 1}, {first, min(first + plan.chunk, length)}}};
  prefetcher.finish();
  for (const Access& access : accesses) {
    if (access.tensor && row < plan.batch) {
      prefetcher.add(access.direction, access.tensor, row, channels, box);
    }
  }
  prefetcher.start(plan.prefetch_interval);
}

// Calls `function(slice)` for the chunks of some tokens, for as many blocks as a panel takes.
template <int COUNT, class Function>
INLINE void each_chunk(const Plan& plan, const Slice& slice, const Access (&accesses)[COUNT],
                       Prefetcher& prefetcher, Function function) {
  for (Int t = slice.tokens.begin; t < slice.tokens.end; t += plan.chunk) {
    const Range tokens = slice.tokens.within({t, t + plan.chunk});
    if (plan.prefetch_interval) prefetch_after(plan, slice, tokens.end, accesses, prefetcher);
    for (Int block = 0; block < slice.blocks.count(); block += plan.panel_blocks) {
      function(Slice{slice.sequence, slice.blocks.some(block, plan.panel_blocks), tokens});
    }
  }
}
