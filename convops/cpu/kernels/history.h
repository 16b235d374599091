// What the filter of a sequence sees: its state, and then its gated inputs. A new state is the end of that.
#pragma once
#include "gates.h"

// The rows of a sequence, and what it has in the one that it reads.
struct Slot {
  Int row, written_row;  // the second is negative if nothing is written
  Int position;          // in a ring, the column of token 0
  Int dropped;           // of the newest columns
  Range known;           // the tokens that it holds; those before are zero
};

// An initial and a final state with a row for each sequence, or a pool that is both. Any may be absent.
struct States {
  Int columns;
  Tensor source, target;
  Tensor state_indices, cache_seqlens, has_initial_state, write_indices, rewind;

  INLINE bool is_pool() const { return source && source.data == target.data; }
  INLINE Int row(Int number) const { return entry(state_indices, number, number); }

  Slot operator[](Int number) const {
    Int dropped = entry(rewind, number, 0);
    bool remembers = source && entry(has_initial_state, number, true);
    return {row(number),
            target ? entry(write_indices, number, row(number)) : -1,
            cache_seqlens ? cache_seqlens.index(0, number) % columns : 0,
            dropped,
            {remembers ? dropped - columns : 0, 0}};
  }

  // The tokens to write after `count` new ones. A ring that stays in its row keeps the older ones.
  INLINE Range changed(const Slot& slot, Int count) const {
    bool stays = cache_seqlens && slot.row == slot.written_row && slot.known.size();
    return {slot.written_row < 0 ? count : stays ? max(count - columns, 0) : count - columns, count};
  }

  void read(const Slot& slot, const Line& line, Range tokens, const Tape& tape) const {
    move<READ>(source, slot.row, slot.position + columns - slot.dropped + tokens.begin, line, tokens, tape);
  }

  // `tokens` are those that `changed` gives.
  void write(const Slot& slot, const Line& line, Range tokens, const Tape& tape) const {
    Int first = cache_seqlens ? (slot.position + columns + tokens.begin) % columns : 0;
    move<WRITE>(target, slot.written_row, first, line, tokens, tape);
  }

 private:
  static INLINE Int entry(const Tensor& indices, Int number, Int otherwise) {
    return indices ? indices.index(0, number) : otherwise;
  }

  // From column `first` on, wrapping round at the end of the row.
  template <Direction DIRECTION>
  INLINE void move(const Tensor& tensor, Int row, Int first, const Line& line, Range tokens,
                   const Tape& tape) const {
    if (first >= columns) first -= columns;
    Int turn = min(tokens.begin + columns - first, tokens.end);
    line.move<DIRECTION>(tensor, row, first - tokens.begin, {tokens.begin, turn}, tape);
    if (turn < tokens.end) line.move<DIRECTION>(tensor, row, -turn, {turn, tokens.end}, tape);
  }
};

struct History {
  Tensor input, pre_gate;
  States states;

  // Fills some tokens of a tape, and the rest of their last vector with zeros. `spare` has room for as many.
  OUT_OF_LINE void read(const Sequence& sequence, const Line& line, Range tokens, const Tape& tape,
                        Floats* spare) const {
    const Slot slot = tokens.begin < 0 && states.source ? states[sequence.number] : Slot{};
    const Range remembered = tokens.within(slot.known);
    line.clear(tape, tokens.within({tokens.begin, slot.known.begin}));
    if (remembered.size()) states.read(slot, line, remembered, tape);
    if (const Operand own{sequence, line, tokens.within(sequence.x), tape, spare}; own.tokens.size()) {
      own.read(input);
      if (pre_gate) own.multiply(pre_gate), own.round_like(input);
    }
    line.clear(tape,
               {max(tokens.begin, min(tokens.end, sequence.x.end)), tokens.end + TOKENS_PER_VECTOR - 1});
  }

  // The vectors of scratch that `write_state` needs. It takes as many lines at once as stay in the cache.
  INLINE Int room() const { return states.target ? 2 * max(CACHED_VECTORS, pitch(states.columns)) : 0; }

  OUT_OF_LINE void write_state(const Sequence& sequence, const Line& line, Floats* memory) const {
    const Slot slot = states[sequence.number];
    const Range tokens = states.changed(slot, sequence.x.end);
    const Tape tape(memory, tokens.begin, pitch(tokens.size()));
    for (Int i = 0, most = lines_at_once(tape.pitch); tokens.size() && i < line.size(); i += most) {
      read(sequence, line.some(i, most), tokens, tape, memory + room() / 2);
      states.write(slot, line.some(i, most), tokens, tape);
    }
  }

  static constexpr Int CACHED_VECTORS = 4096 / LANES;
  static INLINE Int pitch(Int tokens) { return ALONG_TIME ? tokens / LANES + 3 : max(tokens, 1); }
  static INLINE Int lines_at_once(Int pitch) { return ALONG_TIME ? 1 : max(CACHED_VECTORS / pitch, 1); }
};
