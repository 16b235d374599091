// The three primitives over one box of positions. Each is worked out once for the box, as tables of offsets
// that leave out what reads padding alone, and is then run on block after block.
#pragma once
#include "axis.h"
#include "runs.h"
#include "stage.h"

// How the results of a run are spaced along the width.
struct Spacing {
  Int result, source;  // from one to the next
  Int classes;         // taps that are so many apart can share a segment; 0 if none can

  OUT_OF_LINE Spacing(const Axis& axis, Int width, bool transposed) {
    constexpr Int SHORTEST_DILATED_RUN = 6;
    const Int between_taps = axis.links(0, transposed).source_step, phases = axis.dilation / axis.divisor;
    const Int unit = transposed ? axis.stride : 1;
    const Int factor = width / unit / phases >= SHORTEST_DILATED_RUN ? phases : 1;
    result = factor * unit, source = transposed ? factor : factor * axis.stride;
    classes = source % between_taps ? 0 : source / between_taps;
  }

  // From a link of a segment to the next.
  INLINE Int hop() const { return max(classes, 1); }

  // Cuts `count` links into nearly equal segments. Calls `function(first link, taps, segments)` for those of
  // each class and size.
  template <int LONGEST, class Function>
  INLINE void each_segment(Int count, Function function) const {
    for (Int first = 0; first < min(hop(), count); first++) {
      Int link = first, left = quotient_up(count - first, hop());
      ROLLED for (Int segments = classes ? ceil_div(left, LONGEST) : left; segments > 0;) {
        const Int taps = quotient_up(left, segments), alike = left - (taps - 1) * segments;
        function(link, taps, alike);
        link += alike * taps * hop(), left -= alike * taps, segments -= alike;
      }
    }
  }
};

// The zeros that a stage needs beside its rows, to give these positions of a result.
OUT_OF_LINE static Int padding(const Axis& axis, Range result, bool transposed) {
  const Range reach = axis.reach(result, transposed), real = axis.sources(result, transposed);
  const Int longest = max(min(LONGEST_RUN, result.size()), LONGEST_CORRELATION);
  const Int window = longest * Spacing(axis, result.size(), transposed).source;
  return real.size() ? min(max(real.begin - reach.begin, reach.end - real.end), window) : 0;
}

// Of a window of `count` positions. A view is taken only where no more than these are padding.
INLINE Ends ends_of(const Stage& source, Range real, Int start, Int count, Int step) {
  return {source.is_view && start < real.begin, source.is_view && start + (count - 1) * step >= real.end};
}

// y from x, or x from y.
class Convolution {
 public:
  // False if there is not enough memory.
  OUT_OF_LINE bool prepare(const Axis* axes, bool transposed, const Stage& source, const Stage& target,
                           Store store) {
    const Box& box = target.box;
    const Int members = target.members, source_step = source.pitch[WIDTH];
    const Range width = box.along[WIDTH], height = box.along[HEIGHT], depth = box.along[DEPTH];
    const Spacing spacing(axes[WIDTH], width.size(), transposed);
    const Int row_taps = axes[WIDTH].taps, plane_taps = axes[HEIGHT].taps * row_taps,
              taps = axes[DEPTH].taps * plane_taps;
    members_ = members;
    member_taps_ = transposed ? taps : source.members * taps;

    // All runs have one length, so the last of a row may overlap the one before.
    const Int shortest = max(width.size() / spacing.result, 1);
    const Int length = (kernel_ = run_kernel(shortest, source.paired)).length;
    const Int most = depth.size() * min(spacing.result, width.size()) * ceil_div(shortest + 1, length);
    const Int rows = quotient_up(height.size(), target.hop());
    Row* row = rows_.reserve_for<Row>(rows);
    Column* column = columns_.reserve_for<Column>(most);
    const Int per_column = source.members * axes[DEPTH].taps * min(2 * spacing.hop() + 2, row_taps);
    Segments* segment = segments_.reserve_for<Segments>(most * per_column);
    filter_taps_ = source.paired ? source.members * members * taps : 0;
    paired_filters_ = pairs_.reserve(filter_taps_);
    if (!row || !column || !segment || !paired_filters_) return false;

    const Links down = axes[HEIGHT].links(0, transposed), across = axes[WIDTH].links(0, transposed);
    const Int steps = transposed ? axes[DEPTH].stride * axes[HEIGHT].stride * axes[WIDTH].stride : 1;
    runs_ = {
        column,
        column,
        row,
        row + rows,
        spacing.source * source_step,
        spacing.result * target.pitch[WIDTH],
        spacing.hop() * across.source_step * source_step,
        spacing.hop() * across.tap_step,
        down.source_step * source.pitch[HEIGHT],
        down.tap_step * row_taps,
        length * (2 + source.is_view * MOVE_WORK / 2 + source.members * taps / steps / (1 + source.paired)),
        store};
    const Range real = axes[WIDTH].sources(width, transposed);
    const Range window{real.begin - (length - 1) * spacing.source, real.end};
    for (Int i = 0; i < rows; i++) {
      const Int h = min(height.begin + i * target.hop(), height.end - target.hop());  // the last may overlap
      const Links all = axes[HEIGHT].links(h, transposed);
      const Links links = source.is_sheet ? all : all.within(source.box.along[HEIGHT]);
      *row++ = {target.offset(HEIGHT, h), source.offset(HEIGHT, links.source), links.tap * row_taps,
                real.size() ? links.count : 0};
    }
    for (Int d = depth.begin; d < depth.end; d++) {
      const Links planes = axes[DEPTH].links(d, transposed).within(source.box.along[DEPTH]);
      for (Int phase = 0; phase < min(spacing.result, width.size()); phase++) {
        const Int count = quotient_up(width.size() - phase, spacing.result);
        for (Int done = 0; done < count; done += length) {
          const Int w = phase + min(done, count - length) * spacing.result;
          const Links links = axes[WIDTH].links(width.begin + w, transposed).within(window);
          // Of the links, the first may reach real positions from the second half of the run alone, and the
          // last from its first half.
          Int early = 0, late = 0;
          if (spacing.classes == 1 && length >= Segments::SHORTEST_HALVED &&
              links.count > 2 * LONGEST_SEGMENT) {
            const Int half = length / 2 * spacing.source;
            early = links.within({window.begin, real.begin - half + spacing.source}).count / LONGEST_SEGMENT;
            late = links.within({max(real.end - half, real.begin), real.end}).count / LONGEST_SEGMENT;
          }
          const Segments* first = segment;
          for (Int member = 0; member < source.members; member++) {
            for (Int i = 0; i < planes.count; i++) {
              const Int from = member * source.member_pitch * sizeof(Floats) +
                               source.offset(WIDTH, links.source) +
                               source.offset(DEPTH, planes.source + i * planes.source_step);
              const Int tap = member * (transposed ? members * taps : taps) + links.tap +
                              (planes.tap + i * planes.tap_step) * plane_taps;
              auto add = [&](Int link, Int kind, Int count) INLINE_LAMBDA {
                if (!count) return;
                const Int start = links.source + link * links.source_step;
                const Ends ends = ends_of(source, real, start, length + kind - 1, spacing.source);
                *segment++ = {from + (start - links.source) * source_step, tap + link * links.tap_step, kind,
                              count, ends};
              };
              const Int begin = early * LONGEST_SEGMENT, end = links.count - late * LONGEST_SEGMENT;
              add(0, Segments::SECOND_HALF, early);
              spacing.each_segment<LONGEST_SEGMENT>(
                  end - begin, [&](Int link, Int taps, Int count) { add(begin + link, taps, count); });
              add(end, Segments::FIRST_HALF, late);
            }
          }
          *column++ = {(d - depth.begin) * target.pitch[DEPTH] + w * target.pitch[WIDTH], first, segment};
        }
      }
    }
    runs_.columns_end = column;
    return true;
  }

  INLINE Int work() const {
    return members_ * (runs_.columns_end - runs_.columns) * (runs_.rows_end - runs_.rows) * runs_.work;
  }

  // `biases` may be null.
  OUT_OF_LINE void run(const Stage& source, const Floats* filters, const Floats* biases, const Stage& target,
                       Pace& pace) const {
    const Floats zero{};
    if (HAS_BFLOAT16 && source.paired) {
      make_pairs(filters, filter_taps_, runs_.tap_pitch, paired_filters_);
      filters = paired_filters_;
    }
    for (Int member = 0; member < members_; member++) {
      kernel_.function(runs_, source.corner, filters + member * member_taps_,
                       biases ? biases + member : &zero,
                       target.corner + member * target.member_pitch * sizeof(Floats), pace);
    }
  }

 private:
  Scratch rows_, columns_, segments_, pairs_;
  Runs runs_;
  RunKernel kernel_;
  Floats* paired_filters_;
  Int members_, member_taps_, filter_taps_;
};

// w from x and y. It goes by bands of rows, which stay in the first-level cache for all taps.
class Correlation {
 public:
  // False if there is not enough memory.
  OUT_OF_LINE bool prepare(const Axis* axes, const Stage& x, const Stage& y, const Box& box) {
    constexpr Int BAND_BYTES = 24 << 10;
    const Axis& axis = axes[WIDTH];
    const Range width = box.along[WIDTH], real = axis.sources(width, false);
    const Spacing spacing(axis, width.size(), false);
    axes_ = axes, box_ = box, hop_ = x.hop();
    band_ = max(BAND_BYTES / sizeof(Floats) / (real.size() * axes[HEIGHT].stride + width.size()), 1);
    band_ *= x.paired ? 2 : hop_;  // of pairs, every other row is read
    row_work_ = ceil_div(width.size() * axis.taps, 1 + x.paired);
    steps_ = {spacing.source * x.pitch[WIDTH], spacing.result * y.pitch[WIDTH], spacing.classes,
              hop_ * axes[HEIGHT].stride * x.pitch[HEIGHT], hop_ * y.pitch[HEIGHT]};
    Strip* strip = begin_ = strips_.reserve_for<Strip>(spacing.result * axis.taps);
    rows_ = rows_memory_.reserve_for<Range>(axes[HEIGHT].taps);
    tail_taps_ = box.along[HEIGHT].size() % hop_ ? axes[DEPTH].taps * axes[HEIGHT].taps * axis.taps : 0;
    tails_ = tails_memory_.reserve(tail_taps_);
    if (!strip || !rows_ || !tails_) return false;
    for (Int k = 0; k < axes[HEIGHT].taps; k++) {
      const Links readers{k * axes[HEIGHT].dilation - axes[HEIGHT].offset, 0, box.along[HEIGHT].end,
                          axes[HEIGHT].stride, 1};
      const Links inside = readers.within(x.box.along[HEIGHT]);
      rows_[k] = x.is_sheet ? box.along[HEIGHT] : Range{inside.tap, inside.tap + inside.count};
    }
    for (Int w = width.begin; real.size() && w < width.begin + spacing.result; w++) {
      spacing.each_segment<LONGEST_CORRELATION>(axis.taps, [&](Int tap, Int taps, Int count) {
        for (; count > 0; count--, tap += taps * spacing.hop()) {
          // The positions of y at which any tap of the segment is inside x.
          const Links all{w * axis.stride + tap * axis.dilation - axis.offset, w,
                          quotient_up(width.end - w, spacing.result), spacing.source, spacing.result};
          const Links some = all.within({real.begin - (taps - 1) * spacing.source, real.end});
          if (!some.count) continue;
          const Ends ends = ends_of(x, real, some.source, some.count + taps - 1, spacing.source);
          *strip++ = {correlation_kernel(taps, x.paired),
                      some.source * x.pitch[WIDTH],
                      some.tap * y.pitch[WIDTH],
                      tap,
                      some.count,
                      ends};
        }
      });
    }
    end_ = strip;
    return true;
  }

  INLINE Int work(Int filters) const {
    const Int rows = box_.along[DEPTH].size() * quotient_up(box_.along[HEIGHT].size(), hop_);
    return filters * rows * axes_[DEPTH].taps * axes_[HEIGHT].taps * row_work_;
  }

  // Adds to `totals`, which are laid out as the filters of a block.
  INLINE void run(const Stage& x, const Stage& y, Floats* totals, Pace& pace) const {
    const Range height = box_.along[HEIGHT];
    const int left = tail_taps_ ? height.size() % LANES : 0;
    sweep(x, y, {height.begin, height.end - left}, totals, pace);
    if (!left) return;
    // The lanes beyond a sheet's column are dropped: their y is zero, but their x need not be finite.
    clear(tails_, tail_taps_);
    sweep(x, y, {height.end - left, height.end}, tails_, pace);
    for (Int i = 0; i < tail_taps_; i++) totals[i] += lane_numbers() < left ? tails_[i] : Floats{};
  }

 private:
  OUT_OF_LINE void sweep(const Stage& x, const Stage& y, Range height, Floats* totals, Pace& pace) const {
    const Axis &deep = axes_[DEPTH], &tall = axes_[HEIGHT];
    const Range depth = box_.along[DEPTH];
    const Int filters = x.members * y.members, row_taps = axes_[WIDTH].taps;
    for (Int d = depth.begin; d < depth.end; d++) {
      const Links planes = deep.links(d, false).within(x.box.along[DEPTH]);
      for (Int top = height.begin; top < height.end; top += band_) {
        const Range band = height.within({top, top + band_});
        const Int vectors = x.is_sheet ? ceil_div(band.size(), LANES) : band.size();
        for (Int filter = 0; filter < filters; filter++) {
          const Int y_member = filters > 1 ? filter / x.members : 0, x_member = filter - y_member * x.members;
          for (Int i = 0; i < planes.count; i++) {
            Floats* sums = totals + (filter * deep.taps + planes.tap + i) * tall.taps * row_taps;
            for (Int k = 0; k < tall.taps; k++, sums += row_taps) {
              const Range rows = rows_[k].within(band);
              pace.advance(vectors * row_work_);
              if (!rows.size()) continue;
              const Int h = rows.begin * tall.stride + k * tall.dilation - tall.offset;
              const char *xs = x.at(x_member, planes.source + i * planes.source_step, h, 0),
                         *ys = y.at(y_member, d, rows.begin, 0);
              for (const Strip* strip = begin_; strip < end_; strip++)
                strip->kernel(steps_, xs + strip->x, ys + strip->y, strip->length,
                              x.is_sheet ? vectors : rows.size(), strip->ends, sums + strip->tap);
            }
          }
        }
      }
    }
  }

  // A segment, and the positions of a row that it meets.
  struct Strip {
    CorrelationKernel kernel;
    Int x, y, tap, length;
    Ends ends;
  };

  Scratch strips_, rows_memory_, tails_memory_;
  Floats* tails_;
  Strip *begin_, *end_;
  Range* rows_;  // of y, that each row of the filter links with one of x
  const Axis* axes_;
  Box box_;
  Int band_, row_work_, hop_, tail_taps_;
  Products steps_;
};
