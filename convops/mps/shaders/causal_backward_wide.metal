// causal_backward for a filter too wide for registers. causal_forward has stored the gradient of the
// pre-activation, and two sliding windows give the rest: the flipped filter over that gradient for the input
// and the initial state, and that gradient over the input for TILE taps of the weight at a time.

#include "indexing.metal"
#include "sequences.metal"
#include "sliding.metal"
#include "reduction.metal"

// The gradients of one sequence's pre-activations.
struct GradLine {
  Sequence sequence;
  device const float* first;
  Index stride;
};

inline float value_at(thread const GradLine& line, Index position) {
  return holds_token(line.sequence, position) ? line.first[position * line.stride] : 0.0f;
}

// Writes the gradients of one tile of the tokens, or of the initial states' columns.
template <typename Grad>
inline void write_tile(device Grad* result, constant View& view, constant Tiles& tiles, bool of_state,
                       Index number, thread const Operands& operands, device const Weight* weight,
                       device const float* grads, device const GradFinalState* grad_final_state,
                       constant BackwardArguments& args) {
  constant Filter& filter = args.filter;
  const Tile tile = tile_of(number, tiles.along);
  const Index row = digit(number, tiles.row);
  const Index channel = digit(number, tiles.channel);
  const long last_tap = row_offset(filter.weight, 0, channel) + (filter.taps - 1) * filter.weight.step;
  const Filters<Weight> flipped = one_filter(weight + last_tap, Index(filter.taps), -filter.weight.step);
  GradLine line;
  line.first = grads + row_offset(args.grad_output, batch_row(args.stream, row), channel);
  line.stride = args.grad_output.step;

  for (Index from = 0; from < tile.count;) {
    const Stretch stretch = next_stretch(operands, args.stream, of_state, row, channel, tile, from);
    line.sequence = stretch.sequence;
    Sums sums = {};
    slide(sums, flipped, line, stretch.origin, tile.step);
#pragma unroll
    for (int j = 0; j < TILE; ++j) {
      if (j >= from && j < stretch.to) {
        const float carried = final_state_gradient(grad_final_state, args.grad_final_state, args.stream,
                                                   stretch.sequence, stretch.origin + j * tile.step);
        result[element(view, row, channel, position_in(tile, j))] = Grad(sums.at[j] + carried);
      }
    }
    from = stretch.to;
  }
}

// The buffers are those of causal_backward, so that one launcher serves both.
kernel void causal_backward_wide(device const float* grads [[buffer(0)]],
                                 device const GradFinalState* grad_final_state [[buffer(1)]],
                                 device const Input* input [[buffer(2)]],
                                 device const Weight* weight [[buffer(3)]],
                                 device const Bias* bias [[buffer(4)]],
                                 device const InitialState* initial_state [[buffer(5)]],
                                 device const CuSeqlens* cu_seqlens [[buffer(6)]],
                                 device const SeqIdx* seq_idx [[buffer(7)]],
                                 device GradInput* grad_input [[buffer(8)]],
                                 device float* weight_partials [[buffer(9)]],
                                 device float* bias_partials [[buffer(10)]],
                                 device GradInitialState* grad_initial_state [[buffer(11)]],
                                 constant WideArguments& wide [[buffer(12)]],
                                 uint2 place [[thread_position_in_grid]]) {
  threadgroup float room[(TILE + 1) * THREADS];
  constant BackwardArguments& args = wide.backward;
  const Index number = thread_number(place);
  const Operands operands = {input, initial_state, cu_seqlens, seq_idx};

  for (Index tile = number; tile < args.tokens.total; tile += wide.threads) {
    write_tile(grad_input, args.grad_input, args.tokens, false, tile, operands, weight, grads,
               grad_final_state, args);
  }
  for (Index tile = number; tile < args.columns.total; tile += wide.threads) {
    write_tile(grad_initial_state, args.grad_initial_state, args.columns, true, tile, operands, weight, grads,
               grad_final_state, args);
  }

  const Share share = share_of(number, args.reduction);
  const Tile taps = tile_of(share.result, wide.taps.along);
  const Index channel = digit(share.result, wide.taps.channel);
  const bool sums_bias = args.filter.bias.present && taps.first == 0;
  Floats<TILE + 1> totals = {};  // the taps' gradients, then the bias's
  for (Index item = share.first_item; item < args.reduction.items; item += args.reduction.item_step) {
    const Tile segment = tile_of(item, wide.segments.along);
    const Index row = digit(item, wide.segments.row);
    device const float* grad_row = grads + row_offset(args.grad_output, row, channel);
    for (Index from = 0; from < segment.count;) {
      const Stretch stretch = next_stretch(operands, args.stream, false, row, channel, segment, from);
      const Index token = position_in(segment, from);
      const Filters<float> own =
          one_filter(grad_row + token * args.grad_output.step, stretch.to - from, wide.segment_stride);
      from = stretch.to;
      if (stretch.sequence.id < 0) continue;
      Sums sums = {};
      slide(sums, own, stretch.sequence, token - args.stream.span + taps.first * segment.step, segment.step);
#pragma unroll
      for (int j = 0; j < TILE; ++j) totals.at[j] += sums.at[j];
      float bias_sum = 0.0f;
      for (Index j = 0; sums_bias && j < own.taps; ++j) bias_sum += own.first[j * own.tap_stride];
      totals.at[TILE] += bias_sum;
    }
  }

  add_rows(totals, room, share.slot, args.reduction);
  if (!share.leads) return;
  const long filter_number = long(share.part) * wide.taps.channel.radix.value + channel;
#pragma unroll
  for (int j = 0; j < TILE; ++j) {
    if (j < taps.count) weight_partials[filter_number * args.filter.taps + taps.first + j] = totals.at[j];
  }
  if (sums_bias) bias_partials[filter_number] = totals.at[TILE];
}
