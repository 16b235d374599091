// causal_backward for up to TAPS taps, in one pass over the input, the gates and grad_output.
//
// A thread keeps one channel's filter and its gradient in registers, and goes over tiles of TILE tokens, a
// dilation apart. For each it recomputes the pre-activation of every token that the tile's inputs reach.
// The threads of a channel then add up. Taps are counted here by their lag, 0 being the current token's.

#include "indexing.metal"
#include "activations.metal"
#include "tokens.metal"
#include "sequences.metal"
#include "gradients.metal"
#include "reduction.metal"

constant constexpr int HALO = TAPS - 1;

// One channel's taps by lag, then its bias; or their gradients.
typedef Floats<TAPS + 1> Parameters;

// Registers around a tile: inputs[HALO + j] and grads[j], that of the pre-activation, belong to its token j.
struct Surroundings {
  Floats<TILE + 2 * HALO> inputs;
  Floats<TILE + HALO> grads;
};

inline Parameters load_parameters(device const Weight* weight, device const Bias* bias,
                                  constant Filter& filter, Index channel) {
  Parameters parameters = {};
  device const Weight* taps = weight + row_offset(filter.weight, 0, channel);
#pragma unroll
  for (int lag = 0; lag < TAPS; ++lag) {
    if (lag < filter.taps) parameters.at[lag] = float(taps[(filter.taps - 1 - lag) * filter.weight.step]);
  }
  parameters.at[TAPS] = bias_of(bias, filter, channel);
  return parameters;
}

// The thread owns the tile's tokens from `from` up to `to`.
inline Surroundings surroundings(thread const Stretch& stretch, Index from, Index to,
                                 thread const Parameters& parameters, thread const Ends& ends,
                                 constant BackwardArguments& args) {
  constant Filter& filter = args.filter;
  Surroundings around;
#pragma unroll
  for (int i = 0; i < TILE + 2 * HALO; ++i) {
    around.inputs.at[i] = value_at(stretch.sequence, stretch.origin + (i - HALO) * filter.dilation);
  }
#pragma unroll
  for (int j = 0; j < TILE + HALO; ++j) {
    float sum = 0.0f;
#pragma unroll
    for (int lag = HALO; lag >= 0; --lag) {  // in the forward's order, so that z falls on its side of a kink
      if (lag < filter.taps) sum = metal::fma(parameters.at[lag], around.inputs.at[HALO + j - lag], sum);
    }
    around.grads.at[j] = before_activation(ends, args, stretch.sequence, stretch.origin + j * filter.dilation,
                                           sum + parameters.at[TAPS], j < TILE && j >= from && j < to);
  }
  return around;
}

kernel void causal_backward(device const GradOutput* grad_output [[buffer(0)]],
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
                            constant BackwardArguments& args [[buffer(16)]],
                            uint2 place [[thread_position_in_grid]]) {
  const Operands operands = {input, initial_state, cu_seqlens, seq_idx, pre_gate};
  const Buffers buffers = {operands,           post_gate,     grad_output,    grad_final_state, grad_input,
                           grad_initial_state, grad_pre_gate, grad_post_gate, grad_residual};
  threadgroup float room[(TAPS + 1) * THREADS];
  const Share share = share_of(thread_number(place), args.reduction);
  const Index channel = metal::min(share.result, args.reduction.results - 1);
  const Parameters parameters = load_parameters(weight, bias, args.filter, channel);

  // The items are the channel's tiles of tokens, and after them those of its initial states' columns.
  Parameters totals = {};
  for (Index item = share.first_item; item < args.reduction.items; item += args.reduction.item_step) {
    const bool of_state = item >= args.tokens.total;
    const Index number = of_state ? item - args.tokens.total : item;
    const Tile tile = of_state ? tile_of(number, args.columns.along) : tile_of(number, args.tokens.along);
    const Index row = of_state ? digit(number, args.columns.row) : digit(number, args.tokens.row);
    const Ends ends = ends_of(buffers, args, batch_row(args.stream, row), channel);

    for (Index from = 0; from < tile.count;) {
      const Stretch stretch = next_stretch(operands, args.stream, of_state, row, channel, tile, from);
      const Surroundings around =
          surroundings(stretch, from, of_state ? from : stretch.to, parameters, ends, args);
      Parameters sums = {};
#pragma unroll
      for (int j = 0; j < TILE; ++j) {
        if (j < from || j >= stretch.to) continue;
        float grad = 0.0f;
#pragma unroll
        for (int lag = 0; lag < TAPS; ++lag) {
          if (lag < args.filter.taps) grad = metal::fma(parameters.at[lag], around.grads.at[j + lag], grad);
        }
        after_filter(buffers, ends, args, stretch.sequence, of_state, stretch.origin + j * tile.step, grad);
        if (of_state) continue;
#pragma unroll
        for (int lag = 0; lag < TAPS; ++lag) {
          sums.at[lag] = metal::fma(around.grads.at[j], around.inputs.at[HALO + j - lag], sums.at[lag]);
        }
        sums.at[TAPS] += around.grads.at[j];
      }
      if (stretch.sequence.id >= 0) {  // padding may hold NaN, which a zero gradient would not cancel
#pragma unroll
        for (int i = 0; i <= TAPS; ++i) totals.at[i] += sums.at[i];
      }
      from = stretch.to;
    }
  }

  add_rows(totals, room, share.slot, args.reduction);
  if (!share.leads) return;
  device float* part = partials + share.part * args.parts.stride;
#pragma unroll
  for (int lag = 0; lag < TAPS; ++lag) {
    if (lag < args.filter.taps) part[(channel + 1) * args.filter.taps - 1 - lag] = totals.at[lag];
  }
  if (args.filter.bias.present) part[args.parts.weights + channel] = totals.at[TAPS];
}
