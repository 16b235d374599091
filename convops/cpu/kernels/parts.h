// How lines.cpp shares out a call. An item is a stretch of a row for a group of channel blocks, and a part is
// what it has of one sequence.
#pragma once
#include "../simd/activations.h"
#include "history.h"

// y[t] = Σ w[k] · x[t + k × dilation − offset], with 0 ≤ offset ≤ span.
struct Taps {
  Int count, dilation, offset;

  INLINE Int span() const { return dilation * (count - 1); }
  INLINE Range read_by(Range y) const { return Range{y.begin, y.end + span()} - offset; }
  INLINE Range readers_of(Range x) const { return Range{x.begin - span(), x.end} + offset; }
};

struct Plan {
  Threads threads;
  Activation activation;
  Extents extents;
  Taps taps;
  Int channels, columns;
  Int causal;   // if so, the residual follows the activation
  Int ahead;    // tokens by which to prefetch, or 0
  Int streams;  // whether results go round the caches
  Int piece;    // the most tokens that a line gets through before the next has its turn
  Int stretch;  // tokens in an item
  Int group;    // blocks in an item
  Int shares;   // into which the backward cuts the sums of a group

  Blocks blocks() const { return Blocks(channels, false); }
  Int groups() const { return ceil_div(blocks().end, group); }
  Range tokens() const { return {0, max(extents.x_length, extents.y_length)}; }
  Int stretches() const { return ceil_div(tokens().end, stretch); }
  Box filter() const { return {{{0, 1}, {0, 1}, {0, taps.count}}}; }
};

// The part whose tokens begin at 0 also sees to all that concerns the sequence's states. It may be empty.
struct Part {
  const Sequence& sequence;
  const Line& line;
  Range tokens;
};

struct Lines {
  const Plan& plan;
  const Sequences& sequences;
  const Filters& filters;
  History history;
  Tensor post_gate;
#if BACKWARD
  Tensor grad_output, grad_final_state, grad_input, grad_initial_state, grad_pre_gate, grad_post_gate,
      grad_residual;
#else
  Tensor residual, output;
#endif

  template <class Function>
  INLINE void each_line(const Blocks& blocks, Function function) const {
    for (Int lane = 0; lane < (ALONG_TIME ? blocks.lanes(blocks.begin) : 1); lane++)
      function(Line{blocks.begin, lane, plan.channels, blocks.size()});  // along time a group is one block
  }

  // Calls `function(part, is live)` for the parts of an item, in the order of memory.
  template <class Function>
  INLINE void each_part(Int stretch, const Blocks& blocks, Function function) const {
    const Range tokens = plan.tokens().piece(stretch % plan.stretches(), plan.stretch);
    const Range numbers = sequences.meeting(stretch / plan.stretches(), tokens);
    // No cut falls among the tokens that read a state, since the first part may overwrite it.
    const Int readers = history.states.source ? plan.taps.span() : 0;
    auto cut = [&](Int token) { return token <= 0 ? 0 : max(token, readers); };
    each_line(blocks, [&](const Line& line) INLINE_LAMBDA {
      for (Int number = numbers.begin; number < numbers.end; number++) {
        const Sequence sequence = sequences[number];
        const Range own{cut(tokens.begin - sequence.start),
                        min(cut(tokens.end - sequence.start), sequence.length())};
        if (own.size() || (own.begin == 0 && !history.states.is_pool()))
          function(Part{sequence, line, own},
                   number < plan.extents.sequences && history.states.row(number) >= 0);
      }
    });
  }

  // The tokens of the final state.
  INLINE Range newest(const Sequence& sequence) const { return Range{-plan.taps.span(), 0} + sequence.x.end; }
};
