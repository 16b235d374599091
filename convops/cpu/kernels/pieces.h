// The arithmetic on one piece of a line. It holds a run of vectors in registers and goes through the taps,
// and knows no boundaries: whatever lies beyond a sequence is on the tapes that it is given.
#pragma once
#include "activations.h"
#include "sequences.h"

// Eight sums keep two multiply-add units with a latency of four cycles busy.
constexpr int RUN = 8;
// A run of up to eight takes as long as a single vector, so what is left goes in these first.
constexpr int SHORT_RUN = 3;

// Calls `function(token, vectors)` with the registers of each whole run, and then of each vector left.
template <class Function>
INLINE void each_run(Range tokens, Function function) {
  Int token = tokens.begin;
  Floats run[RUN], short_run[SHORT_RUN], single[1];
  auto while_whole = [&](auto& vectors) INLINE_LAMBDA {
    constexpr int TOKENS = sizeof vectors / sizeof(Floats) * TOKENS_PER_VECTOR;
    for (; token + TOKENS <= tokens.end; token += TOKENS) function(token, vectors);
  };
  while_whole(run);
  if constexpr (ALONG_TIME) while_whole(short_run);
  for (; token < tokens.end; token += TOKENS_PER_VECTOR) function(token, single);
}

// Calls `function(token, vector)` for each vector of a run.
template <int LENGTH, class Function>
INLINE void each_vector(Int token, Floats (&vectors)[LENGTH], Function function) {
  UNROLL for (int r = 0; r < LENGTH; r++) function(token + r * TOKENS_PER_VECTOR, vectors[r]);
}

template <class AnyTape, int LENGTH>
INLINE void load_run(const AnyTape& tape, Int token, Floats (&vectors)[LENGTH]) {
  tape.prefetch(token, LENGTH);
  each_vector(token, vectors, [&](Int t, Floats& vector) INLINE_LAMBDA { vector = load(tape.at(t)); });
}

template <class AnyTape, int LENGTH>
INLINE void store_run(const AnyTape& tape, Int token, Floats (&vectors)[LENGTH]) {
  if (tape.streams(token))
    return each_vector(token, vectors, [&](Int t, Floats v) INLINE_LAMBDA { stream((float*)tape.at(t), v); });
  tape.prefetch(token, LENGTH);
  each_vector(token, vectors, [&](Int t, Floats vector) INLINE_LAMBDA { store(tape.at(t), vector); });
}

// y[t] = Σ w[k] · x[t + k × dilation − offset], with 0 ≤ offset ≤ span.
struct Taps {
  Int count, dilation, offset;

  INLINE Int span() const { return dilation * (count - 1); }
  INLINE Range read_by(Range y) const { return Range{y.begin, y.end + span()} - offset; }
  INLINE Range readers_of(Range x) const { return Range{x.begin - span(), x.end} + offset; }
};

struct Piece {
  const Sequence& sequence;
  Line line;
  Taps taps;
  const Floats* filter;
  const Activation& activation;

  // y = activation(convolution + bias), to which y's own values are added first if `adds`.
  template <class AnyTape>
  INLINE void forward(const AnyTape x, Range tokens, const AnyTape y, bool adds) const {
    each_run(tokens, [&](Int token, auto& sums) INLINE_LAMBDA {
      pre_activations(x, token, sums);
      if (adds) each_vector(token, sums, [&](Int t, Floats& sum) INLINE_LAMBDA { sum += load(y.at(t)); });
      activate(activation, sums);
      drop_padding(token, sums);
      store_run(y, token, sums);
    });
  }

  // The gradient of the pre-activation, which is recomputed.
  template <class AnyTape>
  INLINE void before_activation(const AnyTape x, const AnyTape grad_output, Range tokens,
                                const Tape grads) const {
    each_run(tokens, [&](Int token, auto& values) INLINE_LAMBDA {
      if (activation.kind == Activation::NONE) {
        load_run(grad_output, token, values);
        x.prefetch(token, sizeof values / sizeof(Floats));
      } else {
        Floats z[sizeof values / sizeof(Floats)];
        pre_activations(x, token, z);
        load_run(grad_output, token, values);
        activate_backward(activation, z, values);
      }
      drop_padding(token, values);
      store_run(grads, token, values);
    });
  }

  template <class AnyTape>
  INLINE void adjoint(const Tape grads, Range tokens, const AnyTape grad_input) const {
    each_run(tokens, [&](Int token, auto& sums) INLINE_LAMBDA {
      convolve(grads, token, taps.offset, -taps.dilation, Floats{}, sums);
      store_run(grad_input, token, sums);
    });
  }

  // Adds the share of some tokens of y in the gradients of the taps and the bias to `totals`.
  template <class AnyTape>
  INLINE void correlate(const AnyTape x, const Tape grads, Range tokens, Floats* totals) const {
    each_run(tokens, [&](Int token, auto& values) INLINE_LAMBDA {
      auto add_up = [&](Floats& total, auto with_term) INLINE_LAMBDA {
        Floats sums[2] = {};
        each_vector(0, values, [&](Int i, Floats grad) INLINE_LAMBDA {
          Floats& sum = sums[i / TOKENS_PER_VECTOR % 2];
          sum = with_term(sum, token + i, grad);
        });
        bool whole = sizeof values > sizeof(Floats);
        total += whole ? sums[0] + sums[1] : is_before(token, tokens.end) ? sums[0] : Floats{};
      };
      load_run(grads, token, values);
      add_up(totals[taps.count], [](Floats sum, Int, Floats grad) INLINE_LAMBDA { return sum + grad; });
      for (Int k = 0, shift = -taps.offset; k < taps.count; k++, shift += taps.dilation) {
        add_up(totals[k], [&](Floats sum, Int t, Floats grad) INLINE_LAMBDA {
          return sequence.if_linked(t + shift, t, sum + grad * load(x.at(t + shift)), sum);
        });
      }
    });
  }

 private:
  template <class AnyTape, int LENGTH>
  INLINE void convolve(const AnyTape& source, Int token, Int shift, Int step, Floats start,
                       Floats (&sums)[LENGTH]) const {
    UNROLL for (Floats& sum : sums) sum = start;
    for (Int k = 0; k < taps.count; k++, shift += step) {
      Floats weight = line.spread(filter[k]);
      each_vector(token, sums, [&](Int t, Floats& sum) INLINE_LAMBDA {
        sum = sequence.if_linked(t + shift, t, sum + weight * load(source.at(t + shift)), sum);
      });
    }
  }

  template <class AnyTape, int LENGTH>
  INLINE void pre_activations(const AnyTape& x, Int token, Floats (&sums)[LENGTH]) const {
    x.prefetch(token, LENGTH);
    convolve(x, token, -taps.offset, taps.dilation, line.spread(filter[taps.count]), sums);
  }

  // Zeroes the tokens whose id is negative.
  template <int LENGTH>
  INLINE void drop_padding(Int token, Floats (&vectors)[LENGTH]) const {
    each_vector(token, vectors, [&](Int t, Floats& vector) INLINE_LAMBDA {
      vector = sequence.if_linked(t, t, vector, Floats{});
    });
  }
};
