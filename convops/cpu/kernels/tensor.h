// A caller's tensors, and the copies between them and fp32 vectors that hold a block of channels each.
#pragma once
#include "../simd/tensor.h"
#include "pace.h"
#include "../simd/transpose.h"

// Some of the blocks of LANES channels. When LANES does not divide the channels, the last block either
// is short or `overlaps` the one before, whose channels it then computes a second time, to the same bits.
struct Blocks : Range {
  Int channels;
  bool overlaps;

  INLINE Blocks(Int channels, bool overlaps)
      : Range{0, ceil_div(channels, LANES)}, channels(channels), overlaps(overlaps && channels >= LANES) {}
  INLINE Blocks group(Int i, Int size) const {
    Blocks some = *this;
    (Range&)some = piece(i, size);
    return some;
  }
  INLINE Int first(Int block) const {
    return overlaps ? min(block * LANES, channels - LANES) : block * LANES;
  }
  INLINE Int lanes(Int block) const { return min(channels - first(block), LANES); }
};

// `count` vectors to or from elements whose starts are `step` apart.
template <Direction DIRECTION>
INLINE void move_vectors(const Tensor& tensor, Int offset, Int step, Int count, Floats* vectors) {
  tensor.at(offset, [&](auto* elements) INLINE_LAMBDA {
    ROLLED for (Int i = 0; i < count; i++, elements += step) {
      if constexpr (DIRECTION == READ) vectors[i] = load(elements);
      else store(elements, vectors[i]);
    }
  });
}

// LANES or more neighbouring positions of each of `lanes` channels, transposed square by square. Reading
// leaves out `gap` vectors after each `width`.
template <Direction DIRECTION>
OUT_OF_LINE void move_squares(const Tensor tensor, Int offset, Int lanes, Int count, Floats* vectors,
                              int width = 1, int gap = 0, Pace* pace = nullptr) {
  const float per_position = 1.f / width;
  const Stride rows(tensor.channel_stride * tensor.bytes());
  for (Int position = 0; position < count; position += LANES) {
    const Int first = min(position, count - LANES);  // the last square overlaps the one before
    if (pace) pace->advance(LANES * MOVE_WORK);
    Floats square[LANES];
    if constexpr (DIRECTION == READ) {
      const Floats middles = __builtin_convertvector(lane_numbers(), Floats) + (first + 0.5f);
      int skipped[LANES];
      *(UnalignedInts*)skipped =
          __builtin_convertvector(middles * per_position, Ints) * int(gap * sizeof(Floats));
      asm volatile("" : "+m"(skipped));  // loading a lane is cheaper than extracting it
      if (pace && pace->lags) {
        const char* ahead = (char*)tensor.data + (offset + first) * tensor.bytes() + Pace::PIECE;
        UNROLL for (int i = 0; i < LANES; i++) prefetch(rows.walk(ahead, i));
      }
      tensor.at(offset + first, [&](auto* row) INLINE_LAMBDA {
        UNROLL for (int i = 0; i < LANES; i++) {
          auto* elements = rows.walk(row, i);
          square[i] = __builtin_expect(i < lanes, 1) ? load(elements) : Floats{};
        }
      });
      transpose(square);
      char* target = (char*)(vectors + first);
      UNROLL for (int i = 0; i < LANES; i++)((Floats*)(target + skipped[i]))[i] = square[i];
    } else {
      UNROLL for (int i = 0; i < LANES; i++) square[i] = vectors[first + i];
      transpose(square);
      tensor.at(offset + first, [&](auto* row) INLINE_LAMBDA {
        UNROLL for (int i = 0; i < LANES; i++) {
          if (i < lanes) store(rows.walk(row, i), square[i]);
        }
      });
    }
  }
}

// A block whose channels have fewer than LANES positions each, and follow each other without a gap. The
// rows of its square overlap, so they are taken from a copy with room to spare.
template <Direction DIRECTION>
OUT_OF_LINE void move_short_rows(const Tensor& tensor, Int offset, Int count, Floats* vectors) {
  Floats rows[LANES + 1], square[LANES];
  const Tensor copy({Layout::FLOAT32, 0, count, {}}, rows);
  if constexpr (DIRECTION == READ) {
    move_vectors<READ>(tensor, offset, LANES, count, rows);
    if (count <= MOST_COLUMNS) return transpose_columns<false>(count, rows, vectors);
    move_squares<READ>(copy, 0, LANES, LANES, square);
    ROLLED for (Int i = 0; i < count; i++) store((float*)(vectors + i), square[i]);
  } else {
    if (count <= MOST_COLUMNS) {
      transpose_columns<true>(count, vectors, rows);
    } else {
      UNROLL for (int i = 0; i < LANES; i++) square[i] = vectors[min(i, count - 1)];
      move_squares<WRITE>(copy, 0, LANES, LANES, square);
    }
    move_vectors<WRITE>(tensor, offset, LANES, count, rows);
  }
}

// Copies `count` positions, `step` elements apart from `offset` on, of some blocks of channels, whatever
// the strides. The vectors of a block lie side by side, and `pitch` after those of the block before.
template <Direction DIRECTION>
OUT_OF_LINE void move(const Tensor tensor, const Blocks& blocks, Int offset, Int step, Int count,
                      Floats* vectors, Int pitch) {
  if (count <= 0) return;
  for (Int block = blocks.begin; block < blocks.end; block++, vectors += pitch) {
    Int start = offset + blocks.first(block) * tensor.channel_stride, lanes = blocks.lanes(block);
    if (tensor.channel_stride == 1 && lanes == LANES) {
      move_vectors<DIRECTION>(tensor, start, step, count, vectors);
    } else if (step == 1 && count >= LANES && lanes > 1) {
      move_squares<DIRECTION>(tensor, start, lanes, count, vectors);
    } else if (step == 1 && count == tensor.channel_stride && lanes == LANES) {
      move_short_rows<DIRECTION>(tensor, start, count, vectors);
    } else {
      // Where a few channels fill the memory, a whole vector only spills onto positions still to come.
      bool dense = step == lanes && (tensor.channel_stride == 1 || lanes == 1);
      Int whole = dense ? max(count - ceil_div(LANES, step), 0) : 0;
      move_vectors<DIRECTION>(tensor, start, step, whole, vectors);
      tensor.at(start + whole * step, [&](auto* elements) INLINE_LAMBDA {
        for (Int i = whole; i < count; i++, elements += step) {
          if constexpr (DIRECTION == WRITE) store_strided(elements, tensor.channel_stride, lanes, vectors[i]);
          else if (step == 0 && i > 0) vectors[i] = vectors[0];  // the gradient of a sum is expanded
          else vectors[i] = load_strided(elements, tensor.channel_stride, lanes);
        }
      });
    }
  }
}

// The same for a box of one sample, whose positions lie row by row in the vectors. Reading can leave `gap`
// vectors out after each row.
template <Direction DIRECTION>
OUT_OF_LINE void move(const Tensor& tensor, const Blocks& blocks, Int sample, const Box& box, Floats* vectors,
                      Int pitch, Int gap = 0, Pace* pace = nullptr) {
  constexpr Int STRETCH = 32;               // vectors between prefetches
  constexpr Int EXACT_POSITIONS = 1 << 20;  // so many can `move_squares` divide into rows
  if (box.volume() == 0) return;
  Int offset = sample * tensor.batch_stride, size[3];
  for (int dim = DEPTH; dim <= WIDTH; dim++) {
    offset += box.along[dim].begin * tensor.stride[dim];
    size[dim] = box.along[dim].size();
  }
  const Int step = tensor.stride[WIDTH], width = size[WIDTH], lanes = blocks.lanes(blocks.begin);
  const Int first = blocks.first(blocks.begin) * tensor.channel_stride;
  if (blocks.size() == 1 && tensor.channel_stride == 1 && lanes == LANES) {
    const Int planes = tensor.stride[DEPTH], rows = tensor.stride[HEIGHT];
    [[maybe_unused]] const bool streams = tensor.streams;
    return tensor.at(offset + first, [&](auto* corner) INLINE_LAMBDA {
      ROLLED for (Int d = 0; d < size[DEPTH]; d++) {
        ROLLED for (Int h = 0; h < size[HEIGHT]; h++, vectors += gap) {
          auto* elements = corner + d * planes + h * rows;
          auto one = [&]() INLINE_LAMBDA {
            if constexpr (DIRECTION == READ) *vectors = load(elements);
            else if (__is_same(decltype(corner), float*) && streams) stream(elements, *vectors);
            else store(elements, *vectors);
            vectors++, elements += step;
          };
          for (Int left = width; left > 0; left -= STRETCH) {
            const Floats* end = vectors + min(left, STRETCH);
            if (pace) pace->advance((end - vectors) * MOVE_WORK);
            ROLLED while (vectors + 4 <= end) one(), one(), one(), one();
            ROLLED while (vectors < end) one();
          }
        }
      }
    });
  }
  // Rows that follow each other in memory go as one, so that narrow ones still fill the squares.
  const bool by_squares = blocks.size() == 1 && step == 1 && lanes > 1 &&
                          box.volume() + box.volume() / width * gap < EXACT_POSITIONS;
  for (int dim = HEIGHT; dim >= DEPTH && (!gap || by_squares); dim--) {
    if (size[dim] > 1 && tensor.stride[dim] != size[WIDTH] * step) break;
    size[WIDTH] *= size[dim], size[dim] = 1;
  }
  const Int count = size[WIDTH], advance = count + (count == width ? 1 : count / width) * gap;
  ROLLED for (Int d = 0; d < size[DEPTH]; d++) {
    ROLLED for (Int h = 0; h < size[HEIGHT]; h++, vectors += advance) {
      Int row = offset + d * tensor.stride[DEPTH] + h * tensor.stride[HEIGHT];
      if (by_squares && count >= LANES) {
        move_squares<DIRECTION>(tensor, row + first, lanes, count, vectors, width, gap, pace);
      } else if (!gap || count == width) {
        move<DIRECTION>(tensor, blocks, row, step, count, vectors, pitch);
      } else if constexpr (DIRECTION == READ) {
        Floats few[LANES];
        move<READ>(tensor, blocks, row, step, count, few, 0);
        ROLLED for (int i = 0; i < count; i++) vectors[i + i / int(width) * gap] = few[i];
      }
    }
  }
}
