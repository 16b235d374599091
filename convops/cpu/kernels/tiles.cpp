// Depthwise convolution of any rank, stride and dilation, with channels across the lanes of a vector.
//
// The work is cut into tiles: a box of positions, of one sample, for a group of channel blocks. A
// channels-last tensor is used where it lies. Of any other, the box is copied to scratch that stays in
// the cache, transposed on the way, so one set of loops serves every layout and no lane is lost on a
// narrow image. The backward takes all gradients from a tile while it is in the cache.
//
// Compiled with:
//   PASS          FORWARD, ADJOINT, BACKWARD or ACTIVATED_BACKWARD
//   ELEMENT       the type of the tensors if all are used in place, and otherwise float
//   TAPS, STRIDE  along the width; 1 and 1 serve every problem, with more loads
//   SPLIT         1 if a filter row may have a multiple of TAPS
//   LONGEST_RUN   in vectors
#include "activations.h"
#include "sweeps.h"

#define FORWARD 0
#define ADJOINT 1
#define BACKWARD 2
#define ACTIVATED_BACKWARD 3

using Element = ELEMENT;
constexpr Layout::Type ELEMENT_TYPE = __is_same(Element, float)      ? Layout::FLOAT32
                                      : __is_same(Element, BFloat16) ? Layout::BFLOAT16
                                                                     : Layout::FLOAT16;

struct Plan {
  Threads threads;
  Activation activation;
  Int batch, channels;
  Axis axes[3];
  Int extent[3];  // of a tile, in positions of y
  Int prefetches;
  Int group;  // blocks in a tile
  Int parts;  // into which the backward cuts the sums of a group

  Blocks blocks() const { return Blocks(channels, true); }
  Int groups() const { return ceil_div(blocks().end, group); }
  Int tiles(int dim) const { return ceil_div(axes[dim].y_size, extent[dim]); }
  Int tiles() const { return tiles(DEPTH) * tiles(HEIGHT) * tiles(WIDTH); }
  Box taps() const { return {{{0, axes[DEPTH].taps}, {0, axes[HEIGHT].taps}, {0, axes[WIDTH].taps}}}; }
};

// The tiles of a sample share out both x and y.
class Tile {
 public:
  Box x, y;

  Tile(const Plan& plan, const Blocks& blocks, Int sample, Int number)
      : plan_(plan), blocks_(blocks), sample_(sample) {
    for (int dim = WIDTH; dim >= DEPTH; number /= plan.tiles(dim--)) {
      const Axis& axis = plan.axes[dim];
      Range own = y.along[dim] = Range{0, axis.y_size}.piece(number % plan.tiles(dim), plan.extent[dim]);
      x.along[dim] = Range{own.begin == 0 ? 0 : own.begin * axis.stride - axis.offset,
                           own.end == axis.y_size ? axis.x_size : own.end * axis.stride - axis.offset}
                         .within({0, axis.x_size});
    }
  }

  Box read_by(Box box) const {
    for (int dim = DEPTH; dim <= WIDTH; dim++) box.along[dim] = plan_.axes[dim].read_by(box.along[dim]);
    return box;
  }

  // Its own y, and the others that read its x.
  Box readers() const {
    Box box = y;
    for (int dim = DEPTH; dim <= WIDTH; dim++) {
      Range others = plan_.axes[dim].readers_of(x.along[dim]), &own = box.along[dim];
      if (others.size()) own = {min(own.begin, others.begin), max(own.end, others.end)};
    }
    return box;
  }

  // The vectors of scratch that a box needs.
  Int room(const Box& box) const { return box.volume() * blocks_.size(); }
  Int room(const Tensor& tensor, const Box& box) const { return !tensor || in_place(tensor) ? 0 : room(box); }

  // Takes scratch for a sweep and `vectors` more.
  bool reserve(Scratch& scratch, Int vectors) {
    Int rows = plan_.axes[DEPTH].taps * plan_.axes[HEIGHT].taps;
    free_ = scratch.reserve(vectors + ceil_div(rows * sizeof(FilterRow), sizeof(Floats)));
    rows_ = (FilterRow*)(free_ + vectors);
    return free_;
  }

  Sweep sweep() const { return {plan_.axes, blocks_, rows_}; }

  Floats* take(Int vectors) { return (free_ += vectors) - vectors; }

  template <class Type = float>
  View<Type> blank(const Box& box) {
    Int row = box.along[WIDTH].size() * LANES, plane = box.along[HEIGHT].size() * row;
    Int block = box.volume() * LANES;
    View<Type> view{(Type*)take(room(box)), box, 0, {plane, row, LANES}, block, blocks_.end * block};
    view.origin = -blocks_.begin * block;
    for (int dim = DEPTH; dim <= WIDTH; dim++) view.origin -= box.along[dim].begin * view.stride[dim];
    return view;
  }

  // Where to put a result, which `close` then delivers.
  View<Element> open(const Tensor& tensor, const Box& box) {
    if (tensor && !in_place(tensor)) return blank<Element>(box);
    const Int* stride = tensor.stride;
    return {(Element*)tensor.data,
            box,
            sample_ * tensor.batch_stride,
            {stride[0], stride[1], stride[2]},
            LANES,
            plan_.channels - LANES,
            bool(plan_.prefetches),
            plan_.groups() == 1 && stride[WIDTH] == plan_.channels};
  }

  void close(const Tensor& tensor, const View<Element>& view) const { copy<WRITE>(tensor, view); }

  View<Element> read(const Tensor& tensor, const Box& box) {
    View<Element> view = open(tensor, box);
    copy<READ>(tensor, view);
    return view;
  }

 private:
  static constexpr bool COPIES = ELEMENT_TYPE == Layout::FLOAT32;

  bool in_place(const Tensor& tensor) const {
    return !COPIES || (tensor.type == ELEMENT_TYPE && tensor.channel_stride == 1 && plan_.channels >= LANES);
  }

  template <Direction DIRECTION>
  void copy(const Tensor& tensor, const View<Element>& view) const {
    if (!tensor || in_place(tensor)) return;
    move<DIRECTION>(tensor, blocks_, sample_, view.box, (Floats*)view.data, view.box.volume());
  }

  const Plan& plan_;
  Blocks blocks_;
  Int sample_;
  Floats* free_;
  FilterRow* rows_;
};

template <int LENGTH, class Type>
INLINE void store_run(const Strip<Type>& target, Int block, Mask present, const Floats (&values)[LENGTH]) {
  target.template prefetch<LENGTH>(block);
  target.template each<LENGTH>(block, present, [&](int r, Type* at) INLINE_LAMBDA { store(at, values[r]); });
}

#if PASS == FORWARD || PASS == ADJOINT

struct Call {
  Plan plan;
  Layout input, weight, bias, residual, output;
};

template <class Pass>
static Status convolve(const Plan& plan, Tensor input, Tensor weight, Tensor bias, Tensor residual,
                       Tensor output) {
  Filters filters(plan.blocks(), plan.taps());
  if (!filters) return OUT_OF_MEMORY;
  filters.read(weight, bias);
  Int tiles = plan.tiles(), groups = plan.groups();
  return in_parallel(plan.threads, plan.batch * groups * tiles, [&](Int item, Scratch& scratch) {
    Tile tile(plan, plan.blocks().group(item / tiles % groups, plan.group), item / tiles / groups,
              item % tiles);
    Box from = Pass::TRANSPOSED ? tile.readers() : tile.read_by(tile.y),
        to = Pass::TRANSPOSED ? tile.x : tile.y;
    if (!tile.reserve(scratch, tile.room(input, from) + tile.room(residual, to) + tile.room(output, to))) {
      return false;
    }
    View<Element> source = tile.read(input, from), addend = tile.read(residual, to),
                  target = tile.open(output, to);
    const bool adds = bool(residual);
    tile.sweep().convolve<Pass, true>(source, filters, to, [=, &plan](const Run& run) INLINE_LAMBDA {
      constexpr int LENGTH = Pass::LENGTH;
      Strip<Element> terms = adds ? addend.strip<LENGTH>(run) : Strip<Element>{},
                     results = target.strip<LENGTH>(run);
      return [=, &plan](Int block, Floats(&sums)[LENGTH]) INLINE_LAMBDA {
        if (adds) {
          terms.prefetch<LENGTH>(block);
          terms.each<LENGTH>(block, run.present,
                             [&](int r, const Element* at) INLINE_LAMBDA { sums[r] += load(at); });
        }
        activate(plan.activation, sums);
        store_run(results, block, run.present, sums);
      };
    });
    tile.close(output, target);
    return true;
  });
}

EXPORT Status run(const Call& call, void* input, void* weight, void* bias, void* residual, void* output) {
#if PASS == FORWARD
  using Pass = Forward;
#else
  using Pass = Adjoint;
#endif
  return convolve<Pass>(call.plan, {call.input, input}, {call.weight, weight}, {call.bias, bias},
                        {call.residual, residual}, {call.output, output});
}

#else

struct Call {
  Plan plan;
  Layout grad_output, input, weight, bias, grad_input, grad_weight, grad_bias;
};

constexpr bool ACTIVATED = PASS == ACTIVATED_BACKWARD;

// The gradient of the pre-activation, which is recomputed, over the box of `grad_output`.
static auto before_activation(const Plan& plan, Tile& tile, const View<Element>& grad_output,
                              const View<Element>& input, const Filters& filters) {
  if constexpr (ACTIVATED) {
    View<float> result = tile.blank(grad_output.box);
    tile.sweep().convolve<Forward, true>(
        input, filters, result.box, [=, &plan](const Run& run) INLINE_LAMBDA {
          Strip<Element> given = grad_output.strip<RUN>(run);
          Strip<float> results = result.strip<RUN>(run);
          return [=, &plan](Int block, Floats(&sums)[RUN]) INLINE_LAMBDA {
            Floats grads[RUN] = {};
            given.prefetch<RUN>(block);
            given.each<RUN>(block, run.present,
                            [&](int r, const Element* at) INLINE_LAMBDA { grads[r] = load(at); });
            activate_backward(plan.activation, sums, grads);
            store_run(results, block, run.present, grads);
          };
        });
    return result;
  } else {
    return grad_output;
  }
}

static Status backward(const Plan& plan, Tensor grad_output, Tensor input, Tensor weight, Tensor bias,
                       Tensor grad_input, Tensor grad_weight, Tensor grad_bias) {
  Filters filters(plan.blocks(), plan.taps()), sums(plan.blocks(), plan.taps(), plan.parts);
  if (!filters || !sums) return OUT_OF_MEMORY;
  filters.read(weight, bias);
  Int tiles = plan.tiles(), groups = plan.groups();
  Status status = in_parallel(plan.threads, plan.parts * groups, [&](Int item, Scratch& scratch) {
    Blocks blocks = plan.blocks().group(item % groups, plan.group);
    Floats* part = sums.of(blocks.begin, item / groups);
    Int count = blocks.size() * sums.pitch;
    clear(part, count);
    Range share = Range{0, plan.batch * tiles}.share(item / groups, plan.parts);
    for (Int number = share.begin; number < share.end; number++) {
      Tile tile(plan, blocks, number / tiles, number % tiles);
      Box y = grad_input ? tile.readers() : tile.y, x = tile.read_by(ACTIVATED ? y : tile.y);
      Int room = tile.room(grad_output, y) + tile.room(input, x) + tile.room(grad_input, tile.x);
      if (!tile.reserve(scratch, room + (ACTIVATED ? tile.room(y) : 0) + count)) return false;
      View<Element> source = tile.read(input, x);
      auto grads = before_activation(plan, tile, tile.read(grad_output, y), source, filters);
      source.prefetches &= !ACTIVATED;  // it is in the cache by now
      if (grad_input) {
        View<Element> target = tile.open(grad_input, tile.x);
        tile.sweep().convolve<Adjoint, false>(grads, filters, tile.x, [=](const Run& run) INLINE_LAMBDA {
          return [=, results = target.strip<Adjoint::LENGTH>(run)](Int block, auto& sums) INLINE_LAMBDA {
            store_run(results, block, run.present, sums);
          };
        });
        tile.close(grad_input, target);
      }
      if (grad_weight || grad_bias) {
        // Summing by run, by tile and then by part keeps the rounding error of a long sum small.
        Floats* totals = tile.take(count);
        clear(totals, count);
        tile.sweep().correlate(source, grads, tile.y, totals, sums.pitch);
        Filters::add(totals, count, part);
      }
    }
    return true;
  });
  if (status == DONE) sums.write_sum(plan.threads, grad_weight, grad_bias);
  return status;
}

EXPORT Status run(const Call& call, void* grad_output, void* input, void* weight, void* bias,
                  void* grad_input, void* grad_weight, void* grad_bias) {
  return backward(call.plan, {call.grad_output, grad_output}, {call.input, input}, {call.weight, weight},
                  {call.bias, bias}, {call.grad_input, grad_input}, {call.grad_weight, grad_weight},
                  {call.grad_bias, grad_bias});
}

#endif
