// Fetches the next tile from memory while this one is computed from the cache.
//
// A processor drops the prefetches that come faster than memory answers. So the tile is listed as bursts of a
// few cache lines, and the loops report their work, which releases the bursts at an even pace.
#pragma once
#include "tensor.h"
#include "threads.h"

class Prefetcher {
 public:
  // Work is counted in multiply-adds of vectors. This is that of copying one to or from a tensor.
  static constexpr Int COPY_WORK = 5;

  // Lists a box of some channels of one sample. One whose elements lie apart is left to the processor.
  OUT_OF_LINE void add(Direction direction, const Tensor& tensor, Int sample, Range channels,
                       const Box& box) {
    if (!tensor || !box.volume() || !(first_ || allocate())) return;
    const Extents dims(tensor, channels, box);
    if (dims.stride[0] != tensor.bytes()) return;
    const Address corner = (Address)tensor.data + sample * tensor.batch_stride * tensor.bytes() + dims.start;
    ROLLED for (Int i = 0; i < dims.size[3]; i++) {
      ROLLED for (Int j = 0; j < dims.size[2]; j++) {
        const Address first = corner + i * dims.stride[3] + j * dims.stride[2];
        add_rows(first, dims.size[0] * tensor.bytes(), dims.size[1], dims.stride[1]);
      }
    }
    // Channels-first rows are read in the order of memory in any case.
    if (direction == WRITE || tensor.channel_stride != 1 || dims.size[0] * tensor.bytes() < BURST) {
      awaited_ = end_;
    }
  }

  // Spreads the list over as much work as the last tile took, with at least `interval` between bursts.
  INLINE void start(Int interval) {
    interval_ = max(interval, work_ / max(end_ - next_, 1));
    work_ = due_ = 0;
  }

  INLINE void advance(Int work) {
    work_ += work;
    for (; next_ < end_ && due_ < work_; next_++, due_ += interval_) {
      UNROLL for (int offset = 0; offset < BURST; offset += CACHE_LINE) prefetch((char*)*next_ + offset);
    }
  }

  // Empties the list. What is still to be read is loaded in the order of memory, the fastest way to wait.
  OUT_OF_LINE void finish() {
    ROLLED for (const Address* burst = next_ > awaited_ ? next_ : awaited_; burst < end_; burst++) {
      UNROLL for (int offset = 0; offset < BURST; offset += CACHE_LINE) *(volatile char*)(*burst + offset);
    }
    next_ = end_ = awaited_ = first_;
  }

 private:
  using Address = __UINTPTR_TYPE__;
  static constexpr Int BURST = 4 * CACHE_LINE, PAGE = 4096;
  static constexpr Int MOST_BURSTS = 4096;  // more would not stay in the cache

  // A box's dimensions in the order of memory, in bytes. Those that continue the first are merged with it.
  struct Extents {
    Int start = 0, size[4] = {1, 1, 1, 1}, stride[4] = {};

    INLINE Extents(const Tensor& tensor, Range channels, const Box& box) {
      ROLLED for (int dim = 0, count = 0; dim < 4; dim++) {
        const Range range = dim < 3 ? box.along[dim] : channels;
        const Int step = (dim < 3 ? tensor.stride[dim] : tensor.channel_stride) * tensor.bytes();
        start += range.begin * step;
        if (range.size() == 1) continue;
        int i = count++;
        for (; i > 0 && stride[i - 1] > step; i--) size[i] = size[i - 1], stride[i] = stride[i - 1];
        size[i] = range.size(), stride[i] = step;
      }
      for (int i = 1; i < 4 && stride[i] == size[0] * stride[0]; i++) size[0] *= size[i], size[i] = 1;
    }
  };

  INLINE void add_rows(Address row, Int bytes, Int rows, Int pitch) {
    Address *burst = end_, page = 0;
    const Address* full = first_ + max(MOST_BURSTS - bytes / BURST - 2, 0);
    ROLLED for (; rows > 0; rows--, row += pitch) {
      // Finding a page takes several times as long as fetching a line, so that is begun at once.
      for (Address at = row; at < row + bytes; at = (at | (PAGE - 1)) + 1) {
        if (at / PAGE != page) prefetch((char*)at), page = at / PAGE;
      }
      if (burst >= full) continue;
      // The last burst overlaps the one before, rather than reach beyond the row.
      const Address last = (row + bytes - 1) / CACHE_LINE * CACHE_LINE + CACHE_LINE - BURST;
      ROLLED for (Address at = row; at < last; at += BURST) *burst++ = at;
      *burst++ = max(last, row);
    }
    end_ = burst;
  }

  INLINE bool allocate() {
    return (next_ = end_ = awaited_ = first_ = memory_.reserve_for<Address>(MOST_BURSTS));
  }

  Scratch memory_;
  Address *first_ = nullptr, *next_ = nullptr, *end_ = nullptr;
  Address* awaited_ = nullptr;  // `finish` loads the bursts from here on
  Int work_ = 0, due_ = 0, interval_ = 0;
};
