// Asks for memory evenly over some work. A processor drops the prefetches that come faster than memory
// answers.
#pragma once
#include "../simd/vector.h"

// Work is counted in multiply-adds of vectors. This is that of moving one to or from a tensor.
constexpr Int MOVE_WORK = 5;

struct Pace {
  using Address = __UINTPTR_TYPE__;
  static constexpr Int PIECE = 4 * CACHE_LINE, ONE = 1 << 24;

  const Address *next = nullptr, *end = nullptr;  // the pieces that are still to be asked for
  Int rate = 0, due = 0;                          // pieces for each unit of work, and in arrears; times ONE
  bool lags = false;                              // whether some pieces will not be asked for in time

  INLINE void advance(Int work) {
    const unsigned long long owed = due + work * rate;
    const Address *piece = next, *last = next = piece + min(owed / ONE, end - piece);
    due = owed % ONE;
    ROLLED for (; piece < last; piece++) {
      UNROLL for (int offset = 0; offset < PIECE; offset += CACHE_LINE) prefetch((char*)*piece + offset);
    }
  }
};
