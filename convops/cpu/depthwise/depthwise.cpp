// Depthwise convolution, and groups of a few channels, of any rank, stride and dilation.
//
// A vector holds a block of LANES groups at one position, so no lane is lost on a narrow image. The work is
// cut into tiles that fit the second-level cache (tile.h), and while one is computed the next is prefetched.
// A few blocks at a time, a tile is packed into panels of floats (panel.h). One pair of microkernels,
// compiled once, then serves every layout, dtype and filter (convolve.h, correlation.h).
//
// For a light filter the packing would be much of the work. So channels-last tensors can be used in place,
// and channels-first ones can be packed planar, with positions in the lanes, which transposes nothing.
//
// plans.py declares the Plan, and makes all these choices.
#include "backward.h"
#include "forward.h"

EXPORT Status forward(const Plan& plan, void* input, void* weight, void* bias, void* residual, void* output) {
  const Filters filters(filter_shape(plan), {plan.weight, weight}, {plan.bias, bias});
  if (!filters) return OUT_OF_MEMORY;
  const Forward call{plan, filters, {plan.input, input}, {plan.residual, residual}, {plan.output, output}};
  auto run = [&](Int item, ForwardThread& thread) { return thread.run(call, item); };
  return in_parallel<ForwardThread>(plan.threads, call.items(), run);
}

EXPORT Status backward(const Plan& plan, void* grad_output, void* input, void* weight, void* bias,
                       void* grad_input, void* grad_weight, void* grad_bias) {
  const Filters filters(filter_shape(plan), {plan.weight, weight}, {plan.bias, bias});
  const FilterSums sums(filter_shape(plan), plan.parts);
  if (!filters || !sums) return OUT_OF_MEMORY;
  const Backward call{plan,
                      filters,
                      sums,
                      {plan.grad_output, grad_output},
                      {plan.input, input},
                      {plan.grad_input, grad_input},
                      grad_weight != nullptr,
                      grad_bias != nullptr};
  auto run = [&](Int item, BackwardThread& thread) { return thread.run(call, item); };
  const Status status = in_parallel<BackwardThread>(plan.threads, call.items(), run);
  if (status == DONE) sums.write(plan.threads, {plan.grad_weight, grad_weight}, {plan.grad_bias, grad_bias});
  return status;
}
