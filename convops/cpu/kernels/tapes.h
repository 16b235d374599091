// Any part of lines.cpp, whatever its filter, strides and types. It is cut into pieces, and each is copied to
// tapes in the first-level cache, along with what surrounds it: zeros, or the initial state.
#pragma once
#include "pieces.h"

INLINE Int tape_vectors(const Plan& plan) {
  return (plan.piece + 2 * plan.taps.span()) / TOKENS_PER_VECTOR + 4;
}
INLINE Int room(const Plan& plan) { return 4 * tape_vectors(plan); }

// Calls `function(i, tokens)` for the pieces of each line i.
template <class Function>
INLINE void each_piece(const Plan& plan, Line line, Range tokens, Function function) {
  for (Int t = tokens.begin; t < tokens.end; t += plan.piece) {
    for (Int i = 0; i < line.size(); i++) function(i, Range{t, min(t + plan.piece, tokens.end)});
  }
}

template <class... Tensors>
INLINE Upcoming upcoming(const Plan& plan, const Part& piece, const Tensors&... tensors) {
  const auto& [sequence, line, tokens] = piece;
  Upcoming next;
  const Tensor* const all[] = {&tensors...};
  for (const Tensor* tensor : all) {
    if (!plan.ahead || !*tensor || (ALONG_TIME ? tensor->stride[WIDTH] : tensor->channel_stride) != 1)
      continue;
    const Int size = tensor->type == Layout::FLOAT32 ? 4 : 2,
              channel = line.channel() * tensor->channel_stride;
    if (!ALONG_TIME && channel * size % CACHE_LINE) continue;  // the block before has asked
    const Int first =
        line.offset(*tensor, sequence.row, sequence.start + tokens.end + ALONG_TIME * plan.ahead) + channel;
    next.tensors[next.count++] = {(char*)tensor->data + first * size,
                                  TOKENS_PER_VECTOR * tensor->stride[WIDTH] * size};
  }
  return next;
}

#if !BACKWARD

static void forward(const Lines& lines, const Part& part, Floats* memory) {
  const Plan& plan = lines.plan;
  const Sequence& sequence = part.sequence;
  Floats *const second = memory + tape_vectors(plan), *const spare = second + tape_vectors(plan);
  each_piece(plan, part.line, part.tokens.within(sequence.y), [&](Int i, Range tokens) INLINE_LAMBDA {
    const Line line = part.line[i];
    const Range window = plan.taps.read_by(tokens);
    const Tape x(memory, window.begin);
    const Operand y{sequence, line, tokens, Tape(second, tokens.begin), spare};
    lines.history.read(sequence, line, window, x, spare);
    const Upcoming next = upcoming(plan, {sequence, line, tokens}, lines.history.input,
                                   lines.history.pre_gate, lines.post_gate, lines.residual, lines.output);
    Piece{sequence, line, plan, lines.filters.of(line.block)}.pre_activations(x, tokens, y.tape, next);
    if (lines.residual && !plan.causal) y.add(lines.residual);
    activate(plan.activation, second, ceil_div(tokens.size(), TOKENS_PER_VECTOR));
    if (lines.post_gate) y.multiply(lines.post_gate);
    if (lines.residual && plan.causal) y.add(lines.residual);
    y.write(lines.output);
  });
}

#else

// The gradients at some tokens, which are either all of the initial state or all of the sequence, and their
// share in `totals`.
static void backward_of_piece(const Lines& lines, const Part& own, Floats* memory, Floats* totals) {
  const auto& [sequence, line, tokens] = own;
  const Plan& plan = lines.plan;
  const Piece piece{sequence, line, plan, lines.filters.of(line.block)};
  const Int room = tape_vectors(plan);
  Floats *const second = memory + room, *const third = second + room, *const spare = third + room;
  auto operand = [&, &sequence = sequence, line = line](Range some, Floats* memory, Int first) {
    return Operand{sequence, line, some, Tape(memory, first), spare};
  };

  // The tape of gradients starts a whole number of vectors before the first that exists.
  const Range readers = plan.taps.readers_of(tokens), y = readers.within(sequence.y);
  const Int before = ceil_div(y.begin - readers.begin, TOKENS_PER_VECTOR),
            vectors = ceil_div(y.size(), TOKENS_PER_VECTOR);
  const Operand grads = operand(y, second, y.begin - before * TOKENS_PER_VECTOR);
  const Range window = plan.taps.read_by(readers), own_y = tokens.within(sequence.y);
  const Tape x(memory, window.begin);
  lines.history.read(sequence, line, window, x, spare);
  clear(second, before);
  grads.read(lines.grad_output);
  if (lines.grad_residual && own_y.size())
    operand(own_y, second, grads.tape.first).write(lines.grad_residual);
  if (lines.post_gate) grads.multiply(lines.post_gate);
  if (lines.post_gate || plan.activation.kind != Activation::NONE) {
    piece.pre_activations(x, y, Tape(third, y.begin), Upcoming());
    activate_backward(plan.activation, third, second + before, vectors);
  }
  if (lines.post_gate && own_y.size()) {
    const Operand gate = operand(own_y, third, y.begin);
    activate(plan.activation, third, vectors);
    gate.multiply(lines.grad_output), gate.write(lines.grad_post_gate);
  }
  grads.drop_dead();
  line.clear(grads.tape, {max(y.begin, y.end), readers.end + TOKENS_PER_VECTOR - 1});
  if (totals) {
    piece.correlate(
        x, grads.tape, own_y, totals,
        upcoming(plan, own, lines.history.input, lines.history.pre_gate, lines.post_gate, lines.grad_output));
  }
  if (!lines.grad_input) return;

  const Operand result = operand(tokens.within({tokens.begin, sequence.x.end}), third, tokens.begin);
  piece.adjoint(grads.tape, result.tokens, result.tape,
                upcoming(plan, own, lines.grad_input, lines.grad_pre_gate, lines.grad_post_gate));
  const Range newest = lines.newest(sequence), kept = newest.within(tokens);
  if (lines.grad_final_state && kept.size()) {
    const Sequence state{0, sequence.number, -newest.begin};
    Operand{state, line, kept, result.tape, spare}.add(lines.grad_final_state);
  }
  if (tokens.begin < 0) {
    return line.move<WRITE>(lines.grad_initial_state, sequence.number, plan.taps.span(), tokens, result.tape);
  }
  if (lines.history.pre_gate) {
    const Operand gate = operand(tokens, memory, tokens.begin);
    __builtin_memcpy(memory, third, ceil_div(tokens.size(), TOKENS_PER_VECTOR) * sizeof(Floats));
    gate.multiply(lines.history.input), gate.write(lines.grad_pre_gate);
    result.multiply(lines.history.pre_gate);
  }
  result.write(lines.grad_input);
}

// `totals` has the sums of each line side by side, or is null.
static void backward(const Lines& lines, const Part& part, Floats* memory, Floats* totals) {
  auto one = [&](Int i, Range tokens) INLINE_LAMBDA {
    backward_of_piece(lines, {part.sequence, part.line[i], tokens}, memory,
                      totals ? totals + i * lines.filters.pitch : nullptr);
  };
  if (lines.grad_initial_state && part.tokens.begin == 0)
    each_piece(lines.plan, part.line, {-lines.plan.taps.span(), 0}, one);
  each_piece(lines.plan, part.line, part.tokens, one);
}

#endif
