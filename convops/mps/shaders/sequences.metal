// What one channel of one sequence sees: its initial state, then its own tokens, and zeros everywhere else.
//
// Batch rows, cu_seqlens and seq_idx all reduce to this. The forward and backward kernels compute a tile for
// a single sequence, with no test on a tap, and go over the tile again for each further sequence in it.

struct Operands {
  device const Input* input;
  device const InitialState* initial_state;
  device const CuSeqlens* cu_seqlens;
  device const SeqIdx* seq_idx;
  device const PreGate* pre_gate;
};

struct Sequence {
  Index number;  // its row in a state
  Index channel;
  Index earliest;  // the position of the initial state's first column, or `start` if there is none
  Index start;
  Index end;
  Tokens tokens;
  Track<InitialState> columns;
  Track<SeqIdx> ids;
  SeqIdx id;  // negative for padding
};

inline Index batch_row(constant Stream& stream, Index sequence_number) {
  return stream.packing.present ? Index(0) : sequence_number;
}

inline Sequence numbered_sequence(thread const Operands& operands, constant Stream& stream, Index number,
                                  Index channel) {
  const Range range = range_of(operands.cu_seqlens, stream.packing, stream.packing.present != 0, number);
  const Index row = batch_row(stream, number);
  Sequence sequence;
  sequence.number = number;
  sequence.channel = channel;
  sequence.start = range.start;
  sequence.end = range.end;
  sequence.earliest = sequence.start - stream.initial_state.present * stream.span;
  sequence.tokens.input = track_of(operands.input, stream.input, row, channel);
  sequence.tokens.pre_gate = track_of(operands.pre_gate, stream.pre_gate, row, channel);
  sequence.columns = track_of(operands.initial_state, stream.initial_state, number, channel);
  sequence.ids = track_of(operands.seq_idx, stream.seq_idx, row, 0);
  sequence.id = sequence.ids.present ? sequence.ids.first[0] : SeqIdx(0);
  return sequence;
}

inline Sequence sequence_of_token(thread const Operands& operands, constant Stream& stream, Index row,
                                  Index channel, Index token) {
  Index number = row;
  if (stream.packing.present) number = bisect(operands.cu_seqlens, stream.packing, true, token).number;
  Sequence sequence = numbered_sequence(operands, stream, number, channel);
  if (sequence.ids.present) sequence.id = sequence.ids.first[token * sequence.ids.step];
  if (token >= sequence.end) {  // what follows the last packed sequence is padding, like a negative id
    sequence.earliest = sequence.start = sequence.end;
    sequence.end = Index(stream.packing.length);
    sequence.id = SeqIdx(-1);
  }
  return sequence;
}

// The initial state carries the id of the row's first token.
inline bool shares_id(thread const Sequence& sequence, Index position) {
  return !sequence.ids.present ||
         sequence.ids.first[metal::max(position, Index(0)) * sequence.ids.step] == sequence.id;
}

inline bool holds_token(thread const Sequence& sequence, Index position) {
  return position >= sequence.start && position < sequence.end && shares_id(sequence, position);
}

inline float value_at(thread const Sequence& sequence, Index position) {
  if (position < sequence.earliest || position >= sequence.end || !shares_id(sequence, position)) return 0.0f;
  if (position >= sequence.start) return token_at(sequence.tokens, position);
  return read_at(sequence.columns, position - sequence.earliest);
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
  if (stretch.sequence.ids.present || !holds_token(stretch.sequence, position_in(tile, tile.count - 1))) {
    stretch.to = from + 1;
    while (stretch.to < tile.count && holds_token(stretch.sequence, position_in(tile, stretch.to))) {
      ++stretch.to;
    }
  }
  return stretch;
}
