// Any decoding step, whatever its state, strides and types. Each stage goes over as many blocks as stay in
// the first-level cache. See update.h.
#include "update.h"

constexpr int PANELS = 3;  // the inputs, the results, and one to spare

static Int scratch_vectors(const Plan& plan, Int tokens) {
  return PANELS * max(CACHED_VECTORS, plan.columns + tokens);
}

INLINE void convolve(const Update& call, const Chunk& x, const Int* sources, const Chunk& y) {
  const Int taps = call.plan.taps, tokens = y.tokens.end;
  for (Int block = 0; block < x.panel.blocks.count(); block++) {
    const Floats *filter = x.panel.blocks.filter(call.filters, block),
                 *inputs = (Floats*)x.panel[block].at(0);
    Floats* results = y.vectors(block);
    for (Int t = 0; t < tokens; t++) {
      Floats sum = filter[taps];
      for (Int k = 0; k < taps; k++) sum = multiply_add(filter[k], inputs[sources[t * taps + k]], sum);
      results[t] = sum;
    }
  }
}

static void advance(const Update& call, const Sequence& sequence, Blocks all, const Int* sources,
                    Floats* scratch) {
  const Plan& plan = call.plan;
  const States& states = call.history.states;
  const Slot slot = states[sequence.number];
  const Int count = sequence.length(), size = scratch_vectors(plan, count) / PANELS;
  // A rolled state is read as a whole, which is what transposes well. Of a ring, only what is needed.
  const Range changed = states.changed(slot, count);
  const Range read{states.cache_seqlens ? min(-span_of(plan), changed.begin) : -plan.columns, count};
  Floats *const results = scratch + size, *const spare = results + size;
  for (Int first = 0, most = cached_blocks(read.size()); first < all.count(); first += most) {
    const Blocks blocks = all.some(first, most);
    const Chunk x{sequence, {blocks, scratch, read.begin, read.size()}, read, spare};
    const Chunk y{sequence, {blocks, results, 0, count}, sequence.y, spare};
    call.history.read(x);
    convolve(call, x, sources, y);
    activate(plan.activation, results, blocks.count() * count);
    if (call.post_gate) y.multiply(call.post_gate);
    if (call.residual) y.add(call.residual);
    y.write(call.output);
    if (changed.size()) states.write(slot, changed, x.panel);
  }
}
