// Transforms wait for memory and products do not use it, so the products fetch what the next transforms need.
#pragma once
#include "geometry.h"

class PrefetchQueue {
 public:
  INLINE void clear() { count_ = index_ = lines_ = 0, current_ = {}, next_ = end_ = nullptr; }

  // Queues the long dense stretches of a region, as far as there is room.
  OUT_OF_LINE void add(const Region& region, const Tensor& tensor, Range channels) {
    if (!tensor) return;
    region.each_row(tensor, channels, [&](const Row& row, Int) INLINE_LAMBDA {
      const bool is_one = row.channel_stride == 1 && row.step == row.channels;
      const Int length = (is_one ? row.count * row.channels : row.step == 1 ? row.count : 0) * tensor.bytes();
      if (length >= SHORTEST) add(tensor, row.offset, length, is_one ? 1 : row.channels, row.channel_stride);
    });
  }

  // Queues a block of a dense weight, whose taps are innermost or else between its two kinds of channels.
  OUT_OF_LINE void add_weights(const Tensor& weight, Int offset, Int filters, Int channels, Int taps) {
    const bool by_filter = weight.batch_stride > weight.channel_stride;
    const Int inner = min(weight.batch_stride, weight.channel_stride),
              outer = max(weight.batch_stride, weight.channel_stride);
    const Int length = (by_filter ? channels : filters) * inner * weight.bytes(),
              count = by_filter ? filters : channels;
    if (inner == taps) add(weight, offset, length, count, outer);
    else if (inner == 1) add(weight, offset, length, count * taps, weight.stride[WIDTH]);
  }

  // Spreads what is queued over microkernels with so many terms in all.
  INLINE void pace(Int terms) { rate_ = (lines_ << 10) / terms; }

  INLINE void advance(Int terms) {
    if (next_ >= end_) {
      if (!current_.count && index_ == count_) return;
      if (!current_.count) current_ = queued_[index_++];
      next_ = current_.start, end_ = next_ + current_.length + CACHE_LINE - 1;
      current_.start += current_.stride, current_.count--;
    }
    const char* next = next_;
    ROLLED for (Int lines = terms * rate_ >> 10; lines >= 0; lines--, next += CACHE_LINE)
      prefetch(next);
    next_ = next;
  }

 private:
  INLINE void add(const Tensor& tensor, Int offset, Int length, Int count, Int stride) {
    if (count_ == CAPACITY || length * count == 0) return;
    queued_[count_++] = {(char*)tensor.data + offset * tensor.bytes(), length, count,
                         stride * tensor.bytes()};
    lines_ += count * (length / CACHE_LINE + 2);
  }

  static constexpr Int CAPACITY = 256, SHORTEST = 4 * CACHE_LINE;
  struct Stretches {
    const char* start;
    Int length, count, stride;
  } queued_[CAPACITY], current_ = {};
  const char *next_ = nullptr, *end_ = nullptr;
  Int count_ = 0, index_ = 0, lines_ = 0, rate_ = 0;
};
