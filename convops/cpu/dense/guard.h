// Which tiles may be transformed. A transform mixes all inputs of a tile, so each output is rounded at the
// scale of the tile and not of its own window. That would spread a NaN, let a huge value or a future frame
// move outputs that do not hold it, and turn a window of zeros into noise.
//
// So a tile passes only if its energy, the sum of its squares, is finite and at most `spread` times that of
// each of its windows. The others are computed directly.
#pragma once
#include "geometry.h"

// Below this, squares may have underflowed. Below the other, no product with a finite energy overflows.
constexpr float LEAST_ENERGY = 1e-24f, MOST_FILTER_ENERGY = 1e24f;

// The windows of a tile, along one axis, whose outputs lie within the result.
INLINE Range windows_of(const Axis& axis, Int tile, Int residue) {
  const Int step = axis.output.pitch * axis.dilation, first = tile == 0 ? axis.first_window : 0;
  const Int room = axis.output.size - axis.output.start - tile * step - residue;
  return {first, max(room >= step ? axis.outputs : ceil_div(room, axis.phases * axis.dilation), first + 1)};
}

// The energy of each staged position of a run, over the channels.
class Energies {
 public:
  INLINE static Int vectors(Int positions) { return positions + 3 * (positions / LANES + 2) + LANES; }

  INLINE Energies(const Region& region, Floats* memory)
      : region_(region),
        count_((region.count[DEPTH] - 1) * region.plane + region.count[HEIGHT] * region.row),
        lanes_(memory),
        floats_((float*)(memory + count_ + LANES)),
        pitch_((count_ / LANES + 2) * LANES) {}

  OUT_OF_LINE void add(const Floats* stage, bool is_first) {
    Floats* lanes = lanes_;
    ROLLED for (Int i = 0, count = count_; i < count; i++, stage += PANEL) {
      Floats sum = is_first ? Floats{} : lanes[i];
      UNROLL for (int v = 0; v < PANEL; v++)
        sum = multiply_add(stage[v], stage[v], sum);
      lanes[i] = sum;
    }
  }

  // After the last panel: sums the lanes, and then each column of the run.
  OUT_OF_LINE void finish() {
    ROLLED for (Int i = 0; i < count_; i += LANES) {
      Floats square[LANES];
      UNROLL for (int j = 0; j < LANES; j++)
        square[j] = lanes_[i + j];
      transpose(square);
      UNROLL for (int half = LANES / 2; half; half /= 2) {
        UNROLL for (int j = 0; j < half; j++)
          square[j] += square[j + half];
      }
      store(floats_ + i, square[0]);
    }
    ROLLED for (Int x = 0; x < region_.row; x += LANES)
      store(columns() + x, sum_of_rows(floats_ + x, region_.count[DEPTH], region_.count[HEIGHT]));
  }

  INLINE float of_tile(const Side& side, Int tile, Int residue) const {
    const float* column = columns() + tile * side.pitch * region_.interleaved + residue;
    float sum = 0;
    ROLLED for (Int i = 0; i < side.extent; i++)
      sum += column[i * region_.interleaved];
    return sum;
  }

  // For each column, the least energy of a window that starts there, among the rows that have outputs.
  OUT_OF_LINE const float* least_of_windows(const Tiling& tiling, Range planes, Range rows) {
    const Axis &depth = tiling.axes[DEPTH], &height = tiling.axes[HEIGHT];
    const Int width = tiling.axes[WIDTH].narrowest, interleaved = region_.interleaved;
    ROLLED for (Int i = 0; i + (width - 1) * interleaved < count_; i += LANES) {
      Floats sum = {};
      ROLLED for (Int c = 0; c < width; c++)
        sum += load(floats_ + i + c * interleaved);
      store(floats_ + i, sum);
    }
    float* least = columns() + pitch_;
    ROLLED for (Int x = 0; x < region_.row; x += LANES) {
      Floats low = splat(__builtin_inff());
      ROLLED for (Int d = planes.begin; d < planes.end; d++) {
        ROLLED for (Int h = rows.begin; h < rows.end; h++) {
          const float* corner =
              floats_ + d * depth.stride * region_.plane + h * height.stride * region_.row + x;
          const Floats sum = sum_of_rows(corner, depth.narrowest, height.narrowest);
          low = sum < low ? sum : low;
        }
      }
      store(least + x, low);
    }
    return least;
  }

 private:
  INLINE float* columns() const { return floats_ + pitch_; }

  INLINE Floats sum_of_rows(const float* corner, Int planes, Int rows) const {
    Floats sum = {};
    ROLLED for (Int d = 0; d < planes; d++) {
      ROLLED for (Int h = 0; h < rows; h++)
        sum += load(corner + d * region_.plane + h * region_.row);
    }
    return sum;
  }

  const Region& region_;
  Int count_;
  Floats* lanes_;
  float* floats_;
  Int pitch_;
};

// Calls `fail(tile, residue)` for the tiles of a run that do not pass. Of those with next to no energy, only
// one that `is_zero` does.
template <class IsZero, class Fail>
INLINE void check_tiles(const Tiling& tiling, const Run& run, Energies& energies, IsZero is_zero, Fail fail) {
  const Axis& axis = tiling.axes[WIDTH];
  auto along = [&](int dim) { return windows_of(tiling.axes[dim], run.tile[dim], run.residue[dim]); };
  energies.finish();
  const float* windows = energies.least_of_windows(tiling, along(DEPTH), along(HEIGHT));
  const float spread = tiling.spread;
  ROLLED for (Int residue = 0; residue < run.interleaved; residue++) {
    ROLLED for (Int tile = 0; tile < run.length; tile++) {
      const float energy = energies.of_tile(axis.input, tile, residue);
      const float* window = windows + tile * axis.input.pitch * run.interleaved + residue;
      bool passes = energy < __builtin_inff();
      const Range own = windows_of(axis, run.tile[WIDTH] + tile, run.residue[WIDTH] + residue);
      ROLLED for (Int j = own.begin; j < own.end; j++)
        passes &= energy <= spread * window[j * axis.stride * run.interleaved];
      if (energy < LEAST_ENERGY ? !is_zero(tile * run.interleaved + residue) : !passes) fail(tile, residue);
    }
  }
}
