// conv_forward and conv_adjoint, with the epilogue. The adjoint is a convolution with flipped taps over an
// input that is spread out by the stride.
//
// A thread computes TILE positions along the run axis for CHANNELS output channels of one group. Its
// positions are spaced so that, whatever the stride and the dilation, the taps fall into strands along each
// of which one window of registers slides. No input of a line is loaded twice, and no spread-out zero at all.

#include "indexing.metal"
#include "activations.metal"
#include "axes.metal"
#include "sliding.metal"

kernel void convolve(device const Input* input [[buffer(0)]],
                     device const Weight* weight [[buffer(1)]],
                     device const Bias* bias [[buffer(2)]],
                     device const Residual* residual [[buffer(3)]],
                     device Output* output [[buffer(4)]],
                     constant ConvolveArguments& args [[buffer(5)]],
                     uint2 place [[thread_position_in_grid]]) {
  const Index number = thread_number(place);
  if (number >= args.threads) return;
  const Tile tile = tile_of(number, args.results.run);
  if (tile.count == 0) return;
  const Index sample = digit(number, args.sample);
  const Index group = digit(number, args.results.group);
  const Index in_group = digit(number, args.results.channels) * CHANNELS;
  const Index outer = digit(number, args.results.outer);
  const Index middle = digit(number, args.results.middle);
  constant Geometry& geometry = args.geometry;

  Filters<Weight> filters;
  filters.count = metal::min(Index(CHANNELS), geometry.outputs - in_group);
  filters.filter_stride = args.weight.output;
  filters.tap_stride = args.weight.run * geometry.strands.value;
  const long first_filter = args.weight.start + group * args.weight.group + in_group * args.weight.output;

  InputLine line;
  line.size = geometry.run.input_size;
  line.stride = args.input.run;

  Sums sums = {};
  for (Index outer_tap = 0; outer_tap < geometry.outer.taps; ++outer_tap) {
    const Index plane = read_position(geometry.outer, outer, outer_tap);
    if (plane < 0) continue;
    for (Index middle_tap = 0; middle_tap < geometry.middle.taps; ++middle_tap) {
      const Index row = read_position(geometry.middle, middle, middle_tap);
      if (row < 0) continue;
      for (Index strand = 0; strand < geometry.strands.value; ++strand) {
        const Meeting start = meet(geometry.run, tile.first, strand);
        if (!start.exact) continue;
        const Index tap =
            outer_tap * args.weight.outer + middle_tap * args.weight.middle + strand * args.weight.run;
        filters.taps = steps_below(geometry.run.taps, strand, geometry.strands);
        for (Index i = 0; i < geometry.inputs; ++i) {
          filters.first = weight + (first_filter + i * args.weight.input + tap);
          line.first = input + line_offset(args.input, sample, group * geometry.inputs + i, plane, row);
          slide(sums, filters, line, start.position, geometry.input_step);
        }
      }
    }
  }

#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    if (c < filters.count) {
      const Index channel = group * geometry.outputs + in_group + c;
      const float shift = args.has_bias ? float(bias[channel * args.bias_stride]) : 0.0f;
      device const Residual* addends = residual + line_offset(args.residual, sample, channel, outer, middle);
      device Output* outputs = output + line_offset(args.output, sample, channel, outer, middle);
#pragma unroll
      for (int j = 0; j < TILE; ++j) {
        if (j < tile.count) {
          const Index position = position_in(tile, j);
          float z = sums.at[c * TILE + j] + shift;
          if (args.has_residual) z += float(addends[position * args.residual.run]);
          outputs[position * args.output.run] = Output(activate(z, int(args.activation), args.slope));
        }
      }
    }
  }
}
