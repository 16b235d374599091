// Which positions of its source each position of a result reads, along one dimension.
//
// The forward is y[o] = Σ w[k] · x[o × stride + k × dilation − offset]. The adjoint gives x from y: there a
// position is reached only by the taps that the stride does not step over, and they come in reverse.
#pragma once
#include "../simd/tensor.h"

// Most divisors here are 1, and a division is slow.
INLINE Int quotient_up(Int a, Int b) { return b == 1 ? a : ceil_div(a, b); }

// The i for which `first + i × step` is in a range.
INLINE Range steps_within(Int first, Int step, Range range) {
  return {quotient_up(range.begin - first, step), quotient_up(range.end - first, step)};
}

// The taps that reach one position of a result, in the order of the positions that they read.
struct Window {
  Int source, tap, count, source_step, tap_step;

  INLINE Window from(Int i) const {
    return {source + i * source_step, tap + i * tap_step, count - i, source_step, tap_step};
  }

  INLINE Window within(Range sources) const {
    const Range kept = steps_within(source, source_step, sources).within({0, count});
    Window window = from(kept.begin);
    window.count = kept.size();
    return window;
  }
};

struct Stencil : Axis {
  bool transposed;

  INLINE Int span() const { return dilation * (taps - 1); }

  // The positions that these of a result read, without the padding.
  OUT_OF_LINE Range sources(Range result) const {
    if (transposed) {
      return steps_within(-offset, stride, {result.begin - span(), result.end}).within({0, y_size});
    }
    const Range reach{result.begin * stride, (result.end - 1) * stride + span() + 1};
    return (reach - offset).within({0, x_size});
  }

  OUT_OF_LINE Window window(Int position) const {
    if (!transposed) return {position * stride - offset, 0, taps, dilation, 1};
    const Int scaled = position + offset - span();  // the last tap's source, times the stride
    if (stride == 1) return {scaled, taps - 1, taps, dilation, -1};
    const Int divisor = common_divisor(), period = stride / divisor;
    Int skipped = 0;
    while (skipped < min(period, taps) && (scaled + skipped * dilation) % stride) skipped++;
    const Int count = skipped < period ? ceil_div(taps - skipped, period) : 0;
    return {(scaled + skipped * dilation) / stride, taps - 1 - skipped, count, dilation / divisor, -period};
  }

  // The greatest, of the stride and the dilation.
  INLINE Int common_divisor() const {
    Int a = stride, b = dilation;
    while (b > 1) {
      const Int rest = a % b;
      a = b, b = rest;
    }
    return b ? 1 : a;
  }
};

// How a row of a result is split into phases, so that a microkernel knows neither stride nor dilation.
//
// The results of a phase have the same taps, and their windows are `source` apart. Taps that are as far apart
// as that form a segment: what one reads for a result, the next reads for the result before.
struct Phases {
  Int count, source;  // the first is also the step from one result of a phase to the next
  Int tap_hop;        // within a window, from a tap of a segment to the next
  bool has_segments;  // or else each tap goes by itself

  OUT_OF_LINE Phases(const Stencil& stencil, Int width) {
    constexpr Int SHORTEST_DILATED_PHASE = 6;
    const Int between_taps = stencil.window(0).source_step, unit = stencil.transposed ? stencil.stride : 1;
    Int dilated = stencil.dilation / stencil.common_divisor();
    if (width / unit / dilated < SHORTEST_DILATED_PHASE) dilated = 1;
    count = dilated * unit, source = stencil.transposed ? dilated : dilated * stencil.stride;
    has_segments = source % between_taps == 0;
    tap_hop = has_segments ? source / between_taps : 1;
  }

  // Cuts a window into nearly equal segments. Calls `function(window from its first tap on, taps)` for each.
  template <class Function>
  INLINE void each_segment(const Window& window, Int longest, Function function) const {
    for (Int first = 0; first < min(tap_hop, window.count); first++) {
      Int next = first, left = quotient_up(window.count - first, tap_hop);
      ROLLED for (Int segments = has_segments ? ceil_div(left, longest) : left; segments > 0; segments--) {
        const Int taps = quotient_up(left, segments);
        function(window.from(next), taps);
        next += taps * tap_hop, left -= taps;
      }
    }
  }
};
