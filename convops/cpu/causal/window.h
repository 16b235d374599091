// A slice in registers. A short filter slides along a block, and keeps a window of the newest vectors, so
// each tensor is read or written once, where it lies, with the gates on the way.
//
// A step at token t takes x up to the last token that y[t] reads, which is `lead` after t. Tokens of x count
// from there, which makes every filter a causal one.
//
// Compiled with:
//   TAPS, DILATION       of the filter
//   ELEMENT              the type of all tensors of the input's shape
//   ACTIVATION           an Activation::Kind
//   PRE_GATE, POST_GATE  0 or 1
//   RESIDUAL             1 with a residual or, in the backward, its gradient
#pragma once
#include "tiles.h"

using Element = ELEMENT;

// A window keeps KEPT vectors, of LAG tokens, from one run to the next.
constexpr int SPAN = DILATION * (TAPS - 1);
constexpr int KEPT = ceil_div(SPAN, TOKENS_PER_VECTOR), LAG = KEPT * TOKENS_PER_VECTOR;

INLINE Int lead_of(const Plan& plan) { return SPAN - plan.offset; }

// A run is the vectors that go through the filter together: LENGTH after each other, of BREADTH neighbouring
// blocks. Each stage takes a whole run, as the stages of one vector are a longer chain than the processor can
// overlap with the next.
template <int LENGTH_, int BREADTH_, bool CHECKED_ = false>
struct Shape {
  static constexpr int LENGTH = LENGTH_, BREADTH = BREADTH_, SIZE = LENGTH * BREADTH;
  static constexpr int TOKENS = LENGTH * TOKENS_PER_VECTOR;
  static constexpr bool CHECKED = CHECKED_;
};

// Channels-last tokens are often a multiple of 4 KiB apart, and then evict each other from the first-level
// cache. So a run is as broad as a cache line, and is done with it at once.
constexpr int BROADEST = PLANAR ? 1 : min(CACHE_LINE / (LANES * sizeof(Element)), 4);
using Interior = Shape<PLANAR ? 8 : min(8 / BROADEST, 4), BROADEST>;
using Remainder = Shape<1, BROADEST>;
// At the ends of a sequence and of the channels, each access checks what exists.
using Edge = Shape<1, 1, true>;

// The vectors of a run, token by token, and the LAG tokens before it.
template <class Run>
struct Window {
  static constexpr int BREADTH = Run::BREADTH, BEFORE = KEPT * BREADTH;
  Floats vectors[BEFORE + Run::SIZE];

  INLINE Floats* run() { return vectors + BEFORE; }
  INLINE void advance() {
    UNROLL for (int n = 0; n < BEFORE; n++) vectors[n] = vectors[n + Run::SIZE];
  }

  // Between chunks, each block leaves its KEPT vectors in scratch.
  INLINE void restore(const Floats* kept) {
    UNROLL for (int n = 0; n < BEFORE; n++) vectors[n] = kept[n % BREADTH * KEPT + n / BREADTH];
  }
  INLINE void save(Floats* kept) const {
    UNROLL for (int n = 0; n < BEFORE; n++) kept[n % BREADTH * KEPT + n / BREADTH] = vectors[n];
  }

  // Vector n of the run, from so many tokens earlier.
  template <int EARLIER>
  INLINE Floats before(int n) const {
    constexpr int FIRST = (LAG - EARLIER) / TOKENS_PER_VECTOR * BREADTH;
    constexpr int SHIFT = (LAG - EARLIER) % TOKENS_PER_VECTOR;
    if constexpr (SHIFT == 0) return vectors[FIRST + n];
    else return straddling<SHIFT>(vectors[FIRST + n], vectors[FIRST + n + 1]);
  }

  // Calls `function(k, tokens earlier, value)` with what each tap reads for vector n of the run.
  template <class Function>
  INLINE void each_tap(int n, Function function) const {
    each_constant<TAPS>([&](auto k) INLINE_LAMBDA {
      constexpr int EARLIER = SPAN - k * DILATION;
      function(k, EARLIER, before<EARLIER>(n));
    });
  }
};

// Where a run lies, and its loads and stores. Those of an edge touch only the tokens that they are given.
template <class Run>
struct Cursor {
  const Sequence& sequence;
  Int token, column, lanes;  // the column counts channels from the slice's first
  bool streams;

  INLINE Cursor earlier(int tokens) const { return {sequence, token - tokens, column, lanes, streams}; }

  // Calls `function(n, token)` for each vector.
  template <class Function>
  INLINE void each(Function function) const {
    UNROLL for (int n = 0; n < Run::SIZE; n++) function(n, token + n / Run::BREADTH * TOKENS_PER_VECTOR);
  }

  INLINE Range lanes_in(Range tokens) const {
    return PLANAR ? (tokens - token).within({0, LANES}) : Range{0, tokens.holds(token) ? lanes : 0};
  }

  INLINE Floats if_in(Range tokens, Floats values, Floats otherwise) const {
    return !Run::CHECKED ? values : is_within(token, tokens) ? values : otherwise;
  }

  INLINE void read(const InPlace<Element>& tensor, Range tokens, Floats* values) const {
    if (Run::CHECKED) *values = load_lanes(tensor.at(token) + column, lanes_in(tokens));
    else walk(tensor, [&](int n, Element* at) INLINE_LAMBDA { values[n] = load(at); });
  }

  INLINE void multiply(const InPlace<Element>& gate, Range tokens, Floats* values) const {
    Floats factors[Run::SIZE];
    read(gate, tokens, factors);
    UNROLL for (int n = 0; n < Run::SIZE; n++) values[n] *= factors[n];
  }

  // The values of dead tokens become 0.
  INLINE void write(const InPlace<Element>& tensor, Range tokens, Floats* values) const {
    each([&](int n, Int t) INLINE_LAMBDA { values[n] = sequence.if_live(t, values[n]); });
    if (Run::CHECKED && !(streams && lanes_in(tokens).size() == LANES)) {
      store_lanes(tensor.at(token) + column, lanes_in(tokens), *values);
    } else if (streams) {
      walk(tensor, [&](int n, Element* at) INLINE_LAMBDA { stream(at, values[n]); });
    } else {
      walk(tensor, [&](int n, Element* at) INLINE_LAMBDA { store(at, values[n]); });
    }
  }

 private:
  template <class Function>
  INLINE void walk(const InPlace<Element>& tensor, Function function) const {
    Element* row = tensor.at(token) + column;
    UNROLL for (int r = 0; r < Run::LENGTH; r++, row += PLANAR ? LANES : tensor.step) {
      if (!PLANAR) asm("" : "+r"(row));  // or the compiler keeps every multiple of the step, on the stack
      UNROLL for (int i = 0; i < Run::BREADTH; i++) function(r * Run::BREADTH + i, row + i * LANES);
    }
  }
};

// Goes through the next chunk in the order of memory, a run's worth for each run. The tensors are asked for
// at different stages of a run, as the processor drops the prefetches that come too fast.
template <class Run>
struct Ahead {
  Int token, column = 0;

  INLINE void fetch(const InPlace<Element>& tensor, int lag = 0) const {
    const char* first = (char*)(tensor.at(token - lag) + column);
    UNROLL for (unsigned i = 0; i < Run::SIZE * LANES * sizeof(Element); i += CACHE_LINE) prefetch(first + i);
  }

  // A result is fetched unless it streams. A blocked edge never does, so it asks for its own token.
  INLINE void fetch_result(const InPlace<Element>& tensor, const Cursor<Run>& here, int lag = 0) const {
    if (Run::CHECKED && !PLANAR) prefetch(tensor.at(here.token - lag) + here.column + 16 * LANES);
    else if (!here.streams) fetch(tensor, lag);
  }

  INLINE void advance(Int channels) {
    if (PLANAR) token += Run::TOKENS;
    else if ((column += Run::SIZE * LANES) >= channels) column = 0, token++;
  }
};

// The part of a run that both passes have: from the input to the pre-activation.
template <class Run>
struct Filtering {
  const Sequence sequence;
  const Blocks blocks;
  const Range x_tokens, own;  // those that exist, and the slice's outputs
  const InPlace<Element> x, pre_gate, post_gate;
  const Activation activation;
  Floats taps[Run::BREADTH][TAPS + 1];  // and the bias
  Window<Run> inputs;

  INLINE Filtering(const Call& call, const Slice& slice)
      : sequence(slice.sequence),
        blocks(slice.blocks),
        x_tokens(sequence.x - lead_of(call.plan)),
        own(slice.tokens.within(sequence.y)),
        x(in_place(call.history.input, lead_of(call.plan))),
        pre_gate(in_place(call.history.pre_gate)),
        post_gate(in_place(call.post_gate)),
        activation{Activation::Kind(ACTIVATION), call.plan.activation.slope} {}

  INLINE InPlace<Element> in_place(const Tensor& tensor, Int shift = 0) const {
    return sequence.in_place<Element>(tensor, blocks, shift);
  }

  // Results go round the caches only in whole cache lines. All of them lie alike.
  INLINE static bool streams(const Plan& plan, const InPlace<Element>& result, Int token) {
    const auto address = (__UINTPTR_TYPE__)result.at(token) | (PLANAR ? 0 : result.step * sizeof(Element));
    return plan.streams && (PLANAR || !Run::CHECKED) &&
           address % (Run::BREADTH * LANES * sizeof(Element)) == 0;
  }

  // Takes up the blocks from this one on, at a token.
  INLINE Cursor<Run> start(const Filters& filters, Int block, Int token, const Floats* kept, bool streams) {
    const Floats* filter = blocks.filter(filters, block);
    UNROLL for (int n = 0; n < Run::BREADTH * (TAPS + 1); n++) {
      taps[n / (TAPS + 1)][n % (TAPS + 1)] = blocks.factor(filter[n]);
    }
    inputs.restore(kept + block * KEPT);
    const Int lanes = min(blocks.channels.end - blocks.first_channel(block), LANES);
    return {sequence, token, block * LANES, lanes, streams};
  }

  INLINE void read_inputs(const Cursor<Run>& here) {
    Floats* run = inputs.run();
    here.read(x, x_tokens, run);
    if (!PRE_GATE) return;
    here.multiply(pre_gate, x_tokens, run);
    UNROLL for (int n = 0; n < Run::SIZE; n++) run[n] = rounded_to<Element>(run[n]);
  }

  INLINE void convolve(const Cursor<Run>& here, Floats* z) const {
    here.each([&](int n, Int t) INLINE_LAMBDA {
      const Floats* weights = taps[n % Run::BREADTH];
      z[n] = weights[TAPS];
      inputs.each_tap(n, [&](int k, int earlier, Floats value) INLINE_LAMBDA {
        sequence.add_product(t - earlier, t, weights[k], value, z[n]);
      });
    });
  }

  INLINE void activate(const Floats* z, Floats* results) const {
    UNROLL for (int n = 0; n < Run::SIZE; n++) {
      results[n] = z[n], activate_in_line(activation, results + n, 1);
    }
  }
};

// The scratch is a few areas, each with room for the windows or the taps of a tile.
INLINE Int area_vectors(const Plan& plan) { return plan.tile_channels / LANES * max(KEPT, TAPS + 1) + 3; }

// Fills `kept` with the halo of a slice.
INLINE void read_halo(const Call& call, const Slice& slice, Floats* kept, Floats* spare) {
  const Int first = slice.tokens.begin + lead_of(call.plan);
  if (PLANAR && first == 0 && !call.history.states.source) return clear(kept, KEPT);
  call.history.read({slice.sequence, {slice.blocks, kept, first - LAG, KEPT}, {first - SPAN, first}, spare});
}

// Calls `slide(shape, steps, blocks)` until all steps are taken. From `unchecked` on, and while the slice has
// both x and y, the whole blocks need no checks.
template <class Function>
INLINE void each_chunk(const Plan& plan, const Slice& slice, Range steps, Int unchecked, Function slide) {
  const auto& [sequence, blocks, tokens] = slice;
  const Int last = min(min(tokens.end, sequence.y.end), sequence.x.end - lead_of(plan));
  const Int inner = Range{unchecked, last}.size(), whole = blocks.whole() / BROADEST * BROADEST;
  const Range runs = Range{0, inner - inner % Interior::TOKENS} + unchecked;
  const Range rest{runs.end, unchecked + inner - inner % TOKENS_PER_VECTOR};
  for (Int t = steps.begin, end; t < steps.end; t = end) {
    Int done = whole;
    if (runs.holds(t)) slide(Interior(), Range{t, end = min(t + plan.chunk, runs.end)}, Range{0, whole});
    else if (rest.holds(t)) slide(Remainder(), Range{t, end = rest.end}, Range{0, whole});
    else end = t < unchecked && inner ? unchecked : steps.end, done = 0;
    if (done < blocks.count()) slide(Edge(), Range{t, end}, Range{done, blocks.count()});
  }
}

// Calls `function(slice)`. The few tokens before the first whole cache line of a long planar result go by
// themselves, so that the others can stream.
template <class Function>
INLINE void aligned_to(const Tensor& result, Int shift, const Slice& slice, Function function) {
  constexpr Int SHORTEST_ALIGNED = 128 * TOKENS_PER_VECTOR;
  const auto& [sequence, blocks, tokens] = slice;
  const Element* first = sequence.in_place<Element>(result, blocks, shift).at(tokens.begin);
  const Int head = ((Element*)result.data - first) & (CACHE_LINE / sizeof(Element) - 1);
  const Int cut = tokens.begin + (PLANAR && tokens.size() >= SHORTEST_ALIGNED ? head : 0);
  if (cut > tokens.begin) function(Slice{sequence, blocks, {tokens.begin, cut}});
  function(Slice{sequence, blocks, {cut, tokens.end}});
}
