// The microkernel of the forward and the adjoint.
//
// It holds the sums of a run, up to LENGTH results of one phase of a row, in registers, and adds one segment
// of each row of the filter at a time. A loaded vector serves every tap of the segment, so three taps take
// one load for three multiply-adds, and the same few loops serve every filter. It skips the padding.
#pragma once
#include "../simd/activations.h"
#include "../simd/prefetch.h"
#include "pairs.h"

// The sums fill the registers that the weights of a segment and one vector of the source leave.
constexpr int LONGEST_SEGMENT = 3, LONGEST_RUN = min(16, REGISTERS - LONGEST_SEGMENT - 1);

// Into the source and into the filter. These and all other offsets are in bytes.
struct Offsets {
  Int source, filter;

  INLINE Offsets operator+(Offsets other) const { return {source + other.source, filter + other.filter}; }
};

template <class Entry>
struct Span {
  const Entry *first, *last;

  INLINE const Entry* begin() const { return first; }
  INLINE const Entry* end() const { return last; }
};

struct Segment {
  Offsets start;
  Int taps;
  Range inside;  // the steps from its start that are not padding
};

// The runs that lie one below the other. They start `first` results into their phase, whose segments they
// share.
struct Column {
  Int target, source, first, length;
  Span<Segment> segments;
};

// A row of the target, with the first row of the source and of the filter that it takes, and how many.
struct Row {
  Int target;
  Offsets start;
  Int count;
};

// All that the microkernel knows of a tile.
struct Schedule {
  Span<Column> columns;
  Span<Row> rows;
  Offsets step;        // from a tap of a segment to the next; in the source also along a run
  Offsets row, block;  // from a row of the filter to the next, and a block
  Int target_step, target_block;
  Int bias_pitch;  // in vectors
  Int work;        // of a run
  Activation activation;
  Layout::Type target_type;
  bool streams;  // whether results go round the caches
};

// Where the first of some blocks lies. The bias may be null.
struct Pointers {
  const char *source, *filter;
  const Floats* bias;
  char* target;
  Int blocks;
};

// `inside` are the vectors of the run's window that are not padding.
template <int TAPS, bool PAIRED, class Element, int LENGTH>
INLINE void add_segment(const Schedule& schedule, const char* source, const char* filter, Int rows,
                        Range inside, Floats (&sums)[LENGTH]) {
  constexpr int ROWS = Arithmetic<PAIRED>::ROWS, WINDOW = LENGTH + TAPS - 1;
  const Stride step(schedule.step.source);
  do {
    const Arithmetic<PAIRED> arithmetic(rows);
    Floats weights[TAPS];
    UNROLL for (int k = 0; k < TAPS; k++) {
      weights[k] = arithmetic.factor(load((const float*)(filter + k * schedule.step.filter)));
    }
    const char *next = source, *window[WINDOW];
    UNROLL for (int j = 0; j < WINDOW; j++) window[j] = step.walk(next, j);
    UNROLL for (int j = 0; j < WINDOW; j++) {  // the compiler makes one jump of the tests at the start
      if (j < inside.begin) continue;
      const Floats value = arithmetic.factor(load((const Element*)window[j]));
      UNROLL for (int k = TAPS - 1; k >= 0; k--) {
        if (k <= j && j - k < LENGTH) arithmetic.add_product(weights[k], value, sums[j - k]);
      }
      if (__builtin_expect(j + 1 >= inside.end, 0)) break;
    }
    source += ROWS * schedule.row.source, filter += ROWS * schedule.row.filter;
  } while ((rows -= ROWS) > 0);
}

template <int LENGTH>
INLINE void store_run(const Schedule& schedule, char* target, Int length, Floats (&sums)[LENGTH]) {
  if (schedule.activation.kind != Activation::NONE) {
    Floats copy[LENGTH];  // passing the sums themselves would keep them in memory all along
    UNROLL for (int r = 0; r < LENGTH; r++) copy[r] = sums[r];
    activate(schedule.activation, copy, length);
    UNROLL for (int r = 0; r < LENGTH; r++) sums[r] = copy[r];
  }
  const Stride step(schedule.target_step);
  auto store_all = [&](auto* first, bool streams) INLINE_LAMBDA {
    UNROLL for (int r = 0; r < LENGTH; r++) {
      if (streams) stream(step.walk(first, r), sums[r]);
      else store(step.walk(first, r), sums[r]);
      if (__builtin_expect(r + 1 >= length, 0)) break;
    }
  };
  if (sizeof(Floats) == CACHE_LINE && schedule.streams) store_all((float*)target, true);
  else if (schedule.target_type == Layout::FLOAT32) store_all((float*)target, false);
  else if (schedule.target_type == Layout::BFLOAT16) store_all((BFloat16*)target, false);
  else store_all((Float16*)target, false);
}

template <int LENGTH, bool PAIRED, class Element>
INLINE void convolve_run(const Schedule& schedule, const Column& column, Int rows, const char* source,
                         const char* filter, Floats bias, char* target) {
  Floats sums[LENGTH];
  UNROLL for (int r = 0; r < LENGTH; r++) sums[r] = bias;
  for (const Segment& segment : column.segments) {
    const Range inside = (segment.inside - column.first).within({0, column.length + segment.taps - 1});
    if (inside.begin >= inside.end || !rows) continue;
    const char *x = source + segment.start.source, *w = filter + segment.start.filter;
    if (segment.taps == 3) add_segment<3, PAIRED, Element>(schedule, x, w, rows, inside, sums);
    else if (segment.taps == 2) add_segment<2, PAIRED, Element>(schedule, x, w, rows, inside, sums);
    else add_segment<1, PAIRED, Element>(schedule, x, w, rows, inside, sums);
  }
  store_run(schedule, target, column.length, sums);
}

template <int LENGTH, bool PAIRED, class Element>
OUT_OF_LINE void convolve_runs(const Schedule& schedule, const Pointers& first, Prefetcher& prefetcher) {
  for (const Column& column : schedule.columns) {
    for (const Row& row : schedule.rows) {
      const char* source = first.source + column.source + row.start.source;
      const char* filter = first.filter + row.start.filter;
      char* target = first.target + column.target + row.target;
      for (Int i = 0; i < first.blocks; i++) {
        prefetcher.advance(schedule.work);
        const Floats bias = first.bias ? first.bias[i * schedule.bias_pitch] : Floats{};
        convolve_run<LENGTH, PAIRED, Element>(schedule, column, row.count, source, filter, bias, target);
        source += schedule.block.source, filter += schedule.block.filter, target += schedule.target_block;
      }
    }
  }
}

using ConvolveKernel = void (*)(const Schedule&, const Pointers&, Prefetcher&);

// A run that is shorter than its kernel wastes three products for each segment, so there are two lengths.
template <bool PAIRED, class Element>
INLINE ConvolveKernel kernel_of_length(Int length) {
  constexpr int SHORTER = LONGEST_RUN - 2;
  return length > SHORTER ? convolve_runs<LONGEST_RUN, PAIRED, Element>
                          : convolve_runs<SHORTER, PAIRED, Element>;
}

INLINE ConvolveKernel convolve_kernel(Int length, bool paired, Layout::Type source) {
  if (source == Layout::BFLOAT16) return kernel_of_length<false, BFloat16>(length);
  return paired ? kernel_of_length<HAS_BFLOAT16, float>(length) : kernel_of_length<false, float>(length);
}
