// All that goes element by element in  output = post_gate × activation(filter(pre_gate × input)) + residual.
//
// Prefill and decoding give the same bits from different loops. So every product and sum of a gate is rounded
// to float by itself, and the compiler gets no chance to fuse it with a neighbour in only one of them.
#pragma once
#include "../simd/activations.h"
#include "sequences.h"

template <class Type>
INLINE Floats rounded_to(Floats values) {
  Type narrow[LANES];
  store(narrow, values);
  return load(narrow);
}

INLINE Floats plus_residual(Floats values, Floats residual) { return opaque(values) + residual; }

// Some tokens of a sequence in a panel, and spare room for as many of another tensor.
struct Chunk {
  const Sequence& sequence;
  Panel panel;
  Range tokens;
  Floats* spare;

  INLINE Chunk only(Range some) const { return {sequence, panel, tokens.within(some), spare}; }

  // A block's values, if the first token starts a vector.
  INLINE Floats* vectors(Int block) const { return (Floats*)panel[block].at(tokens.begin); }

  INLINE void read(const Tensor& tensor) const {
    panel.copy<READ>(tensor, sequence.row, sequence.start, tokens);
  }

  INLINE void write(const Tensor& tensor) const {
    zero_dead_tokens();
    panel.copy<WRITE>(tensor, sequence.row, sequence.start, tokens);
  }

  OUT_OF_LINE void multiply(const Tensor& gate) const {
    combine(gate, [](Floats values, Floats factors) { return values * factors; });
  }

  OUT_OF_LINE void add(const Tensor& residual) const { combine(residual, plus_residual); }

  INLINE void activate(const Activation& activation) const {
    for (Int block = 0; activation.kind != Activation::NONE && block < panel.blocks.count(); block++) {
      ::activate(activation, vectors(block), vectors_for(tokens.size()));
    }
  }

  OUT_OF_LINE void round_like(const Tensor& tensor) const {
    if (tensor.type == Layout::BFLOAT16) change([](Floats v, Int, Int) { return rounded_to<BFloat16>(v); });
    if (tensor.type == Layout::FLOAT16) change([](Floats v, Int, Int) { return rounded_to<Float16>(v); });
  }

  // Whatever the gates have brought in.
  INLINE void zero_dead_tokens() const {
    if (MASKED) change([&](Floats values, Int, Int t) { return sequence.if_live(t, values); });
  }

 private:
  template <class Function>
  INLINE void change(Function function) const {
    panel.each_vector(
        tokens, [&](float* at, Int block, Int t) INLINE_LAMBDA { store(at, function(load(at), block, t)); });
  }

  template <class Function>
  INLINE void combine(const Tensor& tensor, Function function) const {
    const Panel other{panel.blocks, spare, tokens.begin, panel.pitch};
    other.copy<READ>(tensor, sequence.row, sequence.start, tokens);
    change([&](Floats values, Int block, Int t)
               INLINE_LAMBDA { return function(values, load(other[block].at(t))); });
  }
};

// For the results of dead tokens, in the order of memory. The tensor may be absent.
OUT_OF_LINE inline void write_zeros(const Tensor& tensor, const Sequence& sequence, Blocks blocks,
                                    Range tokens) {
  constexpr int VECTORS = PLANAR ? 32 : 1, TOKENS = VECTORS * TOKENS_PER_VECTOR;
  Floats zeros[VECTORS] = {};
  for (Int t = tokens.begin; tensor && t < tokens.end; t += TOKENS) {
    Panel{blocks, zeros, t, 0}.copy<WRITE>(tensor, sequence.row, sequence.start,
                                           tokens.within({t, t + TOKENS}));
  }
}
