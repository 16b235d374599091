// The innermost loops of tiles.cpp: TAPS neighbouring taps of one filter row against a run of positions.
//
// Tap k links y[r] with x[r × STRIDE + k], and each primitive sums over one of the three. A loaded
// vector serves every tap that it meets, so a run takes about one load for each TAPS multiply-adds.
// Bit j of `present` says whether vector j of the window exists; the others are padding and are skipped.
#pragma once
#include "tensor.h"

using Mask = unsigned long long;

// Bit j says whether first + j × spacing lies in the range.
template <int COUNT>
INLINE Mask mask_of(Int first, Int spacing, Range range) {
  static_assert(COUNT < 64);
  Range inside = range - first;
  if (spacing != 1) {
    if (inside.begin <= 0 && (COUNT - 1) * spacing < inside.end) return (Mask(1) << COUNT) - 1;
    inside = {ceil_div(inside.begin, spacing), ceil_div(inside.end, spacing)};
  }
  inside = inside.within({0, COUNT});
  return inside.size() ? (Mask(1) << inside.end) - (Mask(1) << inside.begin) : 0;
}

// Eight sums keep two multiply-add units with a latency of four cycles busy.
constexpr int RUN = 8;

// y from x.
struct Forward {
  static constexpr bool TRANSPOSED = false;
  static constexpr int LENGTH = RUN, WINDOW = (LENGTH - 1) * STRIDE + TAPS, BEFORE = 0;
  static constexpr int tap(int j, int r) { return j - r * STRIDE; }
};

// x from y. A run starts on a multiple of the stride, and its window BEFORE positions earlier.
struct Adjoint {
  static constexpr bool TRANSPOSED = true;
  static constexpr int LENGTH = RUN / STRIDE * STRIDE, BEFORE = (TAPS - 1) / STRIDE;
  static constexpr int WINDOW = BEFORE + LENGTH / STRIDE;
  static constexpr int tap(int j, int r) { return r - (j - BEFORE) * STRIDE; }
};

template <class Pass, class Element>
INLINE void convolve_run(const Element* window, Int step, Mask present, const Floats* weights,
                         Floats (&sums)[Pass::LENGTH]) {
  UNROLL for (int j = 0; j < Pass::WINDOW; j++, window += step) {
    Floats met[Pass::LENGTH];  // loaded outside the branch, so that they stay in registers for the next j
    UNROLL for (int r = 0; r < Pass::LENGTH; r++) {
      if (Range{0, TAPS}.holds(Pass::tap(j, r))) met[r] = weights[Pass::tap(j, r)];
    }
    if (__builtin_expect(present >> j & 1, 1)) {
      Floats value = load(window);
      UNROLL for (int r = 0; r < Pass::LENGTH; r++) {
        if (Range{0, TAPS}.holds(Pass::tap(j, r))) sums[r] += met[r] * value;
      }
    }
  }
}

// w from x and the first `count` vectors of y, for as many taps at a time as fit the registers.
template <int FIRST = 0, class Element>
INLINE void correlate_run(const Element* window, Int step, Mask present, const Floats (&y)[RUN], Int count,
                          Floats* totals) {
  constexpr int COUNT = ceil_div(TAPS - FIRST, ceil_div(TAPS - FIRST, REGISTERS / 3));
  Floats sums[COUNT] = {}, x[(RUN - 1) * STRIDE + COUNT];
  UNROLL for (int r = 0; r < RUN; r++) {
    if (r > 0 && r == count) break;
    UNROLL for (int k = 0; k < COUNT; k++) {
      int j = r * STRIDE + k;
      if (r == 0 || k + STRIDE >= COUNT) {
        x[j] = __builtin_expect(present >> (FIRST + j) & 1, 1) ? load(window + (FIRST + j) * step) : Floats{};
      }
      sums[k] += y[r] * x[j];
    }
  }
  UNROLL for (int k = 0; k < COUNT; k++) totals[FIRST + k] += sums[k];
  if constexpr (FIRST + COUNT < TAPS) correlate_run<FIRST + COUNT>(window, step, present, y, count, totals);
}
