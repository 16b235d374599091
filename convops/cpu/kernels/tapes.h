// Any part of lines.cpp, whatever its filter, strides and types. It is cut into pieces, and each is copied to
// tapes in the first-level cache, along with what surrounds it: zeros, or the initial state.
#pragma once
#if PHASED
#include "phases.h"
#else
#include "pieces.h"
#endif

// Four tapes, and two more that are dealt out. A run may end beyond the tokens.
INLINE Int tape_vectors(const Plan& plan) {
  const Int tokens = plan.piece + 2 * plan.taps.span();
  return tokens / TOKENS_PER_VECTOR + (PHASED ? 16 : 4);
}
INLINE Int room(const Plan& plan) { return (PHASED ? 6 : 4) * tape_vectors(plan); }

INLINE auto piece_of(const Plan& plan, const Sequence& sequence, const Line& line, Floats* memory) {
#if PHASED
  return PhasedPiece{line, plan.taps, memory + 4 * tape_vectors(plan)};
#else
  return Piece{sequence, line, plan.taps};
#endif
}

// Across channels, a tensor of floats can stand in for a tape where it has all the tokens.
INLINE bool stands_in(const Tensor& tensor, const Line& line, Range tokens, Range existing) {
  return !ALONG_TIME && tensor.type == Layout::FLOAT32 && tensor.channel_stride == 1 && line.whole() &&
         existing.begin <= tokens.begin && tokens.end <= existing.end;
}

INLINE Tape as_tape(const Tensor& tensor, const Sequence& sequence, const Line& line) {
  Tape tape((Floats*)line.in_place(tensor, sequence.row, sequence.start).data, 0);
  tape.step = tensor.stride[WIDTH];
  return tape;
}

INLINE Tape inputs_of(const Lines& lines, const Part& window, Floats* memory, Floats* spare) {
  const auto& [sequence, line, tokens] = window;
  const History& history = lines.history;
  if (!history.pre_gate && stands_in(history.input, line, tokens, sequence.x))
    return as_tape(history.input, sequence, line);
  const Tape tape(memory, tokens.begin);
  history.read(sequence, line, tokens, tape, spare);
  return tape;
}

INLINE Terms forward_terms(const Lines& lines, const Line& line) {
  const Floats* filter = lines.filters.of(line.block);
  return {-lines.plan.taps.offset, filter, 1, line.spread(filter[lines.plan.taps.count])};
}

INLINE Terms adjoint_terms(const Lines& lines, const Line& line) {
  const Taps& taps = lines.plan.taps;
  return {taps.offset - taps.span(), lines.filters.of(line.block) + taps.count - 1, -1, Floats{}};
}

// Calls `function(i, tokens)` for the pieces of each line i.
template <class Function>
INLINE void each_piece(const Plan& plan, const Line& line, Range tokens, Function function) {
  for (Int t = tokens.begin; t < tokens.end; t += plan.piece) {
    for (Int i = 0; i < line.size(); i++) function(i, Range{t, min(t + plan.piece, tokens.end)});
  }
}

// Along time, what lies two pieces on. Across channels, each line takes its share of the group's next piece
// in the order of memory.
template <class... Tensors>
INLINE Upcoming upcoming(const Plan& plan, const Part& piece, const Tensors&... tensors) {
  const auto& [sequence, line, tokens] = piece;
  Upcoming next;
  if (!plan.ahead) return next;
  Int token = sequence.start + tokens.end + plan.ahead, channel = line.channel();
  if (!ALONG_TIME) {
    const Int first = line.block / plan.group * plan.group,
              blocks = min(plan.group, plan.blocks().end - first);
    const Int asked = (line.block - first) * tokens.size();
    token += asked / blocks - plan.ahead, channel = (first + asked % blocks) * LANES;
  }
  const Tensor* const all[] = {&tensors...};
  for (const Tensor* tensor : all) {
    if (!*tensor || (ALONG_TIME ? tensor->stride[WIDTH] : tensor->channel_stride) != 1) continue;
    const Int size = tensor->type == Layout::FLOAT32 ? 4 : 2;
    const Int offset = line.offset(*tensor, sequence.row, token) + channel * tensor->channel_stride;
    next.tensors[next.count++] = {(char*)tensor->data + offset * size, LANES * size};
  }
  return next;
}

#if !BACKWARD

static void forward(const Lines& lines, const Part& part, Floats* memory) {
  const Plan& plan = lines.plan;
  const Sequence& sequence = part.sequence;
  Floats *const second = memory + tape_vectors(plan), *const spare = second + tape_vectors(plan);
  const bool has_epilogue =
      MASKED || plan.activation.kind != Activation::NONE || lines.post_gate || lines.residual;
  each_piece(plan, part.line, part.tokens.within(sequence.y), [&](Int i, Range tokens) INLINE_LAMBDA {
    const Line line = part.line[i];
    const Tape x = inputs_of(lines, {sequence, line, plan.taps.read_by(tokens)}, memory, spare);
    const Operand y{sequence, line, tokens, Tape(second, tokens.begin), spare};
    const Upcoming next = upcoming(plan, {sequence, line, tokens}, lines.history.input,
                                   lines.history.pre_gate, lines.post_gate, lines.residual, lines.output);
    const bool is_final = !has_epilogue && stands_in(lines.output, line, tokens, sequence.y);
    const Tape sums = is_final ? as_tape(lines.output, sequence, line) : y.tape;
    piece_of(plan, sequence, line, memory).convolve(forward_terms(lines, line), x, tokens, sums, next);
    if (is_final) return;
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
  const auto piece = piece_of(plan, sequence, line, memory);
  const Int room = tape_vectors(plan);
  Floats *const second = memory + room, *const third = second + room, *const spare = third + room;
  auto operand = [&, &sequence = sequence, &line = line](Range some, Floats* memory, Int first) {
    return Operand{sequence, line, some, Tape(memory, first), spare};
  };

  // The tape of gradients starts a whole number of vectors before the first that exists.
  const Range readers = plan.taps.readers_of(tokens), y = readers.within(sequence.y);
  const Int before = ceil_div(y.begin - readers.begin, TOKENS_PER_VECTOR),
            vectors = ceil_div(y.size(), TOKENS_PER_VECTOR);
  const Operand grads = operand(y, second, y.begin - before * TOKENS_PER_VECTOR);
  const Range own_y = tokens.within(sequence.y);
  const Tape x = inputs_of(lines, {sequence, line, plan.taps.read_by(readers)}, memory, spare);
  clear(second, before);
  grads.read(lines.grad_output);
  if (lines.grad_residual && own_y.size())
    operand(own_y, second, grads.tape.first).write(lines.grad_residual);
  if (lines.post_gate) grads.multiply(lines.post_gate);
  if (lines.post_gate || plan.activation.kind != Activation::NONE) {
    piece.convolve(forward_terms(lines, line), x, y, Tape(third, y.begin), Upcoming());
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
  const bool is_final = !lines.history.pre_gate && !lines.grad_final_state &&
                        stands_in(lines.grad_input, line, tokens, sequence.x);
  piece.convolve(adjoint_terms(lines, line), grads.tape, result.tokens,
                 is_final ? as_tape(lines.grad_input, sequence, line) : result.tape,
                 upcoming(plan, own, lines.grad_input, lines.grad_pre_gate, lines.grad_post_gate));
  if (is_final) return;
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
