// Filters and their gradients as the kernels keep them: for each block, a vector per tap and then the bias.
#pragma once
#include "tensor.h"
#include "../simd/threads.h"

// The channels of a group in x and in y, and its biases. It has a filter for each pair, those of a y
// together.
struct Members {
  Int x = 1, y = 1, biases = 1;
};

class Filters {
 public:
  const Box taps;
  const Int pitch;  // vectors per block

  Filters(const Blocks& blocks, const Box& taps, Int copies = 1, Members members = {},
          bool for_sheets = false)
      : taps(taps),
        pitch(members.x * members.y * taps.volume() + members.biases),
        for_sheets_(for_sheets),
        members_(members),
        blocks_(blocks),
        copies_(copies),
        vectors_(memory_.reserve(copies * blocks.end * pitch)) {}

  explicit operator bool() const { return vectors_; }
  Floats* of(Int block, Int copy = 0) const { return vectors_ + (copy * blocks_.end + block) * pitch; }
  Floats* biases(Int block) const { return of(block) + pitch - members_.biases; }

  // An absent bias is zero.
  void read(const Tensor& weight, const Tensor& bias) {
    for (Int block = 0; block < blocks_.end; block++) clear(biases(block), members_.biases);
    move_all<READ>(blocks_, weight, bias);
  }

  // Each part of a backward pass sums into a copy of its own. This adds those up, in order.
  void write_sum(const Threads& threads, const Tensor& grad_weight, const Tensor& grad_bias) {
    constexpr Int VECTORS_PER_THREAD = 8192;
    Int size = ceil_div(VECTORS_PER_THREAD, copies_ * pitch);
    in_parallel({threads.parallel_for, 1}, ceil_div(blocks_.end, size), [&](Int item, Scratch&) {
      Blocks blocks = blocks_.group(item, size);
      Floats* sums = of(blocks.begin);
      for (Int copy = 1; copy < copies_; copy++) add(of(blocks.begin, copy), blocks.size() * pitch, sums);
      move_all<WRITE>(blocks, grad_weight, grad_bias);
      return true;
    });
  }

  static void add(const Floats* terms, Int count, Floats* sums) {
    for (Int i = 0; i < count; i++) sums[i] += terms[i];
  }

 private:
  template <Direction DIRECTION>
  OUT_OF_LINE void move_all(const Blocks& blocks, const Tensor& weight, const Tensor& bias) {
    Floats* filter = of(blocks.begin);
    if (for_sheets_) return move_splats<DIRECTION>(blocks, weight, bias);
    for (Int y = 0; weight && y < members_.y; y++) {
      for (Int x = 0; x < members_.x; x++, filter += taps.volume())
        move<DIRECTION>(weight.member(y, members_.y), blocks, x, taps, filter, pitch);
    }
    for (Int i = 0; bias && i < members_.biases; i++)
      move<DIRECTION>(bias.member(i, members_.biases), blocks, 0, 0, 1, biases(blocks.begin) + i, pitch);
  }

  // A sheet's block is one channel: a tap is in every lane, and its gradient is their sum.
  template <Direction DIRECTION>
  INLINE void move_splats(Range channels, const Tensor& weight, const Tensor& bias) {
    const Int height = taps.along[HEIGHT].size(), width = taps.along[WIDTH].size();
    ROLLED for (Int i = 0; i < pitch; i++) {
      const Tensor& tensor = i < pitch - 1 ? weight : bias;
      if (!tensor) continue;
      const Int tap = i % (pitch - 1), *stride = tensor.stride;
      const Int offset = tap / width / height * stride[DEPTH] + tap / width % height * stride[HEIGHT] +
                         tap % width * stride[WIDTH];
      ROLLED for (Int first = channels.begin; first < channels.end; first += LANES) {
        const Int count = min(channels.end - first, LANES);
        Floats values{};
        ROLLED for (Int c = 0; DIRECTION == WRITE && c < count; c++) values[c] =
            sum_of_lanes(of(first + c)[i]);
        move<DIRECTION>(tensor.from(first), Blocks(count, false), offset, 0, 1, &values, 0);
        ROLLED for (Int c = 0; DIRECTION == READ && c < count; c++) of(first + c)[i] = splat(values[c]);
      }
    }
  }

  bool for_sheets_;
  Members members_;
  Blocks blocks_;
  Int copies_;
  Scratch memory_;
  Floats* vectors_;
};
