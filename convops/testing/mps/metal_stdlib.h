// The part of <metal_stdlib> that the shaders may use. It is small on purpose: a name that is missing here,
// such as an atomic, a simdgroup function or the fast tanh, fails the build.
//
// It is read twice: by clang with real address spaces, to check types, and as plain C++, to run.

typedef unsigned int uint;

struct uint2 {
  uint x, y;
};

#ifdef TYPE_CHECK

// The build that runs is the strict one about these two.
typedef float half;
typedef float bfloat;
// As in Metal, no pointer or reference converts from one of these spaces to another.
#define thread
#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))

#else

#include "runtime.h"

// Both round to nearest even. They convert only when told to, and have no arithmetic of their own.
struct bfloat {
  unsigned short bits;
  explicit bfloat(float value) {
    const uint wide = __builtin_bit_cast(uint, value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __builtin_bit_cast(float, uint(bits) << 16); }
};

struct half {
  unsigned short bits;
  explicit half(float value) {
    const uint wide = __builtin_bit_cast(uint, value), size = wide & 0x7fffffff;
    if (size >= 0x47800000) {  // 2^16
      bits = value != value ? 0x7e00 : 0x7c00;
    } else if (size < 0x38800000) {  // subnormal, with the spacing that floats have above 0.5
      bits = __builtin_bit_cast(uint, __builtin_fabsf(value) + 0.5f) - 0x3f000000;
    } else {
      bits = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    }
    bits |= wide >> 16 & 0x8000;
  }
  explicit operator float() const {
    const uint size = uint(bits & 0x7fff) << 13;
    const float value = size >= 0x0f800000 ? __builtin_bit_cast(float, size | 0x7f800000)
                                           : __builtin_bit_cast(float, size) * 0x1p112f;
    return bits & 0x8000 ? -value : value;
  }
};

namespace standin {

template <typename T> struct Code;
template <> struct Code<float> { static constexpr Element value = FLOAT; };
template <> struct Code<half> { static constexpr Element value = HALF; };
template <> struct Code<bfloat> { static constexpr Element value = BFLOAT; };
template <> struct Code<int> { static constexpr Element value = INT; };
template <> struct Code<long> { static constexpr Element value = LONG; };
template <> struct Code<bool> { static constexpr Element value = BOOL; };

template <typename T>
struct Reference {
  Buffer* buffer;
  long index;
  T* address(bool writes) const { return (T*)checked_address(buffer, index, Code<T>::value, writes); }
  operator T() const { return *address(false); }
  template <typename U> explicit operator U() const { return U(*address(false)); }
  void operator=(T value) const { *address(true) = value; }
  void operator=(const Reference& other) const { *this = *other.address(false); }
  void operator+=(T value) const { *this = *address(false) + value; }
};

// Replaces every device and threadgroup pointer. It knows its buffer, so it cannot stray into another.
template <typename T>
struct Pointer {
  Buffer* buffer;
  long index;
  Pointer operator+(long by) const { return {buffer, index + by}; }
  Reference<T> operator[](long at) const { return {buffer, index + at}; }
};

template <typename T>
struct Pointer<const T> {
  Buffer* buffer;
  long index;
  Pointer operator+(long by) const { return {buffer, index + by}; }
  T operator[](long at) const { return *(T*)checked_address(buffer, index + at, Code<T>::value, false); }
};

template <typename T> T attribute(const uint* values) { return values[0]; }
template <> uint2 attribute(const uint* values) { return {values[0], values[1]}; }

}  // namespace standin

#endif

template <typename To>
To as_type(float value) { return __builtin_bit_cast(To, value); }

namespace metal {

enum class mem_flags { mem_none, mem_threadgroup };

#ifdef TYPE_CHECK
void threadgroup_barrier(mem_flags flags);
#else
inline void threadgroup_barrier(mem_flags flags, int line = __builtin_LINE()) {
  standin::barrier(line, flags == mem_flags::mem_threadgroup);
}
#endif

// One type for all arguments, because min(int, long) is ambiguous in Metal. As there, they drop a NaN.
template <typename T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <typename T> T max(T a, T b) { return b > a || a != a ? b : a; }
template <typename T> T clamp(T value, T low, T high) { return min(max(value, low), high); }

inline uint mulhi(uint a, uint b) { return uint((unsigned long)a * b >> 32); }
inline float abs(float value) { return __builtin_fabsf(value); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

namespace precise {
inline float exp(float value) { return __builtin_expf(value); }
inline float tanh(float value) { return __builtin_tanhf(value); }
}  // namespace precise

}  // namespace metal
