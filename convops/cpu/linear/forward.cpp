// result[row, filter] = Σ left[row, i] × weight[filter, i]. See products.h.
//
// An item is the filters of one register tile. The lanes run along i, and are summed last.
#include "products.h"

template <int COUNT>
OUT_OF_LINE void dot_tile(const Plan& plan, const float* left, const ELEMENT* weight, Int filters,
                          float* result) {
  const Int length = plan.length;
  const ELEMENT* filter[COLUMNS];  // those past the last repeat it
  UNROLL for (int f = 0; f < COLUMNS; f++) filter[f] = weight + min(f, filters - 1) * length;
  Floats sums[COUNT][COLUMNS] = {};
  auto add = [&](Int i, auto read) INLINE_LAMBDA {
    Floats x[COUNT];
    UNROLL for (int r = 0; r < COUNT; r++) x[r] = read(left + r * length + i);
    UNROLL for (int f = 0; f < COLUMNS; f++) {
      const Floats w = read(filter[f] + i);
      UNROLL for (int r = 0; r < COUNT; r++) sums[r][f] += x[r] * w;
    }
  };
  Int i = 0;
  for (; i + LANES <= length; i += LANES) add(i, [](auto* from) INLINE_LAMBDA { return load(from); });
  if (i < length) add(i, [&](auto* from) OUT_OF_LINE { return load_strided(from, 1, length - i); });

  Floats kept[COUNT][COLUMNS];  // indexing the sums themselves would keep them in memory all along
  UNROLL for (int n = 0; n < COUNT * COLUMNS; n++) {
    kept[n / COLUMNS][n % COLUMNS] = sums[n / COLUMNS][n % COLUMNS];
  }
  const int columns = min(filters, COLUMNS);
  ROLLED for (int r = 0; r < COUNT; r++) {
    ROLLED for (int f = 0; f < columns; f++) result[r * plan.filters + f] = sum_of_lanes(kept[r][f]);
  }
}

EXPORT Status forward(const Plan& plan, const float* left, const ELEMENT* weight, float* result) {
  const Int tiles = ceil_div(plan.filters, COLUMNS);
  return in_parallel(plan.threads, plan.groups * tiles, [&](Int item, Scratch&) {
    const Int group = item / tiles, first = item % tiles * COLUMNS;
    const ELEMENT* filters = weight + (group * plan.filters + first) * plan.length;
    each_run(rows_of(plan, group), [&](Int row, auto count) INLINE_LAMBDA {
      float* results = result + row * plan.filters + first;
      dot_tile<count>(plan, left + row * plan.length, filters, plan.filters - first, results);
    });
    return true;
  });
}
