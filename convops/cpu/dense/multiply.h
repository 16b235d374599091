// The matrix product at each point. A microkernel keeps ROWS rows of one panel of columns in registers. The
// left matrix is read where it lies, an element at a time, so it may be transposed.
#pragma once
#include "panel.h"
#include "prefetch.h"

constexpr int ROWS = 6;  // with two vectors each, their sums and operands fill AVX2's 16 registers
// So many terms are summed from zero, and then added to the result. Longer runs would round more.
constexpr Int MOST_DEPTH = 128;

// result[row, :] = Σ left[row, i] × right[i, :], where the right and the result are dense panels.
struct Product {
  Int rows, depth, panels;
  Int left_row, left_step;        // in floats
  Int right_panel, result_panel;  // in vectors
};

// Meanwhile it prefetches from `ahead` on, advancing by `ahead_step` bytes with each term.
template <int COUNT>
INLINE void microkernel(const float* left, Int left_row, Int left_step, const Floats* right, Int depth,
                        Floats* result, bool accumulates, const char* ahead, Int ahead_step) {
  Floats sums[COUNT][PANEL] = {};
  UNROLL for (int r = 0; r < COUNT; r++)
    __builtin_prefetch(result + r * PANEL, 1);
  const float* lower = left + 3 * left_row;
  const Floats* const end = right + depth * PANEL;
  do {
    __builtin_prefetch(ahead);
    Floats columns[PANEL];
    UNROLL for (int v = 0; v < PANEL; v++)
      columns[v] = right[v];
    UNROLL for (int r = 0; r < COUNT; r++) {
      const Floats factor = splat((r < 3 ? left : lower)[r % 3 * left_row]);
      UNROLL for (int v = 0; v < PANEL; v++)
        sums[r][v] = multiply_add(factor, columns[v], sums[r][v]);
    }
    left += left_step, lower += left_step, ahead += ahead_step;
  } while ((right += PANEL) < end);
  if (accumulates) {
    UNROLL for (int r = 0; r < COUNT; r++) {
      UNROLL for (int v = 0; v < PANEL; v++)
        sums[r][v] += result[r * PANEL + v];
    }
  }
  UNROLL for (int r = 0; r < COUNT; r++) {
    UNROLL for (int v = 0; v < PANEL; v++)
      result[r * PANEL + v] = sums[r][v];
  }
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Covers `rows` with microkernels. Under four rows cannot fill the pipes, so the last two share what is left.
template <int COUNT = ROWS, class Function>
INLINE void in_microkernels(Int row, Int rows, Function function) {
  constexpr Int LEAST_LEFT = COUNT == 4 ? 3 : 4;
  for (; rows - row == COUNT || rows - row >= COUNT + LEAST_LEFT; row += COUNT)
    function(row, Constant<COUNT>());
  if constexpr (COUNT > 1) in_microkernels<COUNT - 1>(row, rows, function);
}

// The terms that follow on the right are prefetched evenly, and so is a share of `queue`.
OUT_OF_LINE inline void multiply(const Product& product, const float* left, const Floats* right,
                                 Floats* result, bool accumulates, PrefetchQueue& queue) {
  const auto [rows, all_terms, panels, left_row, left_step, right_panel, result_panel] = product;
  const unsigned calls = (rows + ROWS - 1) / ROWS,
                 ahead_step = (unsigned(PANEL * sizeof(Floats)) + calls - 1) / calls;
  ROLLED for (Int panel = 0; panel < panels; panel++, right += right_panel, result += result_panel) {
    ROLLED for (Int term = 0; term < all_terms; term += MOST_DEPTH) {
      const Int depth = min(all_terms - term, MOST_DEPTH), row_step = left_row, term_step = left_step;
      const char* ahead = (const char*)(right + (term + max(depth, MOST_DEPTH / 2)) * PANEL);
      in_microkernels(0, rows, [&](Int row, auto count) INLINE_LAMBDA {
        queue.advance(depth);
        microkernel<count.value>(left + row * row_step + term * term_step, row_step, term_step,
                                 right + term * PANEL, depth, result + row * PANEL, accumulates || term > 0,
                                 ahead, ahead_step);
        ahead += depth * ahead_step;
      });
    }
  }
}
