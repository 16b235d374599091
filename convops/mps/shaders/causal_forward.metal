// causal_forward. A thread computes TILE tokens of one channel, a dilation apart, from one sliding window.
// The first threads also copy out the final state, which saves a launch.

#include "indexing.metal"
#include "activations.metal"
#include "sequences.metal"
#include "sliding.metal"

kernel void causal_forward(device const Input* input [[buffer(0)]],
                           device const Weight* weight [[buffer(1)]],
                           device const Bias* bias [[buffer(2)]],
                           device const InitialState* initial_state [[buffer(3)]],
                           device const CuSeqlens* cu_seqlens [[buffer(4)]],
                           device const SeqIdx* seq_idx [[buffer(5)]],
                           device Output* output [[buffer(6)]],
                           device FinalState* final_state [[buffer(7)]],
                           constant ForwardArguments& args [[buffer(8)]],
                           uint2 place [[thread_position_in_grid]]) {
  const Index number = thread_number(place);
  const Operands operands = {input, initial_state, cu_seqlens, seq_idx};
  constant Stream& stream = args.stream;
  constant Filter& filter = args.filter;

  if (number < args.columns.count) {
    const Index channel = digit(number, args.columns.channel);
    const Index column = tile_of(number, args.columns.along).first;
    const Sequence sequence = numbered_sequence(operands, stream, digit(number, args.columns.row), channel);
    final_state[row_offset(args.final_state, sequence.number, channel) + column * args.final_state.step] =
        FinalState(value_at(sequence, sequence.end - stream.span + column));
  }

  if (number >= args.tokens.count) return;
  const Tile tile = tile_of(number, args.tokens.along);
  const Index row = digit(number, args.tokens.row);
  const Index channel = digit(number, args.tokens.channel);
  const float shift = filter.bias.present ? float(bias[row_offset(filter.bias, 0, channel)]) : 0.0f;
  device Output* outputs = output + row_offset(args.output, row, channel);

  Filters<Weight> taps;
  taps.first = weight + row_offset(filter.weight, 0, channel);
  taps.taps = filter.taps;
  taps.tap_stride = filter.weight.step;
  taps.count = 1;
  taps.filter_stride = 0;

  for (Index from = 0; from < tile.count;) {
    const Sequence sequence = sequence_of_token(operands, stream, row, channel, tile.first + from * filter.dilation);
    const Index to = stretch_end(sequence, tile, from, filter.dilation);
    Sums sums = {};
    slide(sums, taps, sequence, tile.first - stream.span, filter.dilation);
#pragma unroll
    for (int j = 0; j < TILE; ++j) {
      if (j >= from && j < to) {
        const float y = activate(sums.at[j] + shift, int(filter.activation), filter.slope);
        outputs[(tile.first + j * filter.dilation) * args.output.step] = Output(sequence.id < 0 ? 0.0f : y);
      }
    }
    from = to;
  }
}
