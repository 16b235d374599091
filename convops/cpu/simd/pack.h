// Packing and unpacking: copies between a tensor of any strides and type, and vectors of floats in the cache.
//
// A vector holds one position of a block of LANES neighbouring channels. A block's vectors lie side by side,
// and `pitch` after those of the block before. READ packs, and WRITE unpacks.
#pragma once
#include "prefetch.h"
#include "transpose.h"

template <Direction DIRECTION, class Element>
INLINE void copy_vector(Element* elements, float* packed) {
  if constexpr (DIRECTION == READ) store(packed, load(elements));
  else store(elements, load(packed));
}

// LANES or more neighbouring elements. The last vector overlaps the one before.
template <Direction DIRECTION, class Element>
INLINE void copy_dense(Element* elements, Int count, float* packed) {
  ROLLED for (Int i = 0; i < count - LANES; i += LANES) copy_vector<DIRECTION>(elements + i, packed + i);
  copy_vector<DIRECTION>(elements + count - LANES, packed + count - LANES);
}

// `count` positions of a tensor, `step` elements apart.
struct Positions {
  Int offset, step, count;
};

// BLOCKS whole blocks of channels-last positions.
template <Direction DIRECTION, int BLOCKS, class Element>
INLINE void copy_blocks(Element* elements, Int step, Int count, Floats* vectors, Int pitch,
                        Prefetcher* prefetcher) {
  constexpr Int BETWEEN_PREFETCHES = 32 / BLOCKS;
  for (const Floats* end = vectors + count; vectors < end;) {
    const Int some = min(end - vectors, BETWEEN_PREFETCHES);
    if (prefetcher) prefetcher->advance(some * BLOCKS * Prefetcher::COPY_WORK);
    _Pragma("GCC unroll 2") for (const Floats* stop = vectors + some; vectors < stop; vectors++) {
      UNROLL for (int i = 0; i < BLOCKS; i++) {
        copy_vector<DIRECTION>(elements + i * LANES, (float*)(vectors + i * pitch));
      }
      elements += step;
    }
  }
}

// Any number of them. Positions are often a multiple of 512 bytes apart, and then evict each other from the
// first-level cache, so each cache line is used up at once.
template <Direction DIRECTION>
OUT_OF_LINE void copy_channels_last(const Tensor& tensor, Positions positions, Int blocks, Floats* vectors,
                                    Int pitch, Prefetcher* prefetcher = nullptr) {
  const Int step = positions.step, count = positions.count;
  tensor.at(positions.offset, [&](auto* elements) INLINE_LAMBDA {
    constexpr int IN_A_LINE = CACHE_LINE / LANES / sizeof *elements;
    Int i = 0;
    for (; IN_A_LINE > 1 && i + IN_A_LINE <= blocks; i += IN_A_LINE) {
      copy_blocks<DIRECTION, IN_A_LINE>(elements + i * LANES, step, count, vectors + i * pitch, pitch,
                                        prefetcher);
    }
    for (; i < blocks; i++) {
      copy_blocks<DIRECTION, 1>(elements + i * LANES, step, count, vectors + i * pitch, pitch, prefetcher);
    }
  });
}

// LANES or more neighbouring positions of each of `lanes` channels, transposed square by square.
template <Direction DIRECTION>
OUT_OF_LINE void copy_channels_first(const Tensor tensor, Positions positions, Int lanes, Floats* vectors,
                                     Prefetcher* prefetcher = nullptr) {
  const Stride channels(tensor.channel_stride * tensor.bytes());
  for (Int done = 0; done < positions.count; done += LANES) {
    const Int first = min(done, positions.count - LANES);  // the last square overlaps the one before
    if (prefetcher) prefetcher->advance(LANES * Prefetcher::COPY_WORK);
    Floats square[LANES];
    if constexpr (DIRECTION == WRITE) {
      UNROLL for (int i = 0; i < LANES; i++) square[i] = vectors[first + i];
      transpose(square);
    }
    tensor.at(positions.offset + first, [&](auto* corner) INLINE_LAMBDA {
      UNROLL for (int i = 0; i < LANES; i++) {
        auto* row = channels.walk(corner, i);
        if constexpr (DIRECTION == READ) square[i] = __builtin_expect(i < lanes, 1) ? load(row) : Floats{};
        else if (i < lanes) store(row, square[i]);
      }
    });
    if constexpr (DIRECTION == READ) {
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++) vectors[first + i] = square[i];
    }
  }
}

// A block whose channels have fewer than LANES positions each, and follow each other without a gap, as short
// filters and their states do. The rows of its square overlap, so they go through a copy with room to spare.
template <Direction DIRECTION>
OUT_OF_LINE void copy_short_rows(const Tensor& tensor, Int offset, Int count, Floats* vectors) {
  Floats rows[LANES + 1], square[LANES];
  const Tensor padded({Layout::FLOAT32, 0, count, {}}, rows);
  auto copy_rows = [&](auto* elements) INLINE_LAMBDA {
    ROLLED for (Int i = 0; i < count; i++) copy_vector<DIRECTION>(elements + i * LANES, (float*)(rows + i));
  };
  if constexpr (DIRECTION == READ) {
    tensor.at(offset, copy_rows);
    if (count <= MOST_COLUMNS) return transpose_columns<false>(count, rows, vectors);
    copy_channels_first<READ>(padded, {0, 1, LANES}, LANES, square);
    ROLLED for (Int i = 0; i < count; i++) store((float*)(vectors + i), square[i]);
  } else {
    if (count <= MOST_COLUMNS) {
      transpose_columns<true>(count, vectors, rows);
    } else {
      UNROLL for (int i = 0; i < LANES; i++) square[i] = vectors[min(i, count - 1)];
      copy_channels_first<WRITE>(padded, {0, 1, LANES}, LANES, square);
    }
    tensor.at(offset, copy_rows);
  }
}

// Any block, element by element.
template <Direction DIRECTION>
OUT_OF_LINE void copy_strided(const Tensor& tensor, Positions positions, Int lanes, Floats* vectors) {
  const auto [offset, step, count] = positions;
  // Where a few channels fill the memory, a whole vector only spills onto positions still to come.
  const bool is_dense = step == lanes && (tensor.channel_stride == 1 || lanes == 1);
  const Int whole = is_dense ? max(count - ceil_div(LANES, step), 0) : 0;
  if (whole) copy_channels_last<DIRECTION>(tensor, {offset, step, whole}, 1, vectors, 0);
  tensor.at(offset + whole * step, [&](auto* elements) INLINE_LAMBDA {
    for (Int i = whole; i < positions.count; i++, elements += positions.step) {
      if constexpr (DIRECTION == WRITE) store_strided(elements, tensor.channel_stride, lanes, vectors[i]);
      else if (positions.step == 0 && i > 0) vectors[i] = vectors[0];  // the gradient of a sum is expanded
      else vectors[i] = load_strided(elements, tensor.channel_stride, lanes);
    }
  });
}

// Some positions of some channels, whatever the strides. The last block may be short.
template <Direction DIRECTION>
OUT_OF_LINE void copy_positions(const Tensor& tensor, Range channels, Positions positions, Floats* vectors,
                                Int pitch, Prefetcher* prefetcher = nullptr) {
  if (positions.count <= 0) return;
  positions.offset += channels.begin * tensor.channel_stride;
  const Int whole = tensor.channel_stride == 1 ? channels.size() / LANES : 0;
  if (whole) copy_channels_last<DIRECTION>(tensor, positions, whole, vectors, pitch, prefetcher);
  positions.offset += whole * LANES, vectors += whole * pitch;
  for (Int left = channels.size() - whole * LANES; left > 0; left -= LANES) {
    const Int lanes = min(left, LANES);
    if (positions.step == 1 && positions.count >= LANES && lanes > 1) {
      copy_channels_first<DIRECTION>(tensor, positions, lanes, vectors, prefetcher);
    } else if (positions.step == 1 && positions.count == tensor.channel_stride && lanes == LANES) {
      copy_short_rows<DIRECTION>(tensor, positions.offset, positions.count, vectors);
    } else {
      copy_strided<DIRECTION>(tensor, positions, lanes, vectors);
    }
    positions.offset += LANES * tensor.channel_stride, vectors += pitch;
  }
}

// The same for a box of one sample, whose positions lie row by row in the vectors.
template <Direction DIRECTION>
OUT_OF_LINE void copy_box(const Tensor& tensor, Int sample, Range channels, const Box& box, Floats* vectors,
                          Int pitch, Prefetcher* prefetcher = nullptr) {
  const Int* stride = tensor.stride;
  Int corner = sample * tensor.batch_stride, size[3];
  for (int dim = DEPTH; dim <= WIDTH; dim++) {
    corner += box.along[dim].begin * stride[dim];
    size[dim] = box.along[dim].size();
  }
  // Rows that follow each other in memory go as one, so that narrow ones still fill the squares.
  for (int dim = HEIGHT; dim >= DEPTH && (size[dim] == 1 || stride[dim] == size[WIDTH] * stride[WIDTH]);
       dim--) {
    size[WIDTH] *= size[dim], size[dim] = 1;
  }
  ROLLED for (Int d = 0; d < size[DEPTH]; d++) {
    ROLLED for (Int h = 0; h < size[HEIGHT]; h++, vectors += size[WIDTH]) {
      const Positions row{corner + d * stride[DEPTH] + h * stride[HEIGHT], stride[WIDTH], size[WIDTH]};
      copy_positions<DIRECTION>(tensor, channels, row, vectors, pitch, prefetcher);
    }
  }
}

// The planar layout: positions of one channel, side by side in the lanes. Packing may spoil a vector more.
template <Direction DIRECTION>
INLINE void copy_to_lanes(const Tensor& tensor, Positions positions, float* packed) {
  const Int step = positions.step, count = positions.count;
  tensor.at(positions.offset, [&](auto* elements) INLINE_LAMBDA {
    if (step == 1 && count >= LANES) return copy_dense<DIRECTION>(elements, count, packed);
    for (Int i = 0; i < count; i += LANES) {
      const Int lanes = min(count - i, LANES);
      if constexpr (DIRECTION == WRITE) store_strided(elements + i * step, step, lanes, load(packed + i));
      else if (step == 0 && i > 0) store(packed + i, load(packed));  // the gradient of a sum is expanded
      else store(packed + i, load_strided(elements + i * step, step, lanes));
    }
  });
}
