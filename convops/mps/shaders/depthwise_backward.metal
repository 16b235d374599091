// conv_backward for a depthwise filter of up to ROWS x TAPS, in one pass over the input and grad_output.
//
// A thread keeps one channel's filter and its gradient in registers, and goes over strips of the input, TILE
// columns wide. Down a strip it takes a row of outputs at a time: it recomputes the pre-activation of those
// that reach the strip, and adds what they give to the filter and to ROWS unfinished rows of grad_input.
// The threads of a channel then add up. In 1d a strip has one row. See `Cells` in backward.py.

#include "indexing.metal"
#include "activations.metal"
#include "reduction.metal"

// How many outputs before a strip's own reach into it.
constant constexpr int ROW_HALO = (ROWS - 1) / ROW_STRIDE;
constant constexpr int HALO = (TAPS - 1) / STRIDE;
// A row of outputs, the inputs under their windows, and where the strip starts among those.
constant constexpr int OUTPUTS = HALO + TILE / STRIDE;
constant constexpr int WINDOW = (OUTPUTS - 1) * STRIDE + TAPS;
constant constexpr int MARGIN = HALO * STRIDE;

// One channel's taps, then its bias; or their gradients.
constant constexpr int BIAS = ROWS * TAPS;
typedef Floats<BIAS + 1> Parameters;

struct Strip {
  Tile rows;
  Tile columns;
  Index left_output;
  Index left_input;
  Floats<ROWS * WINDOW> inputs;
  Floats<ROWS * TILE> grad_inputs;
};

inline bool within(Index position, Index size) { return position >= 0 && position < size; }

inline bool in_strip(int column) { return column >= MARGIN && column < MARGIN + TILE; }

// Whether row r of the window at this step is the strip's own, and not its neighbour's above or below.
inline bool owns_row(thread const Strip& strip, Index step, int r) {
  return within(step * ROW_STRIDE + r, strip.rows.count * ROW_STRIDE);
}

inline long plane_offset(constant Planes& planes, Index sample, Index channel) {
  return sample * planes.sample + channel * planes.channel;
}

// Moves the window down, so that it starts at row `top` of the input.
inline void advance(thread Strip& strip, Index step, Index top, device const Input* plane,
                    constant DepthwiseArguments& args) {
  const bool recomputes = args.activation != IDENTITY;
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const bool kept = r + ROW_STRIDE < ROWS && step > -ROW_HALO;
    const int below = (r + ROW_STRIDE) % ROWS;
    const Index row = top + r * strip.rows.step;
    const bool needed = within(row, args.rows.input_size) &&
                        (recomputes || (args.parts.weights > 0 && owns_row(strip, step, r)));
#pragma unroll
    for (int i = 0; i < WINDOW; ++i) {
      const Index column = strip.left_input + i * strip.columns.step;
      float x = kept ? strip.inputs.at[below * WINDOW + i] : 0.0f;
      if (!kept && needed && (recomputes || in_strip(i)) && within(column, args.columns.input_size)) {
        x = float(plane[row * args.input.row + column * args.input.column]);
      }
      strip.inputs.at[r * WINDOW + i] = x;
    }
#pragma unroll
    for (int i = 0; i < TILE; ++i) {
      strip.grad_inputs.at[r * TILE + i] = kept ? strip.grad_inputs.at[below * TILE + i] : 0.0f;
    }
  }
}

// Adds what one row of outputs gives to the strip's grad_input, and to `sums`.
inline void add_outputs(thread Strip& strip, thread Parameters& sums, Index step,
                        device const GradOutput* line, thread const Parameters& parameters,
                        constant DepthwiseArguments& args) {
  Floats<OUTPUTS> z = {};
#pragma unroll
  for (int tap = 0; tap < BIAS; ++tap) {
    const int r = tap / TAPS, k = tap % TAPS;
    if (args.activation == IDENTITY || r >= args.rows.taps || k >= args.columns.taps) continue;
#pragma unroll
    for (int j = 0; j < OUTPUTS; ++j) {
      z.at[j] = metal::fma(parameters.at[tap], strip.inputs.at[r * WINDOW + j * STRIDE + k], z.at[j]);
    }
  }

  // An output in the halo counts towards the bias in the strip before, if there is one.
  const bool counts_row = step >= 0 || strip.rows.first < strip.rows.step;
  Floats<OUTPUTS> grads = {};
#pragma unroll
  for (int j = 0; j < OUTPUTS; ++j) {
    const Index column = strip.left_output + j * strip.columns.step;
    if (!within(column, args.columns.output_size)) continue;  // a zero gradient would not cancel a NaN
    grads.at[j] = activation_gradient(float(line[column * args.grad_output.column]),
                                      z.at[j] + parameters.at[BIAS], int(args.activation), args.slope);
    if (counts_row && (j >= HALO || strip.columns.first < strip.columns.step)) sums.at[BIAS] += grads.at[j];
#pragma unroll
    for (int tap = 0; tap < BIAS; ++tap) {
      const int r = tap / TAPS, i = j * STRIDE + tap % TAPS;
      if (in_strip(i) && owns_row(strip, step, r)) {
        sums.at[tap] = metal::fma(grads.at[j], strip.inputs.at[r * WINDOW + i], sums.at[tap]);
      }
    }
  }

#pragma unroll
  for (int tap = 0; tap < BIAS; ++tap) {
    const int r = tap / TAPS, k = tap % TAPS;
    if (r >= args.rows.taps || k >= args.columns.taps) continue;
#pragma unroll
    for (int j = 0; j < OUTPUTS; ++j) {
      if (!in_strip(j * STRIDE + k)) continue;
      const int i = r * TILE + j * STRIDE + k - MARGIN;
      strip.grad_inputs.at[i] = metal::fma(parameters.at[tap], grads.at[j], strip.grad_inputs.at[i]);
    }
  }
}

// Stores the rows of grad_input that no later output reaches.
inline void store_finished(thread const Strip& strip, Index top, device GradInput* plane,
                           constant DepthwiseArguments& args) {
#pragma unroll
  for (int r = 0; r < ROW_STRIDE; ++r) {
#pragma unroll
    for (int i = 0; i < TILE; ++i) {
      const Index row = top + r;
      const Index column = strip.left_input + (MARGIN + i) * strip.columns.step;
      if (within(row, args.rows.input_size) && within(column, args.columns.input_size)) {
        plane[row * args.grad_input.row + column * args.grad_input.column] =
            GradInput(strip.grad_inputs.at[r * TILE + i]);
      }
    }
  }
}

kernel void depthwise_backward(device const GradOutput* grad_output [[buffer(0)]],
                               device const Input* input [[buffer(1)]],
                               device const Weight* weight [[buffer(2)]],
                               device const Bias* bias [[buffer(3)]],
                               device GradInput* grad_input [[buffer(4)]],
                               device float* partials [[buffer(5)]],
                               constant DepthwiseArguments& args [[buffer(6)]],
                               uint2 place [[thread_position_in_grid]]) {
  threadgroup float room[(BIAS + 1) * THREADS];
  const Share share = share_of(thread_number(place), args.reduction);
  const Index channel = metal::min(share.result, args.reduction.results - 1);

  Parameters parameters = {};
  device const Weight* taps = weight + plane_offset(args.weight, channel, 0);
#pragma unroll
  for (int tap = 0; tap < BIAS; ++tap) {
    const int r = tap / TAPS, k = tap % TAPS;
    if (r < args.rows.taps && k < args.columns.taps) {
      parameters.at[tap] = float(taps[r * args.weight.row + k * args.weight.column]);
    }
  }
  if (args.reads_bias) parameters.at[BIAS] = float(bias[channel * args.bias_stride]);

  Parameters totals = {};
  for (Index item = share.first_item; item < args.reduction.items; item += args.reduction.item_step) {
    Strip strip = {};
    strip.rows = tile_of(item, args.rows.tiles);
    strip.columns = tile_of(item, args.columns.tiles);
    if (strip.rows.count == 0 || strip.columns.count == 0) continue;
    strip.left_output = args.columns.start + position_in(strip.columns, -HALO);
    strip.left_input = strip.left_output * STRIDE - args.columns.offset;
    const Index sample = digit(item, args.sample);
    device const Input* inputs = input + plane_offset(args.input, sample, channel);
    device const GradOutput* grad_outputs = grad_output + plane_offset(args.grad_output, sample, channel);
    device GradInput* grad_inputs = grad_input + plane_offset(args.grad_input, sample, channel);

    Parameters sums = {};  // a sum of its own for each strip keeps rounding errors from piling up
    for (Index step = -ROW_HALO; step < strip.rows.count; ++step) {
      const Index row = args.rows.start + position_in(strip.rows, step);
      const Index top = row * ROW_STRIDE - args.rows.offset;
      advance(strip, step, top, inputs, args);
      if (within(row, args.rows.output_size)) {
        add_outputs(strip, sums, step, grad_outputs + row * args.grad_output.row, parameters, args);
      }
      if (step >= 0 && args.has_grad_input) store_finished(strip, top, grad_inputs, args);
    }
#pragma unroll
    for (int i = 0; i <= BIAS; ++i) totals.at[i] += sums.at[i];
  }

  add_rows(totals, room, share.slot, args.reduction);
  if (!share.leads) return;
  device float* part = partials + share.part * args.parts.stride;
#pragma unroll
  for (int tap = 0; tap < BIAS; ++tap) {
    const int r = tap / TAPS, k = tap % TAPS;
    if (args.parts.weights > 0 && r < args.rows.taps && k < args.columns.taps) {
      part[(channel * args.rows.taps + r) * args.columns.taps + k] = totals.at[tap];
    }
  }
  if (args.parts.biases > 0) part[args.parts.weights + channel] = totals.at[BIAS];
}
