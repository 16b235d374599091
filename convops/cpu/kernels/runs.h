// The innermost loops of tiles.cpp: TAPS neighbouring taps of one filter row against a run of positions.
//
// Tap k links y[r] with x[r × STRIDE + k], and each primitive sums over one of the three. A loaded
// vector serves every tap that it meets, so a run takes about one load for each TAPS multiply-adds.
#pragma once
#include "tensor.h"

// Which vectors of a window or a run exist. The others are padding, and cost a predictable branch.
class Mask {
 public:
  Mask() = default;  // all

  // Of `count` positions from `first` on, those in the range.
  INLINE Mask(Int first, Int spacing, int count, Range range) {
    Range inside = range - first;
    if (spacing != 1) {
      bool all = inside.begin <= 0 && (count - 1) * spacing < inside.end;  // spares two slow divisions
      inside = all ? Range{0, count} : Range{ceil_div(inside.begin, spacing), ceil_div(inside.end, spacing)};
    }
    inside = inside.within({0, count});
    missing_ = ~(inside.size() ? (1ull << inside.end) - (1ull << inside.begin) : 0);
  }

  // Whether vector j exists, and the `count` − 1 after it.
  INLINE bool has(int j, int count = 1) {
    // Hidden from the compiler, which would hoist every test out of its loop and onto the stack.
    if (!__builtin_constant_p(missing_)) asm volatile("" : "+r"(missing_));
    return __builtin_expect(!(missing_ & ((1ull << count) - 1) << j), 1);
  }
  INLINE bool ends_before(int j) const { return !(~missing_ >> j); }

 private:
  unsigned long long missing_ = 0;
};

// Calls `function(j, element)` for those of COUNT vectors, `step` apart, that exist. It goes in fours,
// which share one test and one addition, since a short filter is bound by the number of instructions.
// `prepare(j)` is called in any case.
template <int COUNT, class Element, class Prepare, class Function>
INLINE void walk(Element* element, Int step, Mask present, Prepare prepare, Function function) {
  constexpr int SHARED = TAPS > 7 ? 1 : 4;
  UNROLL for (int first = 0; first < COUNT; first += SHARED, element += SHARED * step) {
    asm("" : "+r"(element));  // or the compiler keeps a multiple of the step for each vector, on the stack
    auto each = [&](auto visit) INLINE_LAMBDA {
      UNROLL for (int i = 0; i < SHARED; i++) {
        if (first + i < COUNT) visit(first + i, element + i * step);
      }
    };
    each([&](int j, Element*) INLINE_LAMBDA { prepare(j); });
    if (present.has(first, min(SHARED, COUNT - first))) {
      each(function);
    } else if (present.ends_before(first)) {
      return;
    } else if (SHARED > 1) {
      each([&](int j, Element* at) INLINE_LAMBDA {
        if (present.has(j)) function(j, at);
      });
    }
  }
}

// As many sums as fit the registers beside the weights that are in use and a few temporaries, and no
// more than keep the window within a mask.
constexpr int RUN =
    min(min(LONGEST_RUN, max(REGISTERS - 3 - TAPS, REGISTERS / 2 - 1)), (63 - TAPS) / STRIDE + 1);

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
  auto each_tap = [](int j, auto function) INLINE_LAMBDA {
    UNROLL for (int r = 0; r < Pass::LENGTH; r++) {
      if (Range{0, TAPS}.holds(Pass::tap(j, r))) function(r, Pass::tap(j, r));
    }
  };
  Floats held[TAPS];  // loaded outside the branches, as they are first met, so that they stay in registers
  walk<Pass::WINDOW>(
      window, step, present,
      [&](int j) INLINE_LAMBDA {
        each_tap(j, [&](int r, int k) INLINE_LAMBDA {
          if (r < (Pass::TRANSPOSED ? STRIDE : 1)) held[k] = weights[k];
        });
      },
      [&](int j, const Element* at) INLINE_LAMBDA {
        Floats value = load(at);
        each_tap(j, [&](int r, int k) INLINE_LAMBDA { sums[r] += held[k] * value; });
      });
}

// w from x and y. The registers hold a run of y and, for a few taps at a time, a sum and a vector of x.
struct Correlation {
  static constexpr bool TRANSPOSED = false;
  static constexpr int LENGTH = min(RUN, REGISTERS / 2 - 2), WINDOW = (LENGTH - 1) * STRIDE + TAPS;
  static constexpr int MOST_TAPS = (REGISTERS - LENGTH - 2) / 2;
};

template <int FIRST = 0, class Element>
INLINE void correlate_run(const Element* row, Int step, Mask present, const Floats (&y)[Correlation::LENGTH],
                          Mask in_y, Floats* totals) {
  constexpr int COUNT = ceil_div(TAPS - FIRST, ceil_div(TAPS - FIRST, Correlation::MOST_TAPS));
  constexpr int CHAINS = COUNT < Correlation::MOST_TAPS * 2 / 3 ? 2 : 1;  // to hide the latency of few sums
  Floats sums[CHAINS][COUNT] = {}, x[Correlation::WINDOW];
  const Element* window = row + FIRST * step;
  int loaded = 0;
  UNROLL for (int r = 0; r < Correlation::LENGTH; r++) {
    if (r > 0 && !in_y.has(r)) break;
    UNROLL for (int k = 0; k < COUNT; k++) {
      int j = r * STRIDE + k;
      if (r == 0 || k + STRIDE >= COUNT) {
        window += (j - loaded) * step, loaded = j;
        asm("" : "+r"(window));  // as in `walk`
        x[j] = present.has(FIRST + j) ? load(window) : Floats{};
      }
      sums[r % CHAINS][k] += y[r] * x[j];
    }
  }
  UNROLL for (int k = 0; k < COUNT; k++)
    totals[FIRST + k] += CHAINS == 1 ? sums[0][k] : sums[0][k] + sums[CHAINS - 1][k];
  if constexpr (FIRST + COUNT < TAPS) correlate_run<FIRST + COUNT>(row, step, present, y, in_y, totals);
}
