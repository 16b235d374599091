// From positions to points and back, for one run of tiles and one panel of channels.
//
// The run is staged with its padding, so that no transform knows of layouts or borders. Depth and height are
// transformed on whole rows of the stage, which neighbouring tiles share; only the width goes tile by tile.
#pragma once
#include "geometry.h"
#include "transforms.h"

// A matrix for each point, with a row for each tile. Strides count vectors. A `slot` is a piece or a phase.
struct TileMatrices {
  Floats* data;
  Int point, tile, slot;

  INLINE TileMatrices operator+(Int vectors) const { return {data + vectors, point, tile, slot}; }
};

OUT_OF_LINE inline void stage_region(const Region& region, const Bounded& tensor, Range channels,
                                     Floats* stage) {
  Int filled = 0;
  auto pad_to = [&](Int place) INLINE_LAMBDA {
    for (; filled < place; filled++) {
      UNROLL for (int v = 0; v < PANEL; v++)
        stage[filled * PANEL + v] = opaque(Floats{});
    }
  };
  region.each_row(tensor, channels, [&](const Row& row, Int place) INLINE_LAMBDA {
    pad_to(place);
    copy<READ>(tensor, row, stage + place * PANEL);
    filled += row.count;
  });
  pad_to((region.count[DEPTH] - 1) * region.plane + region.count[HEIGHT] * region.row);
}

// The pass along the width, between rows of the stage and the tiles' matrices. In the stage, one transform's
// values are `gap` columns apart, and tiles `pitch`.
template <template <int> class Transform, Direction DIRECTION>
INLINE void along_width(const Tiling& tiling, const Region& region, const Run& run, Int pitch, Int gap,
                        Floats* stage, const TileMatrices& matrices) {
  const Index points = each(tiling, &Axis::points);
  const Int column = run.interleaved * PANEL, row = points[WIDTH] * matrices.point;
  struct Loop {
    Int count, staged, tiles;
  } inner{run.length, pitch * column, run.interleaved * matrices.tile},
      outer{run.interleaved, PANEL, matrices.tile};
  if (outer.count > inner.count) {
    const Loop shorter = inner;
    inner = outer, outer = shorter;
  }
  const Strides staged{gap * column, region.row * PANEL, inner.staged},
      tiled{matrices.point, row, inner.tiles};
  const Pass pass{points[HEIGHT], inner.count, DIRECTION == READ ? staged : tiled,
                  DIRECTION == READ ? tiled : staged, tiling.axes[WIDTH].outputs};
  for (Int d = 0; d < points[DEPTH]; d++) {
    for (Int i = 0; i < outer.count; i++) {
      Floats* in_stage = stage + d * region.plane * PANEL + i * outer.staged;
      Floats* in_tiles = matrices.data + d * points[HEIGHT] * row + i * outer.tiles;
      transform<Transform>(points[WIDTH], pass, DIRECTION == READ ? in_stage : in_tiles,
                           DIRECTION == READ ? in_tiles : in_stage);
    }
  }
}

// The pass along the depth or the height. It reads every `gap`-th plane or row.
template <template <int> class Transform>
INLINE void along(int dim, const Tiling& tiling, const Region& region, Int gap, const Floats* from,
                  Floats* to) {
  const Axis& axis = tiling.axes[dim];
  const Int value = (dim == DEPTH ? region.plane : region.row) * PANEL, plane = region.plane * PANEL;
  const Int outer = dim == DEPTH ? 1 : tiling.axes[DEPTH].points;
  const Int inner = region.row * (dim == DEPTH ? region.count[HEIGHT] : 1);
  transform<Transform>(axis.points,
                       {outer, inner, {gap * value, plane, PANEL}, {value, plane, PANEL}, axis.outputs}, from,
                       to);
}

// Bᵀ of each piece of a staged input. `spare` has room for two more stages, which several pieces need.
template <int DIM = DEPTH>
INLINE void transform_input(const Tiling& tiling, const Region& region, const Run& run, Floats* stage,
                            Floats* spare, TileMatrices matrices, Int slot = 0) {
  const Axis& axis = tiling.axes[DIM];
  const Int column = (DIM == DEPTH ? region.plane : DIM == HEIGHT ? region.row : run.interleaved) * PANEL;
  ROLLED for (Int piece = 0; piece < axis.pieces; piece++) {
    Floats* from = stage + start_of(axis, piece) * column;
    const Int index = slot * axis.pieces + piece;
    if constexpr (DIM == WIDTH) {
      along_width<InputTransform, READ>(tiling, region, run, axis.input.pitch, axis.stride, from,
                                        matrices + index * matrices.slot);
    } else {
      Floats* to = axis.points == 1 || axis.pieces == 1 ? from : spare + DIM * region.positions * PANEL;
      if (axis.points > 1) along<InputTransform>(DIM, tiling, region, axis.stride, from, to);
      transform_input<DIM + 1>(tiling, region, run, to, spare, matrices, index);
    }
  }
}

// A of a staged gradient of the output.
INLINE void transform_grad_output(const Tiling& tiling, const Region& region, const Run& run, Floats* stage,
                                  const TileMatrices& matrices) {
  for (int dim = DEPTH; dim < WIDTH; dim++)
    if (tiling.axes[dim].points > 1) along<Evaluation>(dim, tiling, region, 1, stage, stage);
  along_width<Evaluation, READ>(tiling, region, run, tiling.axes[WIDTH].output.pitch, 1, stage, matrices);
}

// Aᵀ of the products, for all phases along the width and one of the other axes.
INLINE void transform_products(const Tiling& tiling, const Region& region, const Run& run,
                               const TileMatrices& matrices, Floats* stage) {
  const Axis& axis = tiling.axes[WIDTH];
  ROLLED for (Int phase = 0; phase < axis.phases; phase++) {
    along_width<Interpolation, WRITE>(tiling, region, run, axis.output.pitch, axis.phases,
                                      stage + phase * run.interleaved * PANEL,
                                      matrices + phase * matrices.slot);
  }
  ROLLED for (int dim = HEIGHT; dim >= DEPTH; dim--)
    if (tiling.axes[dim].points > 1) along<Interpolation>(dim, tiling, region, 1, stage, stage);
}
