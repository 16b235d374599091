// The microkernels of any filter on the panels of one block. They know no boundaries: whatever lies beyond a
// sequence is in the panels.
#pragma once
#include "sequences.h"

// Eight sums keep two multiply-add units with a latency of four cycles busy.
constexpr int RUN = 8, RUN_TOKENS = RUN * TOKENS_PER_VECTOR;

// One block's filter, with its taps in the order in which a sum takes them.
struct Terms {
  Blocks blocks;
  const Floats* weights;
  Int direction;  // from a weight to the next
  Int taps, dilation;
  Int shift;  // from a token to the one that its first tap reads
  Floats bias;

  INLINE Floats weight(Int k) const { return blocks.factor(weights[k * direction]); }
};

struct Direct {
  const Sequence& sequence;
  Prefetcher& prefetcher;

  // A run takes no longer than a single vector, so the last one overlaps the one before.
  OUT_OF_LINE void convolve(const Terms& terms, Packed source, Range tokens, Packed target) const {
    const Int last = tokens.begin + (vectors_for(tokens.size()) - RUN) * TOKENS_PER_VECTOR;
    if (last < tokens.begin) {
      for (Int t = tokens.begin; t < tokens.end; t += TOKENS_PER_VECTOR) {
        convolve_run<1>(terms, source, t, target);
      }
    } else {
      for (Int t = tokens.begin; t < tokens.end; t += RUN_TOKENS) {
        convolve_run<RUN>(terms, source, min(t, last), target);
      }
    }
  }

  // Adds the share of some tokens of y in the gradient of each tap.
  OUT_OF_LINE void correlate(const Terms& terms, Packed x, Packed y, Range tokens, DoubleSum* sums) const {
    for (Int first = 0; first < terms.taps; first += BATCH) {
      Int shifts[BATCH];  // those past the last tap repeat it
      UNROLL for (int k = 0; k < BATCH; k++) {
        shifts[k] = terms.shift + min(first + k, terms.taps - 1) * terms.dilation;
      }
      Floats even[BATCH] = {}, odd[BATCH] = {};
      auto add = [&](Int t, Floats* totals, Ints exists) INLINE_LAMBDA {
        const Floats grad = load(y.at(t));
        UNROLL for (int k = 0; k < BATCH; k++) {
          Floats total = totals[k];
          sequence.add_product(t + shifts[k], t, grad, load(x.at(t + shifts[k])), total);
          totals[k] = exists ? total : totals[k];
        }
      };
      Int t = tokens.begin;
      for (; t + 2 * TOKENS_PER_VECTOR <= tokens.end; t += 2 * TOKENS_PER_VECTOR) {
        add(t, even, ~Ints{}), add(t + TOKENS_PER_VECTOR, odd, ~Ints{});
      }
      for (; t < tokens.end; t += TOKENS_PER_VECTOR) add(t, even, is_within(t, tokens));
      UNROLL for (int k = 0; k < BATCH; k++) {
        if (first + k < terms.taps) sums[first + k].add(even[k] + odd[k]);
      }
      prefetcher.advance(BATCH * vectors_for(tokens.size()));
    }
  }

 private:
  static constexpr int BATCH = RUN / 2;  // taps, with two sums each
  static constexpr int SEGMENT = 3;

  // Neighbouring blocked taps share their loads. Each sum still takes them in order.
  template <int LENGTH>
  static INLINE void add_segment(const Terms& terms, Int first_tap, const Floats* window,
                                 Floats (&sums)[LENGTH]) {
    Floats weights[SEGMENT];
    UNROLL for (int k = 0; k < SEGMENT; k++) weights[k] = opaque(terms.weight(first_tap + k));
    UNROLL for (int j = 0; j < LENGTH + SEGMENT - 1; j++) {
      const Floats value = opaque(window[j]);
      UNROLL for (int k = SEGMENT - 1; k >= 0; k--) {
        if (k <= j && j - k < LENGTH) sums[j - k] = multiply_add(weights[k], value, sums[j - k]);
      }
    }
  }

  template <int LENGTH>
  INLINE void convolve_run(const Terms& terms, Packed source, Int first, Packed target) const {
    prefetcher.advance(LENGTH * terms.taps);
    Floats sums[LENGTH];
    UNROLL for (Floats& sum : sums) sum = terms.bias;
    Int k = 0;
    for (; !PLANAR && !MASKED && terms.dilation == 1 && k + SEGMENT <= terms.taps; k += SEGMENT) {
      add_segment(terms, k, (const Floats*)source.at(first + terms.shift + k), sums);
    }
    for (Int shift = terms.shift + k * terms.dilation; k < terms.taps; k++, shift += terms.dilation) {
      const Floats weight = terms.weight(k);
      UNROLL for (int r = 0; r < LENGTH; r++) {
        const Int t = first + r * TOKENS_PER_VECTOR;
        sequence.add_product(t + shift, t, weight, load(source.at(t + shift)), sums[r]);
      }
    }
    UNROLL for (int r = 0; r < LENGTH; r++) store(target.at(first + r * TOKENS_PER_VECTOR), sums[r]);
  }
};
