// The sequences of a call: rows of the batch, or parts of one row that cu_seqlens marks, and the ids of
// seq_idx within them.
#pragma once
#include "line.h"

// Tokens count from the start of their sequence; those of its initial state are negative.
struct Sequence {
  Int number, row, start;
  Range x, y;
  const int* labels;

  INLINE Int length() const { return max(x.end, y.end); }

  // Under seq_idx, `values` in the lanes where the output at token y takes the input at token x.
  INLINE Floats if_linked(Int x, Int y, Floats values, Floats otherwise) const {
    if (!MASKED) return values;
    Ints own = per_lane(labels, y);
    return own == per_lane(labels, x) && own >= 0 ? values : otherwise;
  }

  // Zero where the id is negative.
  INLINE Floats if_live(Int token, Floats values) const { return if_linked(token, token, values, Floats{}); }
};

struct Extents {
  Int batch, x_length, y_length;
  Int sequences;  // the batch, or those of cu_seqlens
};

// Under cu_seqlens, what follows the last sequence counts as one more, which is dead.
class Sequences {
 public:
  Sequences(const Extents& extents, const Tensor& cu_seqlens, const Tensor& seq_idx, Int span, Int dilation)
      : extents_(extents),
        cu_seqlens_(cu_seqlens),
        span_(span),
        margin_(span + 2 * LANES),
        pitch_(extents.x_length + span + 2 * margin_) {
    if (MASKED) labels_ = (int*)memory_.reserve(ceil_div(extents.batch * pitch_, LANES));
    for (Int row = 0; labels_ && row < extents.batch; row++) label(seq_idx, row, dilation);
  }

  explicit operator bool() const { return !MASKED || labels_; }

  INLINE Int count() const { return extents_.sequences + bool(cu_seqlens_); }

  INLINE Sequence operator[](Int number) const {
    if (!cu_seqlens_)
      return {number, number, 0, {0, extents_.x_length}, {0, extents_.y_length}, labels_of(number)};
    Int start = cu_seqlens_.index(0, number);
    Int length = (number < extents_.sequences ? cu_seqlens_.index(0, number + 1) : extents_.x_length) - start;
    return {number, 0, start, {0, length}, {0, length}, nullptr};
  }

  // The numbers of those that start among some tokens of a row or at its very end, and of the one before.
  Range meeting(Int row, Range tokens) const {
    if (!cu_seqlens_) return {row, row + 1};
    return {max(first_from(tokens.begin) - 1, 0),
            tokens.end < extents_.x_length ? first_from(tokens.end) : count()};
  }

 private:
  Int first_from(Int token) const {
    Range numbers{0, count()};
    while (numbers.size()) {
      Int middle = (numbers.begin + numbers.end) / 2;
      if (cu_seqlens_.index(0, middle) < token) numbers.begin = middle + 1;
      else numbers.end = middle;
    }
    return numbers.begin;
  }

  INLINE int* labels_of(Int row) const { return MASKED ? labels_ + row * pitch_ + margin_ : nullptr; }

  // Ids may need 64 bits, so each token takes a 32-bit label from the nearest of its taps that has its id.
  // A token and its tap then have the same label exactly when they have the same id. Padding has −1.
  void label(const Tensor& ids, Int row, Int dilation) {
    int* labels = labels_of(row);
    for (Int t = -margin_; t < pitch_ - margin_; t++) {
      Int id = t < extents_.x_length ? ids.index(row, max(t, 0)) : -1;
      labels[t] = id < 0 ? -1 : max(t, 0) & 0x7fffffff;
      for (Int tap = t - dilation; id >= 0 && t > 0 && tap >= t - span_; tap -= dilation) {
        if (ids.index(row, max(tap, 0)) != id) continue;
        labels[t] = labels[tap];
        break;
      }
    }
  }

  const Extents extents_;
  const Tensor cu_seqlens_;
  const Int span_, margin_, pitch_;
  Scratch memory_;
  int* labels_ = nullptr;
};
