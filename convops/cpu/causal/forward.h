// The forward's entry point, which also serves prefill on a pool of states. An item is one tile.
#pragma once
#include "tiles.h"

struct Forward : Call {
  Tensor residual, output;
};

// The algorithm defines these.
static Int scratch_vectors(const Plan& plan);
static void forward_slice(const Forward& call, const Slice& slice, Floats* scratch, Prefetcher& prefetcher);

static Status forward_tiles(const Forward& call) {
  const History& history = call.history;
  const Int ranges = call.channel_ranges();
  return in_parallel<Thread>(call.plan.threads, call.token_ranges() * ranges, [&](Int item, Thread& thread) {
    Floats* scratch = thread.scratch.reserve(max(scratch_vectors(call.plan), history.scratch_vectors()));
    if (!scratch) return false;
    call.each_slice(item / ranges, call.channels(item % ranges), [&](const Slice& slice) INLINE_LAMBDA {
      const auto& [sequence, blocks, tokens] = slice;
      if (!call.is_live(sequence.number)) return write_zeros(call.output, sequence, blocks, tokens);
      forward_slice(call, slice, scratch, thread.prefetcher);
      if (history.states.target && tokens.begin == 0) history.write_state(sequence, blocks, scratch);
    });
    return true;
  });
}

// The adjoint is the convolution with the filter read backwards, from its last tap.
INLINE Tensor reversed(Tensor weight, Int taps) {
  weight.data = (char*)weight.data + (taps - 1) * weight.stride[WIDTH] * weight.bytes();
  weight.stride[WIDTH] = -weight.stride[WIDTH];
  return weight;
}

EXPORT Status forward(const Plan& plan, void* input, void* weight, void* bias, void* initial_state,
                      void* cu_seqlens, void* seq_idx, void* pre_gate, void* post_gate, void* residual,
                      void* output, void* final_state, void* state_indices, void* cache_seqlens,
                      void* has_initial_state, void* write_indices, void* rewind) {
  const Tensor taps = plan.transposed ? reversed(TENSOR(weight), plan.taps) : TENSOR(weight);
  const Filters filters(filter_shape(plan), taps, TENSOR(bias));
  const Sequences sequences(plan, TENSOR(cu_seqlens), TENSOR(seq_idx));
  if (!sequences || !filters) return OUT_OF_MEMORY;
  const States states{plan.columns,          TENSOR(initial_state), TENSOR(final_state),
                      TENSOR(state_indices), TENSOR(cache_seqlens), TENSOR(has_initial_state),
                      TENSOR(write_indices), TENSOR(rewind)};
  const Call call{plan, sequences, filters, {TENSOR(input), TENSOR(pre_gate), states}, TENSOR(post_gate)};
  return forward_tiles({call, TENSOR(residual), TENSOR(output)});
}
