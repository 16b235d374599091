// A decoding step of the causal family: a few new tokens for each sequence, whose state is written in place.
//
// An item is one sequence and a group of channel blocks. Its history and its tokens go on one tape for each
// block, with channels across the lanes; the outputs and the new state are read off those tapes.
//
// The common step, on a short rolled state, has a variant that goes over each block once:
//   STATE_COLUMNS   of the state; 0 in the variant that serves every step
//   TAPS            of the filter
//   ELEMENT, STATE  the types of the input and the state
//   INTERLEAVED     1 if a channel's columns are side by side in the state, 0 if a column's channels are
//   DRAFTS          0 for one token and no rewind, whose tape stays in registers
//   ACTIVATION, PRE_GATE, POST_GATE, RESIDUAL   as in windows.h
#define ALONG_TIME 0
#define MASKED 0
#if !STATE_COLUMNS
#define ELEMENT float
#endif
#include "../simd/activations.h"
#include "history.h"

struct Plan {
  Threads threads;
  Activation activation;
  Extents extents;
  Int channels, columns, taps, dilation;
  Int group;  // blocks in an item
};

struct Call {
  Plan plan;
  Layout input, state, weight, bias, state_indices, cache_seqlens, pre_gate, post_gate, residual, cu_seqlens,
      has_initial_state, write_indices, rewind, parents, output;
};

struct Step {
  const Plan& plan;
  const History history;
  const Tensor post_gate, residual, parents, output;
  const Filters& filters;

  // For each token, the one that each of its taps reads.
  void list_sources(const Sequence& sequence, Int* sources) const {
    for (Int t = 0; t < sequence.length(); t++, sources += plan.taps) {
      for (Int k = plan.taps - 1, source = t; k >= 0; k--) {
        sources[k] = source;
        Int steps = plan.dilation;
        for (; parents && source >= 0 && steps > 0; steps--) source = parents.index(sequence.number, source);
        source -= steps;
      }
    }
  }

#if STATE_COLUMNS
  // Drafts go through several blocks at a time, which reads each token in the order of memory.
  static constexpr int LINES = DRAFTS ? 1024 / (LANES * sizeof(float)) : 1;

  INLINE Int room(const Sequence& sequence) const { return LINES * (2 * STATE_COLUMNS + sequence.length()); }

  void advance(const Sequence& sequence, Line line, const Int* sources, Floats* memory) const {
    const Slot slot = history.states[sequence.number];
    const Tensor& state = history.states.source;
    const Int count = DRAFTS ? sequence.length() : 1, step = INTERLEAVED ? LANES : state.stride[WIDTH];
    auto place = [&](const Tensor& tensor) { return line.in_place(tensor, sequence.row, sequence.start); };
    const TapeInPlace x = place(history.input), pre = place(history.pre_gate), post = place(post_gate),
                      added = place(residual), y = place(output);
    const Activation activation{Activation::Kind(ACTIVATION), plan.activation.slope};
    const Floats* const first_filter = filters.of(line.block);
    auto columns_of = [&, stride = state.batch_stride, data = (STATE*)state.data](Int row, Int i) {
      return data + row * stride + line[i].channel() * (INTERLEAVED ? STATE_COLUMNS : 1);
    };
    auto ahead = [](const auto* at, int lines) INLINE_LAMBDA {
      if (DRAFTS) prefetch(at + lines * LANES);
      return at;
    };

    // On a tape, the new tokens go over the dropped columns, and zeros lie before the first.
    const Int pitch = 2 * STATE_COLUMNS + count, origin = STATE_COLUMNS - (DRAFTS ? slot.dropped : 0);
    Floats registers[STATE_COLUMNS + 1], *const tapes = DRAFTS ? memory + STATE_COLUMNS : registers;
    for (Int i = 0; DRAFTS && count < slot.dropped && i < LINES; i++)
      clear(memory + i * pitch, STATE_COLUMNS);
    for (Int first = 0; first < line.count; first += LINES) {
      auto each_line = [&](auto function) INLINE_LAMBDA {
        const Int end = DRAFTS ? min(LINES, line.count - first) : 1;
        for (Int i = 0; i < end; i++) function(first + i, tapes + i * pitch);
      };
      each_line([&](Int i, Floats* tape) INLINE_LAMBDA {
        Floats stored[STATE_COLUMNS] = {};
        if (slot.known.size()) {
          UNROLL for (int j = 0; j < STATE_COLUMNS; j++) {
            stored[j] =
                load(ahead(columns_of(slot.row, i) + j * step, LINES * (INTERLEAVED ? STATE_COLUMNS : 1)));
          }
        }
        UNROLL for (int j = 0; j < STATE_COLUMNS * !INTERLEAVED; j++) tape[j] = stored[j];
        if (INTERLEAVED) transpose<LANES, STATE_COLUMNS>(stored, tape);
      });
      for (Int t = 0; t < count; t++) {
        Int taps[TAPS];
        UNROLL for (int k = 0; k < TAPS; k++) taps[k] =
            origin + (DRAFTS ? sources[t * TAPS + k] : k + 1 - TAPS);
        each_line([&](Int i, Floats* tape) INLINE_LAMBDA {
          auto of = [&](const TapeInPlace& tensor)
                        INLINE_LAMBDA { return load(ahead(tensor.at(t) + i * LANES, LINES)); };
          const Floats* filter = first_filter + i * (TAPS + 1);
          Floats value = of(x), sum[] = {filter[TAPS]};
          tape[origin + t] = value = PRE_GATE ? rounded_to<Element>(value * of(pre)) : value;
          UNROLL for (int k = 0; k < TAPS; k++)* sum =
              multiply_add(filter[k], k < TAPS - 1 ? tape[taps[k]] : value, *sum);
          activate_in_line(activation, sum, 1);
          if (POST_GATE) *sum *= of(post);
          store(y.at(t) + i * LANES, RESIDUAL ? plus_residual(*sum, of(added)) : *sum);
          ahead(y.at(t) + i * LANES, LINES);
        });
      }
      if (slot.written_row < 0) continue;
      each_line([&](Int i, Floats* tape) INLINE_LAMBDA {
        Floats stored[STATE_COLUMNS], *const newest = tape + origin + count - STATE_COLUMNS;
        if (INTERLEAVED) transpose<STATE_COLUMNS, LANES>(newest, stored);
        UNROLL for (int j = 0; j < STATE_COLUMNS; j++)
            store(columns_of(slot.written_row, i) + j * step, INTERLEAVED ? stored[j] : newest[j]);
      });
    }
  }
#else
  static constexpr int TAPES = 3;

  INLINE Int room(const Sequence& sequence) const {
    return TAPES * max(History::CACHED_VECTORS, plan.columns + sequence.length());
  }

  void advance(const Sequence& sequence, Line all, const Int* sources, Floats* memory) const {
    const Slot slot = history.states[sequence.number];
    const Int count = sequence.length(), taps = plan.taps, span = plan.dilation * (taps - 1);
    // A rolled state is read as a whole, which is what transposes well. Of a ring, only what is needed.
    const Range changed = history.states.changed(slot, count);
    const Int first = history.states.cache_seqlens ? min(-span, changed.begin) : -plan.columns;
    const Tape x(memory, first, count - first);
    Floats *const results = memory + room(sequence) / TAPES, *const spare = results + room(sequence) / TAPES;
    for (Int done = 0, most = History::lines_at_once(x.pitch); done < all.count; done += most) {
      const Line line = all.some(done, most);
      history.read(sequence, line, {first, count}, x, spare);
      for (Int i = 0; i < line.count; i++) {
        const Floats *filter = filters.of(line.block + i), *tokens = (Floats*)x[i].at(0);
        for (Int t = 0; t < count; t++) {
          Floats sum = filter[taps];
          for (Int k = 0; k < taps; k++) sum = multiply_add(filter[k], tokens[sources[t * taps + k]], sum);
          results[i * count + t] = sum;
        }
      }
      activate(plan.activation, results, line.count * count);
      const Operand y{sequence, line, sequence.y, Tape(results, 0, count), spare};
      if (post_gate) y.multiply(post_gate);
      if (residual) y.add(residual);
      y.write(output);
      if (changed.size()) history.states.write(slot, line, changed, x);
    }
  }
#endif

  Status run(const Sequences& sequences, const Blocks& all) const {
    const Int groups = ceil_div(all.end, plan.group);
    return in_parallel(plan.threads, sequences.count() * groups, [&](Int item, Scratch& scratch) {
      const Sequence sequence = sequences[item / groups];
      const Blocks blocks = all.group(item % groups, plan.group);
      const Line line{blocks.begin, 0, plan.channels, blocks.size()};
      if (sequence.number == plan.extents.sequences || history.states.row(sequence.number) < 0)
        return write_zeros(output, sequence, line, sequence.y), true;
      if (!sequence.length()) return true;
      const Int listed = ceil_div(sequence.length() * plan.taps * sizeof(Int), sizeof(Floats));
      Floats* memory = scratch.reserve(listed + room(sequence));
      if (!memory) return false;
      list_sources(sequence, (Int*)memory);
      advance(sequence, line, (Int*)memory, memory + listed);
      return true;
    });
  }
};

EXPORT Status run(const Call& call, void* input, void* state, void* weight, void* bias, void* state_indices,
                  void* cache_seqlens, void* pre_gate, void* post_gate, void* residual, void* cu_seqlens,
                  void* has_initial_state, void* write_indices, void* rewind, void* parents, void* output) {
  const Plan& plan = call.plan;
  const Blocks blocks(plan.channels, false);
  Filters filters(blocks, {{{0, 1}, {0, 1}, {0, plan.taps}}});
  if (!filters) return OUT_OF_MEMORY;
  filters.read({call.weight, weight}, {call.bias, bias});
  const States states{plan.columns,
                      {call.state, state},
                      {call.state, parents ? nullptr : state},
                      {call.state_indices, state_indices},
                      {call.cache_seqlens, cache_seqlens},
                      {call.has_initial_state, has_initial_state},
                      {call.write_indices, write_indices},
                      {call.rewind, rewind}};
  const Step step{plan,
                  {{call.input, input}, {call.pre_gate, pre_gate}, states},
                  {call.post_gate, post_gate},
                  {call.residual, residual},
                  {call.parents, parents},
                  {call.output, output},
                  filters};
  return step.run(Sequences(plan.extents, {call.cu_seqlens, cu_seqlens}, {}, 0, 1), blocks);
}
