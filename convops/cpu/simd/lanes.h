// Parts of vectors: the lanes that exist at the end of a tensor, a vector that straddles two others, and the
// halves of one as doubles.
#pragma once
#include "tensor.h"

// A number that a generic lambda can use as a template argument.
template <int VALUE>
struct Constant {
  constexpr operator int() const { return VALUE; }
};

template <int COUNT, class Function>
INLINE void each_constant(Function function) {
  if constexpr (COUNT > 0) each_constant<COUNT - 1>(function), function(Constant<COUNT - 1>());
}

// The lanes of a from SHIFT on, and then those of b. GCC does not find these instructions by itself.
template <int SHIFT>
INLINE Floats straddling(Floats a, Floats b) {
  Floats result;
#if defined(__AVX512F__)
  asm("valignd %3, %1, %2, %0" : "=v"(result) : "v"(a), "v"(b), "i"(SHIFT));
#elif defined(__AVX2__)
  constexpr auto middle = [](int i) { return i + 4; };
  result = SHUFFLE(a, b, middle);
  if constexpr (SHIFT != 4) {
    Floats low = SHIFT < 4 ? a : result, high = SHIFT < 4 ? result : b;
    asm("vpalignr %3, %1, %2, %0" : "=x"(result) : "x"(low), "x"(high), "i"(SHIFT % 4 * 4));
  }
#else
  constexpr auto index = [](int i) { return i + SHIFT; };
  result = SHUFFLE(a, b, index);
#endif
  return result;
}

// Only some lanes of the vector at an address are touched. A load gives zero in the others.
#if defined(__AVX512F__)
INLINE unsigned short mask_of(Range lanes) { return (1 << lanes.end) - (1 << lanes.begin); }
#endif

template <class Type>
INLINE Floats load_lanes(const Type* from, Range lanes) {
  if (lanes.size() == LANES) return load(from);
  if (!lanes.size()) return Floats{};
#if defined(__AVX512F__)
  if constexpr (sizeof(Type) == 4) {
    Floats values;
    asm("vmovups (%1), %0%{%2%}%{z%}" : "=v"(values) : "r"(from), "Yk"(mask_of(lanes)) : "memory");
    return values;
  } else {
    Shorts values;
    asm("vmovdqu16 (%1), %0%{%2%}%{z%}" : "=v"(values) : "r"(from), "Yk"(mask_of(lanes)) : "memory");
    return load((const Type*)&values);
  }
#else
  Type some[LANES] = {};
  for (Int i = lanes.begin; i < lanes.end; i++) some[i] = from[i];
  return load(some);
#endif
}

template <class Type>
INLINE void store_lanes(Type* to, Range lanes, Floats values) {
  if (lanes.size() == LANES) return store(to, values);
  if (!lanes.size()) return;
  Type all[LANES];
  store(all, values);
#if defined(__AVX512F__)
  if constexpr (sizeof(Type) == 4)
    asm volatile("vmovups %1, (%0)%{%2%}" : : "r"(to), "v"(values), "Yk"(mask_of(lanes)) : "memory");
  else
    asm volatile("vmovdqu16 %1, (%0)%{%2%}" : : "r"(to), "v"(*(Shorts*)all), "Yk"(mask_of(lanes)) : "memory");
#else
  for (Int i = lanes.begin; i < lanes.end; i++) to[i] = all[i];
#endif
}

// A sum of so many vectors that floats would lose digits, if they all had one sign.
class DoubleSum {
 public:
  static constexpr Int VECTORS = 2;  // of floats, that it takes the room of

  INLINE void add(Floats values) {
    Half halves[2];
    __builtin_memcpy(halves, &values, sizeof values);
    UNROLL for (int i = 0; i < 2; i++) sums_[i] += __builtin_convertvector(halves[i], Doubles);
  }

  INLINE void round_to(Floats* result) const {
    UNROLL for (int i = 0; i < 2; i++) ((Half*)result)[i] = __builtin_convertvector(sums_[i], Half);
  }

 private:
  typedef float Half __attribute__((vector_size(2 * LANES), may_alias));
  typedef double Doubles __attribute__((vector_size(4 * LANES), may_alias));

  Doubles sums_[2];
};
