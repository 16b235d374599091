// The fused backward, which takes all gradients from a panel while it is in the cache.
//
// An item is one part of the tiles of some groups. The input's gradient needs a halo of y, so behind an
// activation that halo's pre-activation is recomputed too, from a wider halo of x.
//
// The filters' gradients are summed by band, by tile and then by part. No step has more than a few hundred
// terms, which keeps the rounding error of a long sum small.
#pragma once
#include "convolution.h"
#include "correlation.h"

struct Backward {
  const Plan& plan;
  const Filters& filters;
  const FilterSums& sums;
  Operand grad_output, input, grad_input;
  bool has_grad_weight, has_grad_bias;

  INLINE Int items() const { return plan.parts * group_ranges_of(plan); }
  INLINE Int part(Int item) const { return item / group_ranges_of(plan); }
  INLINE Range tiles(Int item) const {
    return Range{0, plan.batch * boxes_of(plan)}.share(part(item), plan.parts);
  }
  INLINE Tile tile(Int item, Int number) const {
    return Tile(plan, number / boxes_of(plan), number % boxes_of(plan), item % group_ranges_of(plan));
  }

  INLINE bool is_activated() const { return plan.activation.kind != Activation::NONE; }
  INLINE bool reads_input() const { return is_activated() || has_grad_weight; }

  // What a tile reads.
  INLINE Box y_box(const Tile& tile) const { return grad_input ? tile.readers(plan) : tile.y; }
  INLINE Box x_box(const Tile& tile) const {
    return sources_of(plan, is_activated() ? y_box(tile) : tile.y, false);
  }
};

// What a thread keeps from tile to tile.
class BackwardThread {
 public:
  // False if there is not enough memory.
  bool run(const Backward& call, Int item) {
    const Range tiles = call.tiles(item);
    const Int part = call.part(item);
    clear_sums(call, part, call.tile(item, tiles.begin).groups);
    for (Int number = tiles.begin; number < tiles.end; number++) {
      const Tile tile = call.tile(item, number);
      if (box_number_ < 0) prefetch(call, tile);
      if (box_number_ != tile.box_number && !prepare(call, tile)) return false;
      prefetcher_.finish();
      if (number + 1 < tiles.end) prefetch(call, call.tile(item, number + 1));
      else if (item + 1 < call.items()) prefetch(call, call.tile(item + 1, call.tiles(item + 1).begin));
      tile.each_panel(call.plan, [&](Range groups) INLINE_LAMBDA { compute(call, part, tile, groups); });
    }
    return true;
  }

 private:
  static INLINE void clear_sums(const Backward& call, Int part, Range groups) {
    const FilterSums& sums = call.sums;
    if (!call.plan.planar) {
      return clear(sums.of(part, groups.begin / LANES), ceil_div(groups.size(), LANES) * sums.pitch);
    }
    for (Int channel = groups.begin; channel < groups.end; channel++) {
      for (Int k = 0; k < sums.pitch; k++) sums.of(part, channel, k) = 0;
    }
  }

  OUT_OF_LINE void prefetch(const Backward& call, const Tile& tile) {
    const Plan& plan = call.plan;
    if (!plan.prefetch_interval) return;
    if (!streams(plan, call.grad_input)) {
      tile.prefetch(prefetcher_, WRITE, call.grad_input, plan.x_channels, tile.x);
    }
    tile.prefetch(prefetcher_, READ, call.grad_output, plan.y_channels, call.y_box(tile));
    if (call.reads_input()) tile.prefetch(prefetcher_, READ, call.input, plan.x_channels, call.x_box(tile));
    prefetcher_.start(plan.prefetch_interval);
  }

  OUT_OF_LINE bool prepare(const Backward& call, const Tile& tile) {
    const Plan& plan = call.plan;
    box_number_ = tile.box_number;
    bool ok = grad_.shape(plan, call.grad_output, call.y_box(tile), plan.y_channels);
    if (call.reads_input()) ok = ok && input_.shape(plan, call.input, call.x_box(tile), plan.x_channels);
    if (call.is_activated()) {
      ok = ok && pre_activation_.shape(plan, {}, grad_.box, plan.y_channels) &&
           forward_.prepare(plan, false, input_, pre_activation_, {}, false);
    }
    if (call.grad_input) {
      ok = ok && grad_input_.shape(plan, call.grad_input, tile.x, plan.x_channels) &&
           adjoint_.prepare(plan, true, grad_, grad_input_, {}, streams(plan, call.grad_input));
    }
    if (call.has_grad_weight) ok = ok && correlation_.prepare(plan, input_, grad_, tile.y);
    return ok && (totals_ = total_memory_.reserve(call.sums.pitch));
  }

  INLINE void compute(const Backward& call, Int part, const Tile& tile, Range groups) {
    grad_.read(tile.sample, groups, prefetcher_);
    if (call.is_activated()) {
      input_.read(tile.sample, groups, prefetcher_);
      pre_activation_.turn_to(tile.sample, groups);
      forward_.run(call.filters, true, prefetcher_);
      activate_backward(call.plan.activation, pre_activation_.vectors(), grad_.vectors(), grad_.size());
    }
    if (call.has_grad_bias) add_bias_gradient(call, part, tile.y);
    grad_.pair_rows();
    if (call.grad_input) {
      grad_input_.turn_to(tile.sample, groups);
      adjoint_.run(call.filters, false, prefetcher_);
      grad_input_.write(prefetcher_);
    }
    if (call.has_grad_weight) {
      if (!call.is_activated()) input_.read(tile.sample, groups, prefetcher_);
      input_.pair_rows();
      add_weight_gradient(call, part);
    }
  }

  OUT_OF_LINE void add_weight_gradient(const Backward& call, Int part) {
    const Int weights = filter_shape(call.plan).weights();
    for (Int block = 0; block < grad_.blocks(); block++) {
      clear(totals_, weights);
      correlation_.run(block, totals_, prefetcher_);
      add_totals(call, part, block, {0, weights});
    }
  }

  OUT_OF_LINE void add_bias_gradient(const Backward& call, Int part, const Box& box) {
    const Int first = filter_shape(call.plan).weights(), rows_at_once = call.plan.planar ? LANES : 1;
    const Int rows = quotient_up(box.along[HEIGHT].size(), rows_at_once);
    for (Int block = 0; block < grad_.blocks(); block++) {
      for (Int channel = 0; channel < grad_.channels; channel++) {
        Floats total{};
        for (Int d = box.along[DEPTH].begin; d < box.along[DEPTH].end; d++) {
          const char* corner = grad_.at(block, channel, d, box.along[HEIGHT].begin, box.along[WIDTH].begin);
          total += sum_of_plane(corner, rows, rows_at_once * grad_.pitch[HEIGHT], box.along[WIDTH].size());
        }
        totals_[first + channel] = total;
      }
      add_totals(call, part, block, {first, call.sums.pitch});
    }
  }

  INLINE Floats sum_of_plane(const char* row, Int rows, Int row_pitch, Int width) const {
    const Int step = grad_.pitch[WIDTH];
    Floats total{};
    for (; rows > 0; rows--, row += row_pitch) {
      const char* at = row;
      Floats sums[4] = {};
      Int left = width;
      for (; left >= 4; left -= 4) {
        UNROLL for (int i = 0; i < 4; i++, at += step) sums[i] += load((const float*)at);
      }
      ROLLED for (; left > 0; left--, at += step) sums[0] += load((const float*)at);
      total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    return total;
  }

  // Some of a tile's totals, for one block of the panel, to the sums of the part.
  OUT_OF_LINE void add_totals(const Backward& call, Int part, Int block, Range taps) const {
    const Int first = grad_.groups().begin;
    if (call.plan.planar) {
      for (Int k = taps.begin; k < taps.end; k++) call.sums.of(part, first, k) += sum_of_lanes(totals_[k]);
    } else {
      Floats* sums = call.sums.of(part, ceil_div(first, LANES) + block);
      add_vectors(totals_ + taps.begin, taps.size(), sums + taps.begin);
    }
  }

  Int box_number_ = -1;  // tiles with the same box have the same tables
  Panel grad_, input_, pre_activation_, grad_input_;
  Convolution forward_, adjoint_;
  Correlation correlation_;
  Prefetcher prefetcher_;
  Floats* totals_;  // of one block of one tile
  Scratch total_memory_;
};
