// What one channel of one sequence sees: its initial state, then its own tokens, and zeros everywhere else.
//
// Batch rows, cu_seqlens and seq_idx all reduce to this. The causal kernels compute a tile for a single
// sequence, with no test on a tap, and go over the tile again for each further sequence that it holds.
// Offsets are clamped, so that wrong ones give wrong values and never a stray access.

struct Operands {
  device const Input* input;
  device const InitialState* initial_state;
  device const CuSeqlens* cu_seqlens;
  device const SeqIdx* seq_idx;
};

struct Sequence {
  Index number;  // its row in a state
  Index channel;
  Index earliest;  // the position of the initial state's first column, or `start` if there is none
  Index start;
  Index end;
  device const Input* tokens;
  Index token_stride;
  device const InitialState* columns;
  Index column_stride;
  bool has_ids;
  device const SeqIdx* ids;
  Index id_stride;
  SeqIdx id;
};

inline long row_offset(constant View& view, Index row, Index channel) {
  return row * view.row + channel * view.channel;
}

inline long element(constant View& view, Index row, Index channel, Index position) {
  return row_offset(view, row, channel) + position * view.step;
}

inline Index batch_row(constant Stream& stream, Index sequence_number) {
  return stream.cu_seqlens.present ? Index(0) : sequence_number;
}

inline Index boundary(thread const Operands& operands, constant Stream& stream, Index number) {
  const long offset = long(operands.cu_seqlens[number * stream.cu_seqlens.step]);
  return Index(metal::min(metal::max(offset, long(0)), long(stream.length)));
}

inline Sequence numbered_sequence(thread const Operands& operands, constant Stream& stream, Index number,
                                  Index channel) {
  const bool packed = stream.cu_seqlens.present != 0;
  const Index row = batch_row(stream, number);
  Sequence sequence;
  sequence.number = number;
  sequence.channel = channel;
  sequence.start = packed ? boundary(operands, stream, number) : Index(0);
  sequence.end =
      packed ? metal::max(sequence.start, boundary(operands, stream, number + 1)) : Index(stream.length);
  sequence.earliest = sequence.start - stream.initial_state.present * stream.span;
  sequence.tokens = operands.input + row_offset(stream.input, row, channel);
  sequence.token_stride = stream.input.step;
  sequence.columns = operands.initial_state + row_offset(stream.initial_state, number, channel);
  sequence.column_stride = stream.initial_state.step;
  sequence.has_ids = stream.seq_idx.present != 0;
  sequence.ids = operands.seq_idx + row_offset(stream.seq_idx, row, 0);
  sequence.id_stride = stream.seq_idx.step;
  sequence.id = sequence.has_ids ? sequence.ids[0] : SeqIdx(0);
  return sequence;
}

inline Sequence sequence_of_token(thread const Operands& operands, constant Stream& stream, Index row,
                                  Index channel, Index token) {
  Index number = row;
  if (stream.cu_seqlens.present) {  // the last sequence that starts at or before the token
    Index beyond = stream.sequences;
    while (beyond - number > 1) {
      const Index probe = number + (beyond - number) / 2;
      if (boundary(operands, stream, probe) <= token) {
        number = probe;
      } else {
        beyond = probe;
      }
    }
  }
  Sequence sequence = numbered_sequence(operands, stream, number, channel);
  if (sequence.has_ids) sequence.id = sequence.ids[token * sequence.id_stride];
  if (token >= sequence.end) {  // what follows the last packed sequence is padding, like a negative id
    sequence.earliest = sequence.start = sequence.end;
    sequence.end = Index(stream.length);
    sequence.id = SeqIdx(-1);
  }
  return sequence;
}

// The initial state carries the id of the row's first token.
inline bool shares_id(thread const Sequence& sequence, Index position) {
  return !sequence.has_ids ||
         sequence.ids[metal::max(position, Index(0)) * sequence.id_stride] == sequence.id;
}

inline bool holds_token(thread const Sequence& sequence, Index position) {
  return position >= sequence.start && position < sequence.end && shares_id(sequence, position);
}

inline float value_at(thread const Sequence& sequence, Index position) {
  if (position < sequence.earliest || position >= sequence.end || !shares_id(sequence, position)) return 0.0f;
  if (position >= sequence.start) return float(sequence.tokens[position * sequence.token_stride]);
  return float(sequence.columns[(position - sequence.earliest) * sequence.column_stride]);
}

// The positions of a tile, from some j up to `to`, that belong to one sequence. There is at least one.
struct Stretch {
  Sequence sequence;
  Index origin;  // where the tile's first position lies among the sequence's
  Index to;
};

// The tile is of the tokens in a batch row, or else of the columns in a row of the initial state.
inline Stretch next_stretch(thread const Operands& operands, constant Stream& stream, bool of_state,
                            Index row, Index channel, Tile tile, Index from) {
  Stretch stretch;
  stretch.to = tile.count;
  if (of_state) {
    stretch.sequence = numbered_sequence(operands, stream, row, channel);
    stretch.origin = stretch.sequence.earliest + tile.first;
    return stretch;
  }
  stretch.sequence = sequence_of_token(operands, stream, row, channel, position_in(tile, from));
  stretch.origin = tile.first;
  if (stretch.sequence.has_ids || !holds_token(stretch.sequence, position_in(tile, tile.count - 1))) {
    stretch.to = from + 1;
    while (stretch.to < tile.count && holds_token(stretch.sequence, position_in(tile, stretch.to))) {
      ++stretch.to;
    }
  }
  return stretch;
}

// What the value at a position gets from the gradient of the final state, if it is copied there.
template <typename T>
inline float final_state_gradient(device const T* grad_final_state, constant View& view,
                                  constant Stream& stream, thread const Sequence& sequence, Index position) {
  const Index column = position - (sequence.end - stream.span);
  if (!view.present || sequence.id < 0 || column < 0 || column >= stream.span) return 0.0f;
  return float(grad_final_state[element(view, sequence.number, sequence.channel, column)]);
}
