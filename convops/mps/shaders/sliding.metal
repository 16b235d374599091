// The inner loop of every convolution: a window of TILE values slides along a line in registers.
//
// Each tap loads one new value and feeds TILE multiply-adds for each of CHANNELS filters. The window is a
// ring, and the loop is unrolled by its length, so that nothing is moved and the number of taps can stay
// a run-time value.

// Sum j of filter c is at[c * TILE + j].
typedef Floats<CHANNELS * TILE> Sums;

template <typename T>
struct Filters {
  device const T* first;  // the first tap of the first filter
  Index taps;
  Index tap_stride;
  Index count;  // with fewer than CHANNELS, the surplus sums repeat the last filter's
  long filter_stride;
};

template <typename T>
inline Filters<T> one_filter(device const T* first, Index taps, Index tap_stride) {
  const Filters<T> filters = {first, taps, tap_stride, 1, 0};
  return filters;
}

// sums[c, j] += filters[c, k] * value_at(line, start + (j + k) * step), over all taps k.
template <typename T, typename Line>
inline void slide(thread Sums& sums, thread const Filters<T>& filters, thread const Line& line, Index start,
                  Index step) {
  Floats<TILE> window;
#pragma unroll
  for (int j = 0; j < TILE - 1; ++j) window.at[j] = value_at(line, start + j * step);
  for (Index lap = 0; lap < filters.taps; lap += TILE) {
#pragma unroll
    for (int turn = 0; turn < TILE; ++turn) {
      const Index k = lap + turn;
      if (k < filters.taps) {
        window.at[(turn + TILE - 1) % TILE] = value_at(line, start + (k + TILE - 1) * step);
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
          const long filter = metal::min(Index(c), filters.count - 1) * filters.filter_stride;
          const float tap = float(filters.first[filter + k * filters.tap_stride]);
#pragma unroll
          for (int j = 0; j < TILE; ++j) {
            sums.at[c * TILE + j] = metal::fma(tap, window.at[(turn + j) % TILE], sums.at[c * TILE + j]);
          }
        }
      }
    }
  }
}
