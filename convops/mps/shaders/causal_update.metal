// causal_update. A thread owns one channel of one row of the state: it computes every output from the old
// state and then rewrites it, so no two threads meet. A threadgroup stays within one batch row.

#include "indexing.metal"
#include "activations.metal"

// Few enough for every thread to read all their findings, and enough to make a batch of hundreds quick.
constant constexpr int SEARCHERS = 16;

// Whether an earlier batch row names the same row of the state. That is invalid, but it cannot be checked
// without waiting for the GPU, and it must not race. Every thread of the threadgroup must call this.
inline bool named_before(device const StateIndices* state_indices, Index stride, Index sample, int lane,
                         threadgroup int* findings) {
  if (lane < SEARCHERS) {
    const StateIndices own = state_indices[sample * stride];
    int found = 0;
    for (Index other = lane; other < sample; other += SEARCHERS) {
      found |= int(state_indices[other * stride] == own);
    }
    findings[lane] = found;
  }
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  int found = 0;
  for (int i = 0; i < SEARCHERS; ++i) found |= findings[i];
  return found != 0;
}

// The column of a ring that lies `age` places after its oldest, for age < size.
inline Index ring_column(Index oldest, Index age, Index size) {
  return oldest + age < size ? oldest + age : oldest + age - size;
}

kernel void causal_update(device const Input* input [[buffer(0)]],
                          device State* state [[buffer(1)]],
                          device const Weight* weight [[buffer(2)]],
                          device const Bias* bias [[buffer(3)]],
                          device const StateIndices* state_indices [[buffer(4)]],
                          device const CacheSeqlens* cache_seqlens [[buffer(5)]],
                          device Output* output [[buffer(6)]],
                          constant UpdateArguments& args [[buffer(7)]],
                          uint2 place [[thread_position_in_grid]]) {
  threadgroup int findings[SEARCHERS];
  const Index number = thread_number(place);
  const Index sample = digit(number, args.sample);
  const Index channel = digit(number, args.channel);
  constant Filter& filter = args.filter;

  long row = sample;
  if (args.state_indices.present) {
    const bool repeated =
        named_before(state_indices, args.state_indices.step, sample, int(place.x), findings);
    row = repeated ? long(-1) : long(state_indices[sample * args.state_indices.step]);
  }
  if (channel >= args.channels) return;

  device Output* outputs = output + (sample * args.output.row + channel * args.output.channel);
  if (row < 0 || row >= args.rows) {
    for (Index t = 0; t < args.tokens; ++t) outputs[t * args.output.step] = Output(0.0f);
    return;
  }
  device const Input* tokens = input + (sample * args.input.row + channel * args.input.channel);
  device const Weight* taps = weight + channel * filter.weight.channel;
  device State* columns = state + (row * args.state.row + channel * args.state.channel);
  const float shift = filter.bias.present ? float(bias[channel * filter.bias.channel]) : 0.0f;
  const Index size = args.columns;

  Index oldest = 0;
  if (args.cache_seqlens.present) {
    oldest = Index(cache_seqlens[sample * args.cache_seqlens.step] % size);
    if (oldest < 0) oldest += size;
  }

  for (Index t = 0; t < args.tokens; ++t) {
    float z = shift;
    for (Index k = 0; k < filter.taps; ++k) {
      const Index position = t - (filter.taps - 1 - k) * filter.dilation;
      const float x = position >= 0
                          ? float(tokens[position * args.input.step])
                          : float(columns[ring_column(oldest, size + position, size) * args.state.step]);
      z = metal::fma(float(taps[k * filter.weight.step]), x, z);
    }
    outputs[t * args.output.step] = Output(activate(z, int(filter.activation), filter.slope));
  }

  if (args.cache_seqlens.present) {
    for (Index t = 0; t < args.tokens; ++t) {
      columns[oldest * args.state.step] = State(float(tokens[t * args.input.step]));
      oldest = oldest + 1 < size ? oldest + 1 : Index(0);
    }
    return;
  }
  for (Index column = 0; column < size; ++column) {
    const Index position = column + args.tokens - size;
    const float x = position >= 0 ? float(tokens[position * args.input.step])
                                  : float(columns[(size + position) * args.state.step]);
    columns[column * args.state.step] = State(x);
  }
}
