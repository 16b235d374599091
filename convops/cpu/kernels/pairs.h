// Two bfloat16 values in the place of a float: its own in the upper half, and the next row's in the lower.
// One instruction then multiplies and adds both rows, exactly, where the processor has it.
#pragma once
#include "../simd/vector.h"

// Each vector with the one at a distance, where there is one. All hold bfloat16 values. It works in place if
// the distance is positive.
OUT_OF_LINE inline void make_pairs(const Floats* from, Int count, Int distance, Floats* to) {
  const Int begin = min(max(-distance, 0), count), end = max(count - max(distance, 0), begin);
  ROLLED for (Int i = 0; i < begin; i++) to[i] = opaque(from[i]);
  _Pragma("GCC unroll 4") for (Int i = begin; i < end; i++) to[i] =
      (Floats)((Bits)from[i] | (Bits)from[i + distance] >> 16);
  ROLLED for (Int i = end; from != to && i < count; i++) to[i] = opaque(from[i]);
}

// The arithmetic on one row at a time or, if PAIRED, on two.
template <bool PAIRED>
class Rows {
 public:
  static constexpr int AT_ONCE = 1 + PAIRED;

  INLINE explicit Rows(Int left) : kept_(Bits{} + (left > 1 ? ~0u : ~0u << 16)) {}

  // A row beyond the last must not count, though it be infinite.
  INLINE Floats own(Floats values) const { return opaque(PAIRED ? (Floats)((Bits)values & kept_) : values); }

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
