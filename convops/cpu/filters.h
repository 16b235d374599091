// The filters of depthwise/ and causal/, packed with a group in each lane, and the sums of their gradients.
#pragma once
#include "simd/pack.h"

INLINE void add_vectors(const Floats* terms, Int count, Floats* sums) {
  for (Int i = 0; i < count; i++) sums[i] += terms[i];
}

// A block of LANES groups has a vector for each tap of each filter, and then one for each bias. A group has a
// filter for each pair of its channels in y and x; those of one channel of y lie together.
struct FilterShape {
  Int groups, taps[3];
  Int x_channels = 1, y_channels = 1, biases = 1;  // of a group
  bool overlaps = false;  // whether a short last block is filled up from the one before

  INLINE Int blocks() const { return ceil_div(groups, LANES); }
  INLINE Int filter_taps() const { return taps[DEPTH] * taps[HEIGHT] * taps[WIDTH]; }
  INLINE Int weights() const { return y_channels * x_channels * filter_taps(); }
  INLINE Int pitch() const { return weights() + biases; }

  // Packs or unpacks some blocks. The weight is indexed as a batch of `x_channels` samples.
  template <Direction DIRECTION>
  OUT_OF_LINE void copy(Range blocks, const Tensor& weight, const Tensor& bias, Floats* vectors) const {
    Range own{blocks.begin * LANES, min(blocks.end * LANES, groups)};
    if (overlaps && own.size() % LANES && groups > LANES) {
      if (blocks.size() > 1) copy<DIRECTION>({blocks.begin, blocks.end - 1}, weight, bias, vectors);
      own = {groups - LANES, groups}, vectors += (blocks.size() - 1) * pitch();
    }
    const Box box{{{0, taps[DEPTH]}, {0, taps[HEIGHT]}, {0, taps[WIDTH]}}};
    for (Int y = 0; weight && y < y_channels; y++) {
      for (Int x = 0; x < x_channels; x++) {
        Floats* filter = vectors + (y * x_channels + x) * filter_taps();
        copy_box<DIRECTION>(weight.every(y, y_channels), x, own, box, filter, pitch());
      }
    }
    for (Int i = 0; bias && i < biases; i++) {
      copy_positions<DIRECTION>(bias.every(i, biases), own, {0, 0, 1}, vectors + weights() + i, pitch());
    }
  }
};

class Filters {
 public:
  const Int pitch;

  // An absent bias is zero. The result is false if there is not enough memory.
  Filters(const FilterShape& shape, const Tensor& weight, const Tensor& bias)
      : pitch(shape.pitch()), vectors_(memory_.reserve(shape.blocks() * pitch)) {
    if (!vectors_) return;
    for (Int block = 0; !bias && block < shape.blocks(); block++) {
      clear(vectors_ + block * pitch + shape.weights(), shape.biases);
    }
    shape.copy<READ>({0, shape.blocks()}, weight, bias, vectors_);
  }

  explicit operator bool() const { return vectors_; }
  INLINE const Floats* of(Int block) const { return vectors_ + block * pitch; }

 private:
  Scratch memory_;
  Floats* vectors_;
};

// The gradients of the filters. Each part of a backward pass has sums of its own, which are added up in a
// fixed order, pair by pair.
class FilterSums {
 public:
  const Int pitch;

  // They are not cleared. The result is false if there is not enough memory.
  FilterSums(const FilterShape& shape, Int parts)
      : pitch(shape.pitch()),
        shape_(shape),
        parts_(parts),
        sums_(memory_.reserve(parts * shape.blocks() * pitch)) {}

  explicit operator bool() const { return sums_; }
  INLINE Floats* of(Int part, Int block) const { return sums_ + (part * shape_.blocks() + block) * pitch; }
  INLINE float& of(Int part, Int channel, Int tap) const {
    return ((float*)(of(part, channel / LANES) + tap))[channel % LANES];
  }

  void write(const Threads& threads, const Tensor& grad_weight, const Tensor& grad_bias) const {
    constexpr Int VECTORS_PER_ITEM = 8192;
    const Int size = ceil_div(VECTORS_PER_ITEM, parts_ * pitch);
    in_parallel({threads.parallel_for, 1}, ceil_div(shape_.blocks(), size), [&](Int item, Scratch&) {
      const Range blocks = Range{0, shape_.blocks()}.piece(item, size);
      for (Int apart = 1; apart < parts_; apart *= 2) {
        for (Int part = 0; part + apart < parts_; part += 2 * apart) {
          add_vectors(of(part + apart, blocks.begin), blocks.size() * pitch, of(part, blocks.begin));
        }
      }
      shape_.copy<WRITE>(blocks, grad_weight, grad_bias, of(0, blocks.begin));
      return true;
    });
  }

 private:
  const FilterShape shape_;
  const Int parts_;
  Scratch memory_;
  Floats* sums_;
};
