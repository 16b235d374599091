// causal_forward. A thread computes TILE tokens of one channel, a dilation apart, from one sliding window.
// The first threads also copy out the final state, which saves a launch.

#include "indexing.metal"
#include "activations.metal"
#include "tokens.metal"
#include "sequences.metal"
#include "sliding.metal"

kernel void causal_forward(device const Input* input [[buffer(0)]],
                           device const Weight* weight [[buffer(1)]],
                           device const Bias* bias [[buffer(2)]],
                           device const InitialState* initial_state [[buffer(3)]],
                           device const CuSeqlens* cu_seqlens [[buffer(4)]],
                           device const SeqIdx* seq_idx [[buffer(5)]],
                           device const PreGate* pre_gate [[buffer(6)]],
                           device const PostGate* post_gate [[buffer(7)]],
                           device const Residual* residual [[buffer(8)]],
                           device Output* output [[buffer(9)]],
                           device FinalState* final_state [[buffer(10)]],
                           constant ForwardArguments& args [[buffer(11)]],
                           uint2 place [[thread_position_in_grid]]) {
  const Index number = thread_number(place);
  const Operands operands = {input, initial_state, cu_seqlens, seq_idx, pre_gate};
  constant Stream& stream = args.stream;
  constant Filter& filter = args.filter;

  if (number < args.columns.total) {
    const Index channel = digit(number, args.columns.channel);
    const Index column = tile_of(number, args.columns.along).first;
    const Sequence sequence = numbered_sequence(operands, stream, digit(number, args.columns.row), channel);
    final_state[element(args.final_state, sequence.number, channel, column)] =
        FinalState(value_at(sequence, sequence.end - stream.span + column));
  }

  if (number >= args.tokens.total) return;
  const Tile tile = tile_of(number, args.tokens.along);
  const Index row = digit(number, args.tokens.row);
  const Index channel = digit(number, args.tokens.channel);
  const float shift = bias_of(bias, filter, channel);
  const Track<PostGate> gates = track_of(post_gate, args.post_gate, row, channel);
  const Track<Residual> addends = track_of(residual, args.residual, row, channel);
  device Output* outputs = output + row_offset(args.output, row, channel);
  const Filters<Weight> taps = one_filter(weight + row_offset(filter.weight, 0, channel), Index(filter.taps),
                                          Index(filter.weight.step));

  for (Index from = 0; from < tile.count;) {
    const Stretch stretch = next_stretch(operands, stream, false, row, channel, tile, from);
    Sums sums = {};
    slide(sums, taps, stretch.sequence, tile.first - stream.span, tile.step);
#pragma unroll
    for (int j = 0; j < TILE; ++j) {
      if (j >= from && j < stretch.to) {
        const Index token = position_in(tile, j);
        const float y = output_at(sums.at[j] + shift, filter, gates, addends, token);
        outputs[token * args.output.step] = Output(stretch.sequence.id < 0 ? 0.0f : y);
      }
    }
    from = stretch.to;
  }
}
