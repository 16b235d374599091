// One-dimensional depthwise convolution with a stride of 1, and the causal family on top of it.
//
// A piece of a line, with the tokens that its windows reach, is copied to a tape in the first-level cache.
// Whatever precedes a sequence, zeros or its initial state, goes on the tape too, so the loops that
// filter it know no boundaries. They hold RUN vectors of results in registers and go through the taps.
//
// Compiled with:
//   BACKWARD    0 or 1
//   ALONG_TIME  0 or 1, see line.h
//   MASKED      1 with seq_idx
#include "activations.h"
#include "line.h"

constexpr int RUN = 8, RUN_TOKENS = RUN * TOKENS_PER_VECTOR;

// y[t] = Σ w[k] · x[t + k × dilation − offset], with 0 ≤ offset ≤ span.
struct Plan {
  Threads threads;
  Activation activation;
  Int batch, channels, x_length, y_length, taps, dilation, offset;
  Int sequences;  // the batch, or those of cu_seqlens
  Int piece;      // tokens on a tape, apart from those that it shares with its neighbours
  Int stretch;    // tokens in an item
  Int group;      // blocks in an item
  Int parts;      // into which the backward cuts the sums of a group

  Int span() const { return dilation * (taps - 1); }
  Blocks blocks() const { return Blocks(channels, false); }
  Int groups() const { return ceil_div(blocks().end, group); }
  Range tokens() const { return {0, max(x_length, y_length)}; }
  Int stretches() const { return ceil_div(tokens().end, stretch); }
  Box filter() const { return {{{0, 1}, {0, 1}, {0, taps}}}; }
  // The last run of a piece reads past it.
  Int tape_vectors() const { return ceil_div(piece + 2 * span(), TOKENS_PER_VECTOR) + 2 * RUN + 1; }
};

// The same order serves both passes; a pass leaves out the tensors that it lacks.
struct Call {
  Plan plan;
  Layout input, weight, bias, initial_state, cu_seqlens, seq_idx;
#if BACKWARD
  Layout grad_output, grad_final_state, grad_input, grad_weight, grad_bias, grad_initial_state;
#else
  Layout residual, output, final_state;
#endif
};

// Tokens count from the start of their sequence; those of its initial state are negative.
struct Sequence {
  Int number, row, start;
  Range x, y;
  const int* labels;
};

class Lines {
 public:
  const Plan& plan;
  const Tensor input, initial_state;
  Filters filters;

  Lines(const Call& call, void* input, void* weight, void* bias, void* initial_state, void* cu_seqlens, void* seq_idx)
      : plan(call.plan), input(call.input, input), initial_state(call.initial_state, initial_state),
        filters(plan.blocks(), plan.filter()), cu_seqlens_(call.cu_seqlens, cu_seqlens) {
    if (filters) filters.read({call.weight, weight}, {call.bias, bias});
    if (MASKED) label({call.seq_idx, seq_idx});
  }

  explicit operator bool() const { return filters && (!MASKED || labels_); }

  Sequence sequence(Int number) const {
    if (!cu_seqlens_) return {number, number, 0, {0, plan.x_length}, {0, plan.y_length}, labels_of(number)};
    Int start = cu_seqlens_.index(0, number), length = cu_seqlens_.index(0, number + 1) - start;
    return {number, 0, start, {0, length}, {0, length}, nullptr};
  }

  template <class Function>
  INLINE void each_line(const Blocks& blocks, Function function) const {
    for (Int i = 0; i < blocks.size(); i++) {
      Blocks block = blocks.group(i, 1);
      for (Int lane = 0; lane < (ALONG_TIME ? block.lanes(block.begin) : 1); lane++) function(Line{block, lane});
    }
  }

  // Calls `function(sequence, tokens)` for the pieces of a stretch, none of which spans two sequences.
  template <class Function>
  INLINE void each_piece(Int stretch, Function function) const {
    Range tokens = plan.tokens().piece(stretch % plan.stretches(), plan.stretch);
    Range numbers = cu_seqlens_ ? Range{sequence_of(tokens.begin), sequence_of(tokens.end - 1) + 1}
                                : Range{0, 1} + stretch / plan.stretches();
    for (Int number = numbers.begin; number < numbers.end; number++) {
      Sequence one = sequence(number);
      Range own = (tokens - one.start).within({0, max(one.x.end, one.y.end)});
      for (Int t = own.begin; t < own.end; t += plan.piece) function(one, Range{t, min(t + plan.piece, own.end)});
    }
  }

  // Calls `function(sequence, line, memory)` for every line of every state.
  template <class Function>
  Status each_state(Int tapes, Function function) const {
    Threads threads{plan.threads.parallel_for, ceil_div(STATES_PER_THREAD, plan.group * LANES * plan.span())};
    return in_parallel(threads, plan.sequences * plan.groups(), [&](Int item, Scratch& scratch) {
      Floats* memory = scratch.reserve(tapes * plan.tape_vectors());
      if (!memory) return false;
      Sequence one = sequence(item / plan.groups());
      each_line(plan.blocks().group(item % plan.groups(), plan.group), [&](const Line& line) { function(one, line, memory); });
      return true;
    });
  }

  // The inputs of some tokens, and zeros for a run after them.
  Tape read(const Sequence& sequence, const Line& line, Range tokens, Floats* memory) const {
    Tape tape{(float*)memory, tokens.begin};
    Range before = tokens.within({tokens.begin, 0});
    if (initial_state && before.size()) line.move<READ>(initial_state, sequence.number, plan.span(), before, tape);
    else tape.clear(before);
    line.move<READ>(input, sequence.row, sequence.start, tokens.within(sequence.x), tape);
    tape.clear({max(tokens.begin, min(tokens.end, sequence.x.end)), tokens.end + RUN_TOKENS});
    return tape;
  }

  // Under seq_idx, the lanes in which the output at token y takes the input at token x.
  static INLINE Floats if_linked(const Sequence& sequence, Int x, Int y, Floats values, Floats otherwise) {
    if (!MASKED) return values;
    Ints own = per_lane(sequence.labels, y);
    return own == per_lane(sequence.labels, x) && own >= 0 ? values : otherwise;
  }

  // A run of y from x or, if TRANSPOSED, of x from y.
  template <bool TRANSPOSED>
  INLINE void filter_run(const Sequence& sequence, const Line& line, const Tape& tape, Int token, Floats* results) const {
    const Floats* filter = filters.of(line.block.begin);
    const Int taps = plan.taps, step = TRANSPOSED ? -plan.dilation : plan.dilation;
    Floats sums[RUN], bias = TRANSPOSED ? Floats{} : line.spread(filter[taps]);
    UNROLL for (Floats& sum : sums) sum = bias;
    Int shift = TRANSPOSED ? plan.offset : -plan.offset;
    for (Int k = 0; k < taps; k++, shift += step) {
      Floats weight = line.spread(filter[k]);
      const float* source = tape.at(token + shift);
      UNROLL for (int r = 0; r < RUN; r++) {
        Int own = token + r * TOKENS_PER_VECTOR;
        sums[r] = if_linked(sequence, own + shift, own, sums[r] + weight * load(source + r * LANES), sums[r]);
      }
    }
    UNROLL for (int r = 0; r < RUN; r++) results[r] = sums[r];
  }

  // Fills a tape with those runs.
  template <bool TRANSPOSED>
  OUT_OF_LINE Tape filter(const Sequence& sequence, const Line& line, const Tape& tape, Range tokens, Floats* memory) const {
    Tape results{(float*)memory, tokens.begin};
    for (Int t = tokens.begin; t < tokens.end; t += RUN_TOKENS, memory += RUN) {
      filter_run<TRANSPOSED>(sequence, line, tape, t, memory);
    }
    return results;
  }

  // Zeroes the tokens whose id is negative.
  static void drop_padding(const Sequence& sequence, const Tape& tape, Range tokens) {
    for (Int t = tokens.begin; MASKED && t < tokens.end; t += TOKENS_PER_VECTOR) {
      store(tape.at(t), if_linked(sequence, t, t, load(tape.at(t)), Floats{}));
    }
  }

 private:
  static constexpr Int STATES_PER_THREAD = 4096;

  // The last sequence that starts at or before a token of the packed row.
  Int sequence_of(Int token) const {
    Range numbers{0, plan.sequences};
    while (numbers.size() > 1) {
      Int middle = (numbers.begin + numbers.end) / 2;
      (cu_seqlens_.index(0, middle) <= token ? numbers.begin : numbers.end) = middle;
    }
    return numbers.begin;
  }

  Int label_pitch() const { return plan.x_length + 2 * plan.span() + 2 * RUN_TOKENS; }
  int* labels_of(Int row) const { return MASKED ? labels_ + row * label_pitch() + plan.span() : nullptr; }

  // Ids may need 64 bits, so each token takes a 32-bit label from the nearest of its taps that has its id.
  // A token and its tap then have the same label exactly when they have the same id. Padding has −1.
  void label(const Tensor& ids) {
    labels_ = (int*)label_memory_.reserve(ceil_div(plan.batch * label_pitch(), LANES));
    for (Int row = 0; labels_ && row < plan.batch; row++) {
      int* labels = labels_of(row);
      for (Int t = -plan.span(); t < label_pitch() - plan.span(); t++) {
        Int id = t < plan.x_length ? ids.index(row, max(t, 0)) : -1;
        labels[t] = id < 0 ? -1 : max(t, 0) & 0x7fffffff;
        for (Int tap = t - plan.dilation; id >= 0 && t > 0 && tap >= t - plan.span(); tap -= plan.dilation) {
          if (ids.index(row, max(tap, 0)) != id) continue;
          labels[t] = labels[tap];
          break;
        }
      }
    }
  }

  const Tensor cu_seqlens_;
  Scratch label_memory_;
  int* labels_ = nullptr;
};

INLINE Int vectors_in(Range tokens) { return ceil_div(tokens.size(), TOKENS_PER_VECTOR); }

// Adds some tokens of a tensor to a tape, by way of `memory`.
static void add(const Line& line, const Tensor& tensor, Int row, Int origin, Range tokens, const Tape& tape, Floats* memory) {
  Tape terms{(float*)memory, tokens.begin};
  line.move<READ>(tensor, row, origin, tokens, terms);
  terms.clear({tokens.end, tokens.end + 1});
  for (Int t = tokens.begin; t < tokens.end; t += TOKENS_PER_VECTOR) store(tape.at(t), load(tape.at(t)) + load(terms.at(t)));
}

#if !BACKWARD

static Status forward(const Lines& lines, Tensor residual, Tensor output, Tensor final_state) {
  const Plan& plan = lines.plan;
  const Int span = plan.span(), room = plan.tape_vectors(), groups = plan.groups();
  auto piece = [&](const Sequence& sequence, const Line& line, Range tokens, Floats* memory) {
    Range y = tokens.within(sequence.y);
    if (!y.size()) return;
    Tape x = lines.read(sequence, line, Range{y.begin, y.end + span} - plan.offset, memory);
    Tape z = lines.filter<false>(sequence, line, x, y, memory + room);
    if (residual) add(line, residual, sequence.row, sequence.start, y, z, memory);
    activate(plan.activation, (Floats*)z.data, vectors_in(y));
    lines.drop_padding(sequence, z, y);
    line.move<WRITE>(output, sequence.row, sequence.start, y, z);
  };
  Status status = in_parallel(plan.threads, plan.batch * plan.stretches() * groups, [&](Int item, Scratch& scratch) {
    Floats* memory = scratch.reserve(2 * room);
    if (!memory) return false;
    lines.each_line(plan.blocks().group(item % groups, plan.group), [&](const Line& line) {
      lines.each_piece(item / groups, [&](const Sequence& sequence, Range tokens) { piece(sequence, line, tokens, memory); });
    });
    return true;
  });
  if (status != DONE || !final_state) return status;
  return lines.each_state(1, [&](const Sequence& sequence, const Line& line, Floats* memory) {
    Range newest = Range{-span, 0} + sequence.x.end;
    line.move<WRITE>(final_state, sequence.number, -newest.begin, newest, lines.read(sequence, line, newest, memory));
  });
}

EXPORT Status run(const Call& call, void* input, void* weight, void* bias, void* initial_state, void* cu_seqlens,
                  void* seq_idx, void* residual, void* output, void* final_state) {
  Lines lines(call, input, weight, bias, initial_state, cu_seqlens, seq_idx);
  if (!lines) return OUT_OF_MEMORY;
  return forward(lines, {call.residual, residual}, {call.output, output}, {call.final_state, final_state});
}

#else

// Adds the share of some tokens of y in the gradients of weight and bias to `totals`.
OUT_OF_LINE static void correlate(const Plan& plan, const Sequence& sequence, const Tape& x, const Tape& y, Range tokens,
                                  Floats* totals) {
  const Int taps = plan.taps, dilation = plan.dilation;
  auto one_run = [&](Int token, bool whole) INLINE_LAMBDA {
    auto sum_over_run = [&](auto add_term) INLINE_LAMBDA {
      Floats sums[2] = {};
      UNROLL for (int r = 0; r < RUN; r++) {
        Int own = token + r * TOKENS_PER_VECTOR;
        Floats &sum = sums[r % 2], more = add_term(sum, r, own);
        sum = whole ? more : is_before(own, tokens.end) ? more : sum;
      }
      return sums[0] + sums[1];
    };
    Floats grads[RUN];
    UNROLL for (int r = 0; r < RUN; r++) grads[r] = load(y.at(token) + r * LANES);
    totals[taps] += sum_over_run([&](Floats sum, int r, Int) INLINE_LAMBDA { return sum + grads[r]; });
    for (Int k = 0, shift = -plan.offset; k < taps; k++, shift += dilation) {
      const float* source = x.at(token + shift);
      totals[k] += sum_over_run([&](Floats sum, int r, Int own) INLINE_LAMBDA {
        return Lines::if_linked(sequence, own + shift, own, sum + grads[r] * load(source + r * LANES), sum);
      });
    }
  };
  Int token = tokens.begin;
  for (; token + RUN_TOKENS <= tokens.end; token += RUN_TOKENS) one_run(token, true);
  if (token < tokens.end) one_run(token, false);
}

static Status backward(const Lines& lines, Tensor grad_output, Tensor grad_final_state, Tensor grad_input,
                       Tensor grad_weight, Tensor grad_bias, Tensor grad_initial_state) {
  const Plan& plan = lines.plan;
  const Int span = plan.span(), room = plan.tape_vectors(), groups = plan.groups();
  const bool activated = plan.activation.kind != Activation::NONE;

  // Returns the gradient of x at some tokens, and adds to `totals` for the same tokens of y.
  auto piece = [&](const Sequence& sequence, const Line& line, Range tokens, Floats* memory, Floats* totals) {
    Range readers = Range{tokens.begin - span, tokens.end} + plan.offset, y = readers.within(sequence.y);
    Range own = tokens.within(sequence.y), needed = activated ? y : own;
    Tape x{}, grads{(float*)(memory + room), readers.begin};
    if (needed.size()) x = lines.read(sequence, line, Range{needed.begin, needed.end + span} - plan.offset, memory);
    grads.clear(readers.within({readers.begin, 0}));
    line.move<READ>(grad_output, sequence.row, sequence.start, y, grads);
    if (activated) {
      Tape z = lines.filter<false>(sequence, line, x, y, memory + 2 * room);
      activate_backward(plan.activation, (Floats*)z.data, grads.at(y.begin), vectors_in(y));
    }
    lines.drop_padding(sequence, grads, y);
    grads.clear({max(readers.begin, y.end), readers.end + RUN_TOKENS});
    if (grad_weight || grad_bias) correlate(plan, sequence, x, grads, own, totals);
    Tape result = lines.filter<true>(sequence, line, grads, tokens, memory + 2 * room);
    Range newest = Range{-span, 0} + sequence.x.end, shared = newest.within(tokens);
    if (grad_final_state && shared.size()) add(line, grad_final_state, sequence.number, -newest.begin, shared, result, memory);
    return result;
  };

  Filters sums(plan.blocks(), plan.filter(), plan.parts);
  if (!sums) return OUT_OF_MEMORY;
  Status status = in_parallel(plan.threads, plan.parts * groups, [&](Int item, Scratch& scratch) {
    Floats* memory = scratch.reserve(3 * room + sums.pitch);
    if (!memory) return false;
    Floats* totals = memory + 3 * room;
    Blocks blocks = plan.blocks().group(item % groups, plan.group);
    clear(sums.of(blocks.begin, item / groups), blocks.size() * sums.pitch);
    Range share = Range{0, plan.batch * plan.stretches()}.share(item / groups, plan.parts);
    for (Int stretch = share.begin; stretch < share.end; stretch++) {
      lines.each_line(blocks, [&](const Line& line) {
        clear(totals, sums.pitch);
        lines.each_piece(stretch, [&](const Sequence& sequence, Range tokens) {
          Tape result = piece(sequence, line, tokens, memory, totals);
          if (grad_input) line.move<WRITE>(grad_input, sequence.row, sequence.start, tokens.within(sequence.x), result);
        });
        Floats* part = sums.of(line.block.begin, item / groups);
        for (Int k = 0; k < sums.pitch; k++) line.collect(totals[k], part[k]);
      });
    }
    return true;
  });
  if (status != DONE) return status;
  sums.write_sum(plan.threads, grad_weight, grad_bias);
  if (!grad_initial_state) return DONE;
  return lines.each_state(3, [&](const Sequence& sequence, const Line& line, Floats* memory) {
    for (Int t = -span; t < 0; t += plan.piece) {
      Range tokens{t, min(t + plan.piece, 0)};
      line.move<WRITE>(grad_initial_state, sequence.number, span, tokens, piece(sequence, line, tokens, memory, nullptr));
    }
  });
}

EXPORT Status run(const Call& call, void* input, void* weight, void* bias, void* initial_state, void* cu_seqlens,
                  void* seq_idx, void* grad_output, void* grad_final_state, void* grad_input, void* grad_weight,
                  void* grad_bias, void* grad_initial_state) {
  Lines lines(call, input, weight, bias, initial_state, cu_seqlens, seq_idx);
  if (!lines) return OUT_OF_MEMORY;
  return backward(lines, {call.grad_output, grad_output}, {call.grad_final_state, grad_final_state},
                  {call.grad_input, grad_input}, {call.grad_weight, grad_weight}, {call.grad_bias, grad_bias},
                  {call.grad_initial_state, grad_initial_state});
}

#endif
