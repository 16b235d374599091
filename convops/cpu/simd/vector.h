// One vector register of floats, and all that differs between AVX-512, AVX2 and NEON.
//
// No file here includes a system header, which keeps a compile short and needs no SDK.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 64")
#define ROLLED _Pragma("GCC unroll 1")
#define EXPORT extern "C" __attribute__((visibility("default")))

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#define EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
constexpr int LANES = 4, REGISTERS = 32;
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

constexpr int CACHE_LINE = 64;  // bytes

using Int = long long;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int Ints __attribute__((vector_size(4 * LANES)));  // a comparison gives 0 or −1
typedef unsigned Bits __attribute__((vector_size(4 * LANES)));
typedef unsigned short Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef Floats UnalignedFloats __attribute__((aligned(4)));
typedef Ints UnalignedInts __attribute__((aligned(4)));

enum class BFloat16 : unsigned short {};
enum class Float16 : unsigned short {};

INLINE constexpr Int min(Int a, Int b) { return a < b ? a : b; }
INLINE constexpr Int max(Int a, Int b) { return a > b ? a : b; }
INLINE constexpr Int floor_div(Int a, Int b) { return a / b - (a % b < 0); }
INLINE constexpr Int ceil_div(Int a, Int b) { return a / b + (a % b > 0); }

// Into the second-level cache.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

INLINE Floats splat(float value) { return value - Floats{}; }

// The same values, of which the compiler then knows nothing.
INLINE Floats opaque(Floats values) {
#if defined(__aarch64__)
  asm("" : "+w"(values));
#else
  asm("" : "+v"(values));
#endif
  return values;
}

// a × b + c. Left to itself, GCC 13 does not fuse a lone chain of these, and two loops would then differ.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__) && !defined(__clang__)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(__AVX2__) && !defined(__clang__)
  return __builtin_ia32_vfmaddps256(a, b, c);
#else
  return a * b + c;
#endif
}

// A distance in bytes, and its multiples. Four vectors then share one addition, as the addressing modes
// allow.
class Stride {
 public:
  INLINE explicit Stride(Int bytes) : one_(bytes), two_(hidden(2 * bytes)), three_(hidden(3 * bytes)) {}

  // Vector j from `at`, for j = 0, 1, 2 and so on, in that order.
  template <class Vector>
  INLINE Vector* walk(Vector*& at, int j) const {
    if (j > 0 && j % 4 == 0) at = hidden((Vector*)((char*)at + 4 * one_));
    return (Vector*)((char*)at + (j % 4 == 3 ? three_ : j % 4 == 2 ? two_ : j % 4 * one_));
  }

 private:
  // Or the compiler either adds for each vector, or keeps every multiple on the stack.
  template <class Value>
  INLINE static Value hidden(Value value) {
    asm("" : "+r"(value));
    return value;
  }

  Int one_, two_, three_;
};

INLINE Ints lane_numbers() { return Ints{EACH_LANE(int)}; }

// Lane i of the result is lane `index(i)` of a and b side by side; `index` is a constant expression.
#if defined(__clang__)
#define SHUFFLE(a, b, index) __builtin_shufflevector(a, b, EACH_LANE(index))
#else
#define SHUFFLE(a, b, index) __builtin_shuffle(a, b, Ints{EACH_LANE(index)})
#endif

INLINE Floats load(const float* from) { return *(const UnalignedFloats*)from; }
INLINE void store(float* to, Floats values) { *(UnalignedFloats*)to = values; }

// A store to an aligned vector that goes round the caches, and so need not read the memory first. Other
// threads see it after `finish_streaming`.
#if defined(__AVX2__)
INLINE void stream(float* to, Floats values) { asm("vmovntps %1, %0" : "=m"(*(Floats*)to) : "v"(values)); }
INLINE void finish_streaming() { asm volatile("sfence" ::: "memory"); }
#else
INLINE void stream(float* to, Floats values) { store(to, values); }
INLINE void finish_streaming() {}
#endif

// On x86 the conversions are spelled as instructions, since GCC splits the generic forms in halves.
INLINE Floats load(const BFloat16* from) {
#if defined(__AVX512BF16__) && !defined(__clang__)
  // One permutation in place of a widening and a shift; it is fast on all processors that have BF16.
  Floats values;
  asm("vpermw %g1, %2, %0%{%3%}%{z%}"
      : "=v"(values)
      : "v"(*(const Shorts*)from), "v"(lane_numbers() << 16), "Yk"(0xaaaaaaaa));
  return values;
#elif defined(__AVX2__) && !defined(__clang__)
  Bits wide;
  asm("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*(const Shorts*)from));
  return (Floats)(wide << 16);
#else
  return (Floats)(__builtin_convertvector(*(const Shorts*)from, Bits) << 16);
#endif
}

// Whether the processor rounds to bfloat16, and multiplies it, in one instruction.
#if defined(__AVX512BF16__)
constexpr bool HAS_BFLOAT16 = true;
#else
constexpr bool HAS_BFLOAT16 = false;
#endif

INLINE void store(BFloat16* to, Floats values) {
#if defined(__AVX512BF16__)
  Shorts narrow;
  asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(values));
#else
  Bits bits = (Bits)values;
  Bits nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  Bits wide = values == values ? nearest_even : Bits{} + 0x7fc0;
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__clang__)
  Shorts narrow;
  asm("vextracti128 $1, %1, %0; vpackusdw %0, %x1, %0" : "=&x"(narrow) : "x"(wide));
#else
  Shorts narrow = __builtin_convertvector(wide, Shorts);
#endif
#endif
  *(Shorts*)to = narrow;
}

#if defined(__AVX2__)
INLINE Floats load(const Float16* from) {
  Floats values;
  asm("vcvtph2ps %1, %0" : "=v"(values) : "m"(*(const Shorts*)from));
  return values;
}

INLINE void store(Float16* to, Floats values) {
  Shorts narrow;
  asm("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(values));
  *(Shorts*)to = narrow;
}
#else
// GCC converts a vector of __fp16 lane by lane, and before version 13 has no _Float16 in C++ for arm64.
INLINE Floats load(const Float16* from) {
  Floats values;
  asm("fcvtl %0.4s, %1.4h" : "=w"(values) : "w"(*(const Shorts*)from));
  return values;
}

INLINE void store(Float16* to, Floats values) {
  Shorts narrow;
  asm("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(values));
  *(Shorts*)to = narrow;
}
#endif

template <class Half>
INLINE void stream(Half* to, Floats values) {
#if defined(__AVX2__)
  Shorts narrow;
  store((Half*)&narrow, values);
  asm("vmovntdq %1, %0" : "=m"(*(Shorts*)to) : "v"(narrow));
#else
  store(to, values);
#endif
}

// The first `count` lanes, from elements `stride` apart. The others are zero.
template <class Element>
INLINE Floats load_strided(const Element* from, Int stride, Int count) {
  Element lanes[LANES] = {};
  ROLLED for (Int i = 0; i < count; i++) lanes[i] = from[i * stride];
  return load(lanes);
}

template <class Element>
INLINE void store_strided(Element* to, Int stride, Int count, Floats values) {
  Element lanes[LANES];
  store(lanes, values);
  ROLLED for (Int i = 0; i < count; i++) to[i * stride] = lanes[i];
}

INLINE float sum_of_lanes(Floats values) {
  float sum = 0;
  UNROLL for (int i = 0; i < LANES; i++) sum += values[i];
  return sum;
}
