// Where tiles lie, and which taps they meet. axes.py works out each `Axis`, and defines its words.
#pragma once
#include "staging.h"

// A number for each axis, and their flat index with the width fastest.
struct Index {
  Int along[3];

  INLINE Int operator[](int dim) const { return along[dim]; }
  INLINE Int volume() const { return along[DEPTH] * along[HEIGHT] * along[WIDTH]; }
  INLINE Index unflattened(Int flat) const {
    return {{flat / along[WIDTH] / along[HEIGHT], flat / along[WIDTH] % along[HEIGHT], flat % along[WIDTH]}};
  }
};

INLINE Index each(const Tiling& tiling, Int Axis::* field) {
  return {{tiling.axes[DEPTH].*field, tiling.axes[HEIGHT].*field, tiling.axes[WIDTH].*field}};
}

// The column of a window at which a piece starts. Its taps are `stride` columns apart.
INLINE Int start_of(const Axis& axis, Int piece) {
  return axis.stride == 1 ? piece * axis.taps
                          : piece % axis.stride + piece / axis.stride * axis.taps * axis.stride;
}

// The taps of the weight that one piece gives one phase.
struct Taps {
  Int first, step, count;

  Taps(const Axis& axis, Int piece, Int phase)
      : first(axis.first_tap + start_of(axis, piece) * axis.tap_step + phase),
        step(axis.stride * axis.tap_step) {
    const Int within = step > 0 ? ceil_div(axis.filter_size - first, step) : floor_div(first, -step) + 1;
    count = max(min(within, axis.taps), 0);
  }
};

// Tiles that are neighbours along the width, and so are staged together: `length` of each of `interleaved`
// residues of the dilation. Either it has all residues, or only one tile of each or one residue.
struct Run {
  Int sample;
  Index tile, residue;  // of its first tile
  Int length, interleaved;

  INLINE Int tiles() const { return length * interleaved; }
};

// Cuts a range of all tiles of the batch into runs, and gives their number.
OUT_OF_LINE inline Int cut_into_runs(const Tiling& tiling, Range range, Run* runs) {
  const Index tiles = each(tiling, &Axis::tiles);
  const Int dilation = tiling.axes[WIDTH].dilation;
  Int count = 0;
  for (Int flat = range.begin; flat < range.end; flat += runs[count++].tiles()) {
    Run& run = runs[count];
    const Index at = tiles.unflattened(flat % tiles.volume());
    run.sample = flat / tiles.volume();
    for (int dim = DEPTH; dim <= WIDTH; dim++) {
      run.tile.along[dim] = at[dim] / tiling.axes[dim].dilation;
      run.residue.along[dim] = at[dim] % tiling.axes[dim].dilation;
    }
    const Int most = min(min(range.end - flat, tiles[WIDTH] - at[WIDTH]), tiling.run);
    run.interleaved = min(most, dilation - run.residue[WIDTH]);
    run.length = run.interleaved == dilation ? most / dilation : 1;
  }
  return count;
}

// The positions of the input or the output that a run covers, and how they lie in the stage, a panel each.
struct Region {
  Index first, step, count, size;
  Int sample, interleaved;
  Int row, plane, positions;  // there is room for an axis's points, so that it can be transformed in place

  OUT_OF_LINE Region(const Tiling& tiling, Side Axis::* which, const Run& run)
      : sample(run.sample), interleaved(run.interleaved) {
    for (int dim = DEPTH; dim <= WIDTH; dim++) {
      const Axis& axis = tiling.axes[dim];
      const Side& side = axis.*which;
      first.along[dim] = side.start + run.tile[dim] * side.pitch * axis.dilation + run.residue[dim];
      step.along[dim] = axis.dilation, size.along[dim] = side.size;
      count.along[dim] = side.extent + (dim == WIDTH ? (run.length - 1) * side.pitch : 0);
    }
    row = count[WIDTH] * interleaved;
    plane = row * max(count[HEIGHT], tiling.axes[HEIGHT].points);
    positions = plane * max(count[DEPTH], tiling.axes[DEPTH].points);
  }

  // Calls `function(row, place)` for each stretch that lies within a tensor, in the order of the stage.
  template <class Function>
  INLINE void each_row(const Layout& layout, Range channels, Function function) const {
    const bool is_whole = interleaved == step[WIDTH], is_one = is_whole || interleaved == 1;
    const Int stretches = is_one ? 1 : count[WIDTH], length = is_one ? row : interleaved;
    const Int gap = is_one && !is_whole ? step[WIDTH] : 1;
    const Int corner = sample * layout.batch_stride + channels.begin * layout.channel_stride;
    auto inside = [](Int first, Int step, Int count, Int size) INLINE_LAMBDA {
      if (step == 1) return Range{max(-first, 0), min(size - first, count)};
      return Range{max(ceil_div(-first, step), 0), min(ceil_div(size - first, step), count)};
    };
    const Range planes = inside(first[DEPTH], step[DEPTH], count[DEPTH], size[DEPTH]);
    const Range rows = inside(first[HEIGHT], step[HEIGHT], count[HEIGHT], size[HEIGHT]);
    ROLLED for (Int d = planes.begin; d < planes.end; d++) {
      ROLLED for (Int h = rows.begin; h < rows.end; h++) {
        const Int line = corner + (first[DEPTH] + d * step[DEPTH]) * layout.stride[DEPTH] +
                         (first[HEIGHT] + h * step[HEIGHT]) * layout.stride[HEIGHT];
        ROLLED for (Int i = 0; i < stretches; i++) {
          const Int start = first[WIDTH] + i * step[WIDTH];
          const Range part = inside(start, gap, length, size[WIDTH]);
          if (part.begin >= part.end) continue;
          const Int offset = line + (start + part.begin * gap) * layout.stride[WIDTH];
          function(Row{offset, layout.channel_stride, gap * layout.stride[WIDTH], channels.size(),
                       part.size(), PANEL},
                   d * plane + h * row + i * length + part.begin);
        }
      }
    }
  }
};

// The most positions that the stage of any run holds.
INLINE Int stage_positions(const Tiling& tiling, Side Axis::* side) {
  const Int dilation = tiling.axes[WIDTH].dilation, interleaved = min(dilation, tiling.run);
  return max(Region(tiling, side, {0, {}, {}, tiling.run / interleaved, interleaved}).positions,
             Region(tiling, side, {0, {}, {}, tiling.run, 1}).positions);
}
