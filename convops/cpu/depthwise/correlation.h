// The weight's gradient, from panels of x and y.
//
// The microkernel holds a few sums for each tap of a segment, and slides along a row with as many vectors of
// x in registers. The tile goes by bands of rows, which stay in the first-level cache for all taps.
#pragma once
#include "panel.h"

constexpr int LONGEST_CORRELATION = 5;  // taps in a segment

// A segment, and the positions of one phase of a row at which any of its taps is inside x.
struct Strip {
  void (*kernel)(const Strip&, const char* x, const char* y, Int rows, Floats* totals);
  Int x, y, tap, length;
  Range inside;                  // the steps from `x` that are not padding
  Int x_step, y_step, tap_step;  // along it; the first two in bytes
  Int x_row, y_row;
};

template <int TAPS, bool PAIRED>
OUT_OF_LINE void correlate_rows(const Strip& strip, const char* x_row, const char* y_row, Int rows,
                                Floats* totals) {
  // After a turn each vector of x is back in its register. The chains of sums hide each other's latency.
  constexpr int TURN = TAPS < 3 ? 4 : TAPS == 3 && PAIRED ? 6 : TAPS;
  constexpr int CHAINS = !PAIRED ? min(ceil_div(8, TAPS), 4) : TAPS < 5 ? TURN : 3;
  constexpr int ROWS = Arithmetic<PAIRED>::ROWS;
  static const Floats ZEROS{};
  Floats sums[CHAINS][TAPS] = {}, held[TAPS];
  const Stride x_step(strip.x_step), y_step(strip.y_step);
  for (; rows > 0; rows -= ROWS, x_row += ROWS * strip.x_row, y_row += ROWS * strip.y_row) {
    const Arithmetic<PAIRED> arithmetic(rows);
    auto x_at = [&](const char* at, bool is_inside) INLINE_LAMBDA {
      return arithmetic.factor(load(is_inside ? (const float*)at : (const float*)&ZEROS));
    };
    const char *x = x_row, *y = y_row;
    UNROLL for (int k = 0; k < TAPS - 1; k++) held[k] = x_at(x_step.walk(x, k), strip.inside.holds(k));
    x = x_row + (TAPS - 1) * strip.x_step;
    // Of so many positions, for the first `unpadded` of which the last tap is inside.
    auto turn = [&](Int count, Int unpadded) INLINE_LAMBDA {
      const char *xs = x, *ys = y;
      UNROLL for (int r = 0; r < TURN; r++) {
        held[(r + TAPS - 1) % TAPS] = x_at(x_step.walk(xs, r), r < unpadded);
        const Floats grad = opaque(load((const float*)y_step.walk(ys, r)));
        Floats* chain = sums[r % CHAINS];
        UNROLL for (int k = 0; k < TAPS; k++) arithmetic.add_product(grad, held[(r + k) % TAPS], chain[k]);
        if (r + 1 >= count) break;
      }
      x += TURN * strip.x_step, y += TURN * strip.y_step;
    };
    Int left = strip.length, unpadded = strip.inside.end - (TAPS - 1);
    ROLLED for (; unpadded >= TURN; left -= TURN, unpadded -= TURN) turn(TURN, TURN);
    ROLLED for (; left > 0; left -= TURN, unpadded -= TURN) turn(left, unpadded);
  }
  UNROLL for (int k = 0; k < TAPS; k++) {
    UNROLL for (int chain = 1; chain < CHAINS; chain++) sums[0][k] += sums[chain][k];
    totals[k * strip.tap_step] += sums[0][k];
  }
}

template <int TAPS = LONGEST_CORRELATION>
INLINE decltype(Strip::kernel) correlate_kernel(Int taps, bool paired) {
  if constexpr (TAPS > 1) {
    if (taps < TAPS) return correlate_kernel<TAPS - 1>(taps, paired);
  }
  return paired ? correlate_rows<TAPS, HAS_BFLOAT16> : correlate_rows<TAPS, false>;
}

class Correlation {
 public:
  // `box` has the positions of y that count. False if there is not enough memory.
  OUT_OF_LINE bool prepare(const Plan& plan, const Panel& x, const Panel& y, const Box& box) {
    constexpr Int BAND_VECTORS = (24 << 10) / sizeof(Floats);
    plan_ = &plan, x_ = &x, y_ = &y, box_ = box, at_once_ = plan.planar ? LANES : 1;
    const Int row_vectors = x.box.along[WIDTH].size() * plan.axes[HEIGHT].stride + box.along[WIDTH].size();
    // Of paired rows, only every other is read.
    band_ = max(BAND_VECTORS / row_vectors, 1) * (plan.paired ? 2 : at_once_);
    tail_ = tail_memory_.reserve(plan.planar ? filter_shape(plan).weights() : 0);
    return tail_ && list_strips();
  }

  // Adds a block's gradients to `totals`, which are laid out as its filters.
  OUT_OF_LINE void run(Int block, Floats* totals, Prefetcher& prefetcher) const {
    const Range height = box_.along[HEIGHT];
    const int left = height.size() % at_once_;
    add_rows(block, {height.begin, height.end - left}, totals, prefetcher);
    if (!left) return;
    // The lanes beyond a planar column are dropped: their y is zero, but their x need not be finite.
    const Int taps = filter_shape(*plan_).weights();
    clear(tail_, taps);
    add_rows(block, {height.end - left, height.end}, tail_, prefetcher);
    for (Int k = 0; k < taps; k++) totals[k] += lane_numbers() < left ? tail_[k] : Floats{};
  }

 private:
  INLINE bool list_strips() {
    const Stencil stencil{plan_->axes[WIDTH], false};
    const Range width = box_.along[WIDTH], real = x_->box.along[WIDTH];
    const Phases phases(stencil, width.size());
    Strip* strip = strips_ = strip_memory_.reserve_for<Strip>(phases.count * stencil.taps);
    if (!strip) return false;
    for (Int w = width.begin; real.size() && w < width.begin + phases.count; w++) {
      phases.each_segment(stencil.window(w), LONGEST_CORRELATION, [&](const Window& first, Int taps) {
        const Range inside = steps_within(first.source, phases.source, real);
        const Range results{0, quotient_up(width.end - w, phases.count)};
        const Range some = results.within({inside.begin - (taps - 1), inside.end});
        if (!some.size() || !inside.size()) return;
        strip->kernel = correlate_kernel(taps, plan_->paired);
        strip->x = (first.source + some.begin * phases.source) * x_->pitch[WIDTH];
        strip->y = (w + some.begin * phases.count) * y_->pitch[WIDTH];
        strip->tap = first.tap, strip->tap_step = phases.tap_hop;
        strip->length = some.size();
        strip->inside = (inside - some.begin).within({0, some.size() + taps - 1});
        strip->x_step = phases.source * x_->pitch[WIDTH], strip->y_step = phases.count * y_->pitch[WIDTH];
        strip->x_row = at_once_ * plan_->axes[HEIGHT].stride * x_->pitch[HEIGHT];
        strip->y_row = at_once_ * y_->pitch[HEIGHT];
        strip++;
      });
    }
    strips_end_ = strip;
    return true;
  }

  OUT_OF_LINE void add_rows(Int block, Range height, Floats* totals, Prefetcher& prefetcher) const {
    const Int plane_taps = plan_->axes[HEIGHT].taps * plan_->axes[WIDTH].taps;
    const Int filter_taps = plan_->axes[DEPTH].taps * plane_taps;
    for (Int d = box_.along[DEPTH].begin; d < box_.along[DEPTH].end; d++) {
      const Window planes = Stencil{plan_->axes[DEPTH], false}.window(d).within(x_->box.along[DEPTH]);
      for (Int top = height.begin; top < height.end; top += band_) {
        Floats* filter = totals;
        for (Int j = 0; j < y_->channels; j++) {
          for (Int i = 0; i < x_->channels; i++, filter += filter_taps) {
            for (Window plane = planes; plane.count > 0; plane = plane.from(1)) {
              add_band(x_->at(block, i, plane.source, 0, 0), y_->at(block, j, d, 0, 0),
                       height.within({top, top + band_}), filter + plane.tap * plane_taps, prefetcher);
            }
          }
        }
      }
    }
  }

  // Of one plane of one filter. `x` and `y` are where position 0 of their planes would be.
  INLINE void add_band(const char* x, const char* y, Range band, Floats* totals,
                       Prefetcher& prefetcher) const {
    const Axis& axis = plan_->axes[HEIGHT];
    const Int row_taps = plan_->axes[WIDTH].taps, row_work = box_.along[WIDTH].size() * row_taps;
    for (Int k = 0; k < axis.taps; k++, totals += row_taps) {
      const Int first = k * axis.dilation - axis.offset;
      const Range readers = steps_within(first, axis.stride, x_->box.along[HEIGHT]);
      const Range rows = plan_->planar ? band : band.within(readers);  // planar padding is in the panel
      const Int count = plan_->planar ? ceil_div(rows.size(), LANES) : rows.size();
      prefetcher.advance(count * row_work >> plan_->paired);
      const char* x_row = x + (first + rows.begin * axis.stride) * x_->pitch[HEIGHT];
      const char* y_row = y + rows.begin * y_->pitch[HEIGHT];
      for (const Strip* strip = strips_; count && strip < strips_end_; strip++) {
        strip->kernel(*strip, x_row + strip->x, y_row + strip->y, count, totals + strip->tap);
      }
    }
  }

  const Plan* plan_;
  const Panel *x_, *y_;
  Box box_;
  Int at_once_, band_;  // the rows in a vector, and in a band
  Strip *strips_, *strips_end_;
  Floats* tail_;
  Scratch strip_memory_, tail_memory_;
};
