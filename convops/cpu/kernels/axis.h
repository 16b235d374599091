// Which positions of x and y a tap links, along one dimension.
#pragma once
#include "tensor.h"

// Most divisors here are 1, and a division is slow.
INLINE Int quotient_up(Int a, Int b) { return b == 1 ? a : ceil_div(a, b); }

// The taps that reach one position of a result, in the order of the positions that they read.
struct Links {
  Int source, tap, count, source_step, tap_step;

  INLINE Links within(Range sources) const {
    Range kept{quotient_up(sources.begin - source, source_step),
               quotient_up(sources.end - source, source_step)};
    kept = kept.within({0, count});
    return {source + kept.begin * source_step, tap + kept.begin * tap_step, kept.size(), source_step,
            tap_step};
  }
};

// y[o] = Σ w[k] · x[o × stride + k × dilation − offset]. The adjoint, or transposed pass, gives x from y.
struct Axis {
  Int x_size, y_size, taps, stride, offset, dilation;
  Int divisor;  // the greatest that stride and dilation share

  INLINE Int span() const { return dilation * (taps - 1); }

  // The positions that these of a result read, padding included, and the same without it.
  OUT_OF_LINE Range reach(Range result, bool transposed) const {
    if (!transposed) return Range{result.begin * stride, (result.end - 1) * stride + span() + 1} - offset;
    return {quotient_up(result.begin + offset - span(), stride), quotient_up(result.end + offset, stride)};
  }
  INLINE Range sources(Range result, bool transposed) const {
    return reach(result, transposed).within({0, transposed ? y_size : x_size});
  }

  OUT_OF_LINE Links links(Int position, bool transposed) const {
    if (!transposed) return {position * stride - offset, 0, taps, dilation, 1};
    const Int scaled = position + offset - span();  // for the last tap
    if (stride == 1) return {scaled, taps - 1, taps, dilation, -1};
    const Int period = stride / divisor;
    Int skipped = 0;
    while (skipped < min(period, taps) && (scaled + skipped * dilation) % stride) skipped++;
    const Int count = skipped < period ? ceil_div(taps - skipped, period) : 0;
    return {(scaled + skipped * dilation) / stride, taps - 1 - skipped, count, dilation / divisor, -period};
  }
};
