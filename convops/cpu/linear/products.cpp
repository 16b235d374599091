// A few rows of floats times a large matrix of filters, which is read once, where it lies. BLAS would pack
// it first, or read it again for each row. All three matrices are dense, and there is a set for each group.
//
// ELEMENT     the filters' type
// TRANSPOSED  0 for each row's dot product with each filter, 1 for each row's weighted sum of the filters
#include "../simd/activations.h"
#include "../simd/threads.h"

struct Call {
  Threads threads;
  Activation unused;
  Int groups, rows, filters, length;
};

// A tile's sums and operands fill the registers: ROWS × WIDTH + ROWS + 1, or + WIDTH + 1.
constexpr int ROWS = REGISTERS == 32 ? 4 : 3, WIDTH = REGISTERS == 32 ? 5 : 3;

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `body(first, Count<n>)` for runs of n ≤ MOST that cover [first, end).
template <int MOST, class Body>
INLINE void in_runs(Int first, Int end, Body body) {
  for (; first + MOST <= end; first += MOST) body(first, Count<MOST>());
  if constexpr (MOST > 1) in_runs<MOST - 1>(first, end, body);
}

#if !TRANSPOSED
// result[row, filter] = Σ left[row, i] × weight[filter, i]. The lanes run along i, and are summed last.
template <int COUNT>
OUT_OF_LINE void dot_tile(const Call& call, const float* left, const ELEMENT* weight, Int filters, float* result) {
  const Int length = call.length;
  const ELEMENT* filter[WIDTH];  // those past the last repeat it
  UNROLL for (int f = 0; f < WIDTH; f++) filter[f] = weight + min(f, filters - 1) * length;
  Floats sums[COUNT][WIDTH] = {};
  auto add = [&](Int i, auto read) INLINE_LAMBDA {
    Floats x[COUNT];
    UNROLL for (int r = 0; r < COUNT; r++) x[r] = read(left + r * length + i);
    UNROLL for (int f = 0; f < WIDTH; f++) {
      Floats w = read(filter[f] + i);
      UNROLL for (int r = 0; r < COUNT; r++) sums[r][f] += x[r] * w;
    }
  };
  Int i = 0;
  for (; i + LANES <= length; i += LANES) add(i, [](auto* from) INLINE_LAMBDA { return load(from); });
  if (i < length) add(i, [&](auto* from) OUT_OF_LINE { return load_strided(from, 1, length - i); });
  Floats kept[COUNT][WIDTH];
  UNROLL for (int r = 0; r < COUNT; r++) UNROLL for (int f = 0; f < WIDTH; f++) kept[r][f] = sums[r][f];
  const int width = min(filters, WIDTH);
  ROLLED for (int r = 0; r < COUNT; r++)
    ROLLED for (int f = 0; f < width; f++) result[r * call.filters + f] = sum_of_lanes(kept[r][f]);
}

EXPORT Status run(const Call& call, const float* left, const ELEMENT* weight, float* result) {
  const Int tiles = ceil_div(call.filters, WIDTH);
  return in_parallel(call.threads, call.groups * tiles, [&](Int item, Scratch&) {
    const Int group = item / tiles, first = item % tiles * WIDTH;
    const ELEMENT* filters = weight + (group * call.filters + first) * call.length;
    in_runs<ROWS>(group * call.rows, (group + 1) * call.rows, [&](Int row, auto count) INLINE_LAMBDA {
      dot_tile<count.value>(call, left + row * call.length, filters, call.filters - first,
                            result + row * call.filters + first);
    });
    return true;
  });
}

#else
// An item has this many columns, whose sums stay in the cache while DEPTH filters at a
// time are added to them. Memory delivers about that many streams at full speed.
constexpr Int PANEL = 1024, DEPTH = 8;

// result[row, i] += Σ left[row, filter] × weight[filter, i], over `depth` filters and `lanes` of each vector.
template <int COUNT, int VECTORS>
INLINE void sum_tile(const Call& call, const float* left, const ELEMENT* weight, Int depth, Int lanes,
                     float* result) {
  const Int length = call.length;
  auto read = [&](auto* from) INLINE_LAMBDA { return lanes == LANES ? load(from) : load_strided(from, 1, lanes); };
  Floats sums[COUNT][VECTORS];
  UNROLL for (int r = 0; r < COUNT; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = read(result + r * length + v * LANES);
  ROLLED for (Int f = 0; f < depth; f++) {
    Floats w[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) w[v] = read(weight + f * length + v * LANES);
    UNROLL for (int r = 0; r < COUNT; r++)
      UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += left[r * call.filters + f] * w[v];
  }
  UNROLL for (int r = 0; r < COUNT; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
    if (lanes == LANES) store(result + r * length + v * LANES, sums[r][v]);
    else store_strided(result + r * length, 1, lanes, sums[r][v]);
  }
}

template <int COUNT>
OUT_OF_LINE void sum_rows(const Call& call, const float* left, const ELEMENT* weight, Int depth, Int columns,
                          float* result) {
  constexpr int VECTORS = WIDTH / 2 * 2;
  Int i = 0;
  for (; i + VECTORS * LANES <= columns; i += VECTORS * LANES)
    sum_tile<COUNT, VECTORS>(call, left, weight + i, depth, LANES, result + i);
  for (; i < columns; i += LANES)
    sum_tile<COUNT, 1>(call, left, weight + i, depth, min(columns - i, LANES), result + i);
}

// The result starts as zeros.
EXPORT Status run(const Call& call, const float* left, const ELEMENT* weight, float* result) {
  const Int panels = ceil_div(call.length, PANEL);
  return in_parallel(call.threads, call.groups * panels, [&](Int item, Scratch&) {
    const Int group = item / panels, first = item % panels * PANEL, columns = min(call.length - first, PANEL);
    for (Int filter = 0; filter < call.filters; filter += DEPTH) {
      const ELEMENT* filters = weight + (group * call.filters + filter) * call.length + first;
      in_runs<ROWS>(group * call.rows, (group + 1) * call.rows, [&](Int row, auto count) INLINE_LAMBDA {
        sum_rows<count.value>(call, left + row * call.filters + filter, filters,
                              min(call.filters - filter, DEPTH), columns, result + row * call.length + first);
      });
    }
    return true;
  });
}
#endif
