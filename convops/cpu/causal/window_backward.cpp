// The backward of a short filter, in registers. See window.h.
//
// A second window holds the gradient of the pre-activation. That of the input comes LAG tokens later, once
// the window has all of its readers.
#include "backward.h"
#include "window.h"

// What a slice keeps in scratch, for each of its blocks.
struct Areas {
  static constexpr Int COUNT = 6;
  Floats *inputs, *grads;   // the two windows
  Floats *initial, *final;  // the gradients of the states
  Floats *totals, *spare;

  INLINE Areas(Floats* scratch, Int size)
      : inputs(scratch),
        grads(inputs + size),
        initial(grads + size),
        final(initial + size),
        totals(final + size),
        spare(totals + size) {}

  INLINE Panel initial_state(const Blocks& blocks) const { return {blocks, initial, -SPAN, KEPT}; }
  INLINE Panel final_state(const Blocks& blocks, Range newest) const {
    return {blocks, final, newest.begin, KEPT};
  }
};

static Int scratch_vectors(const Plan& plan) { return Areas::COUNT * area_vectors(plan); }

// The stages of a run that follow those of `Filtering`.
template <class Run>
struct Gradients {
  static constexpr int SIZE = Run::SIZE, BREADTH = Run::BREADTH;
  Filtering<Run> filter;
  const InPlace<Element> grad_output, grad_input, grad_pre_gate, grad_post_gate, grad_residual;
  const bool has_grad_input;
  Range own_x;  // the tokens of x whose gradients are this slice's
  Window<Run> grads;
  Floats sums[BREADTH][TAPS + 1];

  INLINE Gradients(const Backward& call, const Slice& slice)
      : filter(call, slice),
        grad_output(filter.in_place(call.grad_output)),
        grad_input(filter.in_place(call.grad_input, lead_of(call.plan))),
        grad_pre_gate(filter.in_place(call.grad_pre_gate)),
        grad_post_gate(filter.in_place(call.grad_post_gate)),
        grad_residual(filter.in_place(call.grad_residual)),
        has_grad_input(PRE_GATE || call.grad_input) {
    const Int first = slice.tokens.begin ? slice.tokens.begin : filter.x_tokens.begin;
    own_x = filter.x_tokens.within({first, slice.tokens.end});
  }

  // Puts the gradient of the pre-activation z in the window, with those of the epilogue on the way.
  INLINE void before_epilogue(const Cursor<Run>& here, const Ahead<Run>& ahead, const Floats* z) {
    const Sequence& sequence = filter.sequence;
    Floats *run = grads.run(), activated[SIZE];
    if (POST_GATE) filter.activate(z, activated);
    here.read(grad_output, sequence.y, run);
    if (RESIDUAL) here.write(grad_residual, filter.own, run);
    if (POST_GATE) {
      ahead.fetch_result(grad_post_gate, here);
      UNROLL for (int n = 0; n < SIZE; n++) activated[n] *= run[n];
      here.write(grad_post_gate, filter.own, activated);
      here.multiply(filter.post_gate, sequence.y, run);
    }
    here.each([&](int n, Int t) INLINE_LAMBDA {
      activate_backward_in_line(filter.activation, z + n, run + n, 1);
      run[n] = here.if_in(sequence.y, sequence.if_live(t, run[n]), Floats{});
    });
  }

  // Adds vector n of the run, at token t, to the gradients of the taps and the bias.
  INLINE void correlate(const Cursor<Run>& here, int n, Int t) {
    Floats *const totals = sums[n % BREADTH], grad = grads.run()[n];
    totals[TAPS] += here.if_in(filter.own, grad, Floats{});
    filter.inputs.each_tap(n, [&](int k, int earlier, Floats value) INLINE_LAMBDA {
      Floats total = totals[k];
      filter.sequence.add_product(t - earlier, t, grad, value, total);
      totals[k] = here.if_in(filter.own, total, totals[k]);
    });
  }

  // The gradient of the gated input, LAG tokens before vector n.
  INLINE Floats adjoint(int n, Int t) const {
    Floats sum{};
    each_constant<TAPS>([&](auto k) INLINE_LAMBDA {
      constexpr int EARLIER = LAG - k * DILATION;
      const Floats weight = filter.taps[n % BREADTH][TAPS - 1 - k];
      filter.sequence.add_product(t - LAG, t - EARLIER, weight, grads.template before<EARLIER>(n), sum);
    });
    return sum;
  }

  // From the gradient of the gated input, which is changed, to those of the input and its gate.
  INLINE void write_input_gradients(const Cursor<Run>& there, Floats* gated) const {
    if (PRE_GATE) {
      Floats of_gate[SIZE];
      UNROLL for (int n = 0; n < SIZE; n++) of_gate[n] = gated[n];
      there.multiply(filter.x, own_x, of_gate);
      there.write(grad_pre_gate, own_x, of_gate);
      there.multiply(filter.pre_gate, own_x, gated);
    }
    if (has_grad_input) there.write(grad_input, own_x, gated);
  }
};

// The gradient of the gated input takes that of the final state, and gives that of the initial one.
INLINE void meet_states(const Backward& call, const Areas& areas, const Slice& slice, Int block,
                        const Cursor<Edge>& there, Floats& gated) {
  if (const Range newest = call.newest(slice.sequence); call.grad_final_state) {
    gated +=
        load_lanes(areas.final_state(slice.blocks, newest)[block].at(there.token), there.lanes_in(newest));
  }
  if (call.grad_initial_state) {
    store_lanes(areas.initial_state(slice.blocks)[block].at(there.token), there.lanes_in({-SPAN, 0}), gated);
  }
}

// Takes some steps of a slice, for some of its blocks.
template <class Run>
OUT_OF_LINE void slide(const Backward& call, const Slice& slice, Range steps, Range blocks,
                       const Areas areas) {
  constexpr int TOTALS = Run::BREADTH * (TAPS + 1);
  Gradients<Run> pass(call, slice);
  Filtering<Run>& filter = pass.filter;
  const bool streams = filter.streams(call.plan, pass.grad_input, steps.begin);
  Ahead<Run> ahead{steps.begin + call.plan.ahead};
  for (Int block = blocks.begin; block < (PLANAR ? 1 : blocks.end); block += Run::BREADTH) {
    Cursor<Run> here = filter.start(call.filters, block, steps.begin, areas.inputs, streams);
    pass.grads.restore(areas.grads + block * KEPT);
    UNROLL for (int i = 0; i < TOTALS; i++) pass.sums[i / (TAPS + 1)][i % (TAPS + 1)] = Floats{};
    do {
      Floats z[Run::SIZE], gated[Run::SIZE];
      ahead.fetch(filter.x);
      filter.read_inputs(here);
      ahead.fetch_result(pass.grad_input, here, LAG);
      filter.convolve(here, z);
      if (PRE_GATE) ahead.fetch(filter.pre_gate);
      pass.before_epilogue(here, ahead, z);
      ahead.fetch(pass.grad_output);
      here.each([&](int n, Int t)
                    INLINE_LAMBDA { pass.correlate(here, n, t), gated[n] = pass.adjoint(n, t); });
      if constexpr (Run::CHECKED) meet_states(call, areas, slice, block, here.earlier(LAG), *gated);
      if (PRE_GATE) ahead.fetch_result(pass.grad_pre_gate, here, LAG);
      pass.write_input_gradients(here.earlier(LAG), gated);
      if (POST_GATE) ahead.fetch(filter.post_gate);
      ahead.advance(filter.blocks.channels.size());
      filter.inputs.advance(), pass.grads.advance();
    } while ((here.token += Run::TOKENS) < steps.end);
    filter.inputs.save(areas.inputs + block * KEPT), pass.grads.save(areas.grads + block * KEPT);
    Floats* totals = areas.totals + block * (TAPS + 1);
    UNROLL for (int i = 0; i < TOTALS; i++) totals[i] += pass.sums[i / (TAPS + 1)][i % (TAPS + 1)];
  }
}

OUT_OF_LINE static void slide_along(const Backward& call, const Slice& slice, const Areas& areas) {
  const auto& [sequence, blocks, tokens] = slice;
  read_halo(call, slice, areas.inputs, areas.spare);
  clear(areas.grads, blocks.count() * KEPT);
  if (const Range newest = call.newest(sequence); call.grad_final_state && newest.begin < tokens.end + LAG) {
    areas.final_state(blocks, newest)
        .copy<READ>(call.grad_final_state, sequence.number, -newest.begin, newest);
  }
  auto run = [&](auto shape, Range steps, Range some)
                 INLINE_LAMBDA { slide<decltype(shape)>(call, slice, steps, some, areas); };
  each_chunk(call.plan, slice, {tokens.begin, tokens.end + LAG}, tokens.begin + LAG, run);
  if (call.grad_initial_state && tokens.begin == 0) {
    areas.initial_state(blocks).copy<WRITE>(call.grad_initial_state, sequence.number, SPAN, {-SPAN, 0});
  }
}

// A chunk is summed in registers, and the few dozen chunks of a slice in floats.
static void backward_slice(const Backward& call, const Slice& slice, DoubleSum* sums, Floats* scratch,
                           Prefetcher&) {
  const Areas areas(scratch, area_vectors(call.plan));
  const Int totals = slice.blocks.count() * (TAPS + 1);
  clear(areas.totals, totals);
  aligned_to(call.grad_input, lead_of(call.plan), slice,
             [&](const Slice& part) { slide_along(call, part, areas); });
  for (Int i = 0; sums && i < totals; i++) sums[i].add(areas.totals[i]);
}
