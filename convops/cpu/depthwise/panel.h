// A panel: one tensor's box of a tile, for a few blocks, as the microkernels address it. It is one of these.
//
// In place  The caller's tensor itself, where its vectors lie whole in memory.
// Blocked   Packed as floats, with a group in each lane. Each channel of a block's groups has a dense box.
// Planar    Packed as floats, with neighbouring positions of one channel in the lanes. The planner has
//           exchanged height and width, so the lanes run along HEIGHT, which is dense in memory. Each such
//           column takes whole vectors, and is followed by at least `margin` zeros that serve as padding.
#pragma once
#include "pairs.h"
#include "tile.h"

// A tensor of the shape of x or of y.
struct Operand : Tensor {
  bool in_place;

  INLINE Operand() : in_place(false) {}
  INLINE Operand(const Image& image, void* data) : Tensor(image.layout, data), in_place(image.in_place) {}
};

class Panel {
 public:
  Box box;
  Int channels;  // of a group
  Layout::Type type;
  Int pitch[3], channel_pitch, block_pitch;  // in bytes
  char* corner;                              // of the box

  // False if there is not enough memory.
  OUT_OF_LINE bool shape(const Plan& plan, const Operand& tensor, const Box& box, Int channels) {
    this->box = box, this->channels = channels, plan_ = &plan, tensor_ = tensor;
    type = tensor.in_place ? tensor.type : Layout::FLOAT32;
    if (!tensor.in_place) return plan.planar ? shape_planar() : shape_blocked();
    ROLLED for (int dim = DEPTH; dim <= WIDTH; dim++) pitch[dim] = tensor.stride[dim] * tensor.bytes();
    channel_pitch = 0, block_pitch = LANES * tensor.bytes();
    return true;
  }

  INLINE Int offset(int dim, Int position) const { return (position - box.along[dim].begin) * pitch[dim]; }
  INLINE char* at(Int block, Int channel, Int d, Int h, Int w) const {
    const Int inside = offset(DEPTH, d) + offset(HEIGHT, h) + offset(WIDTH, w);
    return corner + block * block_pitch + channel * channel_pitch + inside;
  }

  // Turns to some groups of a sample. A result is then computed, and written.
  INLINE void turn_to(Int sample, Range groups) {
    sample_ = sample, groups_ = groups;
    if (!tensor_.in_place) return;
    const Int first = sample * tensor_.batch_stride + groups.begin * tensor_.channel_stride;
    corner = (char*)tensor_.data + first * tensor_.bytes();
    ROLLED for (int dim = DEPTH; dim <= WIDTH; dim++) corner += box.along[dim].begin * pitch[dim];
  }
  INLINE void read(Int sample, Range groups, Prefetcher& prefetcher) {
    turn_to(sample, groups);
    copy<READ>(prefetcher);
  }
  INLINE void write(Prefetcher& prefetcher) const { copy<WRITE>(prefetcher); }

  INLINE Range groups() const { return groups_; }
  INLINE Int blocks() const { return ceil_div(groups_.size(), LANES); }

  // All of a packed panel, for what goes element by element.
  INLINE Floats* vectors() const { return (Floats*)corner; }
  INLINE Int size() const { return blocks() * block_pitch / VECTOR; }

  INLINE void pair_rows() const {
    if (HAS_BFLOAT16 && plan_->paired) make_pairs(vectors(), size(), pitch[HEIGHT] / VECTOR, vectors());
  }

 private:
  static constexpr Int VECTOR = sizeof(Floats);

  INLINE bool shape_blocked() {
    pitch[WIDTH] = VECTOR;
    pitch[HEIGHT] = box.along[WIDTH].size() * VECTOR;
    pitch[DEPTH] = box.along[HEIGHT].size() * pitch[HEIGHT];
    channel_pitch = box.volume() * VECTOR, block_pitch = channels * channel_pitch;
    return (corner = (char*)memory_.reserve(plan_->panel_groups / LANES * block_pitch / VECTOR));
  }

  INLINE bool shape_planar() {
    // Columns a multiple of 16 vectors apart would fall in a few cache sets.
    const Int least = ceil_div(box.along[HEIGHT].size() + plan_->margin, LANES);
    const Int column = least + (least % 16 == 0);
    pitch[HEIGHT] = sizeof(float);
    pitch[WIDTH] = column * VECTOR;
    pitch[DEPTH] = box.along[WIDTH].size() * pitch[WIDTH];
    channel_pitch = block_pitch = box.along[DEPTH].size() * pitch[DEPTH];
    const Int all = block_pitch / VECTOR + 2 * column;  // the lanes beyond a column read its neighbours
    Floats* first = memory_.reserve(all);
    if (!first) return false;
    clear(first, all);
    corner = (char*)(first + column);
    return true;
  }

  template <Direction DIRECTION>
  INLINE void copy(Prefetcher& prefetcher) const {
    if (tensor_.in_place || !box.volume()) return;
    if (plan_->planar) copy_planar<DIRECTION>(prefetcher);
    else copy_blocked<DIRECTION>(prefetcher);
  }

  template <Direction DIRECTION>
  OUT_OF_LINE void copy_blocked(Prefetcher& prefetcher) const {
    // Channels-last groups of several channels come as the vectors that hold them, which are then sorted.
    const bool sorts = can_deal(channels) && tensor_.channel_stride == 1 && groups_.size() == LANES;
    if (sorts && DIRECTION == WRITE) deal<true>(channels, vectors(), box.volume());
    for (Int i = 0; i < channels; i++) {
      const Tensor tensor = sorts ? tensor_.from(0) : tensor_.every(i, channels);
      const Range lanes = sorts ? Range{0, LANES} + (groups_.begin * channels + i * LANES) : groups_;
      Floats* packed = vectors() + i * box.volume();
      copy_box<DIRECTION>(tensor, sample_, lanes, box, packed, block_pitch / VECTOR, &prefetcher);
    }
    if (sorts && DIRECTION == READ) deal<false>(channels, vectors(), box.volume());
  }

  template <Direction DIRECTION>
  OUT_OF_LINE void copy_planar(Prefetcher& prefetcher) const {
    const Int height = box.along[HEIGHT].size(), columns = box.along[WIDTH].size();
    const Int step = tensor_.stride[WIDTH], packed_step = pitch[WIDTH] / sizeof(float);
    const Int plane = sample_ * tensor_.batch_stride + groups_.begin * tensor_.channel_stride;
    for (Int d = box.along[DEPTH].begin; d < box.along[DEPTH].end; d++) {
      float* packed = (float*)(corner + offset(DEPTH, d));
      const Int first = plane + d * tensor_.stride[DEPTH] + box.along[WIDTH].begin * step;
      tensor_.at(first, [&](auto* elements) INLINE_LAMBDA {
        ROLLED for (Int w = 0; w < columns; w++, packed += packed_step, elements += step) {
          if (w % 4 == 0) prefetcher.advance(4 * height * Prefetcher::COPY_WORK / LANES);
          copy_dense<DIRECTION>(elements, height, packed);
        }
      });
    }
  }

  const Plan* plan_;
  Operand tensor_;
  Int sample_;
  Range groups_;
  Scratch memory_;
};

// A result goes round the caches only in whole cache lines. The planner has seen to all but its address.
INLINE bool streams(const Plan& plan, const Tensor& result) {
  return plan.streams && (__UINTPTR_TYPE__)result.data % CACHE_LINE == 0;
}
