// The transform of one real window, in place, with neighbouring tokens in the lanes of a vector.
//
// A real polynomial modulo x²ᴹ + 1 is a complex one modulo xᴹ − i, with its upper half as the imaginary part.
// So a real window costs a complex transform of half its size, with nothing to untangle, and shares it with
// no other row. The transform is a tree: a node modulo xⁿ − c splits into one child for each r-th root of c.
// All butterflies of a node have the same twiddles. Once nodes are single vectors, a transpose gives each a
// lane, and they split on in the same way. Spectra are only ever multiplied, so they are never put in order.
#pragma once
#include "lookahead.h"

struct Complex {
  Floats re, im;
};

INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
INLINE Complex operator*(float a, Complex b) { return {a * b.re, a * b.im}; }
INLINE Complex operator*(Complex a, Complex b) {
  return {multiply_add(a.re, b.re, -(a.im * b.im)), multiply_add(a.re, b.im, a.im * b.re)};
}
INLINE Complex times_conjugate(Complex a, Complex b) {
  return {multiply_add(a.re, b.re, a.im * b.im), multiply_add(a.im, b.re, -(a.re * b.im))};
}

// a ± i b, or with BACK a ∓ i b.
template <bool BACK>
INLINE void at_right_angles(Complex a, Complex b, Complex& first, Complex& second) {
  (BACK ? second : first) = {a.re - b.im, a.im + b.re};
  (BACK ? first : second) = {a.re + b.im, a.im - b.re};
}

// From a node's coefficients, `stride` apart, to its children's. BACK undoes that, but for a factor of RADIX.
template <int RADIX, bool BACK>
INLINE void butterfly(Complex* at, Int stride, const Complex* twiddles) {
  Complex z[RADIX];
  UNROLL for (int k = 0; k < RADIX; k++)
    z[k] = k && !BACK ? at[k * stride] * twiddles[k - 1] : at[k * stride];
  if constexpr (RADIX == 2) {
    const Complex difference = z[0] - z[1];
    z[0] = z[0] + z[1], z[1] = difference;
  } else if constexpr (RADIX == 3) {
    const Complex sum = z[1] + z[2];
    at_right_angles<BACK>(z[0] - 0.5f * sum, 0.866025404f * (z[1] - z[2]), z[1], z[2]);
    z[0] = z[0] + sum;
  } else {
    const Complex even = z[0] + z[2], odd = z[1] + z[3];
    at_right_angles<BACK>(z[0] - z[2], z[1] - z[3], z[1], z[3]);
    z[0] = even + odd, z[2] = even - odd;
  }
  UNROLL for (int k = 0; k < RADIX; k++)
    at[k * stride] = k && BACK ? times_conjugate(z[k], twiddles[k - 1]) : z[k];
}

// How a node of this size splits. twiddles.py has the same rule.
INLINE constexpr int radix_of(Int size) { return size % 3 == 0 ? 3 : __builtin_ctzll(size) % 2 ? 2 : 4; }

// The levels below the transpose, where every lane has twiddles of its own.
template <bool BACK, int SIZE = LANES>
INLINE void split_lanes(Complex* z, const Complex* twiddles) {
  constexpr int RADIX = radix_of(SIZE), STRIDE = SIZE / RADIX;
  if constexpr (BACK && STRIDE > 1) split_lanes<BACK, STRIDE>(z, twiddles);
  UNROLL for (int i = 0; i < LANES / RADIX; i++) {
    const int node = i / STRIDE;
    butterfly<RADIX, BACK>(z + node * SIZE + i % STRIDE, STRIDE,
                           twiddles + LANES / SIZE - 1 + node * (RADIX - 1));
  }
  if constexpr (!BACK && STRIDE > 1) split_lanes<BACK, STRIDE>(z, twiddles);
}

INLINE void transpose(const Complex* from, Complex* to) {
  Floats square[LANES];
  UNROLL for (int i = 0; i < LANES; i++)
    square[i] = from[i].re;
  transpose(square);
  UNROLL for (int i = 0; i < LANES; i++)
    to[i].re = square[i], square[i] = from[i].im;
  transpose(square);
  UNROLL for (int i = 0; i < LANES; i++)
    to[i].im = square[i];
}

// Windows that go through the tree together. A null one is left out.
struct Windows {
  Complex* each[2];
};

struct Transform {
  Int vectors;                   // complex ones, a multiple of LANES
  const float (*twiddles)[2];    // node by node; those of a level of n nodes start at n − 1
  const Complex* lane_twiddles;  // the same for the levels below the transpose, LANES − 1 for each square
  mutable Lookahead lookahead;

  // Transforms `down`, calls `between(range)` on the spectra, and transforms `up` back. It goes depth first,
  // so each range has all three done to it while it is in the first-level cache.
  template <class Between>
  void round_trip(Windows down, Windows up, Between between) const {
    visit(down, up, between, vectors, 0);
  }

 private:
  static constexpr Int CACHED = 128;  // vectors of one window

  template <class Between>
  void visit(const Windows& down, const Windows& up, Between& between, Int size, Int node) const {
    const Int radix = radix_of(size), smallest = size <= CACHED ? 1 : size;
    for (Complex* z : down.each)
      if (z) split<false>(z, size, smallest, {node, node + 1});
    if (size <= CACHED) between(Range{0, size} + node * size);
    else
      for (Int i = 0; i < radix; i++) visit(down, up, between, size / radix, node * radix + i);
    for (Complex* z : up.each)
      if (z) split<true>(z, size, smallest, {node, node + 1});
  }

  // Some nodes of one size, and their descendants down to the `smallest`.
  template <bool BACK>
  OUT_OF_LINE void split(Complex* z, Int size, Int smallest, Range nodes) const {
    if (size < smallest) return;
    if (size == 1) return split_vectors<BACK>(z, nodes);
    const Int radix = radix_of(size);
    const Range children{nodes.begin * radix, nodes.end * radix};
    if (BACK) split<BACK>(z, size / radix, smallest, children);
    if (radix == 4) split_level<4, BACK>(z, size, nodes);
    else if (radix == 3) split_level<3, BACK>(z, size, nodes);
    else split_level<2, BACK>(z, size, nodes);
    if (!BACK) split<BACK>(z, size / radix, smallest, children);
  }

  template <int RADIX, bool BACK>
  INLINE void split_level(Complex* z, Int size, Range nodes) const {
    const Int stride = size / RADIX;
    auto ahead = lookahead.take(nodes.size() * stride);
    auto* next = twiddles + vectors / size - 1 + nodes.begin * (RADIX - 1);
    for (Complex* node = z + nodes.begin * size; node < z + nodes.end * size; node += size) {
      Complex own[RADIX - 1];
      UNROLL for (int k = 0; k < RADIX - 1; k++, next++)
        own[k] = {splat((*next)[0]), splat((*next)[1])};
      for (Complex* at = node; at < node + stride; at++, ahead.next += ahead.step)
        prefetch(ahead.next), butterfly<RADIX, BACK>(at, stride, own);
    }
  }

  template <bool BACK>
  INLINE void split_vectors(Complex* z, Range nodes) const {
    const Complex* own = lane_twiddles + nodes.begin / LANES * (LANES - 1);
    for (Complex* square = z + nodes.begin; square < z + nodes.end; square += LANES, own += LANES - 1) {
      Complex held[LANES];
      if (!BACK) transpose(square, held);
      UNROLL for (int i = 0; i < LANES * BACK; i++)
        held[i] = square[i];
      split_lanes<BACK>(held, own);
      UNROLL for (int i = 0; i < LANES * !BACK; i++)
        square[i] = held[i];
      if (BACK) transpose(held, square);
    }
  }
};
