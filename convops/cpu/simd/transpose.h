// Transposes in registers, which turn runs of positions into vectors of channels and back.
#pragma once
#include "vector.h"

// A square goes in two steps, so that each shuffle is a single instruction on every processor: first
// within each quad (four lanes, 128 bits), then quad by quad.
template <int HALF>
INLINE Floats zip_in_quads(Floats a, Floats b) {
  constexpr auto index = [](int i) { return i % 2 * LANES + i / 4 * 4 + HALF * 2 + i % 4 / 2; };
  return SHUFFLE(a, b, index);
}

template <int PARITY>
INLINE Floats every_other_quad(Floats a, Floats b) {
  constexpr auto index = [](int i) { return (i / 4 * 2 + PARITY) * 4 + i % 4; };
  return SHUFFLE(a, b, index);
}

INLINE void transpose(Floats (&square)[LANES]) {
  UNROLL for (int i = 0; i < LANES; i += 4) {
    Floats* rows = square + i;
    Floats a = zip_in_quads<0>(rows[0], rows[2]), b = zip_in_quads<0>(rows[1], rows[3]);
    Floats c = zip_in_quads<1>(rows[0], rows[2]), d = zip_in_quads<1>(rows[1], rows[3]);
    rows[0] = zip_in_quads<0>(a, b), rows[1] = zip_in_quads<1>(a, b);
    rows[2] = zip_in_quads<0>(c, d), rows[3] = zip_in_quads<1>(c, d);
  }
  UNROLL for (int round = 0; round < __builtin_ctz(LANES / 4); round++) {
    UNROLL for (int pair = 0; pair < LANES / 2; pair++) {
      int apart = 4 << round, i = pair / apart * 2 * apart + pair % apart;
      Floats a = square[i], b = square[i + apart];
      square[i] = every_other_quad<0>(a, b), square[i + apart] = every_other_quad<1>(a, b);
    }
  }
}

// Short filters and their states are matrices of LANES rows and a few columns, stored row by row.
constexpr int MOST_COLUMNS = 4;

// Vector OUT of the transpose of a matrix of ROWS × COLUMNS, merging in one vector of it at a time.
template <int ROWS, int COLUMNS, int OUT, int NEXT = 1>
INLINE Floats transposed_vector(const Floats* matrix, Floats merged) {
  if constexpr (NEXT * LANES >= ROWS * COLUMNS) {
    return merged;
  } else {
    constexpr auto index = [](int i) {
      int to = OUT * LANES + i, from = to % ROWS * COLUMNS + to / ROWS;
      return from / LANES == NEXT ? LANES + from % LANES : NEXT == 1 ? from % LANES : i;
    };
    return transposed_vector<ROWS, COLUMNS, OUT, NEXT + 1>(matrix, SHUFFLE(merged, matrix[NEXT], index));
  }
}

template <int ROWS, int COLUMNS, int OUT = 0>
INLINE void transpose(const Floats* __restrict matrix, Floats* __restrict result) {
  if constexpr (OUT * LANES < ROWS * COLUMNS) {
    result[OUT] = transposed_vector<ROWS, COLUMNS, OUT>(matrix, matrix[0]);
    transpose<ROWS, COLUMNS, OUT + 1>(matrix, result);
  }
}

// From rows to one vector for each column or, with BACK, the reverse.
template <bool BACK, int COLUMNS = MOST_COLUMNS>
INLINE void transpose_columns(Int columns, const Floats* from, Floats* to) {
  if (columns == COLUMNS) {
    transpose<(BACK ? COLUMNS : LANES), (BACK ? LANES : COLUMNS)>(from, to);
  } else if constexpr (COLUMNS > 1) {
    transpose_columns<BACK, COLUMNS - 1>(columns, from, to);
  }
}

// The lanes of HANDS vectors, dealt out in turn like cards or, with BACK, gathered in again.
template <int HANDS, bool BACK>
INLINE void deal(Floats (&hands)[HANDS]) {
  constexpr auto evens = [](int i) { return 2 * i; };
  constexpr auto odds = [](int i) { return 2 * i + 1; };
  constexpr auto lower = [](int i) { return i / 2 + i % 2 * LANES; };
  constexpr auto upper = [](int i) { return i / 2 + i % 2 * LANES + LANES / 2; };
  UNROLL for (int round = 0; round < (HANDS == 3 ? 1 : __builtin_ctz(HANDS)); round++) {
    Floats old[HANDS];
    UNROLL for (int i = 0; i < HANDS; i++) old[i] = hands[i];
    if constexpr (HANDS == 3) {
      transpose<(BACK ? HANDS : LANES), (BACK ? LANES : HANDS)>(old, hands);
    } else {
      UNROLL for (int i = 0; i < HANDS / 2; i++) {
        const Floats a = old[BACK ? i : 2 * i], b = old[BACK ? HANDS / 2 + i : 2 * i + 1];
        hands[BACK ? 2 * i : i] = BACK ? SHUFFLE(a, b, lower) : SHUFFLE(a, b, evens);
        hands[BACK ? 2 * i + 1 : HANDS / 2 + i] = BACK ? SHUFFLE(a, b, upper) : SHUFFLE(a, b, odds);
      }
    }
  }
}

INLINE bool can_deal(Int hands) { return hands == 2 || hands == 3 || hands == 4 || hands == 8; }

// The same for each vector of some arrays that lie one after the other.
template <bool BACK, int HANDS = 8>
OUT_OF_LINE void deal(Int count, Floats* arrays, Int length) {
  if constexpr (HANDS > 2) {
    if (count < HANDS) return deal<BACK, (HANDS == 8 ? 4 : HANDS - 1)>(count, arrays, length);
  }
  for (Floats* end = arrays + length; arrays < end; arrays++) {
    Floats hands[HANDS];
    UNROLL for (int i = 0; i < HANDS; i++) hands[i] = arrays[i * length];
    deal<HANDS, BACK>(hands);
    UNROLL for (int i = 0; i < HANDS; i++) arrays[i * length] = hands[i];
  }
}
