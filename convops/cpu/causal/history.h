// What the filter of a sequence sees: its state, and then its gated inputs. A new state is the end of that.
#pragma once
#include "chunk.h"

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
    const Int dropped = entry(rewind, number, 0);
    const bool remembers = source && entry(has_initial_state, number, true);
    return {row(number),
            target ? entry(write_indices, number, row(number)) : -1,
            cache_seqlens ? cache_seqlens.index(0, number) % columns : 0,
            dropped,
            {remembers ? dropped - columns : 0, 0}};
  }

  // The tokens to write after `count` new ones. A ring that stays in its row keeps the older ones.
  INLINE Range changed(const Slot& slot, Int count) const {
    const bool stays = cache_seqlens && slot.row == slot.written_row && slot.known.size();
    return {slot.written_row < 0 ? count : stays ? max(count - columns, 0) : count - columns, count};
  }

  void read(const Slot& slot, Range tokens, const Panel& panel) const {
    copy<READ>(source, slot.row, slot.position + columns - slot.dropped + tokens.begin, tokens, panel);
  }

  // `tokens` are those that `changed` gives.
  void write(const Slot& slot, Range tokens, const Panel& panel) const {
    const Int first = cache_seqlens ? (slot.position + columns + tokens.begin) % columns : 0;
    copy<WRITE>(target, slot.written_row, first, tokens, panel);
  }

 private:
  static INLINE Int entry(const Tensor& indices, Int number, Int otherwise) {
    return indices ? indices.index(0, number) : otherwise;
  }

  // From column `first` on, wrapping round at the end of the row.
  template <Direction DIRECTION>
  INLINE void copy(const Tensor& tensor, Int row, Int first, Range tokens, const Panel& panel) const {
    if (first >= columns) first -= columns;
    const Int turn = min(tokens.begin + columns - first, tokens.end);
    panel.copy<DIRECTION>(tensor, row, first - tokens.begin, {tokens.begin, turn});
    if (turn < tokens.end) panel.copy<DIRECTION>(tensor, row, -turn, {turn, tokens.end});
  }
};

// A panel of states takes as many blocks at once as stay in the first-level cache.
constexpr Int CACHED_VECTORS = 4096 / LANES;
INLINE Int cached_blocks(Int pitch) { return PLANAR ? 1 : max(CACHED_VECTORS / pitch, 1); }

struct History {
  Tensor input, pre_gate;
  States states;

  // Fills a chunk, and the rest of its last vector with zeros.
  OUT_OF_LINE void read(const Chunk& chunk) const {
    const auto& [sequence, panel, tokens, spare] = chunk;
    const Slot slot = tokens.begin < 0 && states.source ? states[sequence.number] : Slot{};
    const Range remembered = tokens.within(slot.known);
    panel.clear(tokens.within({tokens.begin, slot.known.begin}));
    if (remembered.size()) states.read(slot, remembered, panel);
    if (const Chunk own = chunk.only(sequence.x); own.tokens.size()) {
      own.read(input);
      if (pre_gate) own.multiply(pre_gate), own.round_like(input);
    }
    panel.clear({max(tokens.begin, min(tokens.end, sequence.x.end)), tokens.end + TOKENS_PER_VECTOR - 1});
  }

  // What `write_state` needs: a panel, and as much to spare.
  INLINE Int scratch_vectors() const {
    return states.target ? 2 * max(CACHED_VECTORS, pitch(states.columns)) : 0;
  }

  OUT_OF_LINE void write_state(const Sequence& sequence, const Blocks& blocks, Floats* scratch) const {
    const Slot slot = states[sequence.number];
    const Range tokens = states.changed(slot, sequence.x.end);
    const Int most = cached_blocks(pitch(tokens.size()));
    for (Int first = 0; tokens.size() && first < blocks.count(); first += most) {
      const Panel panel{blocks.some(first, most), scratch, tokens.begin, pitch(tokens.size())};
      read({sequence, panel, tokens, scratch + scratch_vectors() / 2});
      states.write(slot, tokens, panel);
    }
  }

 private:
  static INLINE Int pitch(Int tokens) { return PLANAR ? tokens / LANES + 3 : max(tokens, 1); }
};
