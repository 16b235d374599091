// bfloat16 pairs: a lane holds its own value in its upper half, and that of the next row in its lower.
// With AVX-512 BF16 one instruction then multiplies and adds both rows, exactly.
#pragma once
#include "../simd/vector.h"

// Pairs each vector with the one at a distance, where there is one. It works in place if that is positive.
OUT_OF_LINE inline void make_pairs(const Floats* from, Int count, Int distance, Floats* to) {
  const Int begin = min(max(-distance, 0), count), end = max(count - max(distance, 0), begin);
  ROLLED for (Int i = 0; i < begin; i++) to[i] = opaque(from[i]);
  _Pragma("GCC unroll 4") for (Int i = begin; i < end; i++) {
    to[i] = (Floats)((Bits)from[i] | (Bits)from[i + distance] >> 16);
  }
  ROLLED for (Int i = end; from != to && i < count; i++) to[i] = opaque(from[i]);
}

// The arithmetic on one row at a time or, if PAIRED, on two.
template <bool PAIRED>
class Arithmetic {
 public:
  static constexpr int ROWS = 1 + PAIRED;

  INLINE explicit Arithmetic(Int rows_left) : kept_(Bits{} + (rows_left > 1 ? ~0u : ~0u << 16)) {}

  // A factor, in a register. A row beyond the last must not count, though it be infinite.
  INLINE Floats factor(Floats values) const {
    return opaque(PAIRED ? (Floats)((Bits)values & kept_) : values);
  }

  INLINE static void add_product(Floats a, Floats b, Floats& sum) {
#if defined(__AVX512BF16__)
    if constexpr (PAIRED) {
      Floats result = sum;
      asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
      sum = result;
      return;
    }
#endif
    sum = multiply_add(a, b, sum);
  }

 private:
  Bits kept_;
};
