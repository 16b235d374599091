// One-dimensional depthwise convolution with a stride of 1, and the causal family on top of it.
//
// An item is a stretch of a row for a group of channel blocks, and is cut into pieces, none of which spans
// two sequences. A piece in the interior of its sequence is filtered where it lies. Any other is first
// copied to a tape in the first-level cache, along with what surrounds it: zeros, or the initial state.
//
// Compiled with:
//   BACKWARD    0 or 1
//   ALONG_TIME  0 or 1, see line.h
//   ELEMENT     the type of the tensors that are used in place
//   MASKED      1 with seq_idx
#include "pieces.h"

struct Plan {
  Threads threads;
  Activation activation;
  Extents extents;
  Taps taps;
  Int channels;
  Int in_place;  // whether the layouts and types allow it
  Int ahead;     // tokens by which to prefetch, or 0
  Int streams;   // whether the result goes round the caches
  Int piece;     // the most tokens in a piece
  Int stretch;   // tokens in an item
  Int group;     // blocks in an item
  Int parts;     // into which the backward cuts the sums of a group

  Blocks blocks() const { return Blocks(channels, false); }
  Int groups() const { return ceil_div(blocks().end, group); }
  Range tokens() const { return {0, max(extents.x_length, extents.y_length)}; }
  Int stretches() const { return ceil_div(tokens().end, stretch); }
  Box filter() const { return {{{0, 1}, {0, 1}, {0, taps.count}}}; }
  Int tape_vectors() const { return (piece + 2 * taps.span()) / TOKENS_PER_VECTOR + 3; }
};

struct Call {
  Plan plan;
  Layout input, weight, bias, initial_state, cu_seqlens, seq_idx;
#if BACKWARD
  Layout grad_output, grad_final_state, grad_input, grad_weight, grad_bias, grad_initial_state;
#else
  Layout residual, output, final_state;
#endif
};

// What both passes do alike: going over the pieces, and reading the inputs of one.
struct Lines {
  const Plan& plan;
  const Tensor input, initial_state;
  const Sequences sequences;
  Filters filters;

  Lines(const Call& call, void* input, void* weight, void* bias, void* initial_state, void* cu_seqlens,
        void* seq_idx)
      : plan(call.plan),
        input(call.input, input),
        initial_state(call.initial_state, initial_state),
        sequences(plan.extents, {call.cu_seqlens, cu_seqlens}, {call.seq_idx, seq_idx}, plan.taps.span(),
                  plan.taps.dilation),
        filters(plan.blocks(), plan.filter()) {
    if (filters) filters.read({call.weight, weight}, {call.bias, bias});
  }

  explicit operator bool() const { return filters && sequences; }

  INLINE Piece piece(const Sequence& sequence, Line line) const {
    return {sequence, line, plan.taps, filters.of(line.block), plan.activation};
  }

  template <class Function>
  INLINE void each_line(const Blocks& blocks, Function function) const {
    for (Int block = blocks.begin; block < blocks.end; block++) {
      for (Int lane = 0; lane < (ALONG_TIME ? blocks.lanes(block) : 1); lane++)
        function(Line{block, lane, plan.channels});
    }
  }

  // Whole vectors of `tokens` whose windows, and those of their readers, lie inside the sequence.
  // Along time they are whole cache lines of an fp32 result, in which token −`skew` starts one.
  INLINE Range interior(const Sequence& sequence, Range tokens, Int skew) const {
    Int span = plan.taps.span(), last = min(sequence.x.end, sequence.y.end) - span - TOKENS_PER_VECTOR;
    constexpr Int UNIT = ALONG_TIME ? CACHE_LINE / sizeof(float) : 1;
    Int begin = ceil_div(max(span, tokens.begin) + skew, UNIT) * UNIT - skew;
    Int size = (min(tokens.end, last) - begin) / UNIT * UNIT;
    return plan.in_place && size > 0 ? Range{begin, begin + size} : Range{tokens.end, tokens.end};
  }

  // Calls `function(sequence, line, tokens, in_place)` for the pieces of a stretch, in the order of memory.
  template <class Function>
  INLINE void each_piece(Int stretch, const Blocks& blocks, const Tensor& result, Function function) const {
    const Range tokens = plan.tokens().piece(stretch % plan.stretches(), plan.stretch);
    const Range numbers = sequences.holding(stretch / plan.stretches(), tokens);
    auto along_the_stretch = [&](Int channel, auto visit) INLINE_LAMBDA {
      for (Int number = numbers.begin; number < numbers.end; number++) {
        const Sequence sequence = sequences[number];
        const Range own = (tokens - sequence.start).within({0, max(sequence.x.end, sequence.y.end)});
        const Int line_start = sequence.row * result.batch_stride + channel * result.channel_stride;
        const Range inner = interior(sequence, own, line_start + sequence.start);
        for (Int t = own.begin, end; t < own.end; t = end) {
          end = min(t + plan.piece, t < inner.begin ? inner.begin : t < inner.end ? inner.end : own.end);
          visit(sequence, Range{t, end}, inner.holds(t));
        }
      }
    };
    if constexpr (ALONG_TIME) {
      each_line(blocks, [&](Line line) {
        along_the_stretch(line.channel(), [&](const Sequence& sequence, Range tokens, bool inside) {
          function(sequence, line, tokens, inside);
        });
      });
    } else {
      along_the_stretch(0, [&](const Sequence& sequence, Range tokens, bool inside) {
        each_line(blocks,
                  [&](Line line) { function(sequence, line, tokens, inside && line.fills_vectors()); });
      });
    }
  }

  // Calls `function(sequence, line, memory)` for every line of every state, with room for some tapes.
  template <class Function>
  Status each_state(Int tapes, Function function) const {
    constexpr Int VALUES_PER_THREAD = 4096;
    Threads threads{plan.threads.parallel_for,
                    ceil_div(VALUES_PER_THREAD, plan.group * LANES * plan.taps.span())};
    return in_parallel(threads, plan.extents.sequences * plan.groups(), [&](Int item, Scratch& scratch) {
      Floats* memory = scratch.reserve(tapes * plan.tape_vectors());
      if (!memory) return false;
      const Sequence sequence = sequences[item / plan.groups()];
      each_line(plan.blocks().group(item % plan.groups(), plan.group),
                [&](Line line) { function(sequence, line, memory); });
      return true;
    });
  }

  // The inputs of some tokens, and zeros to the end of the last vector.
  OUT_OF_LINE Tape read(const Sequence& sequence, Line line, Range tokens, Floats* memory) const {
    Tape tape(memory, tokens.begin);
    const Int history = initial_state ? plan.taps.span() : 0;
    const Range remembered = tokens.within({-history, 0});
    tape.clear(tokens.within({tokens.begin, -history}));
    if (remembered.size()) line.move<READ>(initial_state, sequence.number, history, remembered, tape);
    line.move<READ>(input, sequence.row, sequence.start, tokens.within(sequence.x), tape);
    tape.clear({max(tokens.begin, min(tokens.end, sequence.x.end)), tokens.end + TOKENS_PER_VECTOR - 1});
    return tape;
  }

  INLINE TapeInPlace in_place(const Tensor& tensor, const Sequence& sequence, Line line) const {
    return line.in_place(tensor, sequence.row, sequence.start, plan.ahead, plan.streams);
  }

  // The tokens of the final state.
  INLINE Range newest(const Sequence& sequence) const { return Range{-plan.taps.span(), 0} + sequence.x.end; }
};

#if !BACKWARD

static Status forward(const Lines& lines, const Tensor residual, const Tensor output,
                      const Tensor final_state) {
  const Plan& plan = lines.plan;
  const Int room = plan.tape_vectors(), groups = plan.groups();

  auto on_tapes = [&](const Sequence& sequence, Line line, Range tokens, Floats* memory) OUT_OF_LINE {
    if (!tokens.size()) return;
    Tape x = lines.read(sequence, line, plan.taps.read_by(tokens), memory), y(memory + room, tokens.begin);
    if (residual) line.move<READ>(residual, sequence.row, sequence.start, tokens, y);
    lines.piece(sequence, line).forward(x, tokens, y, bool(residual));
    line.move<WRITE>(output, sequence.row, sequence.start, tokens, y);
  };

  const Int items = plan.extents.batch * plan.stretches() * groups;
  Status status = in_parallel(plan.threads, items, [&](Int item, Scratch& scratch) {
    Floats* memory = scratch.reserve(2 * room);
    if (!memory) return false;
    Blocks blocks = plan.blocks().group(item % groups, plan.group);
    lines.each_piece(item / groups, blocks, output,
                     [&](const Sequence& sequence, Line line, Range tokens, bool in_place) {
                       if (!in_place) return on_tapes(sequence, line, tokens.within(sequence.y), memory);
                       TapeInPlace x = lines.in_place(lines.input, sequence, line),
                                   y = lines.in_place(output, sequence, line);
                       lines.piece(sequence, line).forward(x, tokens, y, false);
                     });
    return true;
  });
  if (status != DONE || !final_state) return status;
  return lines.each_state(1, [&](const Sequence& sequence, Line line, Floats* memory) {
    Range newest = lines.newest(sequence);
    line.move<WRITE>(final_state, sequence.number, -newest.begin, newest,
                     lines.read(sequence, line, newest, memory));
  });
}

EXPORT Status run(const Call& call, void* input, void* weight, void* bias, void* initial_state,
                  void* cu_seqlens, void* seq_idx, void* residual, void* output, void* final_state) {
  Lines lines(call, input, weight, bias, initial_state, cu_seqlens, seq_idx);
  if (!lines) return OUT_OF_MEMORY;
  return forward(lines, {call.residual, residual}, {call.output, output}, {call.final_state, final_state});
}

#else

// A piece gives the gradient of x at its tokens, and adds to `totals` for the same tokens of y.
struct Backward {
  const Lines& lines;
  const Tensor grad_output, grad_final_state, grad_input;
  static constexpr int TAPES = 3;

  INLINE void in_place(const Sequence& sequence, Line line, Range tokens, Floats* memory,
                       Floats* totals) const {
    const Piece piece = lines.piece(sequence, line);
    const Range readers = piece.taps.readers_of(tokens);
    const TapeInPlace x = lines.in_place(lines.input, sequence, line);
    const Tape grads(memory, readers.begin);
    piece.before_activation(x, lines.in_place(grad_output, sequence, line), readers, grads);
    if (totals) piece.correlate(x, grads, tokens, totals);
    if (grad_input) piece.adjoint(grads, tokens, lines.in_place(grad_input, sequence, line));
  }

  OUT_OF_LINE Tape on_tapes(const Sequence& sequence, Line line, Range tokens, Floats* memory,
                            Floats* totals) const {
    const Piece piece = lines.piece(sequence, line);
    const Int room = lines.plan.tape_vectors();
    const Range readers = piece.taps.readers_of(tokens), y = readers.within(sequence.y);
    const Tape x = lines.read(sequence, line, piece.taps.read_by(readers), memory);
    const Tape grads(memory + room, readers.begin), result(memory + 2 * room, tokens.begin);
    grads.clear(readers.within({readers.begin, 0}));
    line.move<READ>(grad_output, sequence.row, sequence.start, y, grads);
    if (MASKED || piece.activation.kind != Activation::NONE) piece.before_activation(x, grads, y, grads);
    grads.clear({max(readers.begin, y.end), readers.end + TOKENS_PER_VECTOR - 1});
    if (totals) piece.correlate(x, grads, tokens.within(sequence.y), totals);
    piece.adjoint(grads, tokens, result);
    const Range newest = lines.newest(sequence), kept = newest.within(tokens);
    if (grad_final_state && kept.size()) {
      const Tape terms(memory, kept.begin);
      line.move<READ>(grad_final_state, sequence.number, -newest.begin, kept, terms);
      terms.clear({kept.end, kept.end + TOKENS_PER_VECTOR - 1});
      for (Int t = kept.begin; t < kept.end; t += TOKENS_PER_VECTOR)
        store(result.at(t), load(result.at(t)) + load(terms.at(t)));
    }
    return result;
  }

  Status of_tokens(const Tensor& grad_weight, const Tensor& grad_bias) const {
    const Plan& plan = lines.plan;
    Filters sums(plan.blocks(), plan.filter(), plan.parts);
    if (!sums) return OUT_OF_MEMORY;
    const Int groups = plan.groups(), tapes = TAPES * plan.tape_vectors(),
              lines_per_block = TOKENS_PER_VECTOR;
    Status status = in_parallel(plan.threads, plan.parts * groups, [&](Int item, Scratch& scratch) {
      const Blocks blocks = plan.blocks().group(item % groups, plan.group);
      const Int count = blocks.size() * lines_per_block * sums.pitch;
      Floats* memory = scratch.reserve(tapes + count);
      if (!memory) return false;
      clear(memory + tapes, count);
      auto totals_of = [&](Line line) {
        return memory + tapes + ((line.block - blocks.begin) * lines_per_block + line.lane) * sums.pitch;
      };
      const Range share = Range{0, plan.extents.batch * plan.stretches()}.share(item / groups, plan.parts);
      for (Int stretch = share.begin; stretch < share.end; stretch++) {
        lines.each_piece(
            stretch, blocks, grad_input, [&](const Sequence& sequence, Line line, Range tokens, bool inside) {
              Floats* totals = grad_weight || grad_bias ? totals_of(line) : nullptr;
              if (inside) return in_place(sequence, line, tokens, memory, totals);
              Tape result = on_tapes(sequence, line, tokens, memory, totals);
              if (grad_input)
                line.move<WRITE>(grad_input, sequence.row, sequence.start, tokens.within(sequence.x), result);
            });
      }
      clear(sums.of(blocks.begin, item / groups), blocks.size() * sums.pitch);
      lines.each_line(blocks, [&](Line line) {
        for (Int k = 0; k < sums.pitch; k++)
          line.collect(totals_of(line)[k], sums.of(line.block, item / groups)[k]);
      });
      return true;
    });
    if (status == DONE) sums.write_sum(plan.threads, grad_weight, grad_bias);
    return status;
  }

  Status of_states(const Tensor& grad_initial_state) const {
    const Int span = lines.plan.taps.span(), piece = lines.plan.piece;
    return lines.each_state(TAPES, [&](const Sequence& sequence, Line line, Floats* memory) {
      for (Int t = -span; t < 0; t += piece) {
        Range tokens{t, min(t + piece, 0)};
        line.move<WRITE>(grad_initial_state, sequence.number, span, tokens,
                         on_tapes(sequence, line, tokens, memory, nullptr));
      }
    });
  }
};

EXPORT Status run(const Call& call, void* input, void* weight, void* bias, void* initial_state,
                  void* cu_seqlens, void* seq_idx, void* grad_output, void* grad_final_state,
                  void* grad_input, void* grad_weight, void* grad_bias, void* grad_initial_state) {
  Lines lines(call, input, weight, bias, initial_state, cu_seqlens, seq_idx);
  if (!lines) return OUT_OF_MEMORY;
  Backward backward{lines,
                    {call.grad_output, grad_output},
                    {call.grad_final_state, grad_final_state},
                    {call.grad_input, grad_input}};
  Status status = backward.of_tokens({call.grad_weight, grad_weight}, {call.grad_bias, grad_bias});
  return status == DONE && grad_initial_state
             ? backward.of_states({call.grad_initial_state, grad_initial_state})
             : status;
}

#endif
