// Depthwise convolution of any rank, stride and dilation, with channels across the lanes of a vector. Where
// a group has a few channels, its members, the lanes hold groups, and the members take turns.
//
// The work is cut into tiles: a box of positions, of one sample, for some blocks of lanes. Block by block,
// the box is staged in the cache as floats with their padding, so one set of loops, compiled once, serves
// every layout, dtype and filter, and no lane is lost on a narrow image. Only a light filter reads
// channels-last floats where they lie. Meanwhile the next tile arrives from memory. The backward takes all
// gradients from a block while it is at hand.
//
// Transposing channels-first tensors is much of a light filter's work. Where their rows fill the vectors, a
// block is therefore a single channel, staged as a sheet (see stage.h), and the same loops run on that.
#include "../simd/activations.h"
#include "filters.h"
#include "lookahead.h"
#include "sweeps.h"

struct Plan {
  Threads threads;
  Activation activation;
  Int transposed;
  Int batch, groups, x_members, y_members;
  Axis axes[3];
  Int extent[3];  // of a tile, in positions of y
  Int patience;   // the least work for each piece that is prefetched; 0 if none is
  Int streams;    // whether the result is too large to be worth caching
  Int paired;     // see pairs.h
  Int views;      // whether the filter is light, and has one segment for each class of taps in a row
  Int sheets;     // whether the stages are
  Int margin;     // theirs
  Int bundle;     // blocks in a tile
  Int parts;      // into which the backward cuts the sums of a bundle

  Blocks blocks() const { return Blocks(sheets ? groups * LANES : groups, true); }
  Int bundles() const { return ceil_div(blocks().end, bundle); }
  Int tiles(int dim) const { return ceil_div(axes[dim].y_size, extent[dim]); }
  Int tiles() const { return tiles(DEPTH) * tiles(HEIGHT) * tiles(WIDTH); }
  Box taps() const { return {{{0, axes[DEPTH].taps}, {0, axes[HEIGHT].taps}, {0, axes[WIDTH].taps}}}; }
  Members members() const { return {x_members, y_members, transposed ? x_members : y_members}; }
  Filters filters(Int copies) const { return Filters(blocks(), taps(), copies, members(), sheets); }

  // The box that this one of a result reads.
  OUT_OF_LINE Box sources(Box box, bool transposed) const {
    ROLLED for (int dim = DEPTH; dim <= WIDTH; dim++) box.along[dim] =
        axes[dim].sources(box.along[dim], transposed);
    return box;
  }
};

// A result, which is streamed if its vectors are whole cache lines. Results are dense.
INLINE Tensor result_of(const Plan& plan, const Layout& layout, void* data) {
  Tensor tensor(layout, data);
  tensor.streams = STREAMS_VECTORS && plan.streams && tensor.type == Layout::FLOAT32 &&
                   tensor.channel_stride == 1 && plan.groups % LANES == 0 &&
                   plan.x_members * plan.y_members == 1 && (__UINTPTR_TYPE__)data % CACHE_LINE == 0;
  return tensor;
}

// The tiles of a sample share out both x and y.
struct Tile {
  Blocks blocks;
  Int sample, number;
  bool has_sheets;
  Box x, y;

  OUT_OF_LINE Tile(const Plan& plan, Int bundle, Int sample, Int number)
      : blocks(plan.blocks().group(bundle, plan.bundle)),
        sample(sample),
        number(number),
        has_sheets(plan.sheets) {
    ROLLED for (int dim = WIDTH; dim >= DEPTH; number /= plan.tiles(dim--)) {
      const Axis& axis = plan.axes[dim];
      Range own = y.along[dim] = Range{0, axis.y_size}.piece(number % plan.tiles(dim), plan.extent[dim]);
      const Int shift = (axis.span() + 1 - axis.stride) / 2 - axis.offset;  // to the middle of the windows
      x.along[dim] = Range{own.begin == 0 ? 0 : own.begin * axis.stride + shift,
                           own.end == axis.y_size ? axis.x_size : own.end * axis.stride + shift}
                         .within({0, axis.x_size});
    }
  }

  // Its own y, and the others that read its x.
  OUT_OF_LINE Box readers(const Plan& plan) const {
    Box box = y, others = plan.sources(x, true);
    for (int dim = DEPTH; dim <= WIDTH && others.volume(); dim++) {
      Range &own = box.along[dim], other = others.along[dim];
      own = {min(own.begin, other.begin), max(own.end, other.end)};
    }
    return box;
  }

  OUT_OF_LINE void fetch(Lookahead& lookahead, Direction direction, const Tensor& tensor, Int members,
                         const Box& box) const {
    if (has_sheets) {
      Tensor turned = tensor;
      turned.stride[HEIGHT] = tensor.stride[WIDTH], turned.stride[WIDTH] = tensor.stride[HEIGHT];
      return lookahead.add(direction, turned, sample, blocks,
                           {{box.along[DEPTH], box.along[WIDTH], box.along[HEIGHT]}});
    }
    const Int end = blocks.first(blocks.end - 1) + blocks.lanes(blocks.end - 1);
    lookahead.add(direction, tensor, sample, {blocks.first(blocks.begin) * members, end * members}, box);
  }
};

// Whether each block of a tensor is whole vectors of this type.
INLINE bool has_vectors(const Plan& plan, const Tensor& tensor, Layout::Type type) {
  const bool has_blocks =
      tensor.channel_stride == 1 && plan.groups >= LANES && plan.x_members * plan.y_members == 1;
  return tensor && tensor.type == type && (has_blocks || plan.sheets);
}

// The tensor, if a light filter had better read it where it lies, given the padding and the step of its runs.
OUT_OF_LINE static const Tensor* viewed(const Plan& plan, const Tensor& tensor, Int padding, Int step) {
  // Vectors that are a multiple of 512 bytes apart fall in a few cache sets, which a run overfills.
  const bool is_aliased = tensor.stride[WIDTH] * step * sizeof(float) % 512 == 0;
  return plan.views && padding <= step && !is_aliased && has_vectors(plan, tensor, Layout::FLOAT32) ? &tensor
                                                                                                    : nullptr;
}

// A convolution, with the place for its result: a view of the tensor, if one is given and cheap to store to.
class Result {
 public:
  Stage stage;

  OUT_OF_LINE bool prepare(const Plan& plan, bool transposed, const Stage& source, const Box& box,
                           const Tensor* tensor) {
    stage.is_sheet = source.is_sheet, stage.margin = source.margin;
    const bool rounds = HAS_BFLOAT16 && tensor && has_vectors(plan, *tensor, Layout::BFLOAT16);
    if (tensor && !rounds && !has_vectors(plan, *tensor, Layout::FLOAT32)) tensor = nullptr;
    const Store store = rounds                      ? Store::BFLOAT16S
                        : tensor && tensor->streams ? Store::STREAMED
                                                    : Store::FLOATS;
    return stage.shape(box, transposed ? plan.x_members : plan.y_members, 0, tensor) &&
           convolution_.prepare(plan.axes, transposed, source, stage, store);
  }

  // The stage is then to be moved to the tensor.
  INLINE void compute(const Stage& source, const Floats* filters, const Floats* biases, const Tensor& tensor,
                      Int sample, const Blocks& block, Pace& pace) {
    stage.aim(tensor, sample, block);
    convolution_.run(source, filters, biases, stage, pace);
  }

  INLINE Int work() const { return convolution_.work(); }

 private:
  Convolution convolution_;
};

// What a thread keeps from tile to tile. Those of one number have the same tables.
struct Workspace {
  Int number = -1;
  Stage x, y;
  Result forward, adjoint;
  Correlation correlation;
  Lookahead lookahead;
  Scratch totals;

  OUT_OF_LINE ~Workspace() {}

  INLINE void begin(const Plan& plan, const Tile& tile) {
    number = tile.number;
    x.paired = y.paired = plan.paired, x.is_sheet = y.is_sheet = plan.sheets,
    x.margin = y.margin = plan.margin;
  }
};

struct ConvolveCall {
  Plan plan;
  Layout input, weight, bias, residual, output;
};

EXPORT Status convolve(const ConvolveCall& call, void* input_data, void* weight, void* bias,
                       void* residual_data, void* output_data) {
  const Plan& plan = call.plan;
  const Tensor input(call.input, input_data), residual(call.residual, residual_data);
  const Tensor output = result_of(plan, call.output, output_data);
  Filters filters = plan.filters(1);
  if (!filters) return OUT_OF_MEMORY;
  filters.read({call.weight, weight}, {call.bias, bias});

  const bool transposed = plan.transposed, is_bare = !residual && plan.activation.kind == Activation::NONE;
  const Int source_members = transposed ? plan.y_members : plan.x_members, members = plan.members().biases;
  const Int tiles = plan.tiles(), bundles = plan.bundles(), items = plan.batch * bundles * tiles;
  auto tile_of = [&](Int item) {
    return Tile(plan, item / tiles % bundles, item / tiles / bundles, item % tiles);
  };
  auto fetch = [&](const Tile& tile, Lookahead& lookahead) OUT_OF_LINE {
    const Box& box = transposed ? tile.x : tile.y;
    tile.fetch(lookahead, WRITE, output, members, box);
    tile.fetch(lookahead, READ, input, source_members, plan.sources(box, transposed));
    tile.fetch(lookahead, READ, residual, members, box);
  };
  return in_parallel<Workspace>(plan.threads, items, [&](Int item, Workspace& space) {
    const Tile tile = tile_of(item);
    Stage &source = space.x, &terms = space.y, &sums = space.forward.stage;
    if (space.number < 0 && plan.patience) fetch(tile, space.lookahead);
    if (space.number != tile.number) {
      const Box& box = transposed ? tile.x : tile.y;
      space.begin(plan, tile);
      const Int gap = padding(plan.axes[WIDTH], box.along[WIDTH], transposed);
      const Tensor* view = viewed(plan, input, gap, transposed ? 1 : plan.axes[WIDTH].stride);
      if (!source.shape(plan.sources(box, transposed), source_members, gap, view) ||
          !terms.shape(box, residual ? members : 0) ||
          !space.forward.prepare(plan, transposed, source, box, is_bare ? &output : nullptr)) {
        return false;
      }
    }
    space.lookahead.finish();
    if (plan.patience && item + 1 < items) {
      fetch(tile_of(item + 1), space.lookahead);
      space.lookahead.spread(plan.patience, tile.blocks.size() * (source.work() + terms.work() +
                                                                  space.forward.work() + sums.work()));
    }
    for (Int i = 0; i < tile.blocks.size(); i++) {
      const Blocks block = tile.blocks.group(i, 1);
      source.move<READ>(input, tile.sample, block, space.lookahead);
      source.pair();
      space.forward.compute(source, filters.of(block.begin), filters.biases(block.begin), output, tile.sample,
                            block, space.lookahead);
      terms.move<READ>(residual, tile.sample, block, space.lookahead);
      Filters::add(terms.data, terms.vectors(), sums.data);
      activate(plan.activation, sums.data, sums.vectors());
      sums.move<WRITE>(output, tile.sample, block, space.lookahead);
    }
    return true;
  });
}

struct BackwardCall {
  Plan plan;
  Layout grad_output, input, weight, bias, grad_input, grad_weight, grad_bias;
};

// Calls `function(member, d, h)` for the rows of vectors in a box of a stage.
template <class Function>
INLINE void each_row(const Stage& stage, const Box& box, Function function) {
  for (Int member = 0; member < stage.members; member++) {
    for (Int d = box.along[DEPTH].begin; d < box.along[DEPTH].end; d++) {
      for (Int h = box.along[HEIGHT].begin; h < box.along[HEIGHT].end; h += stage.hop())
        function(member, d, h);
    }
  }
}

// From the gradient of the output to that of the pre-activation `z`.
OUT_OF_LINE static void before_activation(const Activation& activation, const Stage& z, const Stage& grads) {
  const Range width = z.box.along[WIDTH];
  const Int column = z.pitch[WIDTH] / sizeof(Floats);
  each_row(z, z.box, [&](Int member, Int d, Int h) {
    if (z.is_sheet && h > 0) return;  // its planes go whole, and their margins stay zero
    activate_backward(activation, (Floats*)z.at(member, d, h, width.begin),
                      (Floats*)grads.at(member, d, h, width.begin), width.size() * column);
  });
}

OUT_OF_LINE static void add_bias_gradient(const Stage& grads, const Box& box, Floats* totals) {
  each_row(grads, box, [&](Int member, Int d, Int h) {
    const char* grad = grads.at(member, d, h, box.along[WIDTH].begin);
    auto next = [&, step = grads.pitch[WIDTH]]() { return load((const float*)((grad += step) - step)); };
    Floats sums[4] = {};
    Int left = box.along[WIDTH].size();
    for (; left >= 4; left -= 4) UNROLL for (int i = 0; i < 4; i++) sums[i] += next();
    ROLLED for (; left > 0; left--) sums[0] += next();
    totals[member] += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  });
}

EXPORT Status backward(const BackwardCall& call, void* grad_output_data, void* input_data, void* weight,
                       void* bias, void* grad_input_data, void* grad_weight, void* grad_bias) {
  const Plan& plan = call.plan;
  const bool activated = plan.activation.kind != Activation::NONE;
  const Tensor grad_output(call.grad_output, grad_output_data);
  const Tensor grad_input = result_of(plan, call.grad_input, grad_input_data);
  const Tensor input(call.input, activated || grad_weight ? input_data : nullptr);
  Filters filters = plan.filters(1), sums = plan.filters(plan.parts);
  if (!filters || !sums) return OUT_OF_MEMORY;
  filters.read({call.weight, weight}, {call.bias, bias});

  const Int tiles = plan.tiles(), bundles = plan.bundles(), items = plan.parts * bundles;
  auto share_of = [&](Int item) { return Range{0, plan.batch * tiles}.share(item / bundles, plan.parts); };
  auto tile_of = [&](Int item, Int i) { return Tile(plan, item % bundles, i / tiles, i % tiles); };
  auto grads_of = [&](const Tile& tile) { return grad_input ? tile.readers(plan) : tile.y; };

  auto fetch = [&](const Tile& tile, Lookahead& lookahead) OUT_OF_LINE {
    const Box y = grads_of(tile);
    tile.fetch(lookahead, WRITE, grad_input, plan.x_members, tile.x);
    tile.fetch(lookahead, READ, grad_output, plan.y_members, y);
    tile.fetch(lookahead, READ, input, plan.x_members, plan.sources(activated ? y : tile.y, false));
  };
  auto prepare = [&](const Tile& tile, Workspace& space) OUT_OF_LINE {
    const Box y = grads_of(tile), &from_x = activated ? y : tile.y;
    const Axis& axis = plan.axes[WIDTH];
    const Int x_gap =
        max(padding(axis, from_x.along[WIDTH], false), padding(axis, tile.y.along[WIDTH], false));
    const Int y_gap = grad_input ? padding(axis, tile.x.along[WIDTH], true) : 0;
    space.begin(plan, tile);
    return space.x.shape(plan.sources(from_x, false), input ? plan.x_members : 0, x_gap,
                         viewed(plan, input, x_gap, axis.stride)) &&
           space.y.shape(y, plan.y_members, y_gap,
                         activated ? nullptr : viewed(plan, grad_output, y_gap, 1)) &&
           (!activated || space.forward.prepare(plan, false, space.x, y, nullptr)) &&
           (!grad_input || space.adjoint.prepare(plan, true, space.y, tile.x, &grad_input)) &&
           space.correlation.prepare(plan.axes, space.x, space.y, tile.y);
  };

  Status status = in_parallel<Workspace>(plan.threads, items, [&](Int item, Workspace& space) {
    const Range share = share_of(item), blocks = plan.blocks().group(item % bundles, plan.bundle);
    clear(sums.of(blocks.begin, item / bundles), blocks.size() * sums.pitch);
    Floats* totals = space.totals.reserve(sums.pitch);
    for (Int number = share.begin; number < share.end; number++) {
      const Tile tile = tile_of(item, number);
      if (space.number < 0 && plan.patience) fetch(tile, space.lookahead);
      if (!totals || (space.number != tile.number && !prepare(tile, space))) return false;
      Lookahead& lookahead = space.lookahead;
      lookahead.finish();
      if (const bool is_last = number + 1 == share.end; plan.patience && item + is_last < items) {
        fetch(tile_of(item + is_last, is_last ? share_of(item + 1).begin : number + 1), lookahead);
        lookahead.spread(
            plan.patience,
            blocks.size() * (space.x.work() + space.y.work() + (activated ? space.forward.work() : 0) +
                             (grad_input ? space.adjoint.work() + space.adjoint.stage.work() : 0) +
                             (grad_weight ? space.correlation.work(plan.x_members * plan.y_members) : 0)));
      }
      for (Int i = 0; i < blocks.size(); i++) {
        const Blocks block = tile.blocks.group(i, 1);
        const Floats* filter = filters.of(block.begin);
        space.y.move<READ>(grad_output, tile.sample, block, space.lookahead);
        if (activated) {
          space.x.move<READ>(input, tile.sample, block, space.lookahead);
          space.forward.compute(space.x, filter, filters.biases(block.begin), input, tile.sample, block,
                                lookahead);
          before_activation(plan.activation, space.forward.stage, space.y);
        }
        // Summing by band, by tile and then by part keeps the rounding error of a long sum small.
        clear(totals, sums.pitch);
        if (grad_bias) add_bias_gradient(space.y, tile.y, totals + sums.pitch - plan.y_members);
        space.y.pair();
        if (grad_input) {
          space.adjoint.compute(space.y, filter, nullptr, grad_input, tile.sample, block, lookahead);
          space.adjoint.stage.move<WRITE>(grad_input, tile.sample, block, lookahead);
        }
        if (grad_weight) {
          if (!activated) space.x.move<READ>(input, tile.sample, block, lookahead);
          space.x.pair();
          space.correlation.run(space.x, space.y, totals, lookahead);
        }
        Filters::add(totals, sums.pitch, sums.of(block.begin, item / bundles));
      }
    }
    return true;
  });
  if (status == DONE)
    sums.write_sum(plan.threads, {call.grad_weight, grad_weight}, {call.grad_bias, grad_bias});
  return status;
}
