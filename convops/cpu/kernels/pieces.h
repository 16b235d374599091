// The arithmetic of any filter on the tapes of one line. It holds a run of vectors in registers and goes
// through the taps, and knows no boundaries: whatever lies beyond a sequence is on the tapes.
#pragma once
#include "parts.h"

// Eight sums keep two multiply-add units with a latency of four cycles busy.
constexpr int RUN = 8, RUN_TOKENS = RUN * TOKENS_PER_VECTOR;

// Where the line's next piece lies in some tensors. Asking for all of it at once would stall the processor,
// so each run of this piece asks for its own counterpart.
struct Upcoming {
  static constexpr int MOST = 5;
  struct {
    const char* first;
    Int step;  // bytes from vector to vector
  } tensors[MOST];
  int count = 0;

  // For `vectors` from the one that starts `tokens` into the piece.
  INLINE void ask(Int tokens, int vectors) const {
    for (int i = 0; i < count; i++) {
      const char* at = tensors[i].first + tokens / TOKENS_PER_VECTOR * tensors[i].step;
      for (const char* end = at + vectors * tensors[i].step; at < end; at += CACHE_LINE) {
        if (ALONG_TIME) __builtin_prefetch(at);  // short enough for the first-level cache
        else prefetch(at);
      }
    }
  }
};

// The taps in the order in which a sum takes them: the first `shift` tokens from its own, and on from there.
struct Terms {
  Int shift;
  const Floats* weights;
  Int direction;  // from a weight to the next
  Floats start;
};

struct Piece {
  const Sequence& sequence;
  const Line& line;
  const Taps& taps;

  OUT_OF_LINE void convolve(const Terms& terms, const Tape& source, Range tokens, const Tape& target,
                            const Upcoming& next) const {
    const Int count = taps.count, dilation = taps.dilation;
    const Tape from = source, to = target;
    auto give = [&](Int token, auto& sums) INLINE_LAMBDA {
      constexpr int LENGTH = sizeof sums / sizeof(Floats);
      next.ask(token - tokens.begin, LENGTH);
      UNROLL for (Floats& sum : sums) sum = terms.start;
      for (Int k = 0, shift = terms.shift; k < count; k++, shift += dilation) {
        const Floats weight = line.spread(terms.weights[k * terms.direction]);
        each_vector(token, sums, [&](Int t, Floats& sum) INLINE_LAMBDA {
          sum = sequence.if_linked(t + shift, t, multiply_add(weight, load(from.at(t + shift)), sum), sum);
        });
      }
      each_vector(token, sums, [&](Int t, Floats sum) INLINE_LAMBDA { store(to.at(t), sum); });
    };
    // A run takes no longer than a single vector, so the last one overlaps the one before.
    const Int last = tokens.begin + (ceil_div(tokens.size(), TOKENS_PER_VECTOR) - RUN) * TOKENS_PER_VECTOR;
    Floats run[RUN], single[1];
    if (last < tokens.begin) {
      for (Int t = tokens.begin; t < tokens.end; t += TOKENS_PER_VECTOR) give(t, single);
    } else {
      for (Int t = tokens.begin; t < tokens.end; t += RUN_TOKENS) give(min(t, last), run);
    }
  }

  // Adds the share of some tokens of y in the gradients of the taps and the bias to `totals`.
  OUT_OF_LINE void correlate(const Tape& inputs, const Tape& grads, Range tokens, Floats* totals,
                             const Upcoming& next) const {
    const Taps taps = this->taps;
    const Tape x = inputs;
    auto take = [&](Int token, auto& values) INLINE_LAMBDA {
      constexpr int LENGTH = sizeof values / sizeof(Floats);
      auto add_up = [&](Floats& total, auto with_term) INLINE_LAMBDA {
        Floats sums[2] = {};
        UNROLL for (int r = 0; r < LENGTH; r++) sums[r % 2] =
            with_term(sums[r % 2], token + r * TOKENS_PER_VECTOR, values[r]);
        total += LENGTH > 1 ? sums[0] + sums[1] : is_within(token, tokens) ? sums[0] : Floats{};
      };
      next.ask(token - tokens.begin, LENGTH);
      each_vector(token, values, [&](Int t, Floats& grad) INLINE_LAMBDA { grad = load(grads.at(t)); });
      add_up(totals[taps.count], [](Floats sum, Int, Floats grad) INLINE_LAMBDA { return sum + grad; });
      for (Int k = 0, shift = -taps.offset; k < taps.count; k++, shift += taps.dilation) {
        add_up(totals[k], [&](Floats sum, Int t, Floats grad) INLINE_LAMBDA {
          return sequence.if_linked(t + shift, t, multiply_add(grad, load(x.at(t + shift)), sum), sum);
        });
      }
    };
    Floats run[RUN], single[1];
    Int token = tokens.begin;
    for (; token + RUN_TOKENS <= tokens.end; token += RUN_TOKENS) take(token, run);
    for (; token < tokens.end; token += TOKENS_PER_VECTOR) take(token, single);
  }

 private:
  template <int LENGTH, class Function>
  static INLINE void each_vector(Int token, Floats (&vectors)[LENGTH], Function function) {
    UNROLL for (int r = 0; r < LENGTH; r++) function(token + r * TOKENS_PER_VECTOR, vectors[r]);
  }
};
