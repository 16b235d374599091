// One-dimensional depthwise convolution with a stride of 1, and the causal family on top of it.
//
// parts.h shares out the work. windows.h runs a part in registers, which takes a short filter and tensors of
// one type and layout, and tapes.h runs any other. The two give the same bits.
//
// Compiled with:
//   BACKWARD    0 or 1
//   ALONG_TIME  0 or 1, see line.h
//   MASKED      1 with seq_idx
//   TAPS        of the filter, with the further macros of windows.h; or 0 for tapes.h
//   PHASED      on tapes, 1 for the arithmetic of phases.h
#if TAPS
#include "windows.h"
#else
#define ELEMENT float
#include "tapes.h"
#endif

struct Call {
  Plan plan;
#if BACKWARD
  Layout grad_output, grad_final_state;
#endif
  Layout input, weight, bias, initial_state, cu_seqlens, seq_idx, pre_gate, post_gate;
#if BACKWARD
  Layout grad_input, grad_weight, grad_bias, grad_initial_state, grad_pre_gate, grad_post_gate, grad_residual;
#else
  Layout residual, output, final_state, state_indices, cache_seqlens, has_initial_state, write_indices,
      rewind;
#endif
};

#if !BACKWARD

static Status forward(const Lines& lines) {
  const Plan& plan = lines.plan;
  const Int groups = plan.groups(), items = plan.extents.batch * plan.stretches() * groups;
  return in_parallel(plan.threads, items, [&](Int item, Scratch& scratch) {
    Floats* memory = scratch.reserve(max(room(plan), lines.history.room()));
    if (!memory) return false;
    const Blocks blocks = plan.blocks().group(item % groups, plan.group);
    lines.each_part(item / groups, blocks, [&](const Part& part, bool live) INLINE_LAMBDA {
      if (!live) return write_zeros(lines.output, part.sequence, part.line, part.tokens);
      forward(lines, part, memory);
      if (lines.history.states.target && part.tokens.begin == 0)
        lines.history.write_state(part.sequence, part.line, memory);
    });
    return true;
  });
}

EXPORT Status run(const Call& call, void* input, void* weight, void* bias, void* initial_state,
                  void* cu_seqlens, void* seq_idx, void* pre_gate, void* post_gate, void* residual,
                  void* output, void* final_state, void* state_indices, void* cache_seqlens,
                  void* has_initial_state, void* write_indices, void* rewind) {
  const Plan& plan = call.plan;
  const Sequences sequences(plan.extents, {call.cu_seqlens, cu_seqlens}, {call.seq_idx, seq_idx},
                            plan.taps.span(), plan.taps.dilation);
  Filters filters(plan.blocks(), plan.filter());
  if (!sequences || !filters) return OUT_OF_MEMORY;
  filters.read({call.weight, weight}, {call.bias, bias});
  const States states{plan.columns,
                      {call.initial_state, initial_state},
                      {call.final_state, final_state},
                      {call.state_indices, state_indices},
                      {call.cache_seqlens, cache_seqlens},
                      {call.has_initial_state, has_initial_state},
                      {call.write_indices, write_indices},
                      {call.rewind, rewind}};
  return forward({plan,
                  sequences,
                  filters,
                  {{call.input, input}, {call.pre_gate, pre_gate}, states},
                  {call.post_gate, post_gate},
                  {call.residual, residual},
                  {call.output, output}});
}

#else

static Status backward(const Lines& lines, const Tensor& grad_weight, const Tensor& grad_bias) {
  const Plan& plan = lines.plan;
  Filters sums(plan.blocks(), plan.filter(), plan.shares);
  if (!sums) return OUT_OF_MEMORY;
  const Int groups = plan.groups();
  Status status = in_parallel(plan.threads, plan.shares * groups, [&](Int item, Scratch& scratch) {
    const Blocks blocks = plan.blocks().group(item % groups, plan.group);
    Floats* const own = sums.of(blocks.begin, item / groups);
    Floats* memory = scratch.reserve(room(plan) + ALONG_TIME * LANES * sums.pitch);
    if (!memory) return false;
    // Along time each channel has vectors of sums, whose lanes are added up at the end.
    Floats* const totals = ALONG_TIME ? memory + room(plan) : own;
    clear(own, blocks.size() * sums.pitch);
    clear(totals, ALONG_TIME * LANES * sums.pitch);
    const Range share = Range{0, plan.extents.batch * plan.stretches()}.share(item / groups, plan.shares);
    for (Int stretch = share.begin; stretch < share.end; stretch++) {
      lines.each_part(stretch, blocks, [&](const Part& part, bool live) INLINE_LAMBDA {
        if (live) {
          return backward(lines, part, memory,
                          grad_weight || grad_bias ? totals + part.line.lane * sums.pitch : nullptr);
        }
        const Tensor* results[] = {&lines.grad_input, &lines.grad_pre_gate, &lines.grad_post_gate,
                                   &lines.grad_residual};
        for (const Tensor* result : results) write_zeros(*result, part.sequence, part.line, part.tokens);
      });
    }
    for (Int lane = 0; lane < ALONG_TIME * LANES; lane++) {
      for (Int k = 0; k < sums.pitch; k++) own[k][lane] = sum_of_lanes(totals[lane * sums.pitch + k]);
    }
    return true;
  });
  if (status == DONE) sums.write_sum(plan.threads, grad_weight, grad_bias);
  return status;
}

EXPORT Status run(const Call& call, void* grad_output, void* grad_final_state, void* input, void* weight,
                  void* bias, void* initial_state, void* cu_seqlens, void* seq_idx, void* pre_gate,
                  void* post_gate, void* grad_input, void* grad_weight, void* grad_bias,
                  void* grad_initial_state, void* grad_pre_gate, void* grad_post_gate, void* grad_residual) {
  const Plan& plan = call.plan;
  const Sequences sequences(plan.extents, {call.cu_seqlens, cu_seqlens}, {call.seq_idx, seq_idx},
                            plan.taps.span(), plan.taps.dilation);
  Filters filters(plan.blocks(), plan.filter());
  if (!sequences || !filters) return OUT_OF_MEMORY;
  filters.read({call.weight, weight}, {call.bias, bias});
  const States states{plan.columns, {call.initial_state, initial_state}};
  const Lines lines{plan,
                    sequences,
                    filters,
                    {{call.input, input}, {call.pre_gate, pre_gate}, states},
                    {call.post_gate, post_gate},
                    {call.grad_output, grad_output},
                    {call.grad_final_state, grad_final_state},
                    {call.grad_input, grad_input},
                    {call.grad_initial_state, grad_initial_state},
                    {call.grad_pre_gate, grad_pre_gate},
                    {call.grad_post_gate, grad_post_gate},
                    {call.grad_residual, grad_residual}};
  return backward(lines, {call.grad_weight, grad_weight}, {call.grad_bias, grad_bias});
}

#endif
