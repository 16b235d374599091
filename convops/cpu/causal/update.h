// The entry point of a decoding step: a few new tokens for each sequence, whose state is written in place.
//
// An item is one sequence and some blocks of channels. A block's history and its new tokens go in one panel,
// and the outputs and the new state are read off that. update_fused.cpp runs the common step, and
// update_packed.cpp any other.
#pragma once
#include "tiles.h"

struct Update : Call {
  Tensor residual, parents, output;
};

// The algorithm defines these. `sources` lists for each token the one that each of its taps reads.
static Int scratch_vectors(const Plan& plan, Int tokens);
static void advance(const Update& call, const Sequence& sequence, Blocks blocks, const Int* sources,
                    Floats* scratch);

// In a tree of drafts, the token before another is its parent.
static void list_sources(const Update& call, const Sequence& sequence, Int* sources) {
  const Plan& plan = call.plan;
  for (Int t = 0; t < sequence.length(); t++, sources += plan.taps) {
    for (Int k = plan.taps - 1, source = t; k >= 0; k--) {
      sources[k] = source;
      Int steps = plan.dilation;
      for (; call.parents && source >= 0 && steps > 0; steps--) {
        source = call.parents.index(sequence.number, source);
      }
      source -= steps;
    }
  }
}

static Status update_sequences(const Update& call) {
  const Plan& plan = call.plan;
  const Int ranges = call.channel_ranges();
  return in_parallel(plan.threads, call.sequences.count() * ranges, [&](Int item, Scratch& memory) {
    const Sequence sequence = call.sequences[item / ranges];
    const Blocks blocks{call.channels(item % ranges)};
    if (!call.is_live(sequence.number)) return write_zeros(call.output, sequence, blocks, sequence.y), true;
    if (!sequence.length()) return true;
    const Int listed = ceil_div(sequence.length() * plan.taps * sizeof(Int), sizeof(Floats));
    Floats* scratch = memory.reserve(listed + scratch_vectors(plan, sequence.length()));
    if (!scratch) return false;
    list_sources(call, sequence, (Int*)scratch);
    advance(call, sequence, blocks, (Int*)scratch, scratch + listed);
    return true;
  });
}

EXPORT Status update(const Plan& plan, void* input, void* state, void* weight, void* bias,
                     void* state_indices, void* cache_seqlens, void* pre_gate, void* post_gate,
                     void* residual, void* cu_seqlens, void* has_initial_state, void* write_indices,
                     void* rewind, void* parents, void* output) {
  const Filters filters(filter_shape(plan), TENSOR(weight), TENSOR(bias));
  if (!filters) return OUT_OF_MEMORY;
  const Sequences sequences(plan, TENSOR(cu_seqlens), {});
  const Tensor written = parents ? Tensor() : TENSOR(state);
  const States states{plan.columns,          TENSOR(state),         written,
                      TENSOR(state_indices), TENSOR(cache_seqlens), TENSOR(has_initial_state),
                      TENSOR(write_indices), TENSOR(rewind)};
  const Call call{plan, sequences, filters, {TENSOR(input), TENSOR(pre_gate), states}, TENSOR(post_gate)};
  return update_sequences({call, TENSOR(residual), TENSOR(parents), TENSOR(output)});
}
