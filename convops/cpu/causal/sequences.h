// The sequences of a call: rows of the batch, or parts of one row that cu_seqlens marks, and the ids of
// seq_idx within them.
//
// Compiled with:
//   MASKED  1 with seq_idx
#pragma once
#include "panel.h"

// y[t] = Σ w[k] · x[t + k × dilation − offset], with 0 ≤ offset ≤ span.
INLINE Int span_of(const Plan& plan) { return plan.dilation * (plan.taps - 1); }

// Tokens count from the start of their sequence; those of its initial state are negative.
struct Sequence {
  Int number, row, start;
  Range x, y;
  const int* labels;

  INLINE Int length() const { return max(x.end, y.end); }

  // Under seq_idx, `values` in the lanes where the output at token y takes the input at token x.
  INLINE Floats if_linked(Int x, Int y, Floats values, Floats otherwise) const {
    if (!MASKED) return values;
    const Ints own = per_lane(labels, y);
    return own == per_lane(labels, x) && own >= 0 ? values : otherwise;
  }

  // sum + a × b in those lanes.
  INLINE void add_product(Int x, Int y, Floats a, Floats b, Floats& sum) const {
    sum = if_linked(x, y, multiply_add(a, b, sum), sum);
  }

  // Zero where the id is negative.
  INLINE Floats if_live(Int token, Floats values) const { return if_linked(token, token, values, Floats{}); }

  // Its tokens of the first of some blocks, where they lie in a tensor of this type.
  template <class Element>
  INLINE InPlace<Element> in_place(const Tensor& tensor, const Blocks& blocks, Int shift = 0) const {
    const Int corner = row * tensor.batch_stride + blocks.channels.begin * tensor.channel_stride;
    return {(Element*)tensor.data + (corner + (start + shift) * tensor.stride[WIDTH]), tensor.stride[WIDTH]};
  }
};

// Under cu_seqlens, what follows the last sequence counts as one more, which is dead.
class Sequences {
 public:
  // The result is false if there is not enough memory.
  Sequences(const Plan& plan, const Tensor& cu_seqlens, const Tensor& seq_idx)
      : plan_(plan), cu_seqlens_(cu_seqlens), margin_(span_of(plan) + 2 * LANES) {
    if (MASKED) labels_ = memory_.reserve_for<int>(plan.batch * pitch());
    for (Int row = 0; labels_ && row < plan.batch; row++) label(seq_idx, row);
  }

  explicit operator bool() const { return !MASKED || labels_; }

  INLINE Int count() const { return plan_.sequences + bool(cu_seqlens_); }

  INLINE Sequence operator[](Int number) const {
    if (!cu_seqlens_) return {number, number, 0, {0, plan_.x_length}, {0, plan_.y_length}, labels_of(number)};
    const Int start = cu_seqlens_.index(0, number);
    const Int end = number < plan_.sequences ? cu_seqlens_.index(0, number + 1) : plan_.x_length;
    return {number, 0, start, {0, end - start}, {0, end - start}, nullptr};
  }

  // The numbers of those that start among some tokens of a row or at its very end, and of the one before.
  Range meeting(Int row, Range tokens) const {
    if (!cu_seqlens_) return {row, row + 1};
    const Int end = tokens.end < plan_.x_length ? first_from(tokens.end) : count();
    return {max(first_from(tokens.begin) - 1, 0), end};
  }

 private:
  Int first_from(Int token) const {
    Range numbers{0, count()};
    while (numbers.size()) {
      const Int middle = (numbers.begin + numbers.end) / 2;
      if (cu_seqlens_.index(0, middle) < token) numbers.begin = middle + 1;
      else numbers.end = middle;
    }
    return numbers.begin;
  }

  INLINE Int pitch() const { return plan_.x_length + span_of(plan_) + 2 * margin_; }
  INLINE int* labels_of(Int row) const { return MASKED ? labels_ + row * pitch() + margin_ : nullptr; }

  // Ids may need 64 bits, so each token takes a 32-bit label from the nearest of its taps that has its id.
  // A token and its tap then have the same label exactly when they have the same id. Padding has −1.
  void label(const Tensor& ids, Int row) {
    const Int dilation = plan_.dilation, span = span_of(plan_);
    int* labels = labels_of(row);
    for (Int t = -margin_; t < pitch() - margin_; t++) {
      const Int id = t < plan_.x_length ? ids.index(row, max(t, 0)) : -1;
      labels[t] = id < 0 ? -1 : max(t, 0) & 0x7fffffff;
      for (Int tap = t - dilation; id >= 0 && t > 0 && tap >= t - span; tap -= dilation) {
        if (ids.index(row, max(tap, 0)) != id) continue;
        labels[t] = labels[tap];
        break;
      }
    }
  }

  const Plan& plan_;
  const Tensor cu_seqlens_;
  const Int margin_;
  Scratch memory_;
  int* labels_ = nullptr;
};
