// The causal family, and 1d depthwise convolution at stride 1: how a call is shared out.
//
// A tile is some tokens of one row of the batch, for some channels, and a slice is what it has of one
// sequence. Two algorithms run a slice, to the same bits. window.h takes a short filter and tensors of one
// type and layout, and keeps all in registers. packed.h takes any other, through panels in the cache. Each
// has a source for the forward and one for the backward, which get their entry points from forward.h and
// backward.h.
//
// plans.py declares the Plan, and prefill.py chooses the algorithm and the tiles.
#pragma once
#include "history.h"

// The tensor of an entry point's parameter.
#define TENSOR(name) Tensor(plan.layouts.name, name)

INLINE FilterShape filter_shape(const Plan& plan) { return {plan.channels, {1, 1, plan.taps}}; }

// The one whose tokens begin at 0 also sees to all that concerns the sequence's states. It may be empty.
struct Slice {
  const Sequence& sequence;
  Blocks blocks;
  Range tokens;
};

// What all passes have.
struct Call {
  const Plan& plan;
  const Sequences& sequences;
  const Filters& filters;
  History history;
  Tensor post_gate;

  // A tile has one of each.
  INLINE Int token_ranges() const { return plan.batch * tiles_in_a_row(); }
  INLINE Int channel_ranges() const { return ceil_div(plan.channels, plan.tile_channels); }
  INLINE Range channels(Int number) const {
    return Range{0, plan.channels}.piece(number, plan.tile_channels);
  }

  INLINE bool is_live(Int number) const { return number < plan.sequences && history.states.row(number) >= 0; }

  // Calls `function(slice)` for those of a tile, in the order of memory.
  template <class Function>
  INLINE void each_slice(Int token_range, Range channels, Function function) const {
    const Range tokens = Range{0, row_length()}.piece(token_range % tiles_in_a_row(), plan.tile_tokens);
    const Range numbers = sequences.meeting(token_range / tiles_in_a_row(), tokens);
    // No cut falls among the tokens that read a state, since the first slice may overwrite it.
    const Int readers = history.states.source ? span_of(plan) : 0;
    auto cut = [&](Int token) { return token <= 0 ? 0 : max(token, readers); };
    for (Int i = 0; i < (PLANAR ? channels.size() : 1); i++) {
      const Blocks blocks{PLANAR ? channels.piece(i, 1) : channels};
      for (Int number = numbers.begin; number < numbers.end; number++) {
        const Sequence sequence = sequences[number];
        const Range own{cut(tokens.begin - sequence.start),
                        min(cut(tokens.end - sequence.start), sequence.length())};
        if (own.size() || (own.begin == 0 && !history.states.is_pool())) {
          function(Slice{sequence, blocks, own});
        }
      }
    }
  }

 private:
  INLINE Int row_length() const { return max(plan.x_length, plan.y_length); }
  INLINE Int tiles_in_a_row() const { return ceil_div(row_length(), plan.tile_tokens); }
};

// What a thread keeps from tile to tile.
struct Thread {
  Scratch scratch;
  Prefetcher prefetcher;
};
