// A few rows of floats times a large matrix of filters, which is read once, where it lies. BLAS would pack it
// first, or read it again for each row. All three matrices are dense, and there is a set for each group.
//
// Compiled with:
//   ELEMENT  the filters' type
#pragma once
#include "../simd/lanes.h"
#include "../simd/threads.h"

// A register tile's sums and operands fill the registers: ROWS × COLUMNS + ROWS + 1, or + COLUMNS + 1.
constexpr int ROWS = REGISTERS == 32 ? 4 : 3, COLUMNS = REGISTERS == 32 ? 5 : 3;

// Calls `body(first, Constant<n>)` for runs of n ≤ MOST rows that cover a range.
template <int MOST = ROWS, class Body>
INLINE void each_run(Range rows, Body body) {
  for (; rows.begin + MOST <= rows.end; rows.begin += MOST) body(rows.begin, Constant<MOST>());
  if constexpr (MOST > 1) each_run<MOST - 1>(rows, body);
}

INLINE Range rows_of(const Plan& plan, Int group) { return Range{0, plan.rows} + group * plan.rows; }
