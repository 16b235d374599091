// Fetches the next tile from memory, a little at a time, while this one is computed from the cache.
#pragma once
#include "tensor.h"
#include "../simd/threads.h"

class Lookahead : public Pace {
 public:
  // Loads what is left of the inputs, in the order of memory, which is the fastest way to wait for them.
  OUT_OF_LINE void finish() {
    ROLLED for (const Address* piece = next > inputs_ ? next : inputs_; piece < end; piece++) {
      UNROLL for (int offset = 0; offset < PIECE; offset += CACHE_LINE) * (volatile char*)(*piece + offset);
    }
    next = end = inputs_ = first_;
  }

  // What has been added is to arrive during this much work, as far as it can with the `least` for each piece.
  INLINE void spread(Int least, Int work) {
    lags = (end - next) * least > work;
    rate = lags ? ONE / least : (end - next) * ONE / max(work, 1);
  }

  // Tensors whose elements lie apart are left to the processor.
  OUT_OF_LINE void add(Direction direction, const Tensor& tensor, Int sample, Range channels,
                       const Box& box) {
    if (!tensor || !box.volume() || !(first_ || allocate())) return;
    const bool last = tensor.channel_stride == 1 && channels.size() > 1;
    Int size[4], stride[4], offset = sample * tensor.batch_stride + channels.begin * tensor.channel_stride;
    size[last ? 0 : 3] = channels.size(), stride[last ? 0 : 3] = tensor.channel_stride;
    for (int dim = DEPTH; dim <= WIDTH; dim++) {
      size[WIDTH - dim + last] = box.along[dim].size(), stride[WIDTH - dim + last] = tensor.stride[dim];
      offset += box.along[dim].begin * tensor.stride[dim];
    }
    if (stride[0] != 1) return;
    for (int i = 1; i < 4 && (size[i] == 1 || stride[i] == size[0]); i++) size[0] *= size[i], size[i] = 1;
    const Int bytes = tensor.bytes();
    Address *piece = first_ + (end - first_), page = 0;
    ROLLED for (Int i = 0; i < size[3]; i++) {
      ROLLED for (Int j = 0; j < size[2]; j++) {
        Address start = (Address)tensor.data + (offset + i * stride[3] + j * stride[2]) * bytes;
        ROLLED for (Int k = 0; k < size[1]; k++, start += stride[1] * bytes) {
          const Address stop = start + size[0] * bytes;
          // Finding a page takes several times as long as fetching a line, so that is begun at once.
          for (Address at = start; at < stop; at = (at | (PAGE - 1)) + 1) {
            if (at / PAGE != page) prefetch((char*)at), page = at / PAGE;
          }
          if (tensor.streams || piece + (size[0] * bytes / PIECE + 2) > first_ + MOST_PIECES) continue;
          // The last piece of a stretch overlaps the one before, rather than reach beyond it.
          const Address final = (stop - 1) / CACHE_LINE * CACHE_LINE + CACHE_LINE - PIECE;
          ROLLED for (Address at = start; at < final; at += PIECE)* piece++ = at;
          *piece++ = max(final, start);
        }
      }
    }
    end = piece;
    // Channels-first rows are read in the order of memory in any case.
    if (direction == WRITE || !last || size[0] * bytes < PIECE) inputs_ = end;
  }

 private:
  static constexpr Address PAGE = 4096;
  static constexpr Int MOST_PIECES = 4096;  // more would not stay in the cache

  INLINE bool allocate() {
    return (next = end = inputs_ = first_ = memory_.reserve_for<Address>(MOST_PIECES)) != nullptr;
  }

  Scratch memory_;
  Address* first_ = nullptr;
  const Address* inputs_ = nullptr;  // the pieces from here on may be loaded
};
