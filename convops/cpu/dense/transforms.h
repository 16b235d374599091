// Toom-Cook along one axis: outputs = Aᵀ [(G taps) ⊙ (Bᵀ inputs)].
//
// A and G evaluate a polynomial at N points, and row p of Bᵀ holds the polynomial that is zero at every
// finite point but p. G also divides by that polynomial's value at p. The points are a₀, −a₀, a₁, −a₁, …,
// then 0 if N is even, then ∞, so the two of a pair share their even and odd terms. With N = 1 each matrix is
// the identity.
//
// A transform is a pass over memory, with channels in the lanes. Several axes are several passes, on data
// that stays in the first-level cache.
#pragma once
#include "panel.h"

constexpr double POSITIVE_POINTS[][4] = {POINTS};  // from points.py
constexpr int MOST_POINTS = sizeof POSITIVE_POINTS / sizeof *POSITIVE_POINTS;

template <int N>
struct Matrices {
  static constexpr int PAIRS = (N - 1) / 2, ZERO = N % 2 == 0;

  // Coefficients in t² of Π (t² − aᵢ²): row j leaves out pair j, and row PAIRS none.
  float vanishing[PAIRS + 1][PAIRS + 1] = {};
  // For each pair, and last for the point 0: aⁱ, and the inverse of G's divisor.
  float powers[PAIRS + 1][N] = {}, scales[PAIRS + 1] = {};

  constexpr Matrices() {
    const double* a = POSITIVE_POINTS[N - 1];
    for (int j = 0; j <= PAIRS; j++) {
      const double point = j < PAIRS ? a[j] : 0;
      double product[PAIRS + 2] = {1}, divisor = j == PAIRS ? 1 : 2 * point * (ZERO ? point : 1), power = 1;
      for (int i = 0; i < PAIRS; i++) {
        if (i == j) continue;
        for (int k = PAIRS; k >= 0; k--) product[k] = (k ? product[k - 1] : 0) - a[i] * a[i] * product[k];
        divisor *= point * point - a[i] * a[i];
      }
      for (int k = 0; k <= PAIRS; k++) vanishing[j][k] = product[k];
      for (int i = 0; i < N; i++, power *= point) powers[j][i] = power;
      scales[j] = 1 / divisor;
    }
  }
};

template <int N>
constexpr Matrices<N> MATRICES;

// One side of a pass, in vectors: the distance between the values of one transform, and the steps of two
// loops.
struct Strides {
  Int value, outer, inner;
};

// outer × inner transforms, each of one panel of channels.
struct Pass {
  Int outer, inner;
  Strides from, to;
  Int terms = 0;           // of the polynomial that A or G evaluates: outputs or taps
  bool has_last = true;    // false for a short piece of a filter, whose value at ∞ is zero
  bool is_filter = false;  // G, and not A
};

// The values of one transform. Its address is hidden, or the compiler keeps one of its own for every vector.
template <class Vector>
class Line {
 public:
  INLINE Line(Vector* first, Int stride) : first_(first), bytes_(stride * sizeof(Floats)) {
    asm("" : "+r"(first_));
  }
  INLINE Vector& operator[](Int i) const { return *(Vector*)((char*)first_ + i * bytes_); }

 private:
  Vector* first_;
  Int bytes_;
};

template <class Transform>
INLINE void each_transform(const Pass pass, const Floats* from, Floats* to, Transform transform) {
  ROLLED for (Int i = 0; i < pass.outer; i++) {
    const Floats* source = from + i * pass.from.outer;
    Floats* target = to + i * pass.to.outer;
    ROLLED for (Int j = pass.inner; j > 0; j--, source += pass.from.inner, target += pass.to.inner) {
      ROLLED for (int v = 0; v < PANEL; v++)
        transform(Line(source + v, pass.from.value), Line(target + v, pass.to.value));
    }
  }
}

// Bᵀ: N inputs to N points.
template <int N>
struct InputTransform {
  static constexpr int PAIRS = Matrices<N>::PAIRS, ZERO = Matrices<N>::ZERO;

  // Row `row` of `vanishing` times every other input. Its leading coefficient is 1.
  INLINE static Floats times(int row, const Floats* inputs) {
    const int degree = row == PAIRS ? PAIRS : PAIRS - 1;
    Floats sum = inputs[2 * degree];
    UNROLL for (int k = 0; k < degree; k++)
      sum += MATRICES<N>.vanishing[row][k] * inputs[2 * k];
    return sum;
  }

  OUT_OF_LINE static void run(const Pass& pass, const Floats* from, Floats* to) {
    each_transform(pass, from, to, [](Line<const Floats> from, Line<Floats> to) INLINE_LAMBDA {
      Floats x[N];
      UNROLL for (int i = 0; i < N; i++)
        x[i] = from[i];
      UNROLL for (int j = 0; j < PAIRS; j++) {
        const Floats high = times(j, x + ZERO + 1), low = times(j, x + ZERO);
        const Floats a = splat(MATRICES<N>.powers[j][N > 1]);
        to[2 * j] = multiply_add(a, low, high);
        to[2 * j + 1] = ZERO ? multiply_add(-a, low, high) : multiply_add(a, low, -high);
      }
      if constexpr (ZERO) to[N - 2] = times(PAIRS, x);
      to[N - 1] = times(PAIRS, x + ZERO);
    });
  }
};

template <int N>
INLINE void scale(Floats (&pairs)[Matrices<N>::PAIRS + 1][2]) {
  UNROLL for (int j = 0; j <= Matrices<N>::PAIRS; j++)
    pairs[j][0] *= MATRICES<N>.scales[j], pairs[j][1] *= MATRICES<N>.scales[j];
}

// G or A: `terms` taps, or gradients of outputs, to N points.
template <int N>
struct Evaluation {
  static constexpr int PAIRS = Matrices<N>::PAIRS;

  OUT_OF_LINE static void run(const Pass& pass, const Floats* from, Floats* to) {
    const Int terms = pass.terms;
    const bool has_last = pass.has_last, is_filter = pass.is_filter;
    each_transform(pass, from, to, [=](Line<const Floats> from, Line<Floats> to) INLINE_LAMBDA {
      constexpr auto& powers = MATRICES<N>.powers;
      const Floats first = from[0];
      Floats last = first, sums[PAIRS + 1][2] = {};  // of the even terms, and of the odd
      UNROLL for (int j = 0; j <= PAIRS; j++)
        sums[j][0] = first;
      UNROLL for (int i = 1; i < N; i++) {
        if (i == terms) break;
        last = from[i];
        UNROLL for (int j = 0; j < PAIRS; j++)
          sums[j][i % 2] =
              i == 1 ? powers[j][i] * last : multiply_add(splat(powers[j][i]), last, sums[j][i % 2]);
      }
      if (is_filter) scale<N>(sums);
      UNROLL for (int j = 0; j < PAIRS; j++)
        to[2 * j] = sums[j][0] + sums[j][1], to[2 * j + 1] = sums[j][0] - sums[j][1];
      if constexpr (Matrices<N>::ZERO) to[N - 2] = sums[PAIRS][0];
      to[N - 1] = has_last ? last : Floats{};
    });
  }
};

// Aᵀ or Gᵀ: N points to `terms` outputs, or gradients of taps.
template <int N>
struct Interpolation {
  static constexpr int PAIRS = Matrices<N>::PAIRS;

  OUT_OF_LINE static void run(const Pass& pass, const Floats* from, Floats* to) {
    const Int terms = pass.terms;
    const bool has_last = pass.has_last, is_filter = pass.is_filter;
    each_transform(pass, from, to, [=](Line<const Floats> from, Line<Floats> to) INLINE_LAMBDA {
      constexpr auto& powers = MATRICES<N>.powers;
      Floats pairs[PAIRS + 1][2] = {};  // each one's sum, and its difference
      UNROLL for (int j = 0; j < PAIRS; j++) {
        const Floats plus = from[2 * j], minus = from[2 * j + 1];
        pairs[j][0] = plus + minus, pairs[j][1] = plus - minus;
      }
      if constexpr (Matrices<N>::ZERO) pairs[PAIRS][0] = from[N - 2];
      if (is_filter) scale<N>(pairs);
      const Floats at_infinity = has_last ? from[N - 1] : Floats{};
      UNROLL for (int i = 0; i < N; i++) {
        Floats sum = powers[0][i] * pairs[0][i % 2];
        UNROLL for (int j = 1; j < PAIRS; j++)
          sum += powers[j][i] * pairs[j][i % 2];
        if (Matrices<N>::ZERO && i == 0) sum += pairs[PAIRS][0];
        if (i == terms - 1) return void(to[i] = sum + at_infinity);
        to[i] = sum;
      }
    });
  }
};

template <template <int> class Transform, int N = MOST_POINTS>
inline void transform(Int points, const Pass& pass, const Floats* from, Floats* to) {
  if (points == N) Transform<N>::run(pass, from, to);
  else if constexpr (N > 1) transform<Transform, N - 1>(points, pass, from, to);
}
