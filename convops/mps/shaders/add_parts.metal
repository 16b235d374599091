// The last step of a reduction: one thread adds the parts of one element, in order, and rounds once.

#include "indexing.metal"

kernel void add_parts(device const float* partials [[buffer(0)]],
                      device Result* result [[buffer(1)]],
                      constant PartsArguments& args [[buffer(2)]],
                      uint2 place [[thread_position_in_grid]]) {
  const Index element = thread_number(place);
  if (element >= args.elements) return;
  float sum = 0.0f;
  for (Index part = 0; part < args.parts; ++part) sum += partials[long(part) * args.elements + element];
  result[element] = Result(sum);
}
