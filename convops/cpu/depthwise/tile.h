// A tile: a box of positions, of one sample, for some groups. The tiles of a sample share out both x and y.
#pragma once
#include "../filters.h"
#include "stencil.h"

INLINE Int boxes_along(const Plan& plan, int dim) { return ceil_div(plan.axes[dim].y_size, plan.tile[dim]); }

// Into how many a sample is cut, and its groups.
INLINE Int boxes_of(const Plan& plan) {
  return boxes_along(plan, DEPTH) * boxes_along(plan, HEIGHT) * boxes_along(plan, WIDTH);
}
INLINE Int group_ranges_of(const Plan& plan) { return ceil_div(plan.groups, plan.tile_groups); }

INLINE FilterShape filter_shape(const Plan& plan) {
  return {plan.groups,
          {plan.axes[DEPTH].taps, plan.axes[HEIGHT].taps, plan.axes[WIDTH].taps},
          plan.x_channels,
          plan.y_channels,
          plan.transposed ? plan.x_channels : plan.y_channels,
          !plan.planar};
}

// The box that this one of a result reads.
OUT_OF_LINE static Box sources_of(const Plan& plan, Box box, bool transposed) {
  ROLLED for (int dim = DEPTH; dim <= WIDTH; dim++) {
    box.along[dim] = Stencil{plan.axes[dim], transposed}.sources(box.along[dim]);
  }
  return box;
}

struct Tile {
  Int sample, box_number;
  Range groups;
  Box x, y;

  OUT_OF_LINE Tile(const Plan& plan, Int sample, Int box_number, Int group_number)
      : sample(sample),
        box_number(box_number),
        groups(Range{0, plan.groups}.piece(group_number, plan.tile_groups)) {
    ROLLED for (int dim = WIDTH; dim >= DEPTH; box_number /= boxes_along(plan, dim--)) {
      const Stencil axis{plan.axes[dim], false};
      const Range own = Range{0, axis.y_size}.piece(box_number % boxes_along(plan, dim), plan.tile[dim]);
      const Int shift = (axis.span() + 1 - axis.stride) / 2 - axis.offset;  // to the middle of the windows
      const Int begin = own.begin == 0 ? 0 : own.begin * axis.stride + shift;
      const Int end = own.end == axis.y_size ? axis.x_size : own.end * axis.stride + shift;
      x.along[dim] = Range{begin, end}.within({0, axis.x_size});
      y.along[dim] = own;
    }
  }

  // Its own y, and the halo of others that read its x.
  OUT_OF_LINE Box readers(const Plan& plan) const {
    Box box = y, others = sources_of(plan, x, true);
    for (int dim = DEPTH; dim <= WIDTH && others.volume(); dim++) {
      Range &own = box.along[dim], other = others.along[dim];
      own = {min(own.begin, other.begin), max(own.end, other.end)};
    }
    return box;
  }

  // Calls `function(groups)` for those of each panel. Where LANES does not divide the groups, the last block
  // overlaps the one before, and computes some of them a second time, to the same bits.
  template <class Function>
  INLINE void each_panel(const Plan& plan, Function function) const {
    const Int unit = plan.planar ? 1 : LANES;
    for (Int first = groups.begin, end; first < groups.end; first = end) {
      const Int whole = min(plan.panel_groups, (groups.end - first) / unit * unit);
      end = whole ? first + whole : groups.end;
      function(Range{whole ? first : max(end - LANES, 0), end});
    }
  }

  // Lists a box of a tensor that has `channels` for each group.
  INLINE void prefetch(Prefetcher& prefetcher, Direction direction, const Tensor& tensor, Int channels,
                       const Box& box) const {
    prefetcher.add(direction, tensor, sample, {groups.begin * channels, groups.end * channels}, box);
  }
};
