// Panels: some tokens of some channels, packed as floats in the first-level cache.
//
// In the blocked layout a vector holds one token of a block of LANES channels. In the planar one it holds
// LANES tokens, and a block is a single channel. Either way a tap is a shift, so the arithmetic is written
// once.
//
// Compiled with:
//   PLANAR  0 or 1
#pragma once
#include "../filters.h"
#include "../simd/lanes.h"

constexpr int TOKENS_PER_VECTOR = PLANAR ? LANES : 1;

INLINE Int vectors_for(Int tokens) { return ceil_div(tokens, TOKENS_PER_VECTOR); }

// For each lane of the vector that starts at `token`: its entry of an array, and whether it is in a range.
INLINE Ints per_lane(const int* values, Int token) {
  return PLANAR ? *(const UnalignedInts*)(values + token) : Ints{} + values[token];
}

INLINE Ints is_within(Int token, Range tokens) {
  const Ints lanes = PLANAR ? lane_numbers() : Ints{};
  return (lanes >= int(max(tokens.begin - token, 0))) & (lanes < int(min(tokens.end - token, LANES)));
}

// Neighbouring blocks, of which the last may be short. In the planar layout there is just one.
struct Blocks {
  Range channels;

  INLINE Int count() const { return PLANAR ? 1 : ceil_div(channels.size(), LANES); }
  INLINE Int whole() const { return PLANAR ? 1 : channels.size() / LANES; }
  INLINE Int first_channel(Int block) const { return channels.begin + block * LANES; }
  INLINE Blocks some(Int first, Int most) const {
    return {Range{first_channel(first), first_channel(first + most)}.within(channels)};
  }

  // A block's taps and then its bias, and one of them as a factor for the block's vectors.
  INLINE const Floats* filter(const Filters& filters, Int block) const {
    return filters.of(channels.begin / LANES + block);
  }
  INLINE Floats factor(const Floats& packed) const {
    return PLANAR ? splat(((const float*)&packed)[channels.begin & (LANES - 1)]) : packed;
  }
};

// The tokens of one block, in a panel and in a caller's tensor. Token 0, at `origin`, need not exist.
struct Packed {
  static constexpr Int STEP = LANES / TOKENS_PER_VECTOR;
  float* origin;

  INLINE float* at(Int token) const { return origin + token * STEP; }
};

template <class Element>
struct InPlace {
  Element* origin;
  Int step;

  INLINE Element* at(Int token) const { return origin + token * (PLANAR ? 1 : step); }
};

// Writing some tokens may spoil up to a vector after them, so a panel is filled in order.
struct Panel {
  Blocks blocks;
  Floats* vectors;
  Int first;  // the token that they start with
  Int pitch;  // vectors from one block to the next

  INLINE Packed operator[](Int block) const {
    return {(float*)(vectors + block * pitch) - first * Packed::STEP};
  }

  // Packs or unpacks some tokens of a row of a tensor, in which token 0 is at `origin`.
  template <Direction DIRECTION>
  OUT_OF_LINE void copy(const Tensor& tensor, Int row, Int origin, Range tokens) const {
    const Int step = tensor.stride[WIDTH],
              offset = row * tensor.batch_stride + (origin + tokens.begin) * step;
    float* packed = (*this)[0].at(tokens.begin);
    if constexpr (PLANAR) {
      const Int channel = blocks.channels.begin * tensor.channel_stride;
      copy_to_lanes<DIRECTION>(tensor, {offset + channel, step, tokens.size()}, packed);
    } else {
      copy_positions<DIRECTION>(tensor, blocks.channels, {offset, step, tokens.size()}, (Floats*)packed,
                                pitch);
    }
  }

  // Calls `function(address, block, token)` for each vector of some tokens.
  template <class Function>
  INLINE void each_vector(Range tokens, Function function) const {
    for (Int block = 0, count = blocks.count(); block < count; block++) {
      const Packed packed = (*this)[block];
      for (Int t = tokens.begin; t < tokens.end; t += TOKENS_PER_VECTOR) function(packed.at(t), block, t);
    }
  }

  INLINE void clear(Range tokens) const {
    each_vector(tokens, [](float* at, Int, Int) INLINE_LAMBDA { store(at, Floats{}); });
  }
};
