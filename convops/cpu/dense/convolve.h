// Dense convolution and its adjoint by Toom-Cook.
//
// An item is a block of tiles. Its inputs are transformed once, to a matrix of tiles × channels for each
// point. Then, a block of filters at a time, each is multiplied by that point's channels × filters, and the
// products are transformed back, through the epilogue, into the output. Only the filters pass through the
// last-level cache, so a block has as many tiles as it takes to hide that.
//
// Filters are packed once for the call, or beforehand by `pack`; or, if they are large, by each item as it
// needs them. No sum depends on where a block ends, so the planner may cut the tiles to suit the threads.
#pragma once
#include "block.h"

// Computes some runs again, directly: by the tiling whose transforms are the identity, and whose tiles are
// outputs.
static bool repair(const Plan& plan, const Operands& operands, Int group, const Run* runs, Int count,
                   Range filters, Workspace& space) {
  const Tiling &tiling = plan.tiling, &direct = plan.direct;
  Block block(plan, direct, operands, group, space);
  bool* table = space.live.reserve_for<bool>(LivePieces::count(direct));
  if (!block.has_memory() || !table) return false;
  const LivePieces live(direct, table);
  Int tiles = 0;
  auto flush = [&]() {
    block.transform_inputs();
    for (Int i = 0; i < ceil_div(filters.size(), direct.filter_block); i++)
      block.convolve(filters.piece(i, direct.filter_block), live, nullptr);
    block.run_count = tiles = 0;
  };
  const Index outputs = each(tiling, &Axis::outputs);
  for (const Run* run = runs; run < runs + count; run++) {
    const Int rows = outputs[DEPTH] * outputs[HEIGHT], length = run->length * outputs[WIDTH];
    for (Int row = 0; row < rows; row++)
      for (Int residue = 0; residue < run->interleaved; residue++) {
        for (Int x = 0; x < length; x += direct.run) {
          const Index tile = {{run->tile[DEPTH] * outputs[DEPTH] + row / outputs[HEIGHT],
                               run->tile[HEIGHT] * outputs[HEIGHT] + row % outputs[HEIGHT],
                               run->tile[WIDTH] * outputs[WIDTH] + x}};
          Run part = {run->sample, tile, run->residue, min(length - x, direct.run), 1};
          part.residue.along[WIDTH] += residue;
          if (tiles + part.length > direct.block) flush();
          block.runs[block.run_count++] = part, tiles += part.length;
        }
      }
  }
  flush();
  return true;
}

EXPORT Status pack(const Plan& plan, void* weight, Floats* packed) {
  const Tiling& tiling = plan.tiling;
  const Index blocks = {{plan.groups, ceil_div(plan.filters, tiling.filter_block),
                         ceil_div(plan.channels, tiling.channel_block)}};
  return in_parallel({plan.threads.parallel_for, 1}, blocks.volume(), [&](Int item, Scratch& scratch) {
    const Index at = blocks.unflattened(item);
    const Range filters = Range{0, plan.filters}.piece(at[1], tiling.filter_block);
    const Range channels = Range{0, plan.channels}.piece(at[2], tiling.channel_block);
    const PackedBlock block(tiling, filters.size(), channels.size(),
                            packed + packed_offset(plan, at[0], at[1], at[2]));
    Floats* memory = scratch.reserve(FilterPasses<READ>::vectors(tiling));
    if (memory) pack_block(plan, tiling, {plan.weight, weight}, at[0], filters, channels, block, memory);
    return memory != nullptr;
  });
}

// `packed` is what `pack` gave, or null.
EXPORT Status convolve(const Plan& plan, void* input, void* weight, void* bias, void* residual, void* output,
                       Floats* packed) {
  const Tiling& tiling = plan.tiling;
  const Operands operands = {{plan.input, input},
                             {plan.weight, weight},
                             {plan.bias, bias},
                             {plan.residual, residual},
                             {plan.output, output}};
  Scratch table, filters;
  if (tiling.packs_once && !packed) {
    packed = filters.reserve(packed_offset(plan, plan.groups, 0, 0));
    if (!packed || pack(plan, weight, packed) != DONE) return OUT_OF_MEMORY;
  }
  bool* flags = table.reserve_for<bool>(LivePieces::count(tiling));
  if (!flags) return OUT_OF_MEMORY;
  const LivePieces live(tiling, flags);
  const Range tiles = {0, plan.batch * each(tiling, &Axis::tiles).volume()}, all = {0, plan.filters};
  const Index items = {{plan.groups, tiling.parts, ceil_div(tiles.size(), tiling.block)}};
  struct Memory {
    Workspace transformed, direct;
  };
  return in_parallel<Memory>(plan.threads, items.volume(), [&](Int item, Memory& memory) {
    const Index at = items.unflattened(item);
    Block block(plan, tiling, operands, at[0], memory.transformed);
    if (!block.has_memory()) return false;
    block.run_count = cut_into_runs(tiling, tiles.piece(at[2], tiling.block), block.runs);
    block.transform_inputs();
    const Range share = Range{0, ceil_div(plan.filters, tiling.filter_block)}.share(at[1], tiling.parts);
    for (Int i = share.begin; i < share.end; i++) {
      const Range some = all.piece(i, tiling.filter_block);
      block.look_ahead(some, packed ? Range{} : all.piece(i + 1, tiling.filter_block),
                       i + 1 == share.end ? tiles.piece(at[2] + 1, tiling.block) : Range{});
      const bool is_tame = block.convolve(some, live, packed);
      if (!is_tame && !repair(plan, operands, at[0], block.runs, block.run_count, some, memory.direct))
        return false;
    }
    const Range mine = Range{share.begin * tiling.filter_block, share.end * tiling.filter_block}.within(all);
    return !block.failed_count ||
           repair(plan, operands, at[0], block.failed, block.failed_count, mine, memory.direct);
  });
}
