// A line is what lines.cpp filters: the tokens of one channel, with tokens across the lanes of a vector
// (ALONG_TIME), or those of a block of channels, with a vector for each token. Either way a piece of it
// is a tape on which a tap is a shift, so the arithmetic is written once.
#pragma once
#include "filters.h"

using Element = ELEMENT;
constexpr int TOKENS_PER_VECTOR = ALONG_TIME ? LANES : 1;

// Some tokens as floats in scratch. Writing a part may spoil up to a vector after it, so fill it in order.
struct Tape {
  float* data;
  Int first;

  INLINE Tape(Floats* memory, Int first) : data((float*)memory), first(first) {}
  INLINE float* at(Int token) const { return data + (token - first) * (LANES / TOKENS_PER_VECTOR); }
  INLINE void prefetch(Int, int) const {}
  INLINE bool streams(Int) const { return false; }
  INLINE void clear(Range tokens) const {
    for (Int t = tokens.begin; t < tokens.end; t += TOKENS_PER_VECTOR) store(at(t), Floats{});
  }
};

// The same, where they lie in the caller's tensor.
struct TapeInPlace {
  Element* data;
  Int step, ahead;
  bool streamed;

  INLINE Element* at(Int token) const { return data + token * (ALONG_TIME ? 1 : step); }

  INLINE bool streams(Int token) const {
    bool aligned = (__UINTPTR_TYPE__)at(token) % sizeof(Floats) == 0;
    return ALONG_TIME && __is_same(Element, float) && streamed && aligned;
  }

  // Asks for the same vectors of the next piece, which then arrive while this one is computed.
  INLINE void prefetch(Int token, int vectors) const {
    constexpr int APART = ALONG_TIME ? CACHE_LINE / (LANES * sizeof(Element)) : 1;
    UNROLL for (int r = 0; r < vectors; r += APART) {
      if (ahead) ::prefetch(at(token + ahead + r * TOKENS_PER_VECTOR));
    }
  }
};

// `count` neighbouring elements to or from a tape.
template <Direction DIRECTION>
INLINE void move_along_time(const Tensor& tensor, Int offset, Int count, float* tape) {
  Int step = tensor.stride[WIDTH];
  tensor.at(offset, [&](auto* elements) INLINE_LAMBDA {
    if (step == 1 && count >= LANES) {  // the last vector overlaps the one before
      auto one = [&](Int i) INLINE_LAMBDA {
        // What follows a short write is streamed, and must stay out of the cache.
        if (DIRECTION == READ || count > CACHE_LINE) prefetch(elements + count + i);
        if constexpr (DIRECTION == READ) store(tape + i, load(elements + i));
        else store(elements + i, load(tape + i));
      };
      for (Int i = 0; i < count - LANES; i += LANES) one(i);
      return one(count - LANES);
    }
    for (Int i = 0; i < count; i += LANES) {
      Int lanes = min(count - i, LANES);
      if constexpr (DIRECTION == WRITE) store_strided(elements + i * step, step, lanes, load(tape + i));
      else if (step == 0 && i > 0) store(tape + i, load(tape));  // the gradient of a sum is expanded
      else store(tape + i, load_strided(elements + i * step, step, lanes));
    }
  });
}

struct Line {
  Int block, lane;  // along time, the channel is a lane of its block
  Int channels;

  INLINE Int channel() const { return block * LANES + lane; }
  INLINE bool fills_vectors() const { return ALONG_TIME || channel() + LANES <= channels; }

  INLINE Int offset(const Tensor& tensor, Int row, Int token) const {
    return row * tensor.batch_stride + token * tensor.stride[WIDTH];
  }

  // Moves some tokens between a tape and a row of a tensor, in which token 0 is at `origin`.
  template <Direction DIRECTION>
  OUT_OF_LINE void move(const Tensor& tensor, Int row, Int origin, Range tokens, const Tape& tape) const {
    Int first = offset(tensor, row, origin + tokens.begin);
    if constexpr (ALONG_TIME) {
      move_along_time<DIRECTION>(tensor, first + channel() * tensor.channel_stride, tokens.size(),
                                 tape.at(tokens.begin));
    } else {
      ::move<DIRECTION>(tensor, Blocks(channels, false).group(block, 1), first, tensor.stride[WIDTH],
                        tokens.size(), (Floats*)tape.at(tokens.begin), 0);
    }
  }

  INLINE TapeInPlace in_place(const Tensor& tensor, Int row, Int origin, Int ahead, bool streamed) const {
    Element* data = (Element*)tensor.data + offset(tensor, row, origin) + channel() * tensor.channel_stride;
    return {data, tensor.stride[WIDTH], ahead, streamed};
  }

  // The line's factor in every lane, from a vector of `Filters`, and the reverse for a gradient.
  INLINE Floats spread(const Floats& factors) const {
    return ALONG_TIME ? splat(((const float*)&factors)[lane]) : factors;
  }

  INLINE void collect(Floats terms, Floats& sums) const {
    if constexpr (ALONG_TIME) ((float*)&sums)[lane] = sum_of_lanes(terms);
    else sums = terms;
  }
};

// For each lane of the vector that starts at `token`: its entry of an array, and whether it is before `end`.
INLINE Ints per_lane(const int* values, Int token) {
  return ALONG_TIME ? *(const UnalignedInts*)(values + token) : Ints{} + values[token];
}

INLINE Ints is_before(Int token, Int end) {
  return (ALONG_TIME ? lane_numbers() : Ints{}) < int(end - token);
}
