// From taps to points and back, for a block of filters and channels.
//
// A packed block is [point][phase][panel of filters][piece][channel], with a panel in each place: the order
// in which the products read it. It is made a few channels at a time, so that the passes stay in the cache.
#pragma once
#include "geometry.h"
#include "transforms.h"

constexpr Int CHANNELS_AT_A_TIME = CACHE_LINE / sizeof(float);

struct PackedBlock {
  Floats* data;
  Int piece, panel, phase, point;  // strides, in vectors

  OUT_OF_LINE PackedBlock(const Tiling& tiling, Int filters, Int channels, Floats* data)
      : data(data),
        piece(channels * PANEL),
        panel(piece * each(tiling, &Axis::pieces).volume()),
        phase(panel * panels_of(filters)),
        point(staggered(phase * each(tiling, &Axis::phases).volume())) {}

  // Room for any block of a tiling.
  INLINE static Int vectors(const Tiling& tiling) {
    return each(tiling, &Axis::points).volume() *
           PackedBlock(tiling, tiling.filter_block, tiling.channel_block, nullptr).point;
  }
};

// Copies a panel of filters, for some channels, between the weight and a stage of [channel][tap].
// The weight's `batch_stride` leads from filter to filter, and `offset` to the first.
template <Direction DIRECTION>
OUT_OF_LINE void copy_taps(const Bounded& weight, const Index& size, Int offset, Int filters, Int channels,
                           Floats* stage) {
  const Int taps = size.volume(), step = weight.stride[WIDTH], across = weight.batch_stride;
  const bool is_flat =
      weight.stride[HEIGHT] == size[WIDTH] * step && weight.stride[DEPTH] == taps / size[DEPTH] * step;
  if (is_flat && weight.channel_stride == taps * step)
    return copy<DIRECTION>(weight, {offset, across, step, filters, channels * taps, PANEL}, stage);
  if (is_flat && step == 1) {
    for (Int c = 0; c < channels; c++, offset += weight.channel_stride)
      copy<DIRECTION>(weight, {offset, across, 1, filters, taps, PANEL}, stage + c * taps * PANEL);
    return;
  }
  for (Int d = 0; d < size[DEPTH]; d++) {
    for (Int h = 0; h < size[HEIGHT]; h++) {
      for (Int w = 0; w < size[WIDTH]; w++, stage += PANEL) {
        const Int tap = offset + d * weight.stride[DEPTH] + h * weight.stride[HEIGHT] + w * step;
        copy<DIRECTION>(weight, {tap, across, weight.channel_stride, filters, channels, taps * PANEL}, stage);
      }
    }
  }
}

// G, or with WRITE its transpose, between staged taps and their place in a packed block. The width's pass is
// next to the taps, where there are fewest rows. Between passes lie [taps of earlier axes][point][channel].
template <Direction DIRECTION>
class FilterPasses {
 public:
  INLINE static Int vectors(const Tiling& tiling) { return 3 * level_vectors(tiling); }

  INLINE FilterPasses(const Tiling& tiling, const PackedBlock& block, Floats* memory)
      : tiling_(tiling),
        block_(block),
        memory_(memory),
        level_(level_vectors(tiling)),
        size_(each(tiling, &Axis::filter_size)),
        last_(size_[DEPTH] > 1    ? DEPTH
              : size_[HEIGHT] > 1 ? HEIGHT
                                  : WIDTH) {}

  INLINE Floats* stage() const { return memory_ + WIDTH * level_; }

  INLINE void run(Int channels, Floats* packed) { channels_ = channels, along(WIDTH, 1, 1, 1, packed); }

 private:
  INLINE static Int level_vectors(const Tiling& tiling) {
    Int most = CHANNELS_AT_A_TIME * PANEL;
    for (const Axis& axis : tiling.axes) most *= max(axis.points, axis.filter_size);
    return most;
  }

  // `points`, `pieces` and `phases` are the products of those of the later axes.
  OUT_OF_LINE void along(int dim, Int points, Int pieces, Int phases, Floats* packed) {
    const Axis& axis = tiling_.axes[dim];
    for (Int phase = 0; phase < axis.phases; phase++) {
      for (Int piece = 0; piece < axis.pieces; piece++) {
        const Taps taps(axis, piece, phase);
        if (taps.count == 0) continue;
        Floats* slot = packed + piece * pieces * block_.piece + phase * phases * block_.phase;
        if (DIRECTION == READ) pass(dim, taps, points, slot);
        if (dim > last_)
          along(dim - 1, points * axis.points, pieces * axis.pieces, phases * axis.phases, slot);
        if (DIRECTION == WRITE) pass(dim, taps, points, slot);
      }
    }
  }

  INLINE void pass(int dim, const Taps& taps, Int points, Floats* slot) {
    const Axis& axis = tiling_.axes[dim];
    const Int row = channels_ * PANEL, point = dim == last_ ? block_.point : row;
    Floats* of_points = dim == last_ ? slot : memory_ + (dim - 1) * level_;
    Floats* of_taps = memory_ + dim * level_ + taps.first * (dim == WIDTH ? PANEL : points * row);
    auto run = [&](Int outer, Strides by_taps, Strides by_points) INLINE_LAMBDA {
      const bool has_last = taps.count == axis.taps;
      if constexpr (DIRECTION == READ)
        transform<Evaluation>(axis.points, {outer, channels_, by_taps, by_points, taps.count, has_last, true},
                              of_taps, of_points);
      else
        transform<Interpolation>(axis.points,
                                 {outer, channels_, by_points, by_taps, taps.count, has_last, true},
                                 of_points, of_taps);
    };
    if (dim == WIDTH) {
      return run(size_[DEPTH] * size_[HEIGHT],
                 {taps.step * PANEL, size_[WIDTH] * PANEL, size_.volume() * PANEL},
                 {point, axis.points * row, PANEL});
    }
    for (Int plane = 0; plane < (dim == HEIGHT ? size_[DEPTH] : 1); plane++) {
      run(points, {taps.step * points * row, row, PANEL}, {points * point, point, PANEL});
      of_taps += size_[HEIGHT] * points * row, of_points += axis.points * points * row;
    }
  }

  const Tiling& tiling_;
  const PackedBlock& block_;
  Floats* memory_;
  Int level_, channels_ = 0;
  Index size_;
  int last_;  // axes before this one have a single tap
};

// Calls `function(filters, channels, place in the block)` for each part of a block that is staged at a time.
template <class Function>
INLINE void each_part(const PackedBlock& block, Range filters, Range channels, Function function) {
  for (Int panel = 0; panel < panels_of(filters.size()); panel++) {
    for (Int c = 0; c < channels.size(); c += CHANNELS_AT_A_TIME) {
      function(filters.piece(panel, PANEL_CHANNELS),
               (Range{0, CHANNELS_AT_A_TIME} + (channels.begin + c)).within(channels),
               block.data + panel * block.panel + c * PANEL);
    }
  }
}

// Which pieces give a point of a phase anything: one with a short filter has nothing at ∞, and one without
// taps nothing at all. Leaving them out is what makes a stride of 2 pay, and keeps a NaN from a tap that is
// not there.
class LivePieces {
 public:
  INLINE static Int count(const Tiling& tiling) {
    return each(tiling, &Axis::points).volume() * each(tiling, &Axis::phases).volume() *
           each(tiling, &Axis::pieces).volume();
  }

  OUT_OF_LINE LivePieces(const Tiling& tiling, bool* memory)
      : table_(memory),
        pieces_(each(tiling, &Axis::pieces).volume()),
        phases_(each(tiling, &Axis::phases).volume()) {
    const Index points = each(tiling, &Axis::points);
    for (Int phase = 0; phase < phases_; phase++)
      for (Int piece = 0; piece < pieces_; piece++) {
        const Index in = each(tiling, &Axis::pieces).unflattened(piece),
                    out = each(tiling, &Axis::phases).unflattened(phase);
        Index live;
        for (int dim = DEPTH; dim <= WIDTH; dim++) {
          const Int taps = Taps(tiling.axes[dim], in[dim], out[dim]).count;
          live.along[dim] = taps == 0 ? 0 : points[dim] - (taps < tiling.axes[dim].taps);
        }
        bool* entry = table_ + phase * pieces_ + piece;
        for (Int d = 0; d < points[DEPTH]; d++)
          for (Int h = 0; h < points[HEIGHT]; h++)
            for (Int w = 0; w < points[WIDTH]; w++, entry += phases_ * pieces_)
              *entry = d < live[DEPTH] && h < live[HEIGHT] && w < live[WIDTH];
      }
  }

  // Calls `function(range)` for the live pieces, together if they `adjoin` in memory.
  template <class Function>
  INLINE void each_range(Int point, Int phase, bool adjoin, Function function) const {
    const bool* is_live = table_ + (point * phases_ + phase) * pieces_;
    for (Int begin = 0, end; begin < pieces_; begin = end) {
      end = begin + 1;
      if (!is_live[begin]) continue;
      while (adjoin && end < pieces_ && is_live[end]) end++;
      function(Range{begin, end});
    }
  }

 private:
  bool* table_;
  Int pieces_, phases_;
};
