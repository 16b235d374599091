// The forward of any filter, chunk by chunk through panels. See packed.h.
#include "forward.h"
#include "packed.h"

INLINE void forward_chunk(const Forward& call, const PackedChunk& own) {
  const Plan& plan = call.plan;
  const Chunk x = own.chunk(Panels::INPUTS, read_by(plan, own.slice.tokens));
  const Chunk y = own.chunk(Panels::RESULTS, own.slice.tokens);
  call.history.read(x);
  own.convolve(x, y);
  if (call.residual && !plan.adds_residual_last) y.add(call.residual);
  y.activate(plan.activation);
  if (call.post_gate) y.multiply(call.post_gate);
  if (call.residual && plan.adds_residual_last) y.add(call.residual);
  y.write(call.output);
}

static void forward_slice(const Forward& call, const Slice& slice, Floats* scratch, Prefetcher& prefetcher) {
  const Slice outputs{slice.sequence, slice.blocks, slice.tokens.within(slice.sequence.y)};
  const Access accesses[] = {{WRITE, call.output},
                             {READ, call.history.input},
                             {READ, call.history.pre_gate},
                             {READ, call.post_gate},
                             {READ, call.residual}};
  each_chunk(call.plan, outputs, accesses, prefetcher, [&](const Slice& chunk) INLINE_LAMBDA {
    forward_chunk(call, {call, chunk, Panels(call.plan, scratch), prefetcher});
  });
}
