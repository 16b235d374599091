// A small 1d convolution at a few positions, in float32. The weight is read where it lies, with the lanes
// along each filter, so there is nothing to pack. An item is one group of one sample.
//
// TRANSPOSED  0 for the forward, 1 for the adjoint
#include "../simd/activations.h"
#include "../simd/tensor.h"
#include "../simd/threads.h"
#include "../simd/transpose.h"

// The same strided matrix of channels and positions, for one group of one sample of any operand.
struct Matrix {
  float* data;
  Int channel_stride, stride;

  INLINE Matrix(const Layout& layout, float* tensor, Int sample, Int first)
      : data(tensor ? tensor + sample * layout.batch_stride + first * layout.channel_stride : nullptr),
        channel_stride(layout.channel_stride),
        stride(layout.stride[WIDTH]) {}
  INLINE float& operator()(Int channel, Int position) const {
    return data[channel * channel_stride + position * stride];
  }
};

// Calls `body(element of a filter, channel, position in x)` for all of a window that lies inside x.
template <class Body>
INLINE void over_window(const Plan& plan, Int window, Body body) {
  for (Int tap = 0; tap < plan.taps; tap++) {
    const Int position = window * plan.stride + tap * plan.dilation - plan.offset;
    if (position < 0 || position >= plan.x_length) continue;
    for (Int channel = 0; channel < plan.inputs; channel++)
      body(channel * plan.weight.channel_stride + tap * plan.weight.stride[WIDTH], channel, position);
  }
}

// `sums` has a row of whole vectors of channels for each position.
OUT_OF_LINE void finish(const Plan& plan, Floats* sums, Int channels, Int positions, Matrix bias,
                        Matrix residual, Matrix output) {
  const Int vectors = ceil_div(channels, LANES);
  for (Int position = 0; position < positions; position++, sums += vectors) {
    float* row = (float*)sums;
    for (Int c = 0; bias.data && c < channels; c++) row[c] += bias(c, 0);
    for (Int c = 0; residual.data && c < channels; c++) row[c] += residual(c, position);
    activate(plan.activation, sums, vectors);
    for (Int c = 0; c < channels; c++) output(c, position) = row[c];
  }
}

#if !TRANSPOSED
// The products of one window with `count` filters, one to a lane. Lanes past the last filter repeat it.
INLINE Floats dot_products(const Floats* window, const float* weight, Int count, Int length) {
  const float* filter[LANES];
  UNROLL for (int f = 0; f < LANES; f++) filter[f] = weight + min(f, count - 1) * length;
  Floats sums[LANES] = {};
  Int i = 0;
  for (; i + LANES <= length; i += LANES)
    UNROLL for (int f = 0; f < LANES; f++) sums[f] += window[i / LANES] * load(filter[f] + i);
  transpose(sums);
  UNROLL for (int f = 1; f < LANES; f++) sums[0] += sums[f];
  for (; i < length; i++) {
    Floats taps;
    UNROLL for (int f = 0; f < LANES; f++) taps[f] = filter[f][i];
    sums[0] += ((const float*)window)[i] * taps;
  }
  return sums[0];
}

EXPORT Status convolve(const Plan& plan, float* input, const float* weight, float* bias, float* residual,
                       float* output) {
  const Int length = plan.inputs * plan.taps, positions = plan.y_length;
  const Int per_window = ceil_div(length, LANES), per_position = ceil_div(plan.filters, LANES);
  return in_parallel(plan.threads, plan.batch * plan.groups, [&](Int item, Scratch& scratch) {
    const Int sample = item / plan.groups, group = item % plan.groups, first = group * plan.filters;
    Floats* windows = scratch.reserve(positions * (per_window + per_position));
    if (!windows) return false;
    Floats* sums = windows + positions * per_window;
    const Matrix x(plan.input, input, sample, group * plan.inputs);
    clear(windows, positions * per_window);
    for (Int o = 0; o < positions; o++) {
      float* window = (float*)(windows + o * per_window);
      over_window(plan, o, [&](Int i, Int channel, Int at) INLINE_LAMBDA { window[i] = x(channel, at); });
    }
    for (Int f = 0; f < plan.filters; f += LANES)
      for (Int o = 0; o < positions; o++)
        sums[o * per_position + f / LANES] =
            dot_products(windows + o * per_window, weight + (first + f) * length, plan.filters - f, length);
    finish(plan, sums, plan.filters, positions, {plan.bias, bias, 0, first},
           {plan.residual, residual, sample, first}, {plan.output, output, sample, first});
    return true;
  });
}

#else
// Vectors [first, first + COUNT) of the sum of a group's filters, each times its channel of y at `position`.
template <int COUNT>
INLINE void weighted_sum(const Plan& plan, Matrix y, Int position, const float* weight, Int first,
                         Floats* window) {
  const Int length = plan.inputs * plan.taps;
  Floats sums[COUNT] = {};
  for (Int f = 0; f < plan.filters; f++)
    UNROLL for (int v = 0; v < COUNT; v++)
      sums[v] += y(f, position) * load(weight + f * length + (first + v) * LANES);
  UNROLL for (int v = 0; v < COUNT; v++) window[first + v] = sums[v];
}

EXPORT Status convolve(const Plan& plan, float* input, const float* weight, float* bias, float* residual,
                       float* output) {
  const Int length = plan.inputs * plan.taps, per_position = ceil_div(plan.inputs, LANES);
  return in_parallel(plan.threads, plan.batch * plan.groups, [&](Int item, Scratch& scratch) {
    const Int sample = item / plan.groups, group = item % plan.groups, first = group * plan.inputs;
    Floats* sums = scratch.reserve(plan.x_length * per_position + ceil_div(length, LANES));
    if (!sums) return false;
    Floats* window = sums + plan.x_length * per_position;
    float* terms = (float*)window;
    const Matrix y(plan.input, input, sample, group * plan.filters);
    const float* filters = weight + group * plan.filters * length;
    clear(sums, plan.x_length * per_position);
    for (Int o = 0; o < plan.y_length; o++) {
      Int v = 0;
      for (; v + 8 <= length / LANES; v += 8) weighted_sum<8>(plan, y, o, filters, v, window);
      for (; v < length / LANES; v++) weighted_sum<1>(plan, y, o, filters, v, window);
      for (Int i = v * LANES; i < length; i++) {
        terms[i] = 0;
        for (Int f = 0; f < plan.filters; f++) terms[i] += y(f, o) * filters[f * length + i];
      }
      over_window(plan, o, [&](Int i, Int channel, Int at) INLINE_LAMBDA {
        ((float*)(sums + at * per_position))[channel] += terms[i];
      });
    }
    finish(plan, sums, plan.inputs, plan.x_length, {plan.bias, bias, 0, first},
           {plan.residual, residual, sample, first}, {plan.output, output, sample, first});
    return true;
  });
}
#endif

// The same on a past and a chunk, joined. The last frames of both are the new state.
EXPORT Status step(const Plan& plan, float* chunk, const float* weight, float* bias, float* past, float* output,
                   float* state) {
  const Int channels = plan.groups * (TRANSPOSED ? plan.filters : plan.inputs);
  const Int frames = TRANSPOSED ? plan.y_length : plan.x_length;
  Scratch scratch;
  float* joined = scratch.reserve_for<float>(plan.batch * channels * frames);
  if (!joined) return OUT_OF_MEMORY;
  for (Int sample = 0; sample < plan.batch; sample++) {
    const Matrix before(plan.past, past, sample, 0), now(plan.chunk, chunk, sample, 0);
    const Matrix both(plan.input, joined, sample, 0), after(plan.state, state, sample, 0);
    for (Int t = 0; t < frames; t++)
      for (Int c = 0; c < channels; c++) both(c, t) = t < plan.held ? before(c, t) : now(c, t - plan.held);
    for (Int t = 0; t < plan.kept; t++)
      for (Int c = 0; c < channels; c++) after(c, t) = both(c, frames - plan.kept + t);
  }
  return convolve(plan, joined, weight, bias, nullptr, output);
}
