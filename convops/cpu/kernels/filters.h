// Filters and their gradients as the kernels keep them: for each block, a vector per tap and then the bias.
#pragma once
#include "tensor.h"
#include "threads.h"

class Filters {
 public:
  const Box taps;
  const Int pitch;  // vectors per block

  Filters(const Blocks& blocks, const Box& taps, Int copies = 1)
      : taps(taps),
        pitch(taps.volume() + 1),
        blocks_(blocks),
        copies_(copies),
        vectors_(memory_.reserve(copies * blocks.end * pitch)) {}

  explicit operator bool() const { return vectors_; }
  Floats* of(Int block, Int copy = 0) const { return vectors_ + (copy * blocks_.end + block) * pitch; }

  // An absent bias is zero.
  void read(const Tensor& weight, const Tensor& bias) {
    for (Int block = 0; block < blocks_.end; block++) of(block)[pitch - 1] = Floats{};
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
  void move_all(const Blocks& blocks, const Tensor& weight, const Tensor& bias) {
    if (weight) move<DIRECTION>(weight, blocks, 0, taps, of(blocks.begin), pitch);
    if (bias) move<DIRECTION>(bias, blocks, 0, 0, 1, of(blocks.begin) + pitch - 1, pitch);
  }

  Blocks blocks_;
  Int copies_;
  Scratch memory_;
  Floats* vectors_;
};
