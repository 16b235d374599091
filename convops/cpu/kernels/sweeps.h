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
    return Range{ceil_div(x.begin + offset - span(), stride), ceil_div(x.end + offset, stride)}.within({0, y_size});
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

// A box of one sample with its channels side by side: in the caller's tensor, or a copy in scratch.
template <class Element>
struct View {
  Element* data;
  Box box;
  Int origin, stride[3], block_stride, last_block;

  INLINE Int row(Int d, Int h) const { return origin + d * stride[DEPTH] + h * stride[HEIGHT]; }
  INLINE Element* of(Int block) const { return data + min(block * block_stride, last_block); }
};

// One row of the filter, and the row of the source that it reads.
struct FilterRow {
  Int source, first_tap;
};

// Where a run lies in the box that a sweep writes.
struct Run {
  Int block, d, h, w, spacing;
  Mask present;

  template <int LENGTH, class Element, class Function>
  INLINE void each(const View<Element>& view, Function function) const {
    Element* element = view.of(block) + (view.row(d, h) + w * view.stride[WIDTH]);
    Int step = spacing * view.stride[WIDTH];
    UNROLL for (int r = 0; r < LENGTH; r++, element += step) {
      if (__builtin_expect(present >> r & 1, 1)) function(r, element);
    }
  }
};

struct Sweep {
  const Axis* axes;
  Blocks blocks;
  FilterRow* rows;  // room for all of a filter's

  // Lists the rows that fall inside the source, and returns their end.
  template <class Pass, class Element>
  INLINE const FilterRow* list_rows(const View<Element>& source, Int d, Int h) const {
    FilterRow* row = rows;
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

  // The part of the stride that runs.h is not compiled for is taken by spacing out the vectors of x.
  INLINE Int x_spacing() const { return TAPS > 1 ? 1 : axes[WIDTH].stride / STRIDE; }

  // Calls `finish(run, sums)` for each run of the box. The sums start from the bias if `biased`.
  template <class Pass, class Element, class Finish>
  OUT_OF_LINE void convolve(const View<Element> source, const Filters& filters, bool biased, const Box& box,
                            Finish finish) const {
    const Axis axis = axes[WIDTH];
    const Int spacing = Pass::TRANSPOSED ? x_spacing() : 1, source_spacing = Pass::TRANSPOSED ? 1 : x_spacing();
    const Int step = source_spacing * source.stride[WIDTH];
    const Range columns = box.along[WIDTH];
    const Int start = Pass::TRANSPOSED ? floor_div(columns.begin + axis.offset, STRIDE) * STRIDE - axis.offset
                                    : columns.begin;

    auto one_run = [&](Run run, const FilterRow* end) INLINE_LAMBDA {
      const Floats* filter = filters.of(run.block);
      Floats sums[Pass::LENGTH], bias = biased ? filter[filters.pitch - 1] : Floats{};
      UNROLL for (Floats& sum : sums) sum = bias;
      for (Int k = 0; k < axis.taps; k += TAPS) {
        Int first = axis.linked<Forward>(run.w, k);
        if constexpr (Pass::TRANSPOSED) {
          first = (run.w + axis.offset - k * axis.dilation) / STRIDE - Pass::BEFORE;
          if (spacing > 1 && first % spacing) continue;
          if (spacing > 1) first /= spacing;
        }
        Mask present = mask_of<Pass::WINDOW>(first, source_spacing, source.box.along[WIDTH]);
        const Element* window = source.of(run.block) + first * source.stride[WIDTH];
        for (const FilterRow* row = rows; row < end; row++) {
          convolve_run<Pass>(window + row->source, step, present, filter + row->first_tap + k, sums);
        }
      }
      finish(run, sums);
    };

    for (Int d = box.along[DEPTH].begin; d < box.along[DEPTH].end; d++) {
      for (Int h = box.along[HEIGHT].begin; h < box.along[HEIGHT].end; h++) {
        const FilterRow* end = list_rows<Pass>(source, d, h);
        for (Int phase = start; phase < min(start + spacing, columns.end); phase++) {
          for (Int w = phase; w < columns.end; w += Pass::LENGTH * spacing) {
            Mask present = mask_of<Pass::LENGTH>(w, spacing, columns);
            for (Int block = blocks.begin; block < blocks.end; block++) {
              one_run({block, d, h, w, spacing, present}, end);
            }
          }
        }
      }
    }
  }

  // Adds the box's share of the gradients of weight and bias to `totals`, which is laid out as `Filters`.
  template <class Element, class Gradient>
  OUT_OF_LINE void correlate(const View<Element> x, const View<Gradient> y, const Box& box, Floats* totals,
                             Int pitch) const {
    const Axis axis = axes[WIDTH];
    const Int step = x_spacing() * x.stride[WIDTH];
    const Range columns = box.along[WIDTH];
    for (Int d = box.along[DEPTH].begin; d < box.along[DEPTH].end; d++) {
      for (Int h = box.along[HEIGHT].begin; h < box.along[HEIGHT].end; h++) {
        const FilterRow* end = list_rows<Forward>(x, d, h);
        for (Int w = columns.begin; w < columns.end; w += RUN) {
          Int count = min(columns.end - w, RUN);
          for (Int block = blocks.begin; block < blocks.end; block++) {
            Floats grads[RUN] = {}, sum = {}, *total = totals + (block - blocks.begin) * pitch;
            Run run{block, d, h, w, 1, (Mask(1) << count) - 1};
            run.each<RUN>(y, [&](int r, const Gradient* at) INLINE_LAMBDA { sum += grads[r] = load(at); });
            total[pitch - 1] += sum;
            for (Int k = 0; k < axis.taps; k += TAPS) {
              Int first = axis.linked<Forward>(w, k);
              Mask present = mask_of<Forward::WINDOW>(first, x_spacing(), x.box.along[WIDTH]);
              const Element* window = x.of(block) + first * x.stride[WIDTH];
              for (const FilterRow* row = rows; row < end; row++) {
                correlate_run(window + row->source, step, present, grads, count, total + row->first_tap + k);
              }
            }
          }
        }
      }
    }
  }
};
