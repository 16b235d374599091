// The gradient of a dense weight by Toom-Cook: Gᵀ Σ over tiles of [(Bᵀ input) ⊙ (A grad_output)].
//
// An item is a block of channels and filters, and a part of the tiles. Its sums at all points stay in the
// cache while blocks of tiles are transformed and added to them, and are transformed to taps once, at the
// end. The parts follow from the problem alone and are added in order, so every thread count gives the same
// bits.
//
// The sums are rounded at the scale of their tiles. If that dwarfs what some tap has received, or anything is
// not finite, the whole gradient is computed again, directly.
#pragma once
#include "sums.h"

// One pass over the whole problem.
class Gradient {
 public:
  Gradient(const Plan& plan, const Tiling& tiling, const Bounded& result)
      : plan_(plan),
        tiling_(tiling),
        result_(result),
        size_(each(tiling, &Axis::filter_size)),
        taps_(size_.volume()),
        blocks_{{plan.groups, ceil_div(plan.filters, tiling.filter_block),
                 ceil_div(plan.channels, tiling.channel_block)}},
        block_vectors_(panels_of(tiling.filter_block) * tiling.channel_block * taps_ * PANEL) {}

  Status compute(const Bounded& input, const Bounded& grad_output) {
    const Int items = blocks_.volume() * tiling_.parts;
    bool* table = table_.reserve_for<bool>(LivePieces::count(tiling_));
    partials_ = partial_memory_.reserve(tiling_.parts > 1 ? items * block_vectors_ : 1);
    noises_ = noise_memory_.reserve_for<double>(items + blocks_.volume() * taps_);
    if (!table || !partials_ || !noises_) return OUT_OF_MEMORY;
    signals_ = noises_ + items;
    for (Int i = 0; i < blocks_.volume() * taps_; i++) signals_[i] = 0;
    const LivePieces live(tiling_, table);
    const Status status =
        in_parallel<SumsWorkspace>(plan_.threads, items, [&](Int item, SumsWorkspace& space) {
          return sum_part(item / tiling_.parts, item % tiling_.parts, input, grad_output, live, space);
        });
    if (status != DONE || tiling_.parts == 1) return status;
    return in_parallel(plan_.threads, blocks_.volume(),
                       [&](Int block, Scratch&) { return add_parts(block), true; });
  }

  // Whether each tap's gradients stand well above their rounding, in every block.
  bool is_accurate() const {
    bool passes = true;
    for (Int block = 0; block < blocks_.volume(); block++) {
      double noise = 0;
      for (Int part = 0; part < tiling_.parts; part++) noise += noises_[block * tiling_.parts + part];
      for (const double* signal = signals_ + block * taps_; signal < signals_ + (block + 1) * taps_; signal++)
        passes &= noise <= tiling_.spread * *signal && *signal < __builtin_inf();
    }
    return passes;
  }

 private:
  Range filters_of(Int block) const {
    return Range{0, plan_.filters}.piece(blocks_.unflattened(block)[1], tiling_.filter_block);
  }
  Range channels_of(Int block) const {
    return Range{0, plan_.channels}.piece(blocks_.unflattened(block)[2], tiling_.channel_block);
  }

  bool sum_part(Int block, Int part, const Bounded& input, const Bounded& grad_output, const LivePieces& live,
                SumsWorkspace& space) {
    Sums sums(plan_, tiling_, blocks_.unflattened(block)[0], filters_of(block), channels_of(block), space);
    if (!sums.has_memory()) return false;
    const Range tiles = {0, plan_.batch * each(tiling_, &Axis::tiles).volume()};
    const Range mine = Range{0, ceil_div(tiles.size(), tiling_.block)}.share(part, tiling_.parts);
    for (Int i = mine.begin; i < mine.end; i++)
      sums.add(input, grad_output, tiles.piece(i, tiling_.block), tiles.piece(i + 1, tiling_.block), live);
    noises_[block * tiling_.parts + part] = sums.noise;
    Floats* partial = partials_ + (block * tiling_.parts + part) * block_vectors_;
    sums.to_taps([&](Range filters, Range channels, Floats* stage) INLINE_LAMBDA {
      if (tiling_.parts == 1) return write(block, filters, channels, stage);
      for (Int v = 0; v < channels.size() * taps_ * PANEL; v++) *partial++ = stage[v];
    });
    return true;
  }

  void add_parts(Int block) {
    Floats* total = partials_ + block * tiling_.parts * block_vectors_;
    const Range filters = filters_of(block), channels = channels_of(block);
    for (Int panel = 0, count = channels.size() * taps_ * PANEL; panel < panels_of(filters.size());
         panel++, total += count) {
      for (Int apart = 1; apart < tiling_.parts; apart *= 2) {  // pairwise, which rounds least
        for (Int part = 0; part + apart < tiling_.parts; part += 2 * apart) {
          Floats* sums = total + part * block_vectors_;
          for (Int v = 0; v < count; v++) sums[v] += sums[apart * block_vectors_ + v];
        }
      }
      write(block, filters.piece(panel, PANEL_CHANNELS), channels, total);
    }
  }

  OUT_OF_LINE void write(Int block, Range filters, Range channels, Floats* stage) {
    for (Int tap = 0; tap < taps_; tap++) {
      Floats energy = {};
      for (Int c = 0; c < channels.size(); c++) energy += energy_of(stage + (c * taps_ + tap) * PANEL, 1);
      signals_[block * taps_ + tap] += sum_of_lanes(energy);
    }
    const Int offset = blocks_.unflattened(block)[0] * plan_.group_stride +
                       filters.begin * result_.batch_stride + channels.begin * result_.channel_stride;
    copy_taps<WRITE>(result_, size_, offset, filters.size(), channels.size(), stage);
  }

  const Plan& plan_;
  const Tiling& tiling_;
  const Bounded& result_;
  const Index size_;
  const Int taps_;
  const Index blocks_;  // groups, blocks of filters and blocks of channels
  const Int block_vectors_;
  Scratch table_, partial_memory_, noise_memory_;
  Floats* partials_;
  double *noises_, *signals_;  // of each item, and the energy of each block's gradients at each tap
};

EXPORT Status weight_grad(const Plan& plan, void* input_data, void* grad_output_data, void* grad_weight) {
  const Bounded input(plan.input, input_data), grad_output(plan.output, grad_output_data),
      result(plan.weight, grad_weight);
  Gradient transformed(plan, plan.tiling, result), direct(plan, plan.direct, result);
  const Status status = transformed.compute(input, grad_output);
  return status != DONE || transformed.is_accurate() ? status : direct.compute(input, grad_output);
}
