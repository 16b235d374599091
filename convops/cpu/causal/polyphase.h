// The arithmetic of direct.h, to the same bits, for a long planar filter without dilation.
//
// There each multiply-add needs a load of its own, which often straddles two cache lines and takes two or
// three times as long. So the tokens are first split into four phases, token 4i + p to place i of phase p.
// The vector that tap k gives to phase p is then the one that tap k + 1 gives to phase p − 1, and is loaded
// once.
#pragma once
#include "direct.h"

// A round has a vector of each phase.
constexpr int PHASES = 4, ROUND_TOKENS = PHASES * LANES;

// sum += a × b, in place and in turn. The order that GCC would choose needs more registers than x86 has.
INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = multiply_add(a, b, sum);
#endif
}

// Some packed tokens, split into phases, and zeros after them.
class Split {
 public:
  static INLINE Int vectors(Int tokens) { return PHASES * (tokens / ROUND_TOKENS + 1 + SPARE_ROUNDS); }

  OUT_OF_LINE Split(Packed packed, Range tokens, Floats* memory)
      : phases_((float*)memory), pitch_(vectors(tokens.size()) / PHASES * LANES) {
    const Int rounds = pitch_ / LANES;
    const float* from = packed.at(tokens.begin);
    auto split_round = [&](Int left) INLINE_LAMBDA {
      Floats round[PHASES];
      UNROLL for (int p = 0; p < PHASES; p++) round[p] = p * LANES < left ? load(from + p * LANES) : Floats{};
      deal<PHASES, false>(round);
      UNROLL for (int p = 0; p < PHASES; p++) memory[p * rounds] = round[p];
      memory++, from += ROUND_TOKENS;
    };
    Int left = tokens.size();
    for (; left >= ROUND_TOKENS; left -= ROUND_TOKENS) split_round(ROUND_TOKENS);
    split_round(left);
    UNROLL for (int i = 0; i < SPARE_ROUNDS; i++) split_round(0);
  }

  // Every fourth token from 4 × place + later on.
  INLINE Floats at(Int place, int later) const {
    return load(phases_ + later % PHASES * pitch_ + place + later / PHASES);
  }

 private:
  static constexpr int SPARE_ROUNDS = 2;  // as far as a run, or a batch of taps, may reach beyond the tokens

  const float* phases_;
  Int pitch_;
};

struct Polyphase {
  Floats* scratch;  // room for two that are split
  Prefetcher& prefetcher;

  OUT_OF_LINE void convolve(const Terms& terms, Packed source, Range tokens, Packed target) const {
    const Split x(source, Range{tokens.begin, tokens.end + terms.taps - 1} + terms.shift, scratch);
    for (Int done = 0; done < tokens.size(); done += RUN * LANES) {
      prefetcher.advance(RUN * terms.taps);
      convolve_run(terms, x, done / PHASES, target.at(tokens.begin + done));
    }
  }

  OUT_OF_LINE void correlate(const Terms& terms, Packed inputs, Packed grads, Range tokens,
                             DoubleSum* sums) const {
    const Range window = Range{tokens.begin, tokens.end + terms.taps - 1} + terms.shift;
    const Split x(inputs, window, scratch), y(grads, tokens, scratch + Split::vectors(window.size()));
    const Int whole = tokens.size() / ROUND_TOKENS * LANES, rest = tokens.size() % ROUND_TOKENS;
    for (Int first = 0; first < terms.taps; first += BATCH) {
      Floats totals[BATCH] = {};
      for (Int place = 0; place < whole; place += LANES) {
        prefetcher.advance(BATCH * PHASES);
        correlate_round<false>(x, y, place, first, 0, totals);
      }
      if (rest) correlate_round<true>(x, y, whole, first, rest, totals);
      UNROLL for (int k = 0; k < BATCH; k++) {
        if (first + k < terms.taps) sums[first + k].add(totals[k]);
      }
    }
  }

 private:
  // The registers hold the sums of a batch of taps. Those past the last tap are thrown away.
  static constexpr int BATCH = REGISTERS / 2, ROUNDS = RUN / PHASES;

  static INLINE void convolve_run(const Terms& terms, const Split& x, Int place, float* target) {
    Floats sums[ROUNDS][PHASES], held[ROUNDS][PHASES];
    UNROLL for (int r = 0; r < ROUNDS; r++) {
      UNROLL for (int p = 0; p < PHASES; p++) sums[r][p] = terms.bias;
      UNROLL for (int p = 0; p < PHASES - 1; p++) held[r][p] = x.at(place + r * LANES, p);
    }
    const Blocks blocks = terms.blocks;
    const Floats* weights = terms.weights;
    auto tap = [&, direction = terms.direction](int k) INLINE_LAMBDA {
      const Floats weight = blocks.factor(*weights);
      weights += direction;
      // Sixteen registers cannot hold a vector until its last use, so there it is loaded again.
      if (REGISTERS < 32) asm volatile("" ::: "memory");
      UNROLL for (int r = 0; r < ROUNDS; r++) {
        UNROLL for (int p = 0; p < PHASES; p++) {
          Floats& value = held[r][(k + p) % PHASES];
          if (p == PHASES - 1 || (p == 0 && REGISTERS < 32)) value = x.at(place + r * LANES, k + p);
          accumulate(sums[r][p], weight, value);
        }
      }
    };
    Int left = terms.taps;
    for (; left >= PHASES; left -= PHASES, place++) tap(0), tap(1), tap(2), tap(3);
    if (left > 0) tap(0);
    if (left > 1) tap(1);
    if (left > 2) tap(2);
    UNROLL for (int r = 0; r < ROUNDS; r++) {
      deal<PHASES, true>(sums[r]);
      UNROLL for (int p = 0; p < PHASES; p++) store(target + r * ROUND_TOKENS + p * LANES, sums[r][p]);
    }
  }

  // In the last round only so many tokens count. What lies beyond them need not be finite.
  template <bool IS_LAST>
  static INLINE void correlate_round(const Split& x, const Split& y, Int place, Int first_tap, int tokens,
                                     Floats (&totals)[BATCH]) {
    auto if_exists = [&](int p, Floats values) INLINE_LAMBDA {
      return IS_LAST ? (Floats)((Ints)values & (lane_numbers() * PHASES + p < tokens)) : values;
    };
    Floats grads[PHASES];
    UNROLL for (int p = 0; p < PHASES; p++) grads[p] = if_exists(p, y.at(place, p));
    UNROLL for (int later = 0; later < BATCH + PHASES - 1; later++) {
      const Floats value = x.at(place + first_tap / PHASES, later);
      UNROLL for (int p = 0; p < PHASES; p++) {
        if (p <= later && later - p < BATCH) accumulate(totals[later - p], grads[p], if_exists(p, value));
      }
    }
  }
};
