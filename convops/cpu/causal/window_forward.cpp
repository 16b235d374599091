// The forward of a short filter, in registers. See window.h.
#include "forward.h"
#include "window.h"

static Int scratch_vectors(const Plan& plan) { return 2 * area_vectors(plan); }

// Takes some steps of a slice, for some of its blocks.
template <class Run>
OUT_OF_LINE void slide(const Forward& call, const Slice& slice, Range steps, Range blocks, Floats* kept) {
  Filtering<Run> filter(call, slice);
  const InPlace<Element> residual = filter.in_place(call.residual), output = filter.in_place(call.output);
  const bool streams = filter.streams(call.plan, output, steps.begin);
  Ahead<Run> ahead{steps.begin + call.plan.ahead};
  for (Int block = blocks.begin; block < (PLANAR ? 1 : blocks.end); block += Run::BREADTH) {
    Cursor<Run> here = filter.start(call.filters, block, steps.begin, kept, streams);
    do {
      Floats y[Run::SIZE], terms[Run::SIZE];
      ahead.fetch(filter.x);
      filter.read_inputs(here);
      ahead.fetch_result(output, here);
      filter.convolve(here, y);
      filter.activate(y, y);
      if (PRE_GATE) ahead.fetch(filter.pre_gate);
      if (POST_GATE) here.multiply(filter.post_gate, filter.own, y);
      if (RESIDUAL) {
        here.read(residual, filter.own, terms);
        UNROLL for (int n = 0; n < Run::SIZE; n++) y[n] = plus_residual(y[n], terms[n]);
      }
      here.write(output, filter.own, y);
      if (RESIDUAL) ahead.fetch(residual);
      if (POST_GATE) ahead.fetch(filter.post_gate);
      ahead.advance(filter.blocks.channels.size());
      filter.inputs.advance();
    } while ((here.token += Run::TOKENS) < steps.end);
    filter.inputs.save(kept + block * KEPT);
  }
}

OUT_OF_LINE static void slide_along(const Forward& call, const Slice& slice, Floats* scratch) {
  const Range all = slice.tokens.within(slice.sequence.y);
  read_halo(call, slice, scratch, scratch + area_vectors(call.plan));
  each_chunk(call.plan, slice, all, all.begin, [&](auto run, Range steps, Range blocks) INLINE_LAMBDA {
    slide<decltype(run)>(call, slice, steps, blocks, scratch);
  });
}

static void forward_slice(const Forward& call, const Slice& slice, Floats* scratch, Prefetcher&) {
  aligned_to(call.output, 0, slice, [&](const Slice& part) { slide_along(call, part, scratch); });
}
