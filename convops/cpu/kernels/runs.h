// The innermost loops of tiles.cpp, on vectors of floats.
//
// A filter is cut into segments of a few taps, which lie as far apart in the source as the results of a run
// do. A loaded vector then serves every tap of the segment, and the same few loops serve every filter.
#pragma once
#include "pace.h"
#include "pairs.h"

// A run's sums fill the registers that the weights of a segment and one vector of the source leave.
constexpr int LONGEST_SEGMENT = 3, LONGEST_RUN = min(16, REGISTERS - LONGEST_SEGMENT - 1);

// Whether the first and the last vector of a window are padding that is not in memory.
struct Ends {
  bool first, last;
};

INLINE Floats load_unless(bool is_padding, const char* at) {
  static const Floats zero{};
  return load(is_padding ? (const float*)&zero : (const float*)at);
}

// `count` segments that follow each other. Offsets are in bytes, but those in the filter in vectors.
struct Segments {
  // The number of taps, or the longest segment for one half of a run, while the other half reads padding.
  enum Kind : Int { FIRST_HALF = LONGEST_SEGMENT + 1, SECOND_HALF };
  static constexpr int SHORTEST_HALVED = 10;

  Int source, tap, kind, count;
  Ends ends;
};

// Runs that lie one below the other.
struct Column {
  Int target;
  const Segments *begin, *end;
};

// A row of the target, with the first row of the source and of the filter that it takes, and how many.
struct Row {
  Int target, source, tap, count;
};

// How results reach the target. Only whole cache lines are worth streaming.
enum class Store { FLOATS, BFLOAT16S, STREAMED };
constexpr bool STREAMS_VECTORS = sizeof(Floats) == CACHE_LINE;

struct Runs {
  const Column *columns, *columns_end;
  const Row *rows, *rows_end;
  Int source_step, target_step;               // along a run
  Int source_hop, tap_hop;                    // from a tap of some segments to the next
  Int source_pitch, tap_pitch;                // from a row to the next
  Int work;                                   // of a run
  Store store;
};

template <int TAPS, int LENGTH, bool PAIRED>
INLINE void add_segments(const Runs& runs, const char* sources, const Floats* filters, Int count, Int rows,
                         Ends ends, Floats* sums) {
  const Stride step(runs.source_step);
  do {
    const Rows<PAIRED> row(rows);
    const char* source = sources;
    const Floats* filter = filters;
    Int left = count;
    do {
      Floats weights[TAPS];
      UNROLL for (int k = 0; k < TAPS; k++) weights[k] = opaque(filter[k * runs.tap_hop]);
      const char* window = source;
      UNROLL for (int j = 0; j < LENGTH + TAPS - 1; j++) {
        const bool is_padding = !PAIRED && ((j == 0 && ends.first) || (j == LENGTH + TAPS - 2 && ends.last));
        const Floats value = row.own(load_unless(is_padding, step.walk(window, j)));
        if (TAPS > 2 && j >= 2) row.add_product(weights[2 % TAPS], value, sums[j - 2]);
        if (TAPS > 1 && j >= 1 && j <= LENGTH) row.add_product(weights[1 % TAPS], value, sums[j - 1]);
        if (j < LENGTH) row.add_product(weights[0], value, sums[j]);
      }
      source += TAPS * runs.source_hop, filter += TAPS * runs.tap_hop;
    } while (__builtin_expect(--left, 0));
    sources += row.AT_ONCE * runs.source_pitch, filters += row.AT_ONCE * runs.tap_pitch;
  } while ((rows -= Rows<PAIRED>::AT_ONCE) > 0);
}

// y from x, or x from y.
template <int LENGTH, bool PAIRED>
OUT_OF_LINE void convolve_runs(const Runs& runs, const char* source, const Floats* filter, const Floats* bias,
                               char* targets, Pace& pace) {
  constexpr int HALF = LENGTH / 2;
  for (const Column* column = runs.columns; column < runs.columns_end; column++) {
    char* target = targets + column->target;
    for (const Row* row = runs.rows; row < runs.rows_end; row++) {
      pace.advance(runs.work);
      Floats sums[LENGTH];
      UNROLL for (int r = 0; r < LENGTH; r++) sums[r] = *bias;
      const Int rows = row->count;
      for (const Segments* some = column->begin; rows && some < column->end; some++) {
        const char* x = source + (some->source + row->source);
        const Floats* w = filter + (some->tap + row->tap);
        const Int kind = some->kind, count = some->count;
        if (kind == 3) {
          add_segments<3, LENGTH, PAIRED>(runs, x, w, count, rows, some->ends, sums);
        } else if (kind == 2) {
          add_segments<2, LENGTH, PAIRED>(runs, x, w, count, rows, some->ends, sums);
        } else if (LENGTH < Segments::SHORTEST_HALVED || kind == 1) {
          add_segments<1, LENGTH, PAIRED>(runs, x, w, count, rows, some->ends, sums);
        } else if constexpr (LENGTH >= Segments::SHORTEST_HALVED) {
          const char* later = x + HALF * runs.source_step;
          if (kind == Segments::FIRST_HALF) add_segments<3, HALF, PAIRED>(runs, x, w, count, rows, {}, sums);
          else add_segments<3, LENGTH - HALF, PAIRED>(runs, later, w, count, rows, {}, sums + HALF);
        }
      }
      const Stride step(runs.target_step);
      char* results = target + row->target;
      if (STREAMS_VECTORS && !PAIRED && runs.store == Store::STREAMED) {
        UNROLL for (int r = 0; r < LENGTH; r++) stream((float*)step.walk(results, r), sums[r]);
      } else if (HAS_BFLOAT16 && runs.store == Store::BFLOAT16S) {
        UNROLL for (int r = 0; r < LENGTH; r++) store((BFloat16*)step.walk(results, r), sums[r]);
      } else {
        UNROLL for (int r = 0; r < LENGTH; r++) store((float*)step.walk(results, r), sums[r]);
      }
    }
  }
}

struct RunKernel {
  int length;
  decltype(&convolve_runs<1, false>) function;
};

// Each length takes time to compile, so there are only some. This finds the one that is quickest on a row.
template <bool PAIRED, int... LENGTHS>
OUT_OF_LINE RunKernel quickest_of(Int row) {
  static constexpr RunKernel KERNELS[] = {{LENGTHS, convolve_runs<LENGTHS, PAIRED>}...};
  // Fewer sums than this wait for each other, and a run has a cost of its own.
  constexpr int FEWEST = PAIRED ? 12 : 9, OVERHEAD = 2;
  auto cost = [row](int length) { return ceil_div(row, length) * (max(length, FEWEST) + OVERHEAD); };
  RunKernel best = KERNELS[0];
  ROLLED for (const RunKernel* other = KERNELS; other < KERNELS + sizeof...(LENGTHS); other++) {
    if (other->length <= row && cost(other->length) < cost(best.length)) best = *other;
  }
  return best;
}

INLINE RunKernel run_kernel(Int row, bool paired) {
  if constexpr (HAS_BFLOAT16) {
    if (paired) return quickest_of<true, 1, 7, 11, 14, 16>(row);
  }
  if constexpr (LONGEST_RUN < 16) return quickest_of<false, 1, 2, 3, 4, 5, 7, 8, 10, 11, LONGEST_RUN>(row);
  else return quickest_of<false, 1, 2, 3, 4, 5, 7, 8, 10, 14, LONGEST_RUN>(row);
}

// w from x and y. The registers hold a few sums for each tap of a segment, and a vector of x.
constexpr int LONGEST_CORRELATION = 5;

struct Products {
  Int x_step, y_step, tap_step, x_pitch, y_pitch;
};

template <int TAPS, bool PAIRED>
OUT_OF_LINE void correlate_rows(const Products& steps, const char* x_row, const char* y_row, Int length,
                                Int rows, Ends ends, Floats* totals) {
  // After a turn each vector of x is back in its register. The chains of sums hide each other's latency.
  constexpr int TURN = TAPS < 3 ? 4 : TAPS == 3 && PAIRED ? 6 : TAPS;
  constexpr int CHAINS = !PAIRED ? min(ceil_div(8, TAPS), 4) : TAPS < 5 ? TURN : 3;
  constexpr int AT_ONCE = Rows<PAIRED>::AT_ONCE;
  Floats sums[CHAINS][TAPS] = {}, held[TAPS];
  const Stride x_step(steps.x_step), y_step(steps.y_step);
  if (PAIRED || TAPS == 1) ends = {};
  for (; rows > 0; rows -= AT_ONCE, x_row += AT_ONCE * steps.x_pitch, y_row += AT_ONCE * steps.y_pitch) {
    const Rows<PAIRED> row(rows);
    UNROLL for (int k = 0; k < TAPS - 1; k++) held[k] =
        row.own(load_unless(k == 0 && ends.first, x_row + k * steps.x_step));
    const char *x = x_row + (TAPS - 1) * steps.x_step, *y = y_row;
    auto turn = [&](Int count) INLINE_LAMBDA {
      const char *xs = x, *ys = y;
      UNROLL for (int r = 0; r < TURN; r++) {
        if (r == count) break;
        held[(r + TAPS - 1) % TAPS] = row.own(load((const float*)x_step.walk(xs, r)));
        Floats grad = opaque(load((const float*)y_step.walk(ys, r)));
        UNROLL for (int k = 0; k < TAPS; k++)
            row.add_product(grad, held[(r + k) % TAPS], sums[r % CHAINS][k]);
      }
    };
    Int left = length - ends.last;
    ROLLED for (; left >= TURN; left -= TURN, x += TURN * steps.x_step, y += TURN * steps.y_step) turn(TURN);
    turn(left);
    if (ends.last) {
      const Floats grad = load((const float*)(y_row + (length - 1) * steps.y_step));
      UNROLL for (int k = 0; k < TAPS - 1; k++) {
        const Int j = length - 1 + k;
        row.add_product(grad, load_unless(j == 0 && ends.first, x_row + j * steps.x_step), sums[0][k]);
      }
    }
  }
  UNROLL for (int k = 0; k < TAPS; k++) {
    UNROLL for (int chain = 1; chain < CHAINS; chain++) sums[0][k] += sums[chain][k];
    totals[k * steps.tap_step] += sums[0][k];
  }
}

using CorrelationKernel = decltype(&correlate_rows<1, false>);

template <int TAPS = LONGEST_CORRELATION>
INLINE CorrelationKernel correlation_kernel(Int taps, bool paired) {
  if constexpr (TAPS > 1) {
    if (taps < TAPS) return correlation_kernel<TAPS - 1>(taps, paired);
  }
  return paired ? correlate_rows<TAPS, HAS_BFLOAT16> : correlate_rows<TAPS, false>;
}
