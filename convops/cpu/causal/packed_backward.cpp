// The backward of any filter, chunk by chunk through panels. See packed.h.
//
// A chunk's tokens are either all of the initial state or all of the sequence. It recomputes the
// pre-activation of every output that reads them.
#include "backward.h"
#include "packed.h"

// The gradient of the pre-activation at these readers, and those of the post-gate and the residual on the
// way.
INLINE Chunk before_epilogue(const Backward& call, const PackedChunk& own, const Chunk& x, Range readers) {
  const Activation& activation = call.plan.activation;
  const Range y = readers.within(own.slice.sequence.y), tokens = own.slice.tokens;
  // The panel starts a whole number of vectors before the first gradient that exists.
  const Int first = y.begin - vectors_for(y.begin - readers.begin) * TOKENS_PER_VECTOR;
  const Chunk grads = own.panels.chunk(own.slice, Panels::GRADS, y, first), z = own.chunk(Panels::RESULTS, y);
  grads.panel.clear({first, y.begin});
  grads.read(call.grad_output);
  if (call.grad_residual) grads.only(tokens).write(call.grad_residual);
  if (call.post_gate) grads.multiply(call.post_gate);
  if (call.post_gate || activation.kind != Activation::NONE) {
    own.convolve(x, z);
    for (Int block = 0; block < own.slice.blocks.count(); block++) {
      activate_backward(activation, z.vectors(block), grads.vectors(block), vectors_for(y.size()));
    }
  }
  if (call.post_gate) {
    z.activate(activation);
    z.only(tokens).multiply(call.grad_output);
    z.only(tokens).write(call.grad_post_gate);
  }
  grads.zero_dead_tokens();
  grads.panel.clear({max(y.begin, y.end), readers.end + TOKENS_PER_VECTOR - 1});
  return grads;
}

INLINE Floats sum_of(Packed values, Range tokens) {
  Floats sums[2] = {};
  Int t = tokens.begin;
  for (; t + 2 * TOKENS_PER_VECTOR <= tokens.end; t += 2 * TOKENS_PER_VECTOR) {
    sums[0] += load(values.at(t)), sums[1] += load(values.at(t + TOKENS_PER_VECTOR));
  }
  for (; t < tokens.end; t += TOKENS_PER_VECTOR) {
    sums[0] += is_within(t, tokens) ? load(values.at(t)) : Floats{};
  }
  return sums[0] + sums[1];
}

INLINE void add_filter_gradients(const PackedChunk& own, const Chunk& x, const Chunk& grads,
                                 DoubleSum* sums) {
  constexpr Int MOST_TOKENS = LONGEST_SUM * TOKENS_PER_VECTOR;
  const Range all = own.slice.tokens.within(own.slice.sequence.y);
  for (Int block = 0; block < own.slice.blocks.count(); block++, sums += own.call.filters.pitch) {
    for (Int t = all.begin; t < all.end; t += MOST_TOKENS) {
      const Range tokens = all.within({t, t + MOST_TOKENS});
      own.microkernels().correlate(own.terms(block, false), x.panel[block], grads.panel[block], tokens, sums);
      sums[own.call.plan.taps].add(sum_of(grads.panel[block], tokens));
    }
  }
}

// From the gradient of the gated input to those of the initial state, or of the input and its gate.
INLINE void write_input_gradients(const Backward& call, const PackedChunk& own, const Chunk& result) {
  const auto& [sequence, panel, tokens, spare] = result;
  if (const Range newest = call.newest(sequence); call.grad_final_state && newest.within(tokens).size()) {
    const Sequence state{0, sequence.number, -newest.begin};
    Chunk{state, panel, newest.within(tokens), spare}.add(call.grad_final_state);
  }
  if (tokens.begin < 0) {
    return panel.copy<WRITE>(call.grad_initial_state, sequence.number, span_of(call.plan), tokens);
  }
  if (call.history.pre_gate) {
    const Chunk gate = own.chunk(Panels::INPUTS, tokens);
    __builtin_memcpy(gate.panel.vectors, panel.vectors, own.panels.size() * sizeof(Floats));
    gate.multiply(call.history.input);
    gate.write(call.grad_pre_gate);
    result.multiply(call.history.pre_gate);
  }
  result.write(call.grad_input);
}

OUT_OF_LINE static void backward_chunk(const Backward& call, const PackedChunk& own, DoubleSum* sums) {
  const Range tokens = own.slice.tokens, readers = readers_of(call.plan, tokens);
  const Chunk x = own.chunk(Panels::INPUTS, read_by(call.plan, readers));
  call.history.read(x);
  const Chunk grads = before_epilogue(call, own, x, readers);
  if (sums) add_filter_gradients(own, x, grads, sums);
  if (!call.grad_input) return;
  const Chunk result = own.chunk(Panels::RESULTS, {tokens.begin, min(tokens.end, own.slice.sequence.x.end)});
  own.convolve(grads, result, true);
  write_input_gradients(call, own, result);
}

static void backward_slice(const Backward& call, const Slice& slice, DoubleSum* sums, Floats* scratch,
                           Prefetcher& prefetcher) {
  const Access accesses[] = {{WRITE, call.grad_input},      {WRITE, call.grad_pre_gate},
                             {WRITE, call.grad_post_gate},  {READ, call.grad_output},
                             {READ, call.history.pre_gate}, {READ, call.history.input},
                             {READ, call.post_gate}};
  auto run = [&](const Slice& chunk) INLINE_LAMBDA {
    const Int block = (chunk.blocks.channels.begin - slice.blocks.channels.begin) / LANES;
    DoubleSum* own = sums ? sums + block * call.filters.pitch : nullptr;
    backward_chunk(call, {call, chunk, Panels(call.plan, scratch), prefetcher}, own);
  };
  if (call.grad_initial_state && slice.tokens.begin == 0) {
    each_chunk(call.plan, {slice.sequence, slice.blocks, {-span_of(call.plan), 0}}, accesses, prefetcher,
               run);
  }
  each_chunk(call.plan, slice, accesses, prefetcher, run);
}
