// The sequences of a call of lines.cpp: rows of the batch, or parts of one row that cu_seqlens marks,
// and the ids of seq_idx within them.
#pragma once
#include "line.h"

// Tokens count from the start of their sequence; those of its initial state are negative.
struct Sequence {
  Int number, row, start;
  Range x, y;
  const int* labels;

  // Under seq_idx, `values` in the lanes where the output at token y takes the input at token x.
  INLINE Floats if_linked(Int x, Int y, Floats values, Floats otherwise) const {
    if (!MASKED) return values;
    Ints own = per_lane(labels, y);
    return own == per_lane(labels, x) && own >= 0 ? values : otherwise;
  }
};

struct Extents {
  Int batch, x_length, y_length;
  Int sequences;  // the batch, or those of cu_seqlens
};

class Sequences {
 public:
  Sequences(const Extents& extents, const Tensor& cu_seqlens, const Tensor& seq_idx, Int span, Int dilation)
      : extents_(extents),
        cu_seqlens_(cu_seqlens),
        span_(span),
        pitch_(extents.x_length + 2 * span + 2 * LANES) {
    if (MASKED) labels_ = (int*)memory_.reserve(ceil_div(extents.batch * pitch_, LANES));
    for (Int row = 0; labels_ && row < extents.batch; row++) label(seq_idx, row, dilation);
  }

  explicit operator bool() const { return !MASKED || labels_; }

  INLINE Sequence operator[](Int number) const {
    if (!cu_seqlens_)
      return {number, number, 0, {0, extents_.x_length}, {0, extents_.y_length}, labels_of(number)};
    Int start = cu_seqlens_.index(0, number), length = cu_seqlens_.index(0, number + 1) - start;
    return {number, 0, start, {0, length}, {0, length}, nullptr};
  }

  // The numbers of those that some tokens of a row belong to.
  Range holding(Int row, Range tokens) const {
    return cu_seqlens_ ? Range{holding(tokens.begin), holding(tokens.end - 1) + 1} : Range{row, row + 1};
  }

 private:
  Int holding(Int token) const {
    Range numbers{0, extents_.sequences};
    while (numbers.size() > 1) {
      Int middle = (numbers.begin + numbers.end) / 2;
      (cu_seqlens_.index(0, middle) <= token ? numbers.begin : numbers.end) = middle;
    }
    return numbers.begin;
  }

  INLINE int* labels_of(Int row) const { return MASKED ? labels_ + row * pitch_ + span_ : nullptr; }

  // Ids may need 64 bits, so each token takes a 32-bit label from the nearest of its taps that has its id.
  // A token and its tap then have the same label exactly when they have the same id. Padding has −1.
  void label(const Tensor& ids, Int row, Int dilation) {
    int* labels = labels_of(row);
    for (Int t = -span_; t < pitch_ - span_; t++) {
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
  const Int span_, pitch_;
  Scratch memory_;
  int* labels_ = nullptr;
};
