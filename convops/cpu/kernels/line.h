// A line is what lines.cpp filters: the tokens of one channel, with tokens across the lanes of a vector
// (ALONG_TIME), or those of a block of channels, with a vector for each token. Either way a piece of it
// is a tape on which a tap is a shift, so the arithmetic is written once.
#pragma once
#include "filters.h"
#include "lanes.h"

using Element = ELEMENT;
constexpr int TOKENS_PER_VECTOR = ALONG_TIME ? LANES : 1;

// Some tokens as floats in scratch. Writing a part may spoil up to a vector after it, so fill it in order.
struct Tape {
  float* data;
  Int first;
  Int pitch;         // vectors from the tape of one line to that of the next
  Int step = LANES;  // across channels, floats from token to token

  INLINE Tape(Floats* memory, Int first, Int pitch = 0) : data((float*)memory), first(first), pitch(pitch) {}
  INLINE Tape operator[](Int line) const { return {(Floats*)data + line * pitch, first, pitch}; }
  INLINE float* at(Int token) const { return data + (token - first) * (ALONG_TIME ? 1 : step); }
};

// The same, where they lie in the caller's tensor.
struct TapeInPlace {
  Element* data;
  Int step;

  INLINE Element* at(Int token) const { return data + token * (ALONG_TIME ? 1 : step); }
};

// `count` neighbouring elements to or from a tape.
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

// One line or, across channels, `count` neighbouring ones.
struct Line {
  Int block, lane;  // along time, the channel is a lane of its block
  Int channels;
  Int count = 1;

  INLINE Int size() const { return ALONG_TIME ? 1 : count; }
  INLINE Line operator[](Int i) const { return {block + i, lane, channels}; }
  INLINE Line some(Int first, Int most) const {
    return {block + first, lane, channels, min(most, size() - first)};
  }

  INLINE Int channel() const { return block * LANES + lane; }
  // How many of them fill their vectors.
  INLINE Int whole() const { return ALONG_TIME ? 1 : min(count, channels / LANES - block); }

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
      Blocks blocks(channels, false);
      blocks.begin = block, blocks.end = block + count;
      ::move<DIRECTION>(tensor, blocks, first, tensor.stride[WIDTH], tokens.size(),
                        (Floats*)tape.at(tokens.begin), tape.pitch);
    }
  }

  // Calls `function(line, token)` for each vector of some tokens.
  template <class Function>
  INLINE void each_vector(Range tokens, Function function) const {
    for (Int t = tokens.begin; t < tokens.end; t += TOKENS_PER_VECTOR) {
      for (Int i = 0, lines = size(); i < lines; i++) function(i, t);
    }
  }

  INLINE void clear(const Tape tape, Range tokens) const {
    each_vector(tokens, [&](Int i, Int t) INLINE_LAMBDA { store(tape[i].at(t), Floats{}); });
  }

  INLINE TapeInPlace in_place(const Tensor& tensor, Int row, Int origin) const {
    Element* data = (Element*)tensor.data + offset(tensor, row, origin) + channel() * tensor.channel_stride;
    return {data, tensor.stride[WIDTH]};
  }

  // The line's factor in every lane, from a vector of `Filters`.
  INLINE Floats spread(const Floats& factors) const {
    return ALONG_TIME ? splat(((const float*)&factors)[lane]) : factors;
  }
};

// For each lane of the vector that starts at `token`: its entry of an array, and whether it is in a range.
INLINE Ints per_lane(const int* values, Int token) {
  return ALONG_TIME ? *(const UnalignedInts*)(values + token) : Ints{} + values[token];
}

INLINE Ints is_within(Int token, Range tokens) {
  Ints lanes = ALONG_TIME ? lane_numbers() : Ints{};
  return (lanes >= int(max(tokens.begin - token, 0))) & (lanes < int(min(tokens.end - token, LANES)));
}
