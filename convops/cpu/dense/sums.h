// The sums of a weight's gradient at all points, for one block of channels and filters.
#pragma once
#include "../simd/threads.h"
#include "filters.h"
#include "guard.h"
#include "multiply.h"
#include "tiles.h"

struct SumsWorkspace {
  Scratch inputs, grads, sums, stage, energies, runs, scales;
};

class Sums {
 public:
  double noise = 0;  // Σ over tiles of the energy of the input times that of the gradient

  OUT_OF_LINE Sums(const Plan& plan, const Tiling& tiling, Int group, Range filters, Range channels,
                   SumsWorkspace& space)
      : plan_(plan),
        tiling_(tiling),
        group_(group),
        filters_(filters),
        channels_(channels),
        points_(each(tiling, &Axis::points).volume()),
        sums_(tiling, filters.size(), channels.size(), space.sums.reserve(PackedBlock::vectors(tiling))) {
    const Int piece = panels_of(channels.size()) * PANEL,
              row = staggered(each(tiling, &Axis::pieces).volume() * piece);
    const Int positions = max(stage_positions(tiling, &Axis::input), stage_positions(tiling, &Axis::output));
    inputs_ = {nullptr, staggered(tiling.block * row), row, piece};
    grads_ = {nullptr, staggered(panels_of(filters.size()) * tiling.block * PANEL), PANEL, 0};
    inputs_.data = space.inputs.reserve(points_ * inputs_.point);
    grads_.data = space.grads.reserve(points_ * grads_.point);
    stage_ = space.stage.reserve(max(3 * PANEL * positions, FilterPasses<WRITE>::vectors(tiling)));
    energies_ = space.energies.reserve(Energies::vectors(positions));
    runs_ = space.runs.reserve_for<Run>(tiling.block), scales_ = space.scales.reserve_for<float>(tiling.run);
  }

  bool has_memory() const {
    return sums_.data && inputs_.data && grads_.data && stage_ && energies_ && runs_ && scales_;
  }

  OUT_OF_LINE void add(const Bounded& input, const Bounded& grad_output, Range tiles, Range next,
                       const LivePieces& live) {
    const Int count = cut_into_runs(tiling_, tiles, runs_);
    for (Int i = 0, tile = 0; i < count; tile += runs_[i++].tiles()) {
      transform_inputs(input, runs_[i], tile);
      transform_grads(grad_output, runs_[i], tile);
    }
    PrefetchQueue queue;
    for (Int i = 0, runs = cut_into_runs(tiling_, next, runs_); i < runs; i++) {
      queue.add({tiling_, &Axis::input, runs_[i]}, input, channels_ + group_ * plan_.channels);
      queue.add({tiling_, &Axis::output, runs_[i]}, grad_output, filters_ + group_ * plan_.filters);
    }
    queue.pace(points_ * sums_.phase / PANEL * tiles.size() / ROWS + 1);
    const bool adjoin = channels_.size() % PANEL_CHANNELS == 0;
    for (Int point = 0; point < points_; point++) {
      live.each_range(point, 0, adjoin, [&](Range pieces) INLINE_LAMBDA {
        const Product product = {pieces.size() * channels_.size(),
                                 tiles.size(),
                                 panels_of(filters_.size()),
                                 1,
                                 inputs_.tile * LANES,
                                 tiling_.block * PANEL,
                                 sums_.panel};
        multiply(product, (float*)(inputs_.data + point * inputs_.point + pieces.begin * inputs_.slot),
                 grads_.data + point * grads_.point,
                 sums_.data + point * sums_.point + pieces.begin * sums_.piece, is_begun_, queue);
      });
    }
    is_begun_ = true;
  }

  // Calls `function(filters, channels, stage)` with the gradients of each part of the block, as
  // [channel][tap].
  template <class Function>
  INLINE void to_taps(Function function) {
    FilterPasses<WRITE> passes(tiling_, sums_, stage_);
    each_part(sums_, filters_, channels_, [&](Range filters, Range channels, Floats* packed) INLINE_LAMBDA {
      passes.run(channels.size(), packed);
      function(filters, channels, passes.stage());
    });
  }

 private:
  template <class Function>
  INLINE void each_energy(const Run& run, const Side& side, Energies& energies, Function function) {
    energies.finish();
    for (Int tile = 0, i = 0; tile < run.length; tile++) {
      for (Int residue = 0; residue < run.interleaved; residue++)
        function(i++, energies.of_tile(side, tile, residue));
    }
  }

  void transform_inputs(const Bounded& input, const Run& run, Int tile) {
    const Region region(tiling_, &Axis::input, run);
    Energies energies(region, energies_);
    for (Int panel = 0; panel < panels_of(channels_.size()); panel++) {
      stage_region(region, input, channels_.piece(panel, PANEL_CHANNELS) + group_ * plan_.channels, stage_);
      energies.add(stage_, panel == 0);
      transform_input(tiling_, region, run, stage_, stage_ + region.positions * PANEL,
                      inputs_ + (tile * inputs_.tile + panel * PANEL));
    }
    each_energy(run, tiling_.axes[WIDTH].input, energies, [&](Int i, float energy) { scales_[i] = energy; });
  }

  void transform_grads(const Bounded& grad_output, const Run& run, Int tile) {
    const Region region(tiling_, &Axis::output, run);
    Energies energies(region, energies_);
    for (Int panel = 0; panel < panels_of(filters_.size()); panel++) {
      stage_region(region, grad_output, filters_.piece(panel, PANEL_CHANNELS) + group_ * plan_.filters,
                   stage_);
      energies.add(stage_, panel == 0);
      transform_grad_output(tiling_, region, run, stage_, grads_ + (panel * tiling_.block + tile) * PANEL);
    }
    each_energy(run, tiling_.axes[WIDTH].output, energies,
                [&](Int i, float energy) { noise += double(energy) * scales_[i]; });
  }

  const Plan& plan_;
  const Tiling& tiling_;
  const Int group_;
  const Range filters_, channels_;
  const Int points_;
  const PackedBlock sums_;
  TileMatrices inputs_, grads_;
  Floats *stage_, *energies_;
  Run* runs_;
  float* scales_;
  bool is_begun_ = false;
};
