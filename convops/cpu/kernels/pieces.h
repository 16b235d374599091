// The arithmetic of any filter on the tapes of one line. It holds a run of vectors in registers and goes
// through the taps, and knows no boundaries: whatever lies beyond a sequence is on the tapes.
#pragma once
#include "parts.h"

// Eight sums keep two multiply-add units with a latency of four cycles busy.
constexpr int RUN = 8;

// Where the line's next piece lies in some tensors. Asking for all of it at once would stall the processor,
// so each run of this piece asks for its own counterpart.
struct Upcoming {
  static constexpr int MOST = 5;
  struct {
    const char* first;
    Int step;  // bytes from vector to vector
  } tensors[MOST];
  int count = 0;

  INLINE void ask(Int first, int vectors) const {
    for (int i = 0; i < count; i++) {
      const char* at = tensors[i].first + first * tensors[i].step;
      UNROLL for (int r = 0; r < vectors; r++, at += tensors[i].step) prefetch(at);
    }
  }
};

struct Piece {
  const Sequence& sequence;
  Line line;
  const Plan& plan;
  const Floats* filter;

  INLINE void pre_activations(const Tape x, Range tokens, const Tape z, const Upcoming& next) const {
    const Taps& taps = plan.taps;
    convolve(x, tokens, z, -taps.offset, filter, 1, line.spread(filter[taps.count]), plan.causal, next);
  }

  INLINE void adjoint(const Tape grads, Range tokens, const Tape result, const Upcoming& next) const {
    const Taps& taps = plan.taps;
    convolve(grads, tokens, result, taps.offset - taps.span(), filter + taps.count - 1, -1, Floats{}, false,
             next);
  }

  // Adds the share of some tokens of y in the gradients of the taps and the bias to `totals`.
  OUT_OF_LINE void correlate(const Tape x, const Tape grads, Range tokens, Floats* totals,
                             const Upcoming& next) const {
    const Taps taps = plan.taps;
    Int token = tokens.begin;
    auto take = [&](auto& run) INLINE_LAMBDA {
      constexpr int LENGTH = sizeof run / sizeof(Floats);
      auto add_up = [&](Floats& total, const Floats(&sums)[2]) INLINE_LAMBDA {
        total += LENGTH > 1 ? sums[0] + sums[1] : is_within(token, tokens) ? sums[0] : Floats{};
      };
      next.ask((token - tokens.begin) / TOKENS_PER_VECTOR, LENGTH);
      Floats biases[2] = {};
      UNROLL for (int r = 0; r < LENGTH; r++) biases[r % 2] += run[r] =
          load(grads.at(token + r * TOKENS_PER_VECTOR));
      add_up(totals[taps.count], biases);
      each_tap(taps, false, [&](Int k, auto together) INLINE_LAMBDA {
        constexpr int TOGETHER = together;
        const Int shift = k * taps.dilation - taps.offset;
        Floats sums[TOGETHER][2] = {};
        each_term<LENGTH, TOGETHER>(x, token + shift, [&](int r, int i, Floats value) INLINE_LAMBDA {
          Int t = token + r * TOKENS_PER_VECTOR;
          Floats& sum = sums[i][r % 2];
          sum = sequence.if_linked(t + shift, t, multiply_add(run[r], value, sum), sum);
        });
        UNROLL for (int i = 0; i < TOGETHER; i++) add_up(totals[k + i * LANES], sums[i]);
      });
      token += LENGTH * TOKENS_PER_VECTOR;
    };
    Floats run[RUN], short_run[3], single[1];
    while (token + RUN * TOKENS_PER_VECTOR <= tokens.end) take(run);
    while (ALONG_TIME && token + 3 * TOKENS_PER_VECTOR <= tokens.end) take(short_run);
    while (token < tokens.end) take(single);
  }

 private:
  // Along time most loads straddle two cache lines, and then take longer than their multiply-add. But taps
  // that are a vector apart read the same vectors, so unless their order matters they go in pairs.
  template <class Function>
  static INLINE void each_tap(const Taps& taps, bool in_order, Function function) {
    constexpr bool PAIRS = ALONG_TIME && !MASKED && LANES > 4;
    const Int apart = PAIRS && !in_order && taps.dilation == 1 ? LANES : taps.count;
    for (Int first = 0; first < taps.count; first += 2 * apart) {
      Int k = first;
      if constexpr (PAIRS) {
        for (; k < min(first + apart, taps.count - apart); k++) function(k, Constant<2>());
      }
      for (; k < min(first + apart, taps.count); k++) function(k, Constant<1>());
    }
  }

  // Calls `function(r, i, value)` with what vector r of a run reads at tap i of those that go together.
  template <int LENGTH, int TOGETHER, class Function>
  static INLINE void each_term(const Tape source, Int token, Function function) {
    UNROLL for (int r = 0; r < LENGTH + TOGETHER - 1; r++) {
      Floats value = load(source.at(token + r * TOKENS_PER_VECTOR));
      if (TOGETHER > 1) value = opaque(value);  // or it is loaded twice
      if (r < LENGTH) function(r, 0, value);
      if (TOGETHER > 1 && r > 0) function(r - 1, 1, value);
    }
  }

  // target[t] = start + Σ weights[k × direction] · source[t + first + k × dilation]
  OUT_OF_LINE void convolve(const Tape source, Range tokens, const Tape target, Int first,
                            const Floats* weights, Int direction, Floats start, bool in_order,
                            const Upcoming& next) const {
    const Taps taps = plan.taps;
    auto give = [&](Int token, auto& sums) INLINE_LAMBDA {
      constexpr int LENGTH = sizeof sums / sizeof(Floats);
      next.ask((token - tokens.begin) / TOKENS_PER_VECTOR, LENGTH);
      UNROLL for (Floats& sum : sums) sum = start;
      each_tap(taps, in_order, [&](Int k, auto together) INLINE_LAMBDA {
        constexpr int TOGETHER = together;
        const Int shift = first + k * taps.dilation;
        Floats factors[TOGETHER];
        UNROLL for (int i = 0; i < TOGETHER; i++) factors[i] =
            line.spread(weights[(k + i * LANES) * direction]);
        each_term<LENGTH, TOGETHER>(source, token + shift, [&](int r, int i, Floats value) INLINE_LAMBDA {
          Int t = token + r * TOKENS_PER_VECTOR;
          sums[r] = sequence.if_linked(t + shift, t, multiply_add(factors[i], value, sums[r]), sums[r]);
        });
      });
      UNROLL for (int r = 0; r < LENGTH; r++) store(target.at(token + r * TOKENS_PER_VECTOR), sums[r]);
    };
    // A run takes no longer than a single vector, so the last one overlaps the one before.
    const Int last = tokens.begin + (ceil_div(tokens.size(), TOKENS_PER_VECTOR) - RUN) * TOKENS_PER_VECTOR;
    Floats run[RUN], single[1];
    if (last < tokens.begin) {
      for (Int t = tokens.begin; t < tokens.end; t += TOKENS_PER_VECTOR) give(t, single);
    } else {
      for (Int t = tokens.begin; t < tokens.end; t += RUN * TOKENS_PER_VECTOR) give(min(t, last), run);
    }
  }
};
