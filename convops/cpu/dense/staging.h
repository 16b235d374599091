// Copies between a caller's tensor, of any layout and type, and float vectors with channels in the lanes.
#pragma once
#include "../simd/tensor.h"
#include "../simd/transpose.h"
#include "panel.h"

// `count` positions of up to a panel of channels. In the tensor they start at `offset`, and in the stage they
// are `pitch` vectors apart.
struct Row {
  Int offset, channel_stride, step;
  Int channels, count, pitch;
};

// A tensor whose last element is known, so that a short row may be read as a whole vector.
struct Bounded : Tensor {
  Int extent;

  INLINE Bounded(const Operand& operand, void* data) : Tensor(operand.layout, data), extent(operand.extent) {}
};

// The general case, for one vector of channels.
template <Direction DIRECTION, class Element>
OUT_OF_LINE void copy_elements(Element* elements, const Row row, Int lanes, Floats* stage) {
  ROLLED for (Int i = 0; i < row.count; i++, elements += row.step, stage += row.pitch) {
    const bool is_vector = lanes == LANES && row.channel_stride == 1;
    if constexpr (DIRECTION == WRITE) {
      is_vector ? store(elements, *stage) : store_strided(elements, row.channel_stride, lanes, *stage);
    } else if (lanes <= 0) {
      *stage = Floats{};
    } else if (row.step == 0 && i > 0) {  // the gradient of a sum is expanded
      *stage = stage[-row.pitch];
    } else {
      *stage = is_vector ? load(elements) : load_strided(elements, row.channel_stride, lanes);
    }
  }
}

// Channels-first: squares of LANES channels and positions are transposed. The last overlaps the one before.
template <Direction DIRECTION, class Element>
OUT_OF_LINE void copy_squares(Element* elements, const Row row, Floats* stage) {
  const Stride channels(row.channel_stride * sizeof(Element)), positions(row.pitch * sizeof(Floats));
  ROLLED for (Int position = 0; position < row.count; position += LANES) {
    const Int first = min(position, row.count - LANES);
    Element* line = elements + first;
    Floats square[LANES], *vectors = stage + first * row.pitch;
    UNROLL for (int i = 0; i < LANES; i++)
      square[i] = DIRECTION == READ ? load(channels.walk(line, i)) : *positions.walk(vectors, i);
    transpose(square);
    UNROLL for (int i = 0; i < LANES; i++) {
      if constexpr (DIRECTION == READ) *positions.walk(vectors, i) = square[i];
      else store(channels.walk(line, i), square[i]);
    }
  }
}

// The same for fewer than LANES positions. Reading takes whole vectors, and writing goes through a copy.
template <Direction DIRECTION, class Element>
OUT_OF_LINE void copy_short(Element* elements, const Row row, Floats* stage) {
  Floats vectors[LANES];
  if constexpr (DIRECTION == READ) {
    copy_squares<READ>(elements, {0, row.channel_stride, 1, LANES, LANES, 1}, vectors);
    ROLLED for (Int i = 0; i < row.count; i++)
      stage[i * row.pitch] = vectors[i];
  } else {
    Element square[LANES][LANES];
    ROLLED for (Int i = 0; i < LANES; i++)
      vectors[i] = stage[min(i, row.count - 1) * row.pitch];
    copy_squares<WRITE>(*square, {0, LANES, 1, LANES, LANES, 1}, vectors);
    ROLLED for (Int i = 0; i < row.count; i++) {
      UNROLL for (int lane = 0; lane < LANES; lane++)
        elements[lane * row.channel_stride + i] = square[lane][i];
    }
  }
}

// Channels-last, for a whole panel.
template <Direction DIRECTION, class Element>
INLINE void copy_panels(Element* elements, const Row row, Floats* stage) {
  ROLLED for (Int i = 0; i < row.count; i++, elements += row.step, stage += row.pitch) {
    __builtin_prefetch(elements + PANEL_CHANNELS, DIRECTION == WRITE);
    UNROLL for (int v = 0; v < PANEL; v++) {
      if constexpr (DIRECTION == READ) stage[v] = load(elements + v * LANES);
      else store(elements + v * LANES, stage[v]);
    }
  }
}

// Lanes past the last channel are read as zeros.
template <Direction DIRECTION>
OUT_OF_LINE void copy(const Bounded& tensor, const Row& row, Floats* stage) {
  tensor.at(row.offset, [&](auto* elements) INLINE_LAMBDA {
    if (row.channel_stride == 1 && row.channels == PANEL_CHANNELS)
      return copy_panels<DIRECTION>(elements, row, stage);
    ROLLED for (Int v = 0; v < PANEL; v++) {
      const Int lanes = min(row.channels - v * LANES, LANES), first = v * LANES * row.channel_stride;
      const bool has_room = row.offset + first + (LANES - 1) * row.channel_stride + LANES <= tensor.extent;
      if (row.step != 1 || lanes < LANES) copy_elements<DIRECTION>(elements + first, row, lanes, stage + v);
      else if (row.count >= LANES) copy_squares<DIRECTION>(elements + first, row, stage + v);
      else if (DIRECTION == WRITE || has_room) copy_short<DIRECTION>(elements + first, row, stage + v);
      else copy_elements<DIRECTION>(elements + first, row, lanes, stage + v);
    }
  });
}
