// The innermost loops of tiles.cpp, on vectors of floats with their padding in place.
//
// A filter is cut into segments of a few taps, which lie as far apart in the source as the results of a run
// do. A loaded vector then serves every tap of the segment, and the same few loops serve every filter.
#pragma once
#include "pace.h"

// A run's sums fill the registers that the weights of a segment and one vector of the source leave.
constexpr int LONGEST_SEGMENT = 3, LONGEST_RUN = min(14, REGISTERS - LONGEST_SEGMENT - 1);

// A distance in bytes, and its multiples. Four vectors then share one addition, as the addressing modes
// allow.
class Step {
 public:
  INLINE explicit Step(Int bytes) : one_(bytes), two_(hidden(2 * bytes)), three_(hidden(3 * bytes)) {}

  // Vector j from `at`, for j = 0, 1, 2 and so on, in that order.
  template <class Vector>
  INLINE Vector* walk(Vector*& at, int j) const {
    if (j > 0 && j % 4 == 0) at = hidden((Vector*)((char*)at + 4 * one_));
    return (Vector*)((char*)at + (j % 4 == 3 ? three_ : j % 4 == 2 ? two_ : j % 4 * one_));
  }

 private:
  // Or the compiler either adds for each vector, or keeps every multiple on the stack.
  template <class Value>
  INLINE static Value hidden(Value value) {
    asm("" : "+r"(value));
    return value;
  }

  Int one_, two_, three_;
};

// `count` segments that follow each other. Offsets are in vectors, but those in the target in bytes.
struct Segments {
  // The number of taps, or the longest segment for one half of a run, while the other half reads padding.
  enum Kind : Int { FIRST_HALF = LONGEST_SEGMENT + 1, SECOND_HALF };
  static constexpr int SHORTEST_HALVED = 10;

  Int source, tap, kind, count;
};

// Runs that lie one below the other.
struct Column {
  Int target;
  const Segments *begin, *end;
};

// A row of the target, with the first row of the source and of the filter that it takes, and how many.
struct Row {
  Int source, tap, count;
};

// How results reach the target. Only whole cache lines are worth streaming.
enum class Store { FLOATS, BFLOAT16S, STREAMED };
constexpr bool STREAMS_VECTORS = sizeof(Floats) == CACHE_LINE;

struct Runs {
  const Column *columns, *columns_end;
  const Row *rows, *rows_end;
  Int source_step, target_step;               // along a run
  Int source_hop, tap_hop;                    // from a tap of some segments to the next
  Int source_pitch, tap_pitch, target_pitch;  // from a row to the next
  Int work;                                   // of a run
  Store store;
};

template <int TAPS, int LENGTH>
INLINE void add_segments(const Runs& runs, const Floats* sources, const Floats* filters, Int count, Int rows,
                         Floats* sums) {
  const Step step(runs.source_step * sizeof(Floats));
  do {
    const Floats *source = sources, *filter = filters;
    Int left = count;
    do {
      Floats weights[TAPS];
      UNROLL for (int k = 0; k < TAPS; k++) weights[k] = opaque(filter[k * runs.tap_hop]);
      const Floats* window = source;
      UNROLL for (int j = 0; j < LENGTH + TAPS - 1; j++) {
        const Floats value = opaque(*step.walk(window, j));
        if (TAPS > 2 && j >= 2) sums[j - 2] = multiply_add(weights[2 % TAPS], value, sums[j - 2]);
        if (TAPS > 1 && j >= 1 && j <= LENGTH)
          sums[j - 1] = multiply_add(weights[1 % TAPS], value, sums[j - 1]);
        if (j < LENGTH) sums[j] = multiply_add(weights[0], value, sums[j]);
      }
      source += TAPS * runs.source_hop, filter += TAPS * runs.tap_hop;
    } while (__builtin_expect(--left, 0));
    sources += runs.source_pitch, filters += runs.tap_pitch;
  } while (--rows);
}

// y from x, or x from y.
template <int LENGTH>
OUT_OF_LINE void convolve_runs(const Runs& runs, const Floats* source, const Floats* filter,
                               const Floats* bias, char* targets, Pace& pace) {
  constexpr int HALF = LENGTH / 2;
  for (const Column* column = runs.columns; column < runs.columns_end; column++) {
    char* target = targets + column->target;
    for (const Row* row = runs.rows; row < runs.rows_end; row++, target += runs.target_pitch) {
      pace.advance(runs.work);
      Floats sums[LENGTH];
      UNROLL for (int r = 0; r < LENGTH; r++) sums[r] = *bias;
      const Int rows = row->count;
      for (const Segments* some = column->begin; rows && some < column->end; some++) {
        const Floats *window = source + (some->source + row->source),
                     *weights = filter + (some->tap + row->tap);
        if (some->kind == 3) {
          add_segments<3, LENGTH>(runs, window, weights, some->count, rows, sums);
        } else if (some->kind == 2) {
          add_segments<2, LENGTH>(runs, window, weights, some->count, rows, sums);
        } else if (LENGTH < Segments::SHORTEST_HALVED || some->kind == 1) {
          add_segments<1, LENGTH>(runs, window, weights, some->count, rows, sums);
        } else if constexpr (LENGTH >= Segments::SHORTEST_HALVED) {
          if (some->kind == Segments::FIRST_HALF)
            add_segments<3, HALF>(runs, window, weights, some->count, rows, sums);
          else
            add_segments<3, LENGTH - HALF>(runs, window + HALF * runs.source_step, weights, some->count, rows,
                                           sums + HALF);
        }
      }
      const Step step(runs.target_step);
      char* results = target;
      if (STREAMS_VECTORS && runs.store == Store::STREAMED) {
        UNROLL for (int r = 0; r < LENGTH; r++) stream((float*)step.walk(results, r), sums[r]);
      } else if (ROUNDS_TO_BFLOAT16 && runs.store == Store::BFLOAT16S) {
        UNROLL for (int r = 0; r < LENGTH; r++) store((BFloat16*)step.walk(results, r), sums[r]);
      } else {
        UNROLL for (int r = 0; r < LENGTH; r++) store((float*)step.walk(results, r), sums[r]);
      }
    }
  }
}

template <int LENGTH = LONGEST_RUN>
INLINE auto convolve_runs_of(Int length) {
  if constexpr (LENGTH == 1) return convolve_runs<1>;
  else return length == LENGTH ? convolve_runs<LENGTH> : convolve_runs_of<LENGTH - 1>(length);
}

// w from x and y. The registers hold a few sums for each tap of a segment, and a vector of x.
constexpr int LONGEST_CORRELATION = 5;

struct Products {
  Int x_step, y_step, tap_step, x_pitch, y_pitch;
};

template <int TAPS>
OUT_OF_LINE void correlate_rows(const Products& steps, const Floats* x_row, const Floats* y_row, Int length,
                                Int rows, Floats* totals) {
  constexpr int TURN = TAPS < 3 ? 4 : TAPS;  // after so many steps, each vector of x is back in its register
  constexpr int CHAINS = min(ceil_div(8, TAPS), 4);  // to hide the latency of an addition
  Floats sums[CHAINS][TAPS] = {}, held[TAPS];
  const Step x_step(steps.x_step * sizeof(Floats)), y_step(steps.y_step * sizeof(Floats));
  for (; rows > 0; rows--, x_row += steps.x_pitch, y_row += steps.y_pitch) {
    UNROLL for (int k = 0; k < TAPS - 1; k++) held[k] = x_row[k * steps.x_step];
    const Floats *x = x_row + (TAPS - 1) * steps.x_step, *y = y_row;
    auto turn = [&](Int count) INLINE_LAMBDA {
      const Floats *xs = x, *ys = y;
      UNROLL for (int r = 0; r < TURN; r++) {
        if (r == count) break;
        held[(r + TAPS - 1) % TAPS] = opaque(*x_step.walk(xs, r));
        Floats grad = opaque(*y_step.walk(ys, r));
        UNROLL for (int k = 0; k < TAPS; k++) sums[r % CHAINS][k] += grad * held[(r + k) % TAPS];
      }
    };
    Int left = length;
    ROLLED for (; left >= TURN; left -= TURN, x += TURN * steps.x_step, y += TURN * steps.y_step) turn(TURN);
    turn(left);
  }
  UNROLL for (int k = 0; k < TAPS; k++) {
    UNROLL for (int chain = 1; chain < CHAINS; chain++) sums[0][k] += sums[chain][k];
    totals[k * steps.tap_step] += sums[0][k];
  }
}

template <int TAPS = LONGEST_CORRELATION>
INLINE auto correlate_rows_of(Int taps) {
  if constexpr (TAPS == 1) return correlate_rows<1>;
  else return taps == TAPS ? correlate_rows<TAPS> : correlate_rows_of<TAPS - 1>(taps);
}
