// A decoding step of the causal family: a few new tokens for each row, whose state is written in place.
//
// An item is one row and a group of channel blocks. Its history and its tokens go on one tape for each
// block, with channels across the lanes; the outputs and the new state are read off those tapes.
//
// The common step, one token into a short rolled state, has a variant that stays in registers:
//   STATE_COLUMNS   of the state; 0 in the variant that serves every step
//   TAPS            of the filter
//   ELEMENT, STATE  the types of the input and the state
//   INTERLEAVED     1 if a channel's columns are side by side in the state, 0 if a column's channels are
#include "activations.h"
#include "filters.h"

struct Plan {
  Threads threads;
  Activation activation;
  Int batch, channels, tokens, columns, taps, dilation;
  Int group;  // blocks in an item
};

struct Call {
  Plan plan;
  Layout input, state, weight, bias, state_indices, cache_seqlens, output;
};

struct Step {
  const Plan& plan;
  const Tensor input, state, state_indices, cache_seqlens, output;
  const Filters& filters;

#if STATE_COLUMNS
  Int room() const { return plan.group; }

  void advance(const Blocks blocks, Int row, Int state_row, Floats* results) const {
    const ELEMENT* tokens = (ELEMENT*)input.data + row * input.batch_stride;
    STATE* columns = (STATE*)state.data + state_row * state.batch_stride;
    const Int step = INTERLEAVED ? LANES : state.stride[WIDTH];
    const Floats* filter = filters.of(blocks.begin);
    for (Int block = blocks.begin; block < blocks.end; block++, filter += TAPS + 1) {
      STATE* first = columns + block * LANES * (INTERLEAVED ? STATE_COLUMNS : 1);
      Floats stored[STATE_COLUMNS], tape[STATE_COLUMNS + 1], sum = filter[TAPS];
      UNROLL for (int i = 0; i < STATE_COLUMNS; i++) tape[i] = stored[i] = load(first + i * step);
      if (INTERLEAVED) transpose<LANES, STATE_COLUMNS>(stored, tape);
      tape[STATE_COLUMNS] = load(tokens + block * LANES);
      UNROLL for (int k = 0; k < TAPS; k++) sum += filter[k] * tape[STATE_COLUMNS + 1 - TAPS + k];
      *results++ = sum;
      if (INTERLEAVED) transpose<STATE_COLUMNS, LANES>(tape + 1, stored);
      UNROLL for (int i = 0; i < STATE_COLUMNS; i++)
        store(first + i * step, INTERLEAVED ? stored[i] : tape[i + 1]);
    }
  }
#else
  // A rolled state moves as a whole. Of a ring only the span is read, and only the tokens are written.
  Int span() const { return plan.dilation * (plan.taps - 1); }
  Int history() const { return cache_seqlens ? span() : plan.columns; }
  Int room() const { return plan.group * (history() + 2 * plan.tokens); }

  void advance(const Blocks blocks, Int row, Int state_row, Floats* results) const {
    const Int tokens = plan.tokens, columns = plan.columns, taps = plan.taps, dilation = plan.dilation;
    const Int pitch = history() + tokens, written = cache_seqlens ? min(tokens, columns) : columns;
    const Int position = cache_seqlens ? cache_seqlens.index(0, row) % columns : 0;
    auto column = [&](Int token) { return cache_seqlens ? (position + columns + token) % columns : 0; };
    Floats* tapes = results + plan.group * tokens;
    move_columns<READ>(blocks, state_row, column(-history()), history(), tapes, pitch);
    move<READ>(input, blocks, row * input.batch_stride, input.stride[WIDTH], tokens, tapes + history(),
               pitch);
    for (Int i = 0; i < blocks.size(); i++) {
      const Floats *filter = filters.of(blocks.begin + i), *window = tapes + i * pitch + history() - span();
      for (Int t = 0; t < tokens; t++) {
        Floats sum = filter[taps];
        for (Int k = 0; k < taps; k++) sum += filter[k] * window[t + k * dilation];
        *results++ = sum;
      }
    }
    move_columns<WRITE>(blocks, state_row, column(tokens - written), written, tapes + pitch - written, pitch);
  }

  // Moves `count` columns of a row of the state from `first` on, and wraps round at its end.
  template <Direction DIRECTION>
  void move_columns(const Blocks& blocks, Int row, Int first, Int count, Floats* tapes, Int pitch) const {
    Int offset = row * state.batch_stride, step = state.stride[WIDTH],
        straight = min(count, plan.columns - first);
    move<DIRECTION>(state, blocks, offset + first * step, step, straight, tapes, pitch);
    move<DIRECTION>(state, blocks, offset, step, count - straight, tapes + straight, pitch);
  }
#endif

  Status run(const Blocks& all) const {
    const Int groups = ceil_div(all.end, plan.group), tokens = plan.tokens;
    return in_parallel(plan.threads, plan.batch * groups, [&](Int item, Scratch& scratch) {
      Floats* results = scratch.reserve(room());
      if (!results) return false;
      Blocks blocks = all.group(item % groups, plan.group);
      Int row = item / groups, state_row = state_indices ? state_indices.index(0, row) : row;
      if (state_row < 0) {
        clear(results, blocks.size() * tokens);
      } else {
        advance(blocks, row, state_row, results);
        activate(plan.activation, results, blocks.size() * tokens);
      }
      move<WRITE>(output, blocks, row * output.batch_stride, output.stride[WIDTH], tokens, results, tokens);
      return true;
    });
  }
};

EXPORT Status run(const Call& call, void* input, void* state, void* weight, void* bias, void* state_indices,
                  void* cache_seqlens, void* output) {
  const Blocks blocks(call.plan.channels, false);
  Filters filters(blocks, {{{0, 1}, {0, 1}, {0, call.plan.taps}}});
  if (!filters) return OUT_OF_MEMORY;
  filters.read({call.weight, weight}, {call.bias, bias});
  Step step{call.plan,
            {call.input, input},
            {call.state, state},
            {call.state_indices, state_indices},
            {call.cache_seqlens, cache_seqlens},
            {call.output, output},
            filters};
  return step.run(blocks);
}
