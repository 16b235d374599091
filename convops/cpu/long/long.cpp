// The gated long convolution and its gradients, a row at a time.
//
// An item takes some filters, transforms them once, and runs a part of their rows. Rows are read a panel at a
// time: one long row, some short ones, or a cache line of channels if those are the neighbours in memory. A
// row is cut into blocks, each transformed in a window that also holds the `lead` before it (overlap-save);
// under a filter as long as itself it is one block. What wraps round in a window lands in the lead, and is
// dropped.
#include "../simd/threads.h"
#include "fft.h"
#include "rows.h"

struct Operands {
  Tensor input, weight, pre_gate, post_gate, skip;
  Transform transform;
};

// What forward and backward share. Places in a row count vectors.
struct Item {
  const Plan& plan;
  const Operands& operands;
  const Transform transform = operands.transform;
  const Int size = plan.vectors, hop = 2 * size - plan.lead, margin = plan.circular ? plan.lead : 0;
  const Range row{0, ceil_div(plan.length, LANES)};
  const Int pitch = (margin + row.end + 3) / 4 * 4 | 4;  // so that rows fall in different sets of the cache
  const float scale = 1.f / (size * LANES);
  Int part;
  Range filters, channels, panels;
  Complex *spectra, *window;
  Rows u, z;  // the gated input and its convolution. A row of z takes the place of the row of u before it.
  Floats* spare;

  Item(const Plan& plan, const Operands& operands, Int index) : plan(plan), operands(operands) {
    part = index % plan.parts;
    filters = Range{0, plan.filters}.piece(index / plan.parts, plan.filter_block);
    channels = {filters.begin * plan.sharing, filters.end * plan.sharing};
    panels = Range{0, plan.batch * ceil_div(channels.size(), plan.panel)}.share(part, plan.parts);
  }

  // Takes memory, with so many `spare` vectors, and transforms the filters.
  bool start(Scratch& scratch, Int spares) {
    const Int windows = 2 * size * (plan.filter_block + 1), rows = pitch * (plan.panel + 1);
    Floats* memory = scratch.reserve(windows + rows + spares);
    if (!memory) return false;
    window = (Complex*)memory, spectra = window + size, spare = memory + windows + rows;
    z = {memory + windows + margin, pitch}, u = {z[1], pitch};
    read(operands.weight, {0, filters, {0, plan.taps}}, u);
    for (Int i = 0; i < filters.size(); i++) {
      pack(spectra + i * size, u[i], 0, {0, ceil_div(plan.taps, LANES)});
      transform.round_trip({spectra + i * size}, {}, [](Range) {});
    }
    return true;
  }

  Panel panel_at(Int index) const {
    const Int count = ceil_div(channels.size(), plan.panel);
    const Int shift = index < panels.end ? 0 : channels.size();  // to the first of the next item's
    if (shift) index = panels.begin;
    return {index / count, channels.piece(index % count, plan.panel) + shift, {0, plan.length}};
  }

  // During row i of a panel, prefetches that of some tensors in this one, and of the operands in the next.
  template <class... Tensors>
  void look_ahead(Int index, Int i, const Tensors&... written) const {
    const Panel panel = panel_at(index), next = panel_at(index + 1);
    transform.lookahead.forget();
    (transform.lookahead.add(written, panel, i), ...);
    transform.lookahead.add(operands.input, next, i), transform.lookahead.add(operands.pre_gate, next, i);
    if (index + 1 == panels.end)
      transform.lookahead.add(operands.weight, {0, filters + filters.size(), {0, plan.taps}}, i);
  }

  // Reads a panel into u. In a circular convolution, the end of each row is also put before its start.
  Panel gather(Int index) const {
    const Panel panel = panel_at(index);
    const Int wrapped = plan.taps - 1;
    move_gated<READ>(operands.input, operands.pre_gate, panel, u);
    for (Int i = 0; margin && i < panel.channels.size(); i++) {
      u[i][-margin] = Floats{};
      __builtin_memcpy((float*)u[i] - wrapped, (float*)u[i] + plan.length - wrapped, wrapped * sizeof(float));
    }
    return panel;
  }

  Int spectrum_of(Int channel) const { return (channel / plan.sharing - filters.begin) * size; }

  Floats skip_of(Int channel) const {
    const Tensor& skip = operands.skip;
    Floats value{};
    if (skip) skip.at(channel * skip.channel_stride, [&](auto* at) { value = load_strided(at, 0, LANES); });
    return value;
  }

  // The window that starts at `first`, with zeros outside `held`.
  OUT_OF_LINE void pack(Complex* to, const Floats* from, Int first, Range held) const {
    auto at = [=](Int i) { return held.holds(i) ? from[i] : Floats{}; };
    for (Int i = 0, half = size; i < half; i++) to[i] = {at(first + i), at(first + half + i)};
  }

  // to = that window + factor × added, at the places `wanted`.
  OUT_OF_LINE void unpack(const Complex* from, Int first, Range wanted, Floats* to, Floats factor,
                          const Floats* added) const {
    const Floats by = splat(scale);
    const Range lower = wanted.within(Range{0, size} + first),
                upper = wanted.within(Range{size, 2 * size} + first);
    for (Int i = lower.begin; i < lower.end; i++)
      to[i] = multiply_add(from[i - first].re, by, factor * added[i]);
    first += size;
    for (Int i = upper.begin; i < upper.end; i++)
      to[i] = multiply_add(from[i - first].im, by, factor * added[i]);
  }
};

struct Forward : Item {
  using Item::Item;

  void convolve(Int i, Int channel) const {
    const Complex* filter = spectra + spectrum_of(channel);
    for (Int block = 0; block * hop < row.end; block++) {
      const Int first = block * hop - plan.lead;
      pack(window, u[i], first, {-margin, row.end});
      transform.round_trip({window}, {window}, [x = window, filter](Range range) {
        for (Int k = range.begin; k < range.end; k++) x[k] = x[k] * filter[k];
      });
      unpack(window, first, row.piece(block, hop), z[i], skip_of(channel), u[i]);
    }
  }

  bool run(const Tensor& output, Scratch& scratch) {
    if (!start(scratch, 0)) return false;
    for (Int index = panels.begin; index < panels.end; index++) {
      const Panel panel = gather(index);
      for (Int i = 0; i < panel.channels.size(); i++)
        look_ahead(index, i, operands.post_gate, output), convolve(i, panel.channels.begin + i);
      move_gated<WRITE>(output, operands.post_gate, panel, z);
    }
    return true;
  }
};

struct Gradients {
  Tensor output, input, weight, pre_gate, post_gate;  // the weight's has a sample for each part
  float* skip;                                        // (batch, channels)
};

// With g = grad_output × post_gate, the gradient of u is g times the filter's conjugate spectrum, of which
// the lead is added to the block before (overlap-add). The filter's is the sum of g times u's conjugate
// spectrum.
struct Backward : Item {
  using Item::Item;
  Complex *grad_window, *sums, *errors;
  Rows g;  // and then the gradient of u

  // Kahan's summation, where there are so many terms that a running sum would round them away.
  INLINE void add_products(Int at, Range range) const {
    const Complex *x = window, *y = grad_window;
    Complex *sum = sums + at, *error = errors + at;
    if (!plan.compensates) {
      for (Int k = range.begin; k < range.end; k++) sum[k] = sum[k] + times_conjugate(y[k], x[k]);
      return;
    }
    for (Int k = range.begin; k < range.end; k++) {
      const Complex term = times_conjugate(y[k], x[k]) - error[k], total = sum[k] + term;
      error[k] = total - sum[k] - term, sum[k] = total;
    }
  }

  float dot(const Floats* a, const Floats* b) const {
    double total = 0;
    for (Int start = 0; start < row.end; start += 64) {
      Floats sum{};
      for (Int i = start; i < min(start + 64, row.end); i++) sum = multiply_add(a[i], b[i], sum);
      total += sum_of_lanes(sum);
    }
    return total;
  }

  void differentiate(const Gradients& grad, Int i, Int channel) const {
    const Int at = spectrum_of(channel);
    const Floats skip = skip_of(channel);
    Complex *x = window, *y = grad_window, *filter = spectra + at;
    const Windows wanted{grad.post_gate ? x : nullptr, grad.input || grad.pre_gate ? y : nullptr};
    clear(g[i] - margin, margin);
    for (Int block = 0; block * hop < row.end; block++) {
      const Int first = block * hop - plan.lead;
      const Range own = row.piece(block, hop);
      pack(x, u[i], first, {-margin, row.end}), pack(y, g[i], first, own);
      transform.round_trip({x, y}, wanted, [&](Range range) {
        if (grad.weight) add_products(at, range);
        for (Int k = range.begin; k < range.end; k++)
          x[k] = x[k] * filter[k], y[k] = times_conjugate(y[k], filter[k]);
      });
      if (grad.post_gate) unpack(x, first, own, z[i], skip, u[i]);
      unpack(y, first, own, g[i], skip, g[i]);
      unpack(y, first, {-margin, own.begin}, g[i], splat(1), g[i]);
    }
    float* tokens = (float*)g[i];
    for (Int t = 1; margin && t < plan.taps; t++) tokens[plan.length - t] += tokens[-t];
  }

  void write_filters(const Tensor& grad_weight) const {
    const Range taps{0, ceil_div(plan.taps, LANES)};
    for (Int i = 0; i < filters.size(); i++) {
      transform.round_trip({}, {sums + i * size}, [](Range) {});
      clear(u[i], taps.end);
      unpack(sums + i * size, 0, taps, u[i], Floats{}, u[i]);
    }
    write(grad_weight, {part, filters, {0, plan.taps}}, u);
  }

  bool run(const Gradients& grad, Scratch& scratch) {
    const Int summed = grad.weight ? 2 * size * plan.filter_block * (1 + plan.compensates) : 0;
    if (!start(scratch, 2 * size + summed + pitch * plan.panel)) return false;
    grad_window = (Complex*)spare, sums = grad_window + size, errors = sums + size * plan.filter_block;
    g = {spare + 2 * size + summed + margin, pitch};
    clear((Floats*)sums, summed);
    for (Int index = panels.begin; index < panels.end; index++) {
      const Panel panel = gather(index);
      move_gated<READ>(grad.output, operands.post_gate, panel, g);
      for (Int i = 0, channel = panel.channels.begin; channel < panel.channels.end; i++, channel++) {
        if (grad.skip) grad.skip[panel.sample * plan.filters * plan.sharing + channel] = dot(g[i], u[i]);
        look_ahead(index, i, grad.post_gate, grad.input, grad.pre_gate);
        transform.lookahead.add(grad.output, panel_at(index + 1), i),
            transform.lookahead.add(operands.post_gate, panel_at(index + 1), i);
        differentiate(grad, i, channel);
      }
      move_gated<WRITE>(grad.post_gate, grad.output, panel, z);
      move_gated<WRITE>(grad.input, operands.pre_gate, panel, g);
      move_gated<WRITE>(grad.pre_gate, operands.input, panel, g);
    }
    if (grad.weight) write_filters(grad.weight);
    return true;
  }
};

// The backward if there is a `grad_output`. `result` is the output, or the gradient of the input.
EXPORT Status run(const Plan* call, const float (*twiddles)[2], const Complex* lane_twiddles,
                  void* grad_output, void* input, void* weight, void* pre_gate, void* post_gate, void* skip,
                  void* result, void* grad_weight, void* grad_pre_gate, void* grad_post_gate,
                  float* grad_skip) {
  const Plan& plan = *call;
  const Operands operands{{plan.input, input},       {plan.weight, weight},
                          {plan.pre_gate, pre_gate}, {plan.post_gate, post_gate},
                          {plan.skip, skip},         {plan.vectors, twiddles, lane_twiddles}};
  const Gradients grad{{plan.grad_output, grad_output},       {plan.result, result},
                       {plan.grad_weight, grad_weight},       {plan.grad_pre_gate, grad_pre_gate},
                       {plan.grad_post_gate, grad_post_gate}, grad_skip};
  const Int items = ceil_div(plan.filters, plan.filter_block) * plan.parts;
  return in_parallel(plan.threads, items, [&](Int item, Scratch& scratch) {
    if (grad_output) return Backward(plan, operands, item).run(grad, scratch);
    return Forward(plan, operands, item).run({plan.result, result}, scratch);
  });
}
