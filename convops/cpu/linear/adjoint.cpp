// result[row, i] += Σ left[row, filter] × weight[filter, i]. See products.h.
//
// An item has ITEM_COLUMNS of i, whose sums stay in the cache while STREAMS filters at a time are added to
// them. Memory delivers about that many at full speed.
#include "products.h"

constexpr Int ITEM_COLUMNS = 1024, STREAMS = 8;

// Over some filters, and `lanes` of each vector.
template <int COUNT, int VECTORS>
INLINE void sum_tile(const Plan& plan, const float* left, const ELEMENT* weight, Int filters, Int lanes,
                     float* result) {
  const Int length = plan.length;
  auto read = [&](auto* from)
                  INLINE_LAMBDA { return lanes == LANES ? load(from) : load_strided(from, 1, lanes); };
  auto each = [](auto function) INLINE_LAMBDA {
    UNROLL for (int n = 0; n < COUNT * VECTORS; n++) function(n / VECTORS, n % VECTORS);
  };
  Floats sums[COUNT][VECTORS];
  each([&](int r, int v) INLINE_LAMBDA { sums[r][v] = read(result + r * length + v * LANES); });
  ROLLED for (Int f = 0; f < filters; f++) {
    Floats w[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) w[v] = read(weight + f * length + v * LANES);
    each([&](int r, int v) INLINE_LAMBDA { sums[r][v] += left[r * plan.filters + f] * w[v]; });
  }
  each([&](int r, int v) INLINE_LAMBDA {
    if (lanes == LANES) store(result + r * length + v * LANES, sums[r][v]);
    else store_strided(result + r * length, 1, lanes, sums[r][v]);
  });
}

template <int COUNT>
OUT_OF_LINE void sum_rows(const Plan& plan, const float* left, const ELEMENT* weight, Int filters,
                          Int columns, float* result) {
  constexpr int VECTORS = COLUMNS / 2 * 2;
  Int i = 0;
  for (; i + VECTORS * LANES <= columns; i += VECTORS * LANES) {
    sum_tile<COUNT, VECTORS>(plan, left, weight + i, filters, LANES, result + i);
  }
  for (; i < columns; i += LANES) {
    sum_tile<COUNT, 1>(plan, left, weight + i, filters, min(columns - i, LANES), result + i);
  }
}

EXPORT Status adjoint(const Plan& plan, const float* left, const ELEMENT* weight, float* result) {
  const Int ranges = ceil_div(plan.length, ITEM_COLUMNS);
  return in_parallel(plan.threads, plan.groups * ranges, [&](Int item, Scratch&) {
    const Int group = item / ranges;
    const Range columns = Range{0, plan.length}.piece(item % ranges, ITEM_COLUMNS);
    for (Int first = 0; first < plan.filters; first += STREAMS) {
      const ELEMENT* filters = weight + (group * plan.filters + first) * plan.length + columns.begin;
      each_run(rows_of(plan, group), [&](Int row, auto count) INLINE_LAMBDA {
        sum_rows<count>(plan, left + row * plan.filters + first, filters, min(plan.filters - first, STREAMS),
                        columns.size(), result + row * plan.length + columns.begin);
      });
    }
    return true;
  });
}
