// One block of tiles, from the input through the products to the output.
#pragma once
#include "../simd/activations.h"
#include "../simd/threads.h"
#include "filters.h"
#include "guard.h"
#include "multiply.h"
#include "tiles.h"

struct Operands {
  Bounded input, weight, bias, residual, output;
};

// A thread's scratch space, for one tiling.
struct Workspace {
  Scratch inputs, products, filters, stage, energies, runs, failed, next_runs, live;
};

OUT_OF_LINE inline void pack_block(const Plan& plan, const Tiling& tiling, const Bounded& weight, Int group,
                                   Range filters, Range channels, const PackedBlock& block, Floats* memory) {
  FilterPasses<READ> passes(tiling, block, memory);
  each_part(block, filters, channels, [&](Range some, Range few, Floats* packed) INLINE_LAMBDA {
    const Int offset =
        group * plan.group_stride + some.begin * weight.batch_stride + few.begin * weight.channel_stride;
    copy_taps<READ>(weight, each(tiling, &Axis::filter_size), offset, some.size(), few.size(),
                    passes.stage());
    passes.run(few.size(), packed);
  });
}

// Where a block starts among all packed filters.
INLINE Int packed_offset(const Plan& plan, Int group, Int filter_block, Int channel_block) {
  const Tiling& tiling = plan.tiling;
  const Int index = group * ceil_div(plan.filters, tiling.filter_block) + filter_block;
  return (index * ceil_div(plan.channels, tiling.channel_block) + channel_block) *
         PackedBlock::vectors(tiling);
}

// Takes some runs of one group from the input to the output.
class Block {
 public:
  Run *runs, *failed;  // `failed` gets the tiles that the guard refuses
  Int run_count = 0, failed_count = 0;

  OUT_OF_LINE Block(const Plan& plan, const Tiling& tiling, const Operands& operands, Int group,
                    Workspace& space)
      : plan_(plan),
        tiling_(tiling),
        operands_(operands),
        group_(group),
        points_(each(tiling, &Axis::points).volume()),
        pieces_(each(tiling, &Axis::pieces).volume()),
        phases_(each(tiling, &Axis::phases).volume()) {
    const Int row = staggered(pieces_ * panels_of(plan.channels) * PANEL), panel = tiling.block * PANEL;
    const Int phase = panels_of(tiling.filter_block) * panel, in = stage_positions(tiling, &Axis::input);
    const Int staged = PANEL * max(3 * in, 2 * stage_positions(tiling, &Axis::output));
    inputs_ = {nullptr, staggered(tiling.block * row), row, 0};
    products_ = {nullptr, staggered(phases_ * phase), PANEL, phase};
    inputs_.data = space.inputs.reserve(points_ * inputs_.point);
    products_.data = space.products.reserve(points_ * products_.point);
    filters_ = space.filters.reserve(tiling.packs_once ? 1 : PackedBlock::vectors(tiling));
    stage_ = space.stage.reserve(max(staged, FilterPasses<READ>::vectors(tiling)));
    energies_ = space.energies.reserve(Energies::vectors(in));
    runs = space.runs.reserve_for<Run>(tiling.block), failed = space.failed.reserve_for<Run>(tiling.block);
    next_runs_ = space.next_runs.reserve_for<Run>(tiling.block);
  }

  bool has_memory() const {
    return inputs_.data && products_.data && filters_ && stage_ && energies_ && runs && failed && next_runs_;
  }

  OUT_OF_LINE void transform_inputs() {
    tiles_ = failed_count = 0;
    for (const Run* run = runs; run < runs + run_count; tiles_ += run++->tiles()) {
      const Region region(tiling_, &Axis::input, *run);
      Energies energies(region, energies_);
      for (Int block = 0; block < ceil_div(plan_.channels, tiling_.channel_block); block++) {
        const Range channels = Range{0, plan_.channels}.piece(block, tiling_.channel_block);
        const TileMatrices matrices = inputs_of(channels) + tiles_ * inputs_.tile;
        for (Int panel = 0; panel < panels_of(channels.size()); panel++) {
          stage_region(region, operands_.input,
                       channels.piece(panel, PANEL_CHANNELS) + group_ * plan_.channels, stage_);
          if (points_ > 1) energies.add(stage_, block + panel == 0);
          transform_input(tiling_, region, *run, stage_, stage_ + region.positions * PANEL,
                          matrices + panel * PANEL);
        }
      }
      if (points_ > 1) guard(*run, energies);
    }
  }

  // Has the products for some filters prefetch their outputs, and what is packed or transformed next.
  OUT_OF_LINE void look_ahead(Range filters, Range next_filters, Range next_tiles) {
    const Bounded& weight = operands_.weight;
    queue_.clear();
    queue_.add_weights(weight, group_ * plan_.group_stride + next_filters.begin * weight.batch_stride,
                       next_filters.size(), plan_.channels, each(tiling_, &Axis::filter_size).volume());
    for (const Run* run = runs; run < runs + run_count; run++) {
      Region region(tiling_, &Axis::output, *run);
      for (int dim = DEPTH; dim < WIDTH; dim++) region.count.along[dim] *= tiling_.axes[dim].phases;
      queue_.add(region, operands_.output, filters + group_ * plan_.filters);
      queue_.add(region, operands_.residual, filters + group_ * plan_.filters);
    }
    for (Int i = 0, count = cut_into_runs(tiling_, next_tiles, next_runs_); i < count; i++)
      queue_.add({tiling_, &Axis::input, next_runs_[i]}, operands_.input,
                 Range{0, plan_.channels} + group_ * plan_.channels);
    queue_.pace(ceil_div(tiles_, ROWS) * points_ * phases_ * pieces_ * plan_.channels *
                panels_of(filters.size()));
  }

  // Returns whether the filters are tame enough to be transformed.
  OUT_OF_LINE bool convolve(Range filters, const LivePieces& live, Floats* packed) {
    Floats energy = {};
    for (Int block = 0; block < ceil_div(plan_.channels, tiling_.channel_block); block++) {
      const Range channels = Range{0, plan_.channels}.piece(block, tiling_.channel_block);
      Floats* data = packed
                         ? packed + packed_offset(plan_, group_, filters.begin / tiling_.filter_block, block)
                         : filters_;
      const PackedBlock factors(tiling_, filters.size(), channels.size(), data);
      if (!packed) pack_block(plan_, tiling_, operands_.weight, group_, filters, channels, factors, stage_);
      energy += multiply_points(factors, panels_of(filters.size()), channels, live);
    }
    write_outputs(filters);
    return sum_of_lanes(energy) < MOST_FILTER_ENERGY;
  }

 private:
  // A row of the inputs is [block of channels][piece][channel].
  TileMatrices inputs_of(Range channels) const {
    TileMatrices some = inputs_ + channels.begin / LANES * pieces_;
    some.slot = panels_of(channels.size()) * PANEL;
    return some;
  }

  void guard(const Run& run, Energies& energies) {
    auto is_zero = [&](Int tile) INLINE_LAMBDA {
      Ints any = {};
      for (Int point = 0; point < points_; point++) {
        const Floats* row = inputs_.data + point * inputs_.point + (tiles_ + tile) * inputs_.tile;
        for (Int v = 0; v < pieces_ * panels_of(plan_.channels) * PANEL; v++) any |= row[v] != 0;
      }
      return sum_of_lanes(__builtin_convertvector(any, Floats)) == 0;
    };
    Int next_tile = -1, next_residue = -1;  // the tile that would lengthen the last failed run
    check_tiles(tiling_, run, energies, is_zero, [&](Int tile, Int residue) INLINE_LAMBDA {
      if (tile != next_tile || residue != next_residue) {
        Run& alone = failed[failed_count++] = run;
        alone.tile.along[WIDTH] += tile, alone.residue.along[WIDTH] += residue;
        alone.length = 0, alone.interleaved = 1;
      }
      failed[failed_count - 1].length++, next_tile = tile + 1, next_residue = residue;
    });
  }

  // Returns the filters' energy at the first point, to which every tap contributes.
  Floats multiply_points(const PackedBlock& factors, Int panels, Range channels, const LivePieces& live) {
    const TileMatrices inputs = inputs_of(channels);
    const bool adjoin = channels.size() % PANEL_CHANNELS == 0;
    Floats energy = {};
    for (Int point = 0; point < points_; point++)
      for (Int phase = 0; phase < phases_; phase++) {
        Floats* result = products_.data + point * products_.point + phase * products_.slot;
        bool is_begun = channels.begin > 0;
        live.each_range(point, phase, adjoin, [&](Range pieces) INLINE_LAMBDA {
          const float* left = (float*)(inputs.data + point * inputs.point + pieces.begin * inputs.slot);
          const Floats* right =
              factors.data + point * factors.point + phase * factors.phase + pieces.begin * factors.piece;
          const Int depth = pieces.size() * channels.size();
          multiply({tiles_, depth, panels, inputs.tile * LANES, 1, factors.panel, tiling_.block * PANEL},
                   left, right, result, is_begun, queue_);
          for (Int panel = 0; point == 0 && panel < panels; panel++)
            energy += energy_of(right + panel * factors.panel, depth);
          is_begun = true;
        });
        if (!is_begun) clear(result, products_.slot);
      }
    return energy;
  }

  void write_outputs(Range filters) {
    const Index phases = each(tiling_, &Axis::phases);
    Int tile = 0;
    for (const Run* run = runs; run < runs + run_count; tile += run++->tiles()) {
      const Region whole(tiling_, &Axis::output, *run);
      for (Int d = 0; d < phases[DEPTH]; d++)
        for (Int h = 0; h < phases[HEIGHT]; h++) {
          Region region = whole;
          region.first.along[DEPTH] += d, region.step.along[DEPTH] *= phases[DEPTH];
          region.first.along[HEIGHT] += h, region.step.along[HEIGHT] *= phases[HEIGHT];
          const TileMatrices products =
              products_ + (tile * PANEL + (d * phases[HEIGHT] + h) * phases[WIDTH] * products_.slot);
          for (Int panel = 0; panel < panels_of(filters.size()); panel++) {
            transform_products(tiling_, region, *run, products + panel * tiling_.block * PANEL, stage_);
            finish(region, filters.piece(panel, PANEL_CHANNELS) + group_ * plan_.filters);
          }
        }
    }
  }

  // The epilogue of a staged panel of outputs, and their way into the result.
  OUT_OF_LINE void finish(const Region& region, Range filters) {
    const Bounded &bias = operands_.bias, &residual = operands_.residual, &output = operands_.output;
    Floats *const addends = stage_ + region.positions * PANEL, biases[PANEL] = {};
    const Int step = bias.channel_stride;
    if (bias) copy<READ>(bias, {filters.begin * step, step, 0, filters.size(), 1, PANEL}, biases);
    if (residual) stage_region(region, residual, filters, addends);
    region.each_row(output, filters, [&](const Row& row, Int place) INLINE_LAMBDA {
      Floats* z = stage_ + place * PANEL;
      if (bias || residual) add(z, row.count, biases, residual ? addends + place * PANEL : nullptr);
      if (plan_.activation.kind) activate(plan_.activation, z, row.count * PANEL);
      copy<WRITE>(output, row, z);
    });
  }

  INLINE static void add(Floats* __restrict z, Int count, const Floats* biases, const Floats* addends) {
    for (Int i = 0; i < count * PANEL; i += PANEL) {
      UNROLL for (int v = 0; v < PANEL; v++)
        z[i + v] += addends ? biases[v] + addends[i + v] : biases[v];
    }
  }

  const Plan& plan_;
  const Tiling& tiling_;
  const Operands& operands_;
  const Int group_, points_, pieces_, phases_;
  Int tiles_ = 0;
  TileMatrices inputs_, products_;
  Floats *filters_, *stage_, *energies_;
  Run* next_runs_;
  PrefetchQueue queue_;
};
