// The common decoding step, on a short rolled state, which goes over each block once. See update.h.
//
// Compiled with:
//   TAPS, STATE_COLUMNS   of the filter and of the state
//   ELEMENT, STATE  the types of the input and of the state
//   INTERLEAVED     1 if a channel's columns are side by side in the state, 0 if a column's channels are
//   DRAFTS          0 for one token and no rewind, whose panel stays in registers
//   ACTIVATION, PRE_GATE, POST_GATE, RESIDUAL   as in window.h
#include "update.h"

// Drafts go through several blocks at a time, which reads each token in the order of memory.
constexpr int PANEL_BLOCKS = DRAFTS ? 1024 / sizeof(Floats) : 1;

// In a block's panel come zeros, and then the state. The new tokens go over its dropped columns.
static Int scratch_vectors(const Plan&, Int tokens) { return PANEL_BLOCKS * (2 * STATE_COLUMNS + tokens); }

// Drafts ask for the same place in the next panel's blocks.
template <class Type>
INLINE Type* fetching_ahead(Type* at, int vectors_per_block = 1) {
  if (DRAFTS) prefetch(at + PANEL_BLOCKS * vectors_per_block * LANES);
  return at;
}

// A row of the state, from a sequence's first block on.
class StateRow {
 public:
  INLINE StateRow(const Tensor& state, Int row, const Blocks& blocks)
      : first_((STATE*)state.data + row * state.batch_stride + blocks.channels.begin * VECTORS),
        step_(INTERLEAVED ? LANES : state.stride[WIDTH]) {}

  INLINE void read(Int block, bool is_known, Floats* columns) const {
    Floats stored[STATE_COLUMNS] = {};
    if (is_known) {
      UNROLL for (int j = 0; j < STATE_COLUMNS; j++) stored[j] = load(fetching_ahead(at(block, j), VECTORS));
    }
    if constexpr (INTERLEAVED) return transpose<LANES, STATE_COLUMNS>(stored, columns);
    UNROLL for (int j = 0; j < STATE_COLUMNS; j++) columns[j] = stored[j];
  }

  INLINE void write(Int block, const Floats* columns) const {
    Floats stored[STATE_COLUMNS];
    if constexpr (INTERLEAVED) transpose<STATE_COLUMNS, LANES>(columns, stored);
    UNROLL for (int j = 0; j < STATE_COLUMNS; j++) store(at(block, j), INTERLEAVED ? stored[j] : columns[j]);
  }

 private:
  static constexpr int VECTORS = INTERLEAVED ? STATE_COLUMNS : 1;  // from one block to the next

  INLINE STATE* at(Int block, int j) const { return first_ + block * VECTORS * LANES + j * step_; }

  STATE* first_;
  Int step_;
};

// All that happens to one token of one block.
class Step {
 public:
  INLINE Step(const Update& call, const Sequence& sequence, const Blocks& blocks)
      : x_(sequence.in_place<ELEMENT>(call.history.input, blocks)),
        pre_gate_(sequence.in_place<ELEMENT>(call.history.pre_gate, blocks)),
        post_gate_(sequence.in_place<ELEMENT>(call.post_gate, blocks)),
        residual_(sequence.in_place<ELEMENT>(call.residual, blocks)),
        y_(sequence.in_place<ELEMENT>(call.output, blocks)),
        activation_{Activation::Kind(ACTIVATION), call.plan.activation.slope},
        filters_(blocks.filter(call.filters, 0)) {}

  // `inputs` is where token 0 lies in the block's panel.
  INLINE void take(Int block, Int t, const Int (&sources)[TAPS], Floats* inputs) const {
    auto at = [&](const auto& tensor) INLINE_LAMBDA { return fetching_ahead(tensor.at(t) + block * LANES); };
    const Floats* filter = filters_ + block * (TAPS + 1);
    Floats value = load(at(x_)), sum = filter[TAPS];
    if (PRE_GATE) value = rounded_to<ELEMENT>(value * load(at(pre_gate_)));
    inputs[t] = value;
    UNROLL for (int k = 0; k < TAPS; k++) {
      sum = multiply_add(filter[k], k < TAPS - 1 ? inputs[sources[k]] : value, sum);
    }
    activate_in_line(activation_, &sum, 1);
    if (POST_GATE) sum *= load(at(post_gate_));
    if (RESIDUAL) sum = plus_residual(sum, load(at(residual_)));
    store(at(y_), sum);
  }

 private:
  const InPlace<ELEMENT> x_, pre_gate_, post_gate_, residual_, y_;
  const Activation activation_;
  const Floats* const filters_;
};

static void advance(const Update& call, const Sequence& sequence, Blocks blocks, const Int* sources,
                    Floats* scratch) {
  const States& states = call.history.states;
  const Slot slot = states[sequence.number];
  const StateRow old_state(states.source, slot.row, blocks);
  const StateRow new_state(states.source, slot.written_row, blocks);
  const Step step(call, sequence, blocks);
  const Int count = DRAFTS ? sequence.length() : 1, pitch = 2 * STATE_COLUMNS + count, all = blocks.count();
  const Int origin = STATE_COLUMNS - (DRAFTS ? slot.dropped : 0);
  Floats registers[STATE_COLUMNS + 1], *const panel = DRAFTS ? scratch + STATE_COLUMNS : registers;
  for (Int i = 0; DRAFTS && count < slot.dropped && i < PANEL_BLOCKS; i++) {
    clear(scratch + i * pitch, STATE_COLUMNS);
  }

  for (Int first = 0; first < all; first += PANEL_BLOCKS) {
    const Int some = DRAFTS ? min(PANEL_BLOCKS, all - first) : 1;
    for (Int i = 0; i < some; i++) old_state.read(first + i, slot.known.size(), panel + i * pitch);
    for (Int t = 0; t < count; t++) {
      Int own[TAPS];
      UNROLL for (int k = 0; k < TAPS; k++) own[k] = DRAFTS ? sources[t * TAPS + k] : k + 1 - TAPS;
      for (Int i = 0; i < some; i++) step.take(first + i, t, own, panel + i * pitch + origin);
    }
    if (slot.written_row < 0) continue;
    for (Int i = 0; i < some; i++) {
      new_state.write(first + i, panel + i * pitch + origin + count - STATE_COLUMNS);
    }
  }
}
