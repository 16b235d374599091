// The forward or the adjoint, with its epilogue. An item is one tile.
#pragma once
#include "convolution.h"

struct Forward {
  const Plan& plan;
  const Filters& filters;
  Operand input, residual, output;

  INLINE Int items() const { return plan.batch * group_ranges_of(plan) * boxes_of(plan); }
  INLINE Tile tile(Int item) const {
    const Int boxes = boxes_of(plan), ranges = group_ranges_of(plan);
    return Tile(plan, item / boxes / ranges, item % boxes, item / boxes % ranges);
  }

  INLINE const Box& box(const Tile& tile) const { return plan.transposed ? tile.x : tile.y; }
  INLINE Int input_channels() const { return plan.transposed ? plan.y_channels : plan.x_channels; }
  INLINE Int output_channels() const { return plan.transposed ? plan.x_channels : plan.y_channels; }
};

// What a thread keeps from tile to tile.
class ForwardThread {
 public:
  // False if there is not enough memory.
  bool run(const Forward& call, Int item) {
    const Tile tile = call.tile(item);
    if (box_number_ < 0) prefetch(call, tile);
    if (box_number_ != tile.box_number && !prepare(call, tile)) return false;
    prefetcher_.finish();
    if (item + 1 < call.items()) prefetch(call, call.tile(item + 1));
    tile.each_panel(call.plan, [&](Range groups) INLINE_LAMBDA { compute(call, tile.sample, groups); });
    return true;
  }

 private:
  OUT_OF_LINE void prefetch(const Forward& call, const Tile& tile) {
    const Plan& plan = call.plan;
    if (!plan.prefetch_interval) return;
    const Box &box = call.box(tile), sources = sources_of(plan, box, plan.transposed);
    if (!streams(plan, call.output)) {
      tile.prefetch(prefetcher_, WRITE, call.output, call.output_channels(), box);
    }
    tile.prefetch(prefetcher_, READ, call.input, call.input_channels(), sources);
    tile.prefetch(prefetcher_, READ, call.residual, call.output_channels(), box);
    prefetcher_.start(plan.prefetch_interval);
  }

  INLINE bool prepare(const Forward& call, const Tile& tile) {
    const Plan& plan = call.plan;
    const Box& box = call.box(tile);
    const Activation fused = call.residual ? Activation{} : plan.activation;
    box_number_ = tile.box_number;
    return input_.shape(plan, call.input, sources_of(plan, box, plan.transposed), call.input_channels()) &&
           output_.shape(plan, call.output, box, call.output_channels()) &&
           (!call.residual || residual_.shape(plan, call.residual, box, call.output_channels())) &&
           convolution_.prepare(plan, plan.transposed, input_, output_, fused, streams(plan, call.output));
  }

  INLINE void compute(const Forward& call, Int sample, Range groups) {
    input_.read(sample, groups, prefetcher_);
    input_.pair_rows();
    output_.turn_to(sample, groups);
    convolution_.run(call.filters, true, prefetcher_);
    if (call.residual) {
      residual_.read(sample, groups, prefetcher_);
      add_vectors(residual_.vectors(), output_.size(), output_.vectors());
      activate(call.plan.activation, output_.vectors(), output_.size());
    }
    output_.write(prefetcher_);
  }

  Int box_number_ = -1;  // tiles with the same box have the same tables
  Panel input_, residual_, output_;
  Convolution convolution_;
  Prefetcher prefetcher_;
};
