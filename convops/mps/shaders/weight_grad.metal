// conv_weight_grad, as the convolution of the input with grad_output for a filter: the stride and the
// dilation change places, and the results are the weight's taps.
//
// A thread keeps TILE taps along the run axis for CHANNELS output channels, and slides over short segments
// of grad_output. The threads of a column of the threadgroup take different segments and then add up.

#include "indexing.metal"
#include "axes.metal"
#include "sliding.metal"
#include "reduction.metal"

kernel void weight_grad(device const Input* input [[buffer(0)]],
                        device const GradOutput* grad_output [[buffer(1)]],
                        device float* partials [[buffer(2)]],
                        constant WeightGradArguments& args [[buffer(3)]],
                        uint2 place [[thread_position_in_grid]]) {
  threadgroup float room[CHANNELS * TILE * THREADS];
  const Share share = share_of(thread_number(place), args.reduction);
  const Tile taps = tile_of(share.result, args.results.run);
  const Index group = digit(share.result, args.results.group);
  const Index in_group = digit(share.result, args.results.channels) * CHANNELS;
  const Index input_channel = digit(share.result, args.input_channel);
  const Index outer_tap = digit(share.result, args.results.outer);
  const Index middle_tap = digit(share.result, args.results.middle);
  constant Geometry& geometry = args.geometry;

  Filters<GradOutput> grads;
  grads.count = metal::min(Index(CHANNELS), geometry.outputs - in_group);
  grads.filter_stride = args.grad_output.channel;
  grads.tap_stride = args.grad_output.run * geometry.strands.value;

  InputLine line;
  line.size = geometry.run.input_size;
  line.stride = args.input.run;

  Sums totals = {};
  for (Index item = share.first_item; item < args.reduction.items; item += args.reduction.item_step) {
    const Tile segment = tile_of(item, args.segments.run);
    const Index sample = digit(item, args.segments.sample);
    const Index outer = digit(item, args.segments.outer);
    const Index middle = digit(item, args.segments.middle);
    const Index plane = read_position(geometry.outer, outer_tap, outer);
    const Index row = read_position(geometry.middle, middle_tap, middle);
    if (plane < 0 || row < 0 || segment.count == 0 || taps.count == 0) continue;
    const long grad_line =
        line_offset(args.grad_output, sample, group * geometry.outputs + in_group, outer, middle);
    grads.first = grad_output + (grad_line + segment.first * args.grad_output.run);
    grads.taps = segment.count;
    line.first = input + line_offset(args.input, sample, group * geometry.inputs + input_channel, plane, row);
    Sums sums = {};  // a sum of its own for each segment keeps rounding errors from piling up
    slide(sums, grads, line, meet(geometry.run, taps.first, segment.first).position, geometry.input_step);
#pragma unroll
    for (int i = 0; i < CHANNELS * TILE; ++i) totals.at[i] += sums.at[i];
  }

  add_rows(totals, room, share.slot, args.reduction);
  if (!share.leads) return;
  constant FilterStrides& strides = args.grad_weight;
  const long first = share.part * args.part_stride + group * strides.group + in_group * strides.output +
                     input_channel * strides.input + outer_tap * strides.outer + middle_tap * strides.middle;
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
#pragma unroll
    for (int j = 0; j < TILE; ++j) {
      if (c < grads.count && j < taps.count) {
        partials[first + c * strides.output + position_in(taps, j) * strides.run] = totals.at[c * TILE + j];
      }
    }
  }
}
