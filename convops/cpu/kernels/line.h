// A line is what lines.cpp filters: the tokens of one channel, with tokens across the lanes of a vector
// (ALONG_TIME), or those of a block of channels, with a vector for each token. Either way a piece of it
// is an array of floats, a tape, on which a tap is a shift, so the arithmetic is written once.
#pragma once
#include "filters.h"

constexpr int FLOATS_PER_TOKEN = ALONG_TIME ? 1 : LANES, TOKENS_PER_VECTOR = LANES / FLOATS_PER_TOKEN;

// `count` neighbouring elements to or from a tape, which has a vector to spare at its end.
template <Direction DIRECTION>
INLINE void move_along_time(const Tensor& tensor, Int offset, Int count, float* tape) {
  Int step = tensor.stride[WIDTH];
  tensor.at(offset, [&](auto* elements) INLINE_LAMBDA {
    if (step == 1 && count >= LANES) {  // the last vector overlaps the one before
      auto one = [&](Int i) INLINE_LAMBDA {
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

// The values of some tokens. Writing one part may spoil up to a vector after it, so fill it in order.
struct Tape {
  float* data;
  Int first;

  INLINE float* at(Int token) const { return data + (token - first) * FLOATS_PER_TOKEN; }

  INLINE void clear(Range tokens) const {
    for (Int t = tokens.begin; t < tokens.end; t += TOKENS_PER_VECTOR) store(at(t), Floats{});
  }
};

struct Line {
  Blocks block;
  Int lane;  // of the block, along time

  // Moves some tokens between a tape and a row of a tensor, in which token 0 is at `origin`.
  template <Direction DIRECTION>
  OUT_OF_LINE void move(const Tensor& tensor, Int row, Int origin, Range tokens, const Tape& tape) const {
    Int step = tensor.stride[WIDTH], offset = row * tensor.batch_stride + (origin + tokens.begin) * step;
    if constexpr (ALONG_TIME) {
      offset += (block.first(block.begin) + lane) * tensor.channel_stride;
      move_along_time<DIRECTION>(tensor, offset, tokens.size(), tape.at(tokens.begin));
    } else {
      ::move<DIRECTION>(tensor, block, offset, step, tokens.size(), (Floats*)tape.at(tokens.begin), 0);
    }
  }

  // The line's factor for every lane, from a vector of `Filters`, and the reverse for a gradient.
  INLINE Floats spread(const Floats& factors) const { return ALONG_TIME ? splat(((const float*)&factors)[lane]) : factors; }

  INLINE void collect(Floats terms, Floats& sums) const {
    if constexpr (ALONG_TIME) ((float*)&sums)[lane] += sum_of_lanes(terms);
    else sums += terms;
  }
};

// For each lane of the vector that starts at `token`: its entry of an array, and whether it is before `end`.
INLINE Ints per_lane(const int* values, Int token) {
  return ALONG_TIME ? *(const UnalignedInts*)(values + token) : Ints{} + values[token];
}

INLINE Ints is_before(Int token, Int end) { return (ALONG_TIME ? lane_numbers() : Ints{}) < int(end - token); }
