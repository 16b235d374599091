// The backward's entry point. An item is one part of the tiles of some channels.
#pragma once
#include "tiles.h"

struct Backward : Call {
  Tensor grad_output, grad_final_state;
  Tensor grad_input, grad_initial_state, grad_pre_gate, grad_post_gate, grad_residual;

  // The tokens of the final state.
  INLINE Range newest(const Sequence& sequence) const { return Range{-span_of(plan), 0} + sequence.x.end; }
};

// The most vectors that an algorithm sums in floats, before it adds the result to a `DoubleSum`.
constexpr Int LONGEST_SUM = 256;

// The algorithm defines these. `sums` has the gradients of each block's taps and bias, or is null.
static Int scratch_vectors(const Plan& plan);
static void backward_slice(const Backward& call, const Slice& slice, DoubleSum* sums, Floats* scratch,
                           Prefetcher& prefetcher);

static void write_dead_gradients(const Backward& call, const Slice& slice) {
  const Tensor* results[] = {&call.grad_input, &call.grad_pre_gate, &call.grad_post_gate,
                             &call.grad_residual};
  for (const Tensor* result : results) write_zeros(*result, slice.sequence, slice.blocks, slice.tokens);
}

// Sums in doubles, and leaves the result in the part's floats. A planar channel has sums in every lane.
static bool backward_part(const Backward& call, const FilterSums& results, bool has_sums, Int part,
                          Range channels, Thread& thread) {
  const Int pitch = results.pitch,
            count = (PLANAR ? channels.size() : ceil_div(channels.size(), LANES)) * pitch;
  Floats* memory = thread.scratch.reserve(count * DoubleSum::VECTORS + scratch_vectors(call.plan));
  if (!memory) return false;
  DoubleSum* const sums = (DoubleSum*)memory;
  clear(memory, count * DoubleSum::VECTORS);

  const Range share = Range{0, call.token_ranges()}.share(part, call.plan.parts);
  for (Int token_range = share.begin; token_range < share.end; token_range++) {
    call.each_slice(token_range, channels, [&](const Slice& slice) INLINE_LAMBDA {
      if (!call.is_live(slice.sequence.number)) return write_dead_gradients(call, slice);
      DoubleSum* own = sums + (slice.blocks.channels.begin - channels.begin) * pitch;
      backward_slice(call, slice, has_sums ? own : nullptr, (Floats*)(sums + count), thread.prefetcher);
    });
  }

  const DoubleSum* sum = sums;
  for (Int channel = channels.begin; channel < channels.end; channel += LANES / TOKENS_PER_VECTOR) {
    for (Int k = 0; k < pitch; k++) {
      Floats lanes;
      sum++->round_to(PLANAR ? &lanes : results.of(part, channel / LANES) + k);
      if (PLANAR) results.of(part, channel, k) = sum_of_lanes(lanes);
    }
  }
  return true;
}

static Status backward_parts(const Backward& call, const Tensor& grad_weight, const Tensor& grad_bias) {
  const Plan& plan = call.plan;
  const FilterSums sums(filter_shape(plan), plan.parts);
  if (!sums) return OUT_OF_MEMORY;
  const Int ranges = call.channel_ranges();
  const Status status = in_parallel<Thread>(plan.threads, plan.parts * ranges, [&](Int item, Thread& thread) {
    return backward_part(call, sums, grad_weight || grad_bias, item / ranges, call.channels(item % ranges),
                         thread);
  });
  if (status == DONE) sums.write(plan.threads, grad_weight, grad_bias);
  return status;
}

EXPORT Status backward(const Plan& plan, void* grad_output, void* grad_final_state, void* input, void* weight,
                       void* bias, void* initial_state, void* cu_seqlens, void* seq_idx, void* pre_gate,
                       void* post_gate, void* grad_input, void* grad_weight, void* grad_bias,
                       void* grad_initial_state, void* grad_pre_gate, void* grad_post_gate,
                       void* grad_residual) {
  const Filters filters(filter_shape(plan), TENSOR(weight), TENSOR(bias));
  const Sequences sequences(plan, TENSOR(cu_seqlens), TENSOR(seq_idx));
  if (!sequences || !filters) return OUT_OF_MEMORY;
  const History history{TENSOR(input), TENSOR(pre_gate), {plan.columns, TENSOR(initial_state)}};
  const Backward call{{plan, sequences, filters, history, TENSOR(post_gate)},
                      TENSOR(grad_output),
                      TENSOR(grad_final_state),
                      TENSOR(grad_input),
                      TENSOR(grad_initial_state),
                      TENSOR(grad_pre_gate),
                      TENSOR(grad_post_gate),
                      TENSOR(grad_residual)};
  return backward_parts(call, TENSOR(grad_weight), TENSOR(grad_bias));
}
