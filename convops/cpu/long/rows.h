// Between a caller's tensors and rows of floats, with a gate multiplied in on the way.
#pragma once
#include "../simd/tensor.h"
#include "../simd/transpose.h"

// A row for each channel of a panel. Lanes past the last token are zero.
struct Rows {
  Floats* first;
  Int pitch;

  INLINE Floats* operator[](Int row) const { return first + row * pitch; }
  INLINE Rows from_token(Int token) const { return {first + token / LANES, pitch}; }
};

// Some channels of one sample.
struct Panel {
  Int sample;
  Range channels, tokens;
};

// Calls `square` for the whole squares of a channels-last panel, and `run` for all the rest, row by row. Each
// gets the address, the row and the vector at which it starts, and `run` a number of tokens.
template <class Square, class Run>
INLINE void cover(const Tensor& tensor, const Panel& panel, Square square, Run run) {
  const Int stride = tensor.stride[WIDTH], rows = panel.channels.size(), tokens = panel.tokens.size();
  const Int start = panel.sample * tensor.batch_stride + panel.channels.begin * tensor.channel_stride;
  const Int turned = tensor.channel_stride == 1 && stride != 1 ? rows / LANES * LANES : 0;
  tensor.at(start + panel.tokens.begin * stride, [&](auto* first) INLINE_LAMBDA {
    for (Int i = 0; turned && i < tokens / LANES; i++) {
      // No processor follows so long a stride by itself.
      UNROLL for (int j = 0; j < LANES; j++)
        prefetch(first + (i * LANES + j + 32) * stride);
      for (Int row = 0; row < turned; row += LANES) square(first + i * LANES * stride + row, row, i);
    }
    for (Int row = 0; row < rows; row++) {
      const Int i = row < turned ? tokens / LANES : 0;
      run(first + row * tensor.channel_stride + i * LANES * stride, row, i, tokens - i * LANES);
    }
  });
}

// rows = tensor or, if TIMES, tensor × factors.
template <bool TIMES = false>
OUT_OF_LINE void read(const Tensor& tensor, const Panel& panel, Rows rows, Rows factors = {}) {
  const Int stride = tensor.stride[WIDTH];
  auto put = [=](Int row, Int i, Floats values)
                 INLINE_LAMBDA { rows[row][i] = TIMES ? values * factors[row][i] : values; };
  auto square = [&](auto* from, Int row, Int i) INLINE_LAMBDA {
    Floats values[LANES];
    UNROLL for (int j = 0; j < LANES; j++)
      values[j] = load(from + j * stride);
    transpose(values);
    UNROLL for (int j = 0; j < LANES; j++)
      put(row + j, i, values[j]);
  };
  cover(tensor, panel, square, [&](auto* from, Int row, Int i, Int tokens) INLINE_LAMBDA {
    Int t = 0;
    if (stride == 1) {
      for (; t + LANES <= tokens; t += LANES) put(row, i++, load(from + t));
    } else if (stride == 0) {  // as in the gradient of a sum
      for (const Floats all = load_strided(from, 0, LANES); t + LANES <= tokens; t += LANES)
        put(row, i++, all);
    }
    for (; t < tokens; t += LANES)
      put(row, i++, load_strided(from + t * stride, stride, min(LANES, tokens - t)));
  });
}

OUT_OF_LINE static void write(const Tensor& tensor, const Panel& panel, Rows rows) {
  const Int stride = tensor.stride[WIDTH];
  auto square = [&](auto* to, Int row, Int i) INLINE_LAMBDA {
    Floats values[LANES];
    UNROLL for (int j = 0; j < LANES; j++)
      values[j] = rows[row + j][i];
    transpose(values);
    UNROLL for (int j = 0; j < LANES; j++)
      store(to + j * stride, values[j]);
  };
  cover(tensor, panel, square, [&](auto* to, Int row, Int i, Int tokens) INLINE_LAMBDA {
    const Floats* from = rows[row] + i;
    Int t = 0;
    for (; stride == 1 && t + LANES <= tokens; t += LANES) store(to + t, *from++);
    for (; t < tokens; t += LANES) store_strided(to + t * stride, stride, min(LANES, tokens - t), *from++);
  });
}

// rows = tensor × gate, or tensor = rows × gate, in pieces that stay in the first-level cache. Either tensor
// may be absent.
template <Direction DIRECTION>
static void move_gated(const Tensor& tensor, const Tensor& gate, const Panel& panel, Rows rows) {
  if (!tensor) return;
  if (!gate) return DIRECTION == READ ? read(tensor, panel, rows) : write(tensor, panel, rows);
  Floats memory[2048 / LANES];
  const Rows products{memory, 2048 / LANES / panel.channels.size()};
  for (Int i = 0; i < ceil_div(panel.tokens.size(), products.pitch * LANES); i++) {
    const Panel piece{panel.sample, panel.channels, panel.tokens.piece(i, products.pitch * LANES)};
    const Rows values = rows.from_token(piece.tokens.begin);
    if (DIRECTION == READ) read(tensor, piece, products), read<true>(gate, piece, values, products);
    else read<true>(gate, piece, products, values), write(tensor, piece, products);
  }
}
