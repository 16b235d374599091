// y from x, or x from y, between two panels.
//
// The geometry of a box is worked out once, as tables of offsets, and then serves panel after panel.
//
// Where a row of the filter is wider than the source, most segments would meet only a corner of a run. But a
// convolution commutes, so the two then change places: the source is cut into segments, which slide over the
// taps.
#pragma once
#include "convolve.h"
#include "panel.h"

class Convolution {
 public:
  // False if there is not enough memory.
  OUT_OF_LINE bool prepare(const Plan& plan, bool transposed, const Panel& source, const Panel& target,
                           const Activation& activation, bool streams) {
    plan_ = &plan, source_ = &source, target_ = &target, transposed_ = transposed;
    const Int pitch = filter_shape(plan).pitch();
    const Phases phases(stencil(WIDTH), target.box.along[WIDTH].size());
    const Window down = stencil(HEIGHT).window(0), across = stencil(WIDTH).window(0);
    const Offsets step = offsets(phases.source * source.pitch[WIDTH], phases.tap_hop * across.tap_step);
    schedule_.step = plan.commutes ? Offsets{-step.source, -step.filter} : step;
    row_taps_ = down.tap_step * plan.axes[WIDTH].taps;
    schedule_.row = offsets(down.source_step * source.pitch[HEIGHT], row_taps_);
    schedule_.block = offsets(source.block_pitch, pitch);
    schedule_.target_step = phases.count * target.pitch[WIDTH];
    schedule_.target_block = target.block_pitch;
    schedule_.bias_pitch = pitch;
    schedule_.activation = activation;
    schedule_.target_type = target.type;
    schedule_.streams = streams;
    repacked_ = filter_memory_.reserve(pitch * (plan.planar   ? 1
                                                : plan.paired ? plan.panel_groups / LANES
                                                              : 0));
    return repacked_ && list_rows() && list_columns(phases);
  }

  // Of the groups that the panels have turned to.
  OUT_OF_LINE void run(const Filters& filters, bool biased, Prefetcher& prefetcher) const {
    const Floats *weights = filters_of(filters), *biases = weights + filter_shape(*plan_).weights();
    if (HAS_BFLOAT16 && plan_->paired) {
      make_pairs(weights, target_->blocks() * filters.pitch, row_taps_, repacked_);
      weights = repacked_;
    }
    for (Int i = 0; i < target_->channels; i++) {
      const char *source = source_->corner,
                 *filter = (const char*)(weights + i * filters_apart(!transposed_));
      const Pointers pointers{plan_->commutes ? filter : source, plan_->commutes ? source : filter,
                              biased ? biases + i : nullptr, target_->corner + i * target_->channel_pitch,
                              target_->blocks()};
      kernel_(schedule_, pointers, prefetcher);
    }
  }

 private:
  INLINE Stencil stencil(int dim) const { return {plan_->axes[dim], transposed_}; }

  INLINE Offsets offsets(Int source_bytes, Int taps) const {
    const Int filter_bytes = taps * Int(sizeof(Floats));
    return plan_->commutes ? Offsets{filter_bytes, source_bytes} : Offsets{source_bytes, filter_bytes};
  }

  // The taps between the filters of a group's neighbouring channels, in y or else in x.
  INLINE Int filters_apart(bool in_y) const {
    return filter_shape(*plan_).filter_taps() * (in_y ? plan_->x_channels : 1);
  }

  INLINE Int work_per_result() const {
    const Axis* axes = plan_->axes;
    const Int stepped_over = transposed_ ? axes[DEPTH].stride * axes[HEIGHT].stride * axes[WIDTH].stride : 1;
    const Int products = source_->channels * filter_shape(*plan_).filter_taps() / stepped_over;
    return (products >> plan_->paired) + Prefetcher::COPY_WORK / 2;
  }

  // A planar panel has one channel, whose taps go into every lane.
  INLINE const Floats* filters_of(const Filters& filters) const {
    const Int first = target_->groups().begin;
    if (!plan_->planar) return filters.of(ceil_div(first, LANES));
    const Floats* block = filters.of(first / LANES);
    ROLLED for (Int k = 0; k < filters.pitch; k++) repacked_[k] = splat(block[k][first % LANES]);
    return repacked_;
  }

  // A planar row is a vector of rows, of which the last overlaps the one before. Its padding is in the panel.
  INLINE bool list_rows() {
    const Range height = target_->box.along[HEIGHT];
    const Int at_once = plan_->planar ? LANES : 1;
    Row* row = row_memory_.reserve_for<Row>(quotient_up(height.size(), at_once));
    if (!(schedule_.rows.first = row)) return false;
    for (Int top = height.begin; top < height.end; top += at_once) {
      const Int h = min(top, height.end - at_once);
      Window window = stencil(HEIGHT).window(h);
      if (!plan_->planar) window = window.within(source_->box.along[HEIGHT]);
      const Offsets start =
          offsets(source_->offset(HEIGHT, window.source), window.tap * plan_->axes[WIDTH].taps);
      *row++ = {target_->offset(HEIGHT, h), start, window.count};
    }
    schedule_.rows.last = row;
    return true;
  }

  // Each phase of each plane is cut into nearly equal runs, which share a list of segments.
  INLINE bool list_columns(const Phases& phases) {
    const Range depth = target_->box.along[DEPTH], width = target_->box.along[WIDTH];
    const Int longest = max(quotient_up(width.size(), phases.count), 1),
              runs = ceil_div(longest, LONGEST_RUN);
    const Int length = quotient_up(longest, runs), lists = depth.size() * min(phases.count, width.size());
    const Int most_segments = source_->channels * plan_->axes[DEPTH].taps * plan_->axes[WIDTH].taps;
    Column* column = column_memory_.reserve_for<Column>(lists * runs);
    Segment* segment = segment_memory_.reserve_for<Segment>(lists * most_segments);
    if (!(schedule_.columns.first = column) || !segment) return false;
    for (Int d = depth.begin; d < depth.end; d++) {
      for (Int w = width.begin; w < min(width.begin + phases.count, width.end); w++) {
        const Span<Segment> segments{segment, segment = list_segments(phases, d, w, segment)};
        const Int results = quotient_up(width.end - w, phases.count);
        for (Int first = 0; first < results; first += length) {
          const Int target = target_->offset(DEPTH, d) + target_->offset(WIDTH, w + first * phases.count);
          *column++ = {target, first * schedule_.step.source, first, min(length, results - first), segments};
        }
      }
    }
    schedule_.columns.last = column;
    schedule_.work = length * work_per_result();
    kernel_ = convolve_kernel(length, plan_->paired, source_->type);
    return true;
  }

  // Those of the phase that starts at (d, w), for each channel and plane that it reads. Returns their end.
  INLINE Segment* list_segments(const Phases& phases, Int d, Int w, Segment* segment) const {
    const Window planes = stencil(DEPTH).window(d).within(source_->box.along[DEPTH]);
    const Int plane_taps = plan_->axes[HEIGHT].taps * plan_->axes[WIDTH].taps;
    for (Int channel = 0; channel < source_->channels; channel++) {
      for (Window plane = planes; plane.count > 0; plane = plane.from(1)) {
        const Offsets start = offsets(channel * source_->channel_pitch + source_->offset(DEPTH, plane.source),
                                      channel * filters_apart(transposed_) + plane.tap * plane_taps);
        segment = list_row(phases, stencil(WIDTH).window(w), start, segment);
      }
    }
    return segment;
  }

  // Commuted, the segments take the source from its end, and each step of a window is one tap further back.
  INLINE Segment* list_row(const Phases& phases, const Window& window, Offsets row, Segment* segment) const {
    const Range real = source_->box.along[WIDTH];
    const Window last = window.from(real.end - 1 - window.source);
    const Window reversed{last.source, last.tap, real.size(), -1, -last.tap_step};
    phases.each_segment(
        plan_->commutes ? reversed : window, LONGEST_SEGMENT, [&](const Window& first, Int taps) {
          const Range inside = plan_->commutes ? Range{1 - window.count, 1} + (first.source - window.source)
                                               : steps_within(first.source, phases.source, real);
          *segment++ = {row + offsets(source_->offset(WIDTH, first.source), first.tap), taps, inside};
        });
    return segment;
  }

  const Plan* plan_;
  const Panel *source_, *target_;
  bool transposed_;
  Schedule schedule_;
  ConvolveKernel kernel_;
  Int row_taps_;      // from a row of the filter to the next
  Floats* repacked_;  // the filters of a panel, if it is planar or paired
  Scratch row_memory_, column_memory_, segment_memory_, filter_memory_;
};
