// causal_backward for up to TAPS taps, in one pass over the input and grad_output.
//
// A thread keeps one channel's filter and its gradient in registers, and goes over tiles of TILE tokens, a
// dilation apart. For each it recomputes the pre-activation of every token that the tile's inputs reach.
// The threads of a channel then add up. Taps are counted here by their lag, 0 being the current token's.

#include "indexing.metal"
#include "activations.metal"
#include "sequences.metal"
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
  if (filter.bias.present) parameters.at[TAPS] = float(bias[row_offset(filter.bias, 0, channel)]);
  return parameters;
}

inline Surroundings surroundings(thread const Sequence& sequence, Index first,
                                 thread const Parameters& parameters, device const GradOutput* grad_outputs,
                                 constant BackwardArguments& args) {
  constant Filter& filter = args.filter;
  Surroundings around = {};
#pragma unroll
  for (int i = 0; i < TILE + 2 * HALO; ++i) {
    around.inputs.at[i] = value_at(sequence, first + (i - HALO) * filter.dilation);
  }
#pragma unroll
  for (int j = 0; j < TILE + HALO; ++j) {
    const Index token = first + j * filter.dilation;
    if (sequence.id >= 0 && holds_token(sequence, token)) {
      float z = parameters.at[TAPS];
#pragma unroll
      for (int lag = 0; lag < TAPS; ++lag) {
        if (lag < filter.taps) z = metal::fma(parameters.at[lag], around.inputs.at[HALO + j - lag], z);
      }
      const float grad = float(grad_outputs[token * args.grad_output.step]);
      around.grads.at[j] = activation_gradient(grad, z, int(filter.activation), filter.slope);
    }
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
                            device GradInput* grad_input [[buffer(8)]],
                            device float* weight_partials [[buffer(9)]],
                            device float* bias_partials [[buffer(10)]],
                            device GradInitialState* grad_initial_state [[buffer(11)]],
                            constant BackwardArguments& args [[buffer(12)]],
                            uint2 place [[thread_position_in_grid]]) {
  threadgroup float room[(TAPS + 1) * THREADS];
  const Share share = share_of(thread_number(place), args.reduction);
  const Operands operands = {input, initial_state, cu_seqlens, seq_idx};
  constant Stream& stream = args.stream;
  const Index channel = metal::min(share.result, args.reduction.results - 1);
  const Parameters parameters = load_parameters(weight, bias, args.filter, channel);

  // The items are the channel's tiles of tokens, and after them those of its initial states' columns.
  Parameters totals = {};
  for (Index item = share.first_item; item < args.reduction.items; item += args.reduction.item_step) {
    const bool of_state = item >= args.tokens.total;
    const Index number = of_state ? item - args.tokens.total : item;
    const Tile tile = of_state ? tile_of(number, args.columns.along) : tile_of(number, args.tokens.along);
    const Index row = of_state ? digit(number, args.columns.row) : digit(number, args.tokens.row);
    const long grad_row = row_offset(args.grad_output, batch_row(stream, row), channel);

    for (Index from = 0; from < tile.count;) {
      const Stretch stretch = next_stretch(operands, stream, of_state, row, channel, tile, from);
      const Surroundings around =
          surroundings(stretch.sequence, stretch.origin, parameters, grad_output + grad_row, args);
      Parameters sums = {};
#pragma unroll
      for (int j = 0; j < TILE; ++j) {
        if (j < from || j >= stretch.to) continue;
        float grad = final_state_gradient(grad_final_state, args.grad_final_state, stream, stretch.sequence,
                                          stretch.origin + j * tile.step);
#pragma unroll
        for (int lag = 0; lag < TAPS; ++lag) {
          if (lag < args.filter.taps) grad = metal::fma(parameters.at[lag], around.grads.at[j + lag], grad);
        }
        if (of_state) {
          grad_initial_state[element(args.grad_initial_state, row, channel, position_in(tile, j))] =
              GradInitialState(grad);
          continue;
        }
        grad_input[element(args.grad_input, row, channel, position_in(tile, j))] = GradInput(grad);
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
  const long filter_number = long(share.part) * args.reduction.results + channel;
#pragma unroll
  for (int lag = 0; lag < TAPS; ++lag) {
    if (lag < args.filter.taps) {
      weight_partials[(filter_number + 1) * args.filter.taps - 1 - lag] = totals.at[lag];
    }
  }
  if (args.filter.bias.present) bias_partials[filter_number] = totals.at[TAPS];
}
