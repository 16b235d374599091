// The last step of a reduction: a thread adds the parts of one element of the weight's gradient or the
// bias's, in order, and rounds once.

#include "indexing.metal"

kernel void add_parts(device const float* partials [[buffer(0)]],
                      device GradWeight* grad_weight [[buffer(1)]],
                      device GradBias* grad_bias [[buffer(2)]],
                      constant Parts& parts [[buffer(3)]],
                      uint2 place [[thread_position_in_grid]]) {
  const Index element = thread_number(place);
  if (element >= parts.weights + parts.biases) return;
  float sum = 0.0f;
  for (Index part = 0; part < parts.total; ++part) sum += partials[part * parts.stride + element];
  if (element < parts.weights) {
    grad_weight[element] = GradWeight(sum);
  } else {
    grad_bias[element - parts.weights] = GradBias(sum);
  }
}
