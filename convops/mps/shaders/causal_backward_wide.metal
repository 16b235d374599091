// causal_backward for a filter too wide for registers. Two sliding windows give the gradients: the flipped
// filter over grad_output for the input and the initial state, and grad_output over the input for TILE taps
// of the weight at a time.
//
// Recomputing the pre-activation for these would take the square of the width. So where anything follows the
// filter, a first launch stores the pre-activation's gradient, which the second takes for its grad_output.

#include "indexing.metal"
#include "activations.metal"
#include "tokens.metal"
#include "sequences.metal"
#include "gradients.metal"
#include "sliding.metal"
#include "reduction.metal"

// The first launch, for one tile of the tokens.
inline void store_grads(device float* grads, Index number, thread const Buffers& buffers,
                        device const Weight* weight, device const Bias* bias, constant WideArguments& wide) {
  constant BackwardArguments& args = wide.backward;
  constant Filter& filter = args.filter;
  const Tile tile = tile_of(number, args.tokens.along);
  const Index row = digit(number, args.tokens.row);
  const Index channel = digit(number, args.tokens.channel);
  const Ends ends = ends_of(buffers, args, row, channel);
  const float shift = bias_of(bias, filter, channel);
  const Filters<Weight> taps = one_filter(weight + row_offset(filter.weight, 0, channel), Index(filter.taps),
                                          Index(filter.weight.step));

  for (Index from = 0; from < tile.count;) {
    const Stretch stretch = next_stretch(buffers.operands, args.stream, false, row, channel, tile, from);
    Sums sums = {};
    slide(sums, taps, stretch.sequence, tile.first - args.stream.span, tile.step);
#pragma unroll
    for (int j = 0; j < TILE; ++j) {
      if (j >= from && j < stretch.to) {
        const Index token = position_in(tile, j);
        grads[element(wide.stored, row, channel, token)] =
            before_activation(ends, args, stretch.sequence, token, sums.at[j] + shift, true);
      }
    }
    from = stretch.to;
  }
}

// One sequence's part of grad_output.
struct GradLine {
  Sequence sequence;
  Track<GradOutput> grads;
};

inline float value_at(thread const GradLine& line, Index position) {
  return holds_token(line.sequence, position) ? read_at(line.grads, position) : 0.0f;
}

// Writes the gradients of one tile of the tokens, or of the initial states' columns.
inline void write_tile(constant Tiles& tiles, bool of_state, Index number, thread const Buffers& buffers,
                       device const Weight* weight, constant BackwardArguments& args) {
  constant Filter& filter = args.filter;
  const Tile tile = tile_of(number, tiles.along);
  const Index row = digit(number, tiles.row);
  const Index channel = digit(number, tiles.channel);
  const Ends ends = ends_of(buffers, args, batch_row(args.stream, row), channel);
  const long last_tap = row_offset(filter.weight, 0, channel) + (filter.taps - 1) * filter.weight.step;
  const Filters<Weight> flipped = one_filter(weight + last_tap, Index(filter.taps), -filter.weight.step);

  for (Index from = 0; from < tile.count;) {
    const Stretch stretch = next_stretch(buffers.operands, args.stream, of_state, row, channel, tile, from);
    const GradLine line = {stretch.sequence, ends.grad_output};
    Sums sums = {};
    slide(sums, flipped, line, stretch.origin, tile.step);
#pragma unroll
    for (int j = 0; j < TILE; ++j) {
      if (j >= from && j < stretch.to) {
        const Index position = stretch.origin + j * tile.step;
        after_filter(buffers, ends, args, stretch.sequence, of_state, position, sums.at[j]);
      }
    }
    from = stretch.to;
  }
}

// The buffers are those of causal_backward. The first launch has its stored gradients in place of `partials`.
kernel void causal_backward_wide(device const GradOutput* grad_output [[buffer(0)]],
                                 device const GradFinalState* grad_final_state [[buffer(1)]],
                                 device const Input* input [[buffer(2)]],
                                 device const Weight* weight [[buffer(3)]],
                                 device const Bias* bias [[buffer(4)]],
                                 device const InitialState* initial_state [[buffer(5)]],
                                 device const CuSeqlens* cu_seqlens [[buffer(6)]],
                                 device const SeqIdx* seq_idx [[buffer(7)]],
                                 device const PreGate* pre_gate [[buffer(8)]],
                                 device const PostGate* post_gate [[buffer(9)]],
                                 device GradInput* grad_input [[buffer(10)]],
                                 device GradInitialState* grad_initial_state [[buffer(11)]],
                                 device GradPreGate* grad_pre_gate [[buffer(12)]],
                                 device GradPostGate* grad_post_gate [[buffer(13)]],
                                 device GradResidual* grad_residual [[buffer(14)]],
                                 device float* partials [[buffer(15)]],
                                 constant WideArguments& wide [[buffer(16)]],
                                 uint2 place [[thread_position_in_grid]]) {
  const Operands operands = {input, initial_state, cu_seqlens, seq_idx, pre_gate};
  const Buffers buffers = {operands,           post_gate,     grad_output,    grad_final_state, grad_input,
                           grad_initial_state, grad_pre_gate, grad_post_gate, grad_residual};
  threadgroup float room[(TILE + 1) * THREADS];
  constant BackwardArguments& args = wide.backward;
  const Index number = thread_number(place);

  if (wide.stored.present) {
    if (number < args.tokens.total) store_grads(partials, number, buffers, weight, bias, wide);
    return;
  }
  for (Index tile = number; tile < args.tokens.total; tile += wide.threads) {
    write_tile(args.tokens, false, tile, buffers, weight, args);
  }
  for (Index tile = number; tile < args.columns.total; tile += wide.threads) {
    write_tile(args.columns, true, tile, buffers, weight, args);
  }

  const Share share = share_of(number, args.reduction);
  const Tile taps = tile_of(share.result, wide.taps.along);
  const Index channel = digit(share.result, wide.taps.channel);
  const bool sums_bias = args.filter.bias.present && taps.first == 0;
  Floats<TILE + 1> totals = {};  // the taps' gradients, then the bias's
  for (Index item = share.first_item; item < args.reduction.items; item += args.reduction.item_step) {
    const Tile segment = tile_of(item, wide.segments.along);
    const Index row = digit(item, wide.segments.row);
    device const GradOutput* grad_row = grad_output + row_offset(args.grad_output, row, channel);
    for (Index from = 0; from < segment.count;) {
      const Stretch stretch = next_stretch(operands, args.stream, false, row, channel, segment, from);
      const Index token = position_in(segment, from);
      const Filters<GradOutput> own =
          one_filter(grad_row + token * args.grad_output.step, stretch.to - from, wide.segment_stride);
      from = stretch.to;
      if (stretch.sequence.id < 0) continue;
      Sums sums = {};
      slide(sums, own, stretch.sequence, token - args.stream.span + taps.first * segment.step, segment.step);
#pragma unroll
      for (int j = 0; j < TILE; ++j) totals.at[j] += sums.at[j];
      float bias_sum = 0.0f;
      for (Index j = 0; sums_bias && j < own.taps; ++j) bias_sum += float(own.first[j * own.tap_stride]);
      totals.at[TILE] += bias_sum;
    }
  }

  add_rows(totals, room, share.slot, args.reduction);
  if (!share.leads) return;
  device float* part = partials + share.part * args.parts.stride;
#pragma unroll
  for (int j = 0; j < TILE; ++j) {
    if (j < taps.count) part[channel * args.filter.taps + taps.first + j] = totals.at[j];
  }
  if (sums_bias) part[args.parts.weights + channel] = totals.at[TILE];
}
