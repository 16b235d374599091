// The same arithmetic as pieces.h, to the same bits, for a long filter along time without dilation.
//
// There each multiply-add needs a load of its own, which mostly straddles two cache lines and takes two or
// three times as long. So the tokens are first dealt out to four rows, token 4i + p to place i of row p. The
// vector that tap k gives to phase p is then the one that tap k + 1 gives to phase p − 1, and is loaded once.
#pragma once
#include "pieces.h"

constexpr int PHASES = 4, ROUND_TOKENS = PHASES * LANES;

// sum += a × b, in place and in turn. The order that GCC would choose needs more registers than x86 has.
INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = multiply_add(a, b, sum);
#endif
}

// Some tokens of a tape, dealt out, and zeros after them.
struct Dealt {
  const float* rows;
  Int pitch;

  // A run, or a batch of taps, may reach this far beyond the tokens.
  static constexpr int SPARE_ROUNDS = 2;
  static INLINE Int room(Int tokens) { return PHASES * (tokens / ROUND_TOKENS + 1 + SPARE_ROUNDS); }

  OUT_OF_LINE Dealt(const Tape& tape, Range tokens, Floats* memory) : rows((float*)memory) {
    const Int rounds = room(tokens.size()) / PHASES;
    const float* from = tape.at(tokens.begin);
    auto round = [&](auto vector) INLINE_LAMBDA {
      Floats vectors[PHASES];
      UNROLL for (int p = 0; p < PHASES; p++) vectors[p] = vector(p);
      deal<PHASES, false>(vectors);
      UNROLL for (int p = 0; p < PHASES; p++) memory[p * rounds] = vectors[p];
      memory++, from += ROUND_TOKENS;
    };
    Int left = tokens.size();
    for (; left >= ROUND_TOKENS; left -= ROUND_TOKENS) round([&](int p) INLINE_LAMBDA { return load(from + p * LANES); });
    round([&](int p) INLINE_LAMBDA { return p * LANES < left ? load(from + p * LANES) : Floats{}; });
    UNROLL for (int i = 0; i < PHASES * SPARE_ROUNDS; i++) memory[i / SPARE_ROUNDS * rounds + i % SPARE_ROUNDS] = Floats{};
    pitch = rounds * LANES;
  }

  // Every fourth token from 4 × place + later on.
  INLINE Floats at(Int place, int later) const {
    return load(rows + later % PHASES * pitch + place + later / PHASES);
  }
};

struct PhasedPiece {
  const Line& line;
  const Taps& taps;
  Floats* memory;  // room for two that are dealt

  OUT_OF_LINE void convolve(const Terms& terms, const Tape& source, Range tokens, const Tape& target,
                            const Upcoming& next) const {
    constexpr int ROUNDS = RUN / PHASES;
    const Int count = taps.count;
    const Dealt x(source, Range{tokens.begin, tokens.end + count - 1} + terms.shift, memory);
    for (Int done = 0; done < tokens.size(); done += RUN_TOKENS) {
      next.ask(done, RUN);
      Floats sums[ROUNDS][PHASES], held[ROUNDS][PHASES];
      Int place = done / PHASES;
      UNROLL for (int r = 0; r < ROUNDS; r++) {
        UNROLL for (int p = 0; p < PHASES; p++) sums[r][p] = terms.start;
        UNROLL for (int p = 0; p < PHASES - 1; p++) held[r][p] = x.at(place + r * LANES, p);
      }
      const Floats* weights = terms.weights;
      auto tap = [&](int k) INLINE_LAMBDA {
        const Floats weight = line.spread(*weights);
        if (REGISTERS < 32) asm volatile("" ::: "memory");  // or it is held all the same
        weights += terms.direction;
        UNROLL for (int r = 0; r < ROUNDS; r++) {
          UNROLL for (int p = 0; p < PHASES; p++) {
            // Sixteen registers cannot hold a vector until its last use.
            if (p == PHASES - 1 || (p == 0 && REGISTERS < 32)) held[r][(k + p) % PHASES] = x.at(place + r * LANES, k + p);
            accumulate(sums[r][p], weight, held[r][(k + p) % PHASES]);
          }
        }
      };
      for (Int left = count / PHASES; left > 0; left--, place++) tap(0), tap(1), tap(2), tap(3);
      if (count % PHASES > 0) tap(0);
      if (count % PHASES > 1) tap(1);
      if (count % PHASES > 2) tap(2);
      UNROLL for (int r = 0; r < ROUNDS; r++) {
        deal<PHASES, true>(sums[r]);
        UNROLL for (int p = 0; p < PHASES; p++)
          store(target.at(tokens.begin + done + r * ROUND_TOKENS + p * LANES), sums[r][p]);
      }
    }
  }

  // The registers hold the sums of a batch of taps. Those past the last tap are thrown away.
  OUT_OF_LINE void correlate(const Tape& inputs, const Tape& grads, Range tokens, Floats* totals,
                             const Upcoming& next) const {
    constexpr int BATCH = REGISTERS / 2;
    const Int count = taps.count, size = tokens.size(), whole = size / ROUND_TOKENS * ROUND_TOKENS;
    const Range window = taps.read_by(tokens);
    const Dealt x(inputs, window, memory), y(grads, tokens, memory + Dealt::room(window.size()));
    Ints exists[PHASES];  // in the last round
    UNROLL for (int p = 0; p < PHASES; p++) exists[p] = lane_numbers() * PHASES + p < int(size - whole);

    Floats bias = {};
    for (Int place = 0; place < whole / PHASES; place += LANES) bias += (y.at(place, 0) + y.at(place, 1)) + (y.at(place, 2) + y.at(place, 3));
    UNROLL for (int p = 0; p < PHASES; p++) bias += exists[p] ? y.at(whole / PHASES, p) : Floats{};
    totals[count] += bias;
    for (Int first = 0, asked = 0; first < count; first += BATCH) {
      Floats sums[BATCH] = {};
      auto round = [&](Int done, bool is_last) INLINE_LAMBDA {
        auto if_exists = [&](int p, Floats values) INLINE_LAMBDA {
          return !is_last ? values : (Floats)((Ints)values & exists[p]);
        };
        Floats factors[PHASES];
        UNROLL for (int p = 0; p < PHASES; p++) factors[p] = if_exists(p, y.at(done / PHASES, p));
        UNROLL for (int later = 0; later < BATCH + PHASES - 1; later++) {
          const Floats value = x.at((done + first) / PHASES, later);
          UNROLL for (int p = 0; p < PHASES; p++) {
            if (later < p || later - p >= BATCH) continue;
            accumulate(sums[later - p], factors[p], if_exists(p, value));
          }
        }
      };
      for (Int done = 0; done < whole; done += ROUND_TOKENS) {
        if (asked < size) next.ask(asked, PHASES), asked += ROUND_TOKENS;
        round(done, false);
      }
      if (whole < size) round(whole, true);
      UNROLL for (int k = 0; k < BATCH; k++) {
        if (first + k < count) totals[first + k] += sums[k];
      }
    }
  }
};
