// A panel is the channels that go through every step together: a cache line of floats, or with AVX-512 two.
#pragma once
#include "../simd/vector.h"

constexpr int PANEL = LANES == 4 ? 4 : 2;  // vectors
constexpr int PANEL_CHANNELS = PANEL * LANES;

INLINE Int panels_of(Int channels) { return (channels + PANEL_CHANNELS - 1) / PANEL_CHANNELS; }

// So many vectors, rounded up to an odd number of panels. Rows that far apart fall in different cache sets.
INLINE Int staggered(Int vectors) { return ((vectors + PANEL - 1) / PANEL | 1) * PANEL; }

// The sum of squares of some panels, lane by lane.
INLINE Floats energy_of(const Floats* panels, Int count) {
  Floats sums[PANEL] = {};
  for (Int i = 0; i < count; i++, panels += PANEL) {
    UNROLL for (int v = 0; v < PANEL; v++)
      sums[v] = multiply_add(panels[v], panels[v], sums[v]);
  }
  UNROLL for (int v = 1; v < PANEL; v++)
    sums[0] += sums[v];
  return sums[0];
}
