// A part of lines.cpp in registers. The filter slides along a line a vector at a time, and keeps a window of
// the newest ones, so each tensor is read or written once, where it lies, with the gates on the way.
//
// A step at token t takes x up to the last token that y[t] reads, which is `lead` after t. Tokens of x count
// from there, which makes every filter a causal one. The backward gives the gradient of x a little later,
// once it has that of all its readers.
//
// Compiled with:
//   DILATION             of the filter
//   ELEMENT              the type of all tensors of the input's shape
//   ACTIVATION           an Activation::Kind
//   PRE_GATE, POST_GATE  0 or 1
//   RESIDUAL             1 with a residual or, in the backward, its gradient
#pragma once
#include "parts.h"

constexpr int SPAN = DILATION * (TAPS - 1);
constexpr int KEPT = ceil_div(SPAN, TOKENS_PER_VECTOR), LAG = KEPT * TOKENS_PER_VECTOR;

// What a line carries from piece to piece: the last LAG tokens of its gated input and, in the backward, of
// the gradient.
constexpr int WINDOWS = 1 + BACKWARD, CARRIED = WINDOWS * KEPT;

// The scratch of a part, with a few vectors for each line.
enum Area { CARRIED_AREA, SPARE_AREA, OPENING_AREA, CLOSING_AREA, AREAS };
INLINE Int room(const Plan& plan) { return AREAS * (plan.group * CARRIED + 3); }
INLINE Floats* area(const Plan& plan, Floats* memory, Area which) {
  return memory + room(plan) / AREAS * which;
}

// The vectors that go through the filter together: LENGTH after each other, of BREADTH neighbouring lines.
template <int LENGTH_, int BREADTH_, bool CHECKS_ = false>
struct Run {
  static constexpr int LENGTH = LENGTH_, BREADTH = BREADTH_, SIZE = LENGTH * BREADTH;
  static constexpr int TOKENS = LENGTH * TOKENS_PER_VECTOR;
  static constexpr bool CHECKS = CHECKS_;
};

// Across channels, the tokens of a tensor are often a multiple of 4 KiB apart, and then evict each other from
// the first-level cache. So a run is as broad as a cache line, and is done with it at once.
constexpr int LINES = ALONG_TIME ? 1 : min(CACHE_LINE / (LANES * sizeof(Element)), 4);
using Interior = Run<ALONG_TIME ? 8 : min(8 / LINES, 4), LINES>;
using Remainder = Run<1, LINES>;
// At the ends of a sequence and of the channels, each access checks what exists.
using Edge = Run<1, 1, true>;

// The vectors of a run, token by token, and the LAG tokens before it.
template <class Shape>
struct Window {
  static constexpr int BREADTH = Shape::BREADTH, BEFORE = KEPT * BREADTH;
  Floats vectors[BEFORE + Shape::SIZE];

  INLINE Floats* run() { return vectors + BEFORE; }

  INLINE void restore(const Floats* carried) {
    UNROLL for (int n = 0; n < BEFORE; n++) vectors[n] = carried[n % BREADTH * CARRIED + n / BREADTH];
  }
  INLINE void save(Floats* carried) const {
    UNROLL for (int n = 0; n < BEFORE; n++) carried[n % BREADTH * CARRIED + n / BREADTH] = vectors[n];
  }
  INLINE void advance() { UNROLL for (int n = 0; n < BEFORE; n++) vectors[n] = vectors[n + Shape::SIZE]; }

  // Vector n of the run, from `LAG − TOKENS` tokens earlier.
  template <int TOKENS>
  INLINE Floats from(int n) const {
    constexpr int FIRST = TOKENS / TOKENS_PER_VECTOR * BREADTH, SHIFT = TOKENS % TOKENS_PER_VECTOR;
    if constexpr (SHIFT == 0) return vectors[FIRST + n];
    else return straddling<SHIFT>(vectors[FIRST + n], vectors[FIRST + n + 1]);
  }
};

// Where a run lies, and its loads and stores.
template <class Shape>
struct Place {
  static constexpr bool CHECKS = Shape::CHECKS;
  Int token, column, lanes;  // the column counts channels from the part's first
  bool streams;

  // Calls `function(n, token)` for each vector.
  template <class Function>
  INLINE void each(Function function) const {
    UNROLL for (int n = 0; n < Shape::SIZE; n++) function(n, token + n / Shape::BREADTH * TOKENS_PER_VECTOR);
  }

  INLINE Range lanes_in(Range tokens) const {
    return ALONG_TIME ? (tokens - token).within({0, LANES}) : Range{0, tokens.holds(token) ? lanes : 0};
  }

  INLINE Floats if_in(Range tokens, Floats values, Floats otherwise) const {
    return !CHECKS ? values : is_within(token, tokens) ? values : otherwise;
  }

  INLINE void get(const TapeInPlace& tensor, Range existing, Floats* values) const {
    if (CHECKS) *values = load_lanes(tensor.at(token) + column, lanes_in(existing));
    else walk(tensor, [&](int n, Element* at) INLINE_LAMBDA { values[n] = load(at); });
  }

  INLINE void put(const TapeInPlace& tensor, Range wanted, const Floats* values) const {
    if (CHECKS && !(streams && lanes_in(wanted).size() == LANES))
      store_lanes(tensor.at(token) + column, lanes_in(wanted), *values);
    else if (streams) walk(tensor, [&](int n, Element* at) INLINE_LAMBDA { stream(at, values[n]); });
    else walk(tensor, [&](int n, Element* at) INLINE_LAMBDA { store(at, values[n]); });
  }

  // Prefetches as much as a run has, from here on in the order of memory.
  INLINE void ask(const TapeInPlace& tensor, int lag = 0) const {
    const char* first = (char*)(tensor.at(token - lag) + column);
    UNROLL for (unsigned i = 0; i < Shape::SIZE * LANES * sizeof(Element); i += CACHE_LINE)
        prefetch(first + i);
  }

 private:
  template <class Function>
  INLINE void walk(const TapeInPlace& tensor, Function function) const {
    Element* row = tensor.at(token) + column;
    UNROLL for (int r = 0; r < Shape::LENGTH; r++, row += ALONG_TIME ? LANES : tensor.step) {
      if (!ALONG_TIME) asm("" : "+r"(row));  // or the compiler keeps every multiple of the step, on the stack
      UNROLL for (int i = 0; i < Shape::BREADTH; i++) function(r * Shape::BREADTH + i, row + i * LANES);
    }
  }
};

// Takes some steps of a part, for some of its lines. Each stage goes through a whole run: the stages of one
// vector in a row are a longer chain than the processor can overlap with the next.
template <class Shape>
OUT_OF_LINE void slide(const Lines& lines, const Part& part, const Range steps, const Range some,
                       Floats* memory, Floats* totals) {
  constexpr int SIZE = Shape::SIZE, BREADTH = Shape::BREADTH;
  constexpr bool CHECKS = Shape::CHECKS;
  const Plan& plan = lines.plan;
  const Sequence sequence = part.sequence;
  const Line line = part.line;
  const Int lead = SPAN - plan.taps.offset;
  const Range x_tokens = sequence.x - lead, own = part.tokens.within(sequence.y);
  const Activation activation{Activation::Kind(ACTIVATION), plan.activation.slope};
  auto in_place = [&](const Tensor& tensor, Int shift = 0)
                      INLINE_LAMBDA { return line.in_place(tensor, sequence.row, sequence.start + shift); };
  const TapeInPlace x = in_place(lines.history.input, lead), pre = in_place(lines.history.pre_gate),
                    post = in_place(lines.post_gate);
#if BACKWARD
  const TapeInPlace grad_y = in_place(lines.grad_output), result = in_place(lines.grad_input, lead),
                    grad_pre = in_place(lines.grad_pre_gate), grad_post = in_place(lines.grad_post_gate),
                    grad_residual = in_place(lines.grad_residual);
  const bool has_result = PRE_GATE || lines.grad_input;
  const Range given = Range{part.tokens.begin ? part.tokens.begin : -lead, part.tokens.end}.within(x_tokens);
#else
  const TapeInPlace residual = in_place(lines.residual), result = in_place(lines.output);
#endif
  // All results lie alike. They go round the caches only in whole cache lines.
  const auto misplaced =
      (__UINTPTR_TYPE__)result.at(steps.begin) | (ALONG_TIME ? 0 : result.step * sizeof(Element));
  const bool streams = plan.streams && (ALONG_TIME || !CHECKS) &&
                       misplaced % ((ALONG_TIME ? 1 : BREADTH) * LANES * sizeof(Element)) == 0;
  Place<Shape> next{steps.begin + plan.ahead, 0};

  for (Int i = some.begin; i < (ALONG_TIME ? 1 : some.end); i += BREADTH) {
    Floats* const carried = memory + i * CARRIED;
    Floats filters[BREADTH][TAPS + 1], sums[BREADTH][TAPS + 1] = {};
    Window<Shape> windows[WINDOWS], &inputs = windows[0];
    auto each_factor = [&](auto function) INLINE_LAMBDA {
      UNROLL for (int n = 0; n < BREADTH * (TAPS + 1); n++) function(n, n / (TAPS + 1), n % (TAPS + 1));
    };
    const Floats* const factors = lines.filters.of(line.block + i);
    each_factor([&](int n, int b, int k) INLINE_LAMBDA { filters[b][k] = line.spread(factors[n]); });
    UNROLL for (int w = 0; w < WINDOWS; w++) windows[w].restore(carried + w * KEPT);
    auto each_tap = [&](int n, Int t, auto function) INLINE_LAMBDA {
      each_constant<TAPS>([&](auto k) INLINE_LAMBDA {
        constexpr int EARLIER = SPAN - k * DILATION;
        function(k, t - EARLIER, inputs.template from<LAG - EARLIER>(n));
      });
    };

    Place<Shape> here{steps.begin, i * LANES, min(plan.channels - line[i].channel(), LANES), streams};
    do {
      // The prefetches are spread over the run, as the processor drops those that come too fast.
      auto ask_result = [&](const TapeInPlace& tensor, int lag) INLINE_LAMBDA {
        if (CHECKS && !ALONG_TIME) prefetch(tensor.at(here.token - lag) + here.column + 16 * LANES);
        else if (!streams) next.ask(tensor, lag);
      };
      Floats z[SIZE], values[SIZE], operands[SIZE];
      next.ask(x);
      here.get(x, x_tokens, inputs.run());
      if (PRE_GATE) here.get(pre, x_tokens, operands);
      ask_result(result, BACKWARD * LAG);
      here.each([&](int n, Int t) INLINE_LAMBDA {
        Floats& input = inputs.run()[n];
        if (PRE_GATE) input = rounded_to<Element>(input * operands[n]);
        z[n] = filters[n % BREADTH][TAPS];
        each_tap(n, t, [&](int k, Int source, Floats value) INLINE_LAMBDA {
          z[n] = sequence.if_linked(source, t, multiply_add(filters[n % BREADTH][k], value, z[n]), z[n]);
        });
      });
      here.each([&](int n, Int)
                    INLINE_LAMBDA { values[n] = z[n], activate_in_line(activation, values + n, 1); });
      if (PRE_GATE) next.ask(pre);
      auto multiply = [&](Floats* products, const Floats* factors)
                          INLINE_LAMBDA { UNROLL for (int n = 0; n < SIZE; n++) products[n] *= factors[n]; };
      auto give = [&](const Place<Shape>& place, const TapeInPlace& tensor, Range wanted,
                      Floats* results) INLINE_LAMBDA {
        place.each([&](int n, Int t) INLINE_LAMBDA { results[n] = sequence.if_live(t, results[n]); });
        place.put(tensor, wanted, results);
      };
#if !BACKWARD
      if (POST_GATE) here.get(post, own, operands), multiply(values, operands);
      if (RESIDUAL) {
        here.get(residual, own, operands);
        UNROLL for (int n = 0; n < SIZE; n++) values[n] = plus_residual(values[n], operands[n]);
      }
      give(here, result, own, values);
      if (RESIDUAL) next.ask(residual);
#else
      Floats* const grads = windows[1].run();
      here.get(grad_y, sequence.y, grads);
      if (RESIDUAL) give(here, grad_residual, own, grads);
      if (POST_GATE) {
        ask_result(grad_post, 0);
        multiply(values, grads), give(here, grad_post, own, values);
        here.get(post, sequence.y, operands), multiply(grads, operands);
      }
      here.each([&](int n, Int t) INLINE_LAMBDA {
        activate_backward_in_line(activation, z + n, grads + n, 1);
        grads[n] = here.if_in(sequence.y, sequence.if_live(t, grads[n]), Floats{});
      });
      next.ask(grad_y);
      here.each([&](int n, Int t) INLINE_LAMBDA {
        Floats* const sum = sums[n % BREADTH];
        sum[TAPS] += here.if_in(own, grads[n], Floats{});
        each_tap(n, t, [&](int k, Int source, Floats value) INLINE_LAMBDA {
          sum[k] = here.if_in(
              own, sequence.if_linked(source, t, multiply_add(grads[n], value, sum[k]), sum[k]), sum[k]);
        });
        values[n] = Floats{};
        each_constant<TAPS>([&](auto k) INLINE_LAMBDA {
          constexpr int LATER = k * DILATION;
          Floats more =
              multiply_add(filters[n % BREADTH][TAPS - 1 - k], windows[1].template from<LATER>(n), values[n]);
          values[n] = sequence.if_linked(t - LAG, t - LAG + LATER, more, values[n]);
        });
      });

      Place<Shape> earlier = here;
      earlier.token -= LAG;
      if (CHECKS && lines.grad_final_state) {
        const Range newest = lines.newest(sequence);
        const Tape closing(area(plan, memory, CLOSING_AREA), newest.begin, CARRIED);
        *values += load_lanes(closing[i].at(earlier.token), earlier.lanes_in(newest));
      }
      if (CHECKS && lines.grad_initial_state) {
        const Tape opening(area(plan, memory, OPENING_AREA), -SPAN, CARRIED);
        store_lanes(opening[i].at(earlier.token), earlier.lanes_in({-SPAN, 0}), *values);
      }
      if (PRE_GATE) {
        ask_result(grad_pre, LAG);
        earlier.get(x, given, operands), multiply(operands, values), give(earlier, grad_pre, given, operands);
        earlier.get(pre, given, operands), multiply(values, operands);
      }
      if (has_result) give(earlier, result, given, values);
#endif
      if (POST_GATE) next.ask(post);
      if (ALONG_TIME) next.token += Shape::TOKENS;
      else if ((next.column += SIZE * LANES) >= line.count * LANES) next.column = 0, next.token++;
      UNROLL for (int w = 0; w < WINDOWS; w++) windows[w].advance();
    } while ((here.token += Shape::TOKENS) < steps.end);

    UNROLL for (int w = 0; w < WINDOWS; w++) windows[w].save(carried + w * KEPT);
    if (BACKWARD && totals)
      each_factor([&](int n, int b, int k) INLINE_LAMBDA { totals[i * (TAPS + 1) + n] += sums[b][k]; });
  }
}

OUT_OF_LINE static void slide_along(const Lines& lines, const Part& part, Floats* memory, Floats* totals) {
  const auto& [sequence, line, tokens] = part;
  const Plan& plan = lines.plan;
  const Int lead = SPAN - plan.taps.offset, first = tokens.begin + lead;
  if (ALONG_TIME && first == 0 && !lines.history.states.source) {
    clear(memory, KEPT);
  } else {
    lines.history.read(sequence, line, {first - SPAN, first}, Tape(memory, first - LAG, CARRIED),
                       area(plan, memory, SPARE_AREA));
  }
  for (Int i = 0; BACKWARD && i < line.size(); i++) clear(memory + i * CARRIED + KEPT, CARRIED - KEPT);
#if BACKWARD
  if (const Range newest = lines.newest(sequence);
      lines.grad_final_state && newest.begin < tokens.end + LAG) {
    line.move<READ>(lines.grad_final_state, sequence.number, -newest.begin, newest,
                    Tape(area(plan, memory, CLOSING_AREA), newest.begin, CARRIED));
  }
#endif

  const Range steps = BACKWARD ? Range{tokens.begin, tokens.end + LAG} : tokens.within(sequence.y);
  const Int begin = tokens.begin + BACKWARD * LAG,
            last = min(min(tokens.end, sequence.y.end), sequence.x.end - lead);
  const Int inner = Range{begin, last}.size(), whole = line.whole() / LINES * LINES;
  const Range runs{begin, begin + inner - inner % Interior::TOKENS},
      rest{runs.end, begin + inner - inner % TOKENS_PER_VECTOR};
  for (Int t = steps.begin, end; t < steps.end; t = end) {
    Int done = whole;
    if (runs.holds(t)) {
      // Along time a piece only keeps the sums in the registers short.
      end = min(t + (ALONG_TIME ? 64 * Interior::TOKENS : plan.piece), runs.end);
      slide<Interior>(lines, part, {t, end}, {0, whole}, memory, totals);
    } else if (rest.holds(t)) {
      slide<Remainder>(lines, part, {t, end = rest.end}, {0, whole}, memory, totals);
    } else {
      end = t < begin && inner ? begin : steps.end, done = 0;
    }
    if (done < line.size()) slide<Edge>(lines, part, {t, end}, {done, line.size()}, memory, totals);
  }

#if BACKWARD
  if (lines.grad_initial_state && tokens.begin == 0) {
    line.move<WRITE>(lines.grad_initial_state, sequence.number, SPAN, {-SPAN, 0},
                     Tape(area(plan, memory, OPENING_AREA), -SPAN, CARRIED));
  }
#endif
}

// Along time, the few tokens before the first whole cache line of a long result go by themselves.
INLINE void slide_aligned(const Lines& lines, const Part& part, const Tensor& result, Int shift,
                          Floats* memory, Floats* totals) {
  const auto& [sequence, line, tokens] = part;
  const Int offset = line.offset(result, sequence.row, sequence.start + tokens.begin + shift);
  const Int head = -(offset + line.channel() * result.channel_stride) & (CACHE_LINE / sizeof(Element) - 1);
  const Int cut = tokens.begin + (ALONG_TIME && tokens.size() >= lines.plan.piece ? head : 0);
  if (cut > tokens.begin) slide_along(lines, {sequence, line, {tokens.begin, cut}}, memory, totals);
  slide_along(lines, {sequence, line, {cut, tokens.end}}, memory, totals);
}

#if BACKWARD
INLINE void backward(const Lines& lines, const Part& part, Floats* memory, Floats* totals) {
  slide_aligned(lines, part, lines.grad_input, SPAN - lines.plan.taps.offset, memory, totals);
}
#else
INLINE void forward(const Lines& lines, const Part& part, Floats* memory) {
  slide_aligned(lines, part, lines.output, 0, memory, nullptr);
}
#endif
