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
#define ALONG_TIME 0
#define MASKED 0
#if !STATE_COLUMNS
#define ELEMENT float
#endif
#include "activations.h"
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
  INLINE Int room(const Sequence& sequence) const { return 2 * STATE_COLUMNS + sequence.length(); }

  void advance(const Sequence& sequence, Line line, const Int* sources, Floats* memory) const {
    const Slot slot = history.states[sequence.number];
    const Tensor& state = history.states.source;
    const Int count = DRAFTS ? sequence.length() : 1, step = INTERLEAVED ? LANES : state.stride[WIDTH];
    auto place = [&](const Tensor& tensor) { return line.in_place(tensor, sequence.row, sequence.start); };
    const TapeInPlace x = place(history.input), pre = place(history.pre_gate), post = place(post_gate),
                      added = place(residual), y = place(output);
    const bool has_pre = bool(history.pre_gate), has_post = bool(post_gate), adds = bool(residual);
    const Activation activation = plan.activation;
    const Floats* filter = filters.of(line.block);

    // The new tokens go over the dropped columns, and zeros lie before the first.
    Floats registers[STATE_COLUMNS + 1], *const kept = DRAFTS ? memory + STATE_COLUMNS : registers;
    Floats* const tokens = kept + STATE_COLUMNS - (DRAFTS ? slot.dropped : 0);
    if (DRAFTS) clear(memory, STATE_COLUMNS);
    for (Int c = 0; c < line.count * LANES; c += LANES, filter += TAPS + 1) {
      STATE* const columns = (STATE*)state.data + (line.channel() + c) * (INTERLEAVED ? STATE_COLUMNS : 1);
      Floats stored[STATE_COLUMNS] = {};
      if (slot.known.size()) {
        UNROLL for (int i = 0; i < STATE_COLUMNS; i++) stored[i] =
            load(columns + slot.row * state.batch_stride + i * step);
      }
      UNROLL for (int i = 0; i < STATE_COLUMNS * !INTERLEAVED; i++) kept[i] = stored[i];
      if (INTERLEAVED) transpose<LANES, STATE_COLUMNS>(stored, kept);
      for (Int t = 0; t < count; t++) {
        Floats value = load(x.at(t) + c), sum[] = {filter[TAPS]};
        tokens[t] = value = has_pre ? rounded_to<Element>(value * load(pre.at(t) + c)) : value;
        UNROLL for (int k = 0; k < TAPS; k++) {
          Floats tap = k == TAPS - 1 ? value : tokens[DRAFTS ? sources[t * TAPS + k] : k + 1 - TAPS];
          *sum = multiply_add(filter[k], tap, *sum);
        }
        activate(activation, sum);
        if (has_post) *sum *= load(post.at(t) + c);
        store(y.at(t) + c, adds ? plus_residual(*sum, load(added.at(t) + c)) : *sum);
      }
      if (slot.written_row < 0) continue;
      const Floats* newest = tokens + count - STATE_COLUMNS;
      if (INTERLEAVED) transpose<STATE_COLUMNS, LANES>(newest, stored);
      UNROLL for (int i = 0; i < STATE_COLUMNS; i++) store(
          columns + slot.written_row * state.batch_stride + i * step, INTERLEAVED ? stored[i] : newest[i]);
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
