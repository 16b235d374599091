// output = post_gate × activation(filter(pre_gate × input)) + residual, on tapes and in registers.
//
// Prefill and decoding must give the same bits from different loops. So every product and sum of a gate is
// rounded to fp32 by itself, and the compiler gets no chance to fuse it with a neighbour in only one of them.
#pragma once
#include "sequences.h"

template <class Type>
INLINE Floats rounded_to(Floats values) {
  Type narrow[LANES];
  store(narrow, values);
  return load(narrow);
}

INLINE Floats plus_residual(Floats values, Floats residual) { return opaque(values) + residual; }

// Some tokens of a sequence on a tape, and room for as many of another tensor.
struct Operand {
  const Sequence& sequence;
  const Line& line;
  Range tokens;
  Tape tape;
  Floats* spare;

  OUT_OF_LINE void multiply(const Tensor& gate) const {
    combine(gate, [](Floats values, Floats factors) { return values * factors; });
  }

  OUT_OF_LINE void add(const Tensor& residual) const { combine(residual, plus_residual); }

  OUT_OF_LINE void round_like(const Tensor& tensor) const {
    if (tensor.type == Layout::BFLOAT16) change([](Int, Int, Floats v) { return rounded_to<BFloat16>(v); });
    if (tensor.type == Layout::FLOAT16) change([](Int, Int, Floats v) { return rounded_to<Float16>(v); });
  }

  INLINE void read(const Tensor& tensor) const {
    line.move<READ>(tensor, sequence.row, sequence.start, tokens, tape);
  }

  // Dead tokens become 0, whatever the gates have brought in.
  INLINE void drop_dead() const {
    if (MASKED) change([&](Int, Int t, Floats values) { return sequence.if_live(t, values); });
  }

  INLINE void write(const Tensor& tensor) const {
    drop_dead();
    line.move<WRITE>(tensor, sequence.row, sequence.start, tokens, tape);
  }

 private:
  template <class Function>
  INLINE void change(Function function) const {
    const Tape own = tape;
    line.each_vector(
        tokens, [&](Int i, Int t) INLINE_LAMBDA { store(own[i].at(t), function(i, t, load(own[i].at(t)))); });
  }

  template <class Function>
  INLINE void combine(const Tensor& tensor, Function function) const {
    const Tape other(spare, tokens.begin, tape.pitch);
    line.move<READ>(tensor, sequence.row, sequence.start, tokens, other);
    change([&](Int i, Int t, Floats values) INLINE_LAMBDA { return function(values, load(other[i].at(t))); });
  }
};

// For the results of dead tokens, in the order of memory.
OUT_OF_LINE inline void write_zeros(const Tensor& tensor, const Sequence& sequence, Line line, Range tokens) {
  constexpr int VECTORS = ALONG_TIME ? 32 : 1, TOKENS = VECTORS * TOKENS_PER_VECTOR;
  Floats zeros[VECTORS] = {};
  for (Int t = tokens.begin; tensor && t < tokens.end; t += TOKENS)
    line.move<WRITE>(tensor, sequence.row, sequence.start, {t, min(t + TOKENS, tokens.end)}, Tape(zeros, t));
}
