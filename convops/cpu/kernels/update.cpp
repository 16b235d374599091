// A decoding step of the causal family: a few new tokens for each row, whose state is written in place.
//
// An item is one row and a group of channel blocks. Its history and its tokens go on one tape for each
// block, with channels across the lanes; the outputs and the new state are read off those tapes.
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

// Moves `count` columns of a row from `first` on, and wraps round at `columns`.
template <Direction DIRECTION>
static void move_columns(const Tensor& tensor, const Blocks& blocks, Int row, Int first, Int count, Int columns,
                         Floats* tapes, Int pitch) {
  Int offset = row * tensor.batch_stride, step = tensor.stride[WIDTH], straight = min(count, columns - first);
  move<DIRECTION>(tensor, blocks, offset + first * step, step, straight, tapes, pitch);
  move<DIRECTION>(tensor, blocks, offset, step, count - straight, tapes + straight, pitch);
}

static Status update(const Plan& plan, Tensor input, Tensor state, Tensor weight, Tensor bias, Tensor state_indices,
                     Tensor cache_seqlens, Tensor output) {
  const Int tokens = plan.tokens, columns = plan.columns, taps = plan.taps, dilation = plan.dilation;
  // A rolled state moves as a whole. Of a ring only the span is read, and only the tokens are written.
  const Int span = dilation * (taps - 1), history = cache_seqlens ? span : columns, pitch = history + tokens;
  const Int written = cache_seqlens ? min(tokens, columns) : columns;
  const Blocks all(plan.channels, false);
  const Int groups = ceil_div(all.end, plan.group);
  Filters filters(all, {{{0, 1}, {0, 1}, {0, taps}}});
  if (!filters) return OUT_OF_MEMORY;
  filters.read(weight, bias);

  return in_parallel(plan.threads, plan.batch * groups, [&](Int item, Scratch& scratch) {
    Floats* tapes = scratch.reserve(plan.group * (pitch + tokens));
    if (!tapes) return false;
    Floats* results = tapes + plan.group * pitch;
    Blocks blocks = all.group(item % groups, plan.group);
    Int row = item / groups, state_row = state_indices ? state_indices.index(0, row) : row;
    if (state_row < 0) {
      clear(results, blocks.size() * tokens);
    } else {
      Int position = cache_seqlens ? cache_seqlens.index(0, row) % columns : 0;
      auto column = [&](Int token) { return cache_seqlens ? (position + columns + token) % columns : 0; };
      move_columns<READ>(state, blocks, state_row, column(-history), history, columns, tapes, pitch);
      move_columns<READ>(input, blocks, row, 0, tokens, tokens, tapes + history, pitch);
      for (Int i = 0; i < blocks.size(); i++) {
        const Floats *filter = filters.of(blocks.begin + i), *window = tapes + i * pitch + history - span;
        for (Int t = 0; t < tokens; t++) {
          Floats sum = filter[taps];
          for (Int k = 0; k < taps; k++) sum += filter[k] * window[t + k * dilation];
          results[i * tokens + t] = sum;
        }
      }
      activate(plan.activation, results, blocks.size() * tokens);
      move_columns<WRITE>(state, blocks, state_row, column(tokens - written), written, columns,
                          tapes + pitch - written, pitch);
    }
    move_columns<WRITE>(output, blocks, row, 0, tokens, tokens, results, tokens);
    return true;
  });
}

EXPORT Status run(const Call& call, void* input, void* state, void* weight, void* bias, void* state_indices,
                  void* cache_seqlens, void* output) {
  return update(call.plan, {call.input, input}, {call.state, state}, {call.weight, weight}, {call.bias, bias},
                {call.state_indices, state_indices}, {call.cache_seqlens, cache_seqlens}, {call.output, output});
}
