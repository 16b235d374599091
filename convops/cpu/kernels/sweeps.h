// The three primitives over one box of positions: row by row, run by run, and then block by block,
// which is the order in which a channels-last tensor lies in memory.
#pragma once
#include "filters.h"
#include "runs.h"

// y[o] = Σ w[k] · x[o × stride + k × dilation − offset], along one dimension.
struct Axis {
  Int x_size, y_size, taps, stride, offset, dilation;

  Int span() const { return dilation * (taps - 1); }

  // The x that these y read, and the y that read these x.
  Range read_by(Range y) const {
    return (Range{y.begin * stride, (y.end - 1) * stride + span() + 1} - offset).within({0, x_size});
  }
  Range readers_of(Range x) const {
    return Range{ceil_div(x.begin + offset - span(), stride), ceil_div(x.end + offset, stride)}.within(
        {0, y_size});
  }

  // The position that tap k links with this one, or −1 where the adjoint's stride steps over it.
  template <class Pass>
  INLINE Int linked(Int position, Int k) const {
    if constexpr (!Pass::TRANSPOSED) return position * stride + k * dilation - offset;
    Int scaled = position + offset - k * dilation;
    if (stride <= 2) return scaled & (stride - 1) ? -1 : scaled >> (stride - 1);  // spares a slow division
    return scaled % stride ? -1 : scaled / stride;
  }
};

// Where a run lies in the box that a sweep goes over.
struct Run {
  Int d, h, w, spacing;
  Mask present;
};

// The vectors of a run or of a window, in any block.
template <class Element>
struct Strip {
  Element* data;
  Int step, block_stride, last_block;
  Int ahead;     // the distance at which to prefetch, or 0
  bool gapless;  // whether the blocks of a sweep fill the memory from each vector to the next

  INLINE Element* of(Int block) const { return data + min(block * block_stride, last_block); }

  template <int LENGTH, class Function>
  INLINE void each(Int block, Mask present, Function function) const {
    walk<LENGTH>(of(block), step, present, [](int) {}, function);
  }

  // The processor's own prefetcher loses track of this many streams. Where it can, each block asks for
  // its share of the next run in the order of memory, which that prefetcher then follows.
  template <int LENGTH>
  INLINE void prefetch(Int block, Int row = 0) const {
    if (!ahead || block % ceil_div(CACHE_LINE, LANES * sizeof(Element))) return;
    auto one = [](int, Element* at) INLINE_LAMBDA { ::prefetch(at); };
    Element* first = gapless ? data + block * LENGTH * LANES : of(block);
    Int apart = gapless ? CACHE_LINE / sizeof(Element) : step;
    walk<LENGTH>(first + row + ahead, apart, Mask(), [](int) {}, one);
  }
};

// A box of one sample with its channels side by side: in the caller's tensor, or a copy in scratch.
template <class Element>
struct View {
  Element* data;
  Box box;
  Int origin, stride[3], block_stride, last_block;
  bool prefetches, gapless;

  INLINE Int row(Int d, Int h) const { return d * stride[DEPTH] + h * stride[HEIGHT]; }

  // `length` is how far the next run is from this one, in vectors.
  INLINE Strip<Element> strip(Int row, Int w, Int spacing, Int length) const {
    Int step = spacing * stride[WIDTH];
    Element* first = data + (origin + row + w * stride[WIDTH]);
    return {first, step, block_stride, last_block, prefetches ? length * step : 0, gapless && spacing == 1};
  }

  template <int LENGTH>
  INLINE Strip<Element> strip(const Run& run) const {
    return strip(row(run.d, run.h), run.w, run.spacing, LENGTH);
  }
};

// One row of the filter, and the row of the source that it reads.
struct FilterRow {
  Int source, first_tap;
};

struct Sweep {
  const Axis* axes;
  Range blocks;
  FilterRow* rows;  // room for all of a filter's

  // Lists the rows that fall inside the source, and returns their end.
  template <class Pass, class Element>
  INLINE const FilterRow* list_rows(const View<Element>& source, Int d, Int h) const {
    FilterRow* __restrict row = rows;
    for (Int kd = 0; kd < axes[DEPTH].taps; kd++) {
      Int depth = axes[DEPTH].linked<Pass>(d, kd);
      if (!source.box.along[DEPTH].holds(depth)) continue;
      for (Int kh = 0; kh < axes[HEIGHT].taps; kh++) {
        Int height = axes[HEIGHT].linked<Pass>(h, kh);
        if (!source.box.along[HEIGHT].holds(height)) continue;
        *row++ = {source.row(depth, height), (kd * axes[HEIGHT].taps + kh) * axes[WIDTH].taps};
      }
    }
    return row;
  }

  // The rows of x that the row of y before this one has not read.
  template <int LENGTH, class Element>
  INLINE void prefetch_new_rows(const Strip<Element>& windows, Int block, const FilterRow* begin,
                                const FilterRow* end) const {
    if (!windows.ahead) return;
    for (Int i = min(end - begin, axes[HEIGHT].stride); i > 0; i--)
      windows.template prefetch<LENGTH>(block, end[-i].source);
  }

  // A filter row is one call of runs.h, or is SPLIT into several.
  INLINE Int row_taps() const { return SPLIT ? axes[WIDTH].taps : TAPS; }
  // runs.h knows no dilation, and no stride where TAPS is 1. Spacing out a run's vectors provides them.
  INLINE Int x_spacing() const { return TAPS > 1 ? axes[WIDTH].dilation : axes[WIDTH].stride; }
  INLINE Int y_spacing() const { return TAPS > 1 ? axes[WIDTH].dilation : 1; }

  // Calls `function(run, rows, end of rows)` for the runs of a box, the first of each row from `start`.
  template <class Pass, class Element, class Function>
  INLINE void each_run(const View<Element>& source, const Box& box, Int start, Int spacing,
                       Function function) const {
    const Range columns = box.along[WIDTH];
    for (Int d = box.along[DEPTH].begin; d < box.along[DEPTH].end; d++) {
      for (Int h = box.along[HEIGHT].begin; h < box.along[HEIGHT].end; h++) {
        const FilterRow* end = list_rows<Pass>(source, d, h);
        for (Int phase = start; phase < min(start + spacing, columns.end); phase++) {
          for (Int w = phase; w < columns.end; w += Pass::LENGTH * spacing) {
            function(Run{d, h, w, spacing, Mask(w, spacing, Pass::LENGTH, columns)}, rows, end);
          }
        }
      }
    }
  }

  // For each run of the box, `finisher(run)` gives a function that takes a block and its sums.
  template <class Pass, bool BIASED, class Element, class Finisher>
  OUT_OF_LINE void convolve(const View<Element> source, const Filters& filters, const Box box,
                            Finisher finisher) const {
    constexpr bool TRANSPOSED = Pass::TRANSPOSED;
    constexpr int ADVANCE = TRANSPOSED ? Pass::LENGTH / STRIDE : Pass::LENGTH * STRIDE;
    const Axis axis = axes[WIDTH];
    const Int spacing = TRANSPOSED ? x_spacing() : y_spacing();
    const Int source_spacing = TRANSPOSED ? y_spacing() : x_spacing();
    const Int taps = row_taps(), pitch = filters.pitch;
    const Range inside = source.box.along[WIDTH], blocks = this->blocks;
    Int start = box.along[WIDTH].begin;
    if (TRANSPOSED) start = floor_div(start + axis.offset, STRIDE) * STRIDE - axis.offset;
    const Floats* const first_filter = filters.of(blocks.begin);

    each_run<Pass>(source, box, start, spacing, [&](Run run, auto* begin, auto* end) INLINE_LAMBDA {
      // The first tap that reaches this run, the distance to the next that does, and the same in the source.
      Int first_tap = 0, tap_step = TAPS, first = axis.linked<Forward>(run.w, 0),
          shift = TAPS * axis.dilation;
      if constexpr (TRANSPOSED) {
        first = (run.w + axis.offset) / STRIDE - Pass::BEFORE * source_spacing, shift = -shift;
        if (TAPS == 1 && spacing > 1) {
          while (first_tap < taps && first % spacing) first_tap++, first -= axis.dilation;
          while (shift % spacing && tap_step < taps) tap_step++, shift -= axis.dilation;
          first /= spacing, shift /= spacing;
        }
      }
      const Mask whole_row(first, source_spacing, Pass::WINDOW, inside);
      const Strip<Element> windows = source.strip(0, first, source_spacing, ADVANCE);
      const auto finish = finisher(run);
      const Floats* filter = first_filter;
      for (Int block = blocks.begin; block < blocks.end; block++, filter += pitch) {
        if (TRANSPOSED && begin < end) windows.template prefetch<ADVANCE>(block, begin->source);
        if (!TRANSPOSED) prefetch_new_rows<ADVANCE>(windows, block, begin, end);
        Floats sums[Pass::LENGTH];
        UNROLL for (Floats& sum : sums) sum = BIASED ? filter[pitch - 1] : Floats{};
        for (Int k = first_tap, moved = 0; k < taps; k += tap_step, moved += shift) {
          Mask present = SPLIT ? Mask(first + moved, source_spacing, Pass::WINDOW, inside) : whole_row;
          const Element* window = windows.of(block) + moved * source.stride[WIDTH];
          for (const FilterRow* row = begin; row < end; row++) {
            convolve_run<Pass>(window + row->source, windows.step, present, filter + row->first_tap + k,
                               sums);
          }
        }
        finish(block, sums);
      }
    });
  }

  // Adds the box's share of the gradients of weight and bias to `totals`, which is laid out as `Filters`.
  template <class Element, class Gradient>
  OUT_OF_LINE void correlate(const View<Element> x, const View<Gradient> y, const Box box, Floats* totals,
                             Int pitch) const {
    constexpr int LENGTH = Correlation::LENGTH;
    const Axis axis = axes[WIDTH];
    const Int spacing = x_spacing(), taps = row_taps();
    const Range inside = x.box.along[WIDTH], blocks = this->blocks;

    each_run<Correlation>(
        x, box, box.along[WIDTH].begin, y_spacing(), [&](Run run, auto* begin, auto* end) INLINE_LAMBDA {
          const Int first = axis.linked<Forward>(run.w, 0);
          const Mask whole_row(first, spacing, Correlation::WINDOW, inside);
          const Strip<Element> windows = x.strip(0, first, spacing, LENGTH * STRIDE);
          const Strip<Gradient> grads = y.template strip<LENGTH>(run);
          Floats* total = totals;
          for (Int block = blocks.begin; block < blocks.end; block++, total += pitch) {
            prefetch_new_rows<LENGTH * STRIDE>(windows, block, begin, end);
            Floats held[LENGTH] = {}, sums[2] = {};
            grads.template each<LENGTH>(block, run.present, [&](int r, const Gradient* at) INLINE_LAMBDA {
              sums[r % 2] += held[r] = load(at);
            });
            total[pitch - 1] += sums[0] + sums[1];
            for (Int k = 0; k < taps; k += TAPS) {
              Int moved = k * axis.dilation;
              Mask present = SPLIT ? Mask(first + moved, spacing, Correlation::WINDOW, inside) : whole_row;
              const Element* window = windows.of(block) + moved * x.stride[WIDTH];
              for (const FilterRow* row = begin; row < end; row++) {
                correlate_run(window + row->source, windows.step, present, held, run.present,
                              total + row->first_tap + k);
              }
            }
          }
        });
  }
};
