// A box of one sample, for one block of groups, as vectors of floats in the cache.
#pragma once
#include "pairs.h"
#include "tensor.h"
#include "../simd/threads.h"

// The rows lie one after the other, with zeros before, between and after them that serve as padding.
// Each of a group's channels, its members, has a box of its own. Or else the stage is only a view of a
// channels-last tensor, which has no such zeros.
//
// Or it is a sheet, which holds one channel with neighbours along the height in its lanes. The planner has
// then made that the dimension that is dense in memory, so nothing is transposed. A sheet's columns lie one
// after the other, each in whole vectors and followed by at least `margin` zeros.
class Stage {
 public:
  Box box;
  Int members, gap;
  Int pitch[3];      // in bytes
  Int member_pitch;  // in vectors
  Floats* data;      // unless it is a view
  char* corner;      // of the box
  bool is_view;
  bool paired = false;  // whether the sweeps are to find it as `pair` leaves it
  bool is_sheet = false;
  Int margin = 0;

  // False if there is not enough memory.
  OUT_OF_LINE bool shape(const Box& box, Int members, Int gap = 0, const Tensor* viewed = nullptr) {
    this->box = box, this->members = members, this->gap = gap = viewed ? 0 : gap, is_view = viewed;
    if (is_sheet && !viewed) return shape_sheet();
    const Int row = box.along[WIDTH].size() + gap, plane = box.along[HEIGHT].size() * row;
    const Int own[] = {plane, row, 1};
    ROLLED for (int dim = DEPTH; dim <= WIDTH; dim++) {
      pitch[dim] = viewed ? viewed->stride[dim] * viewed->bytes() : own[dim] * sizeof(Floats);
    }
    member_pitch = viewed ? 0 : box.along[DEPTH].size() * plane;
    Floats* first = memory_.reserve(vectors() + gap);
    if (!first) return false;
    for (Int i = 0; gap && i <= vectors(); i += row) clear(first + i, gap);
    corner = (char*)(data = first + gap);
    return true;
  }

  INLINE Int vectors() const { return members * member_pitch; }
  INLINE Int hop() const { return is_sheet ? LANES : 1; }  // from a vector to the next, along the height
  INLINE Int work() const { return is_view ? 0 : members * box.volume() * MOVE_WORK / hop(); }
  INLINE Int offset(int dim, Int position) const { return (position - box.along[dim].begin) * pitch[dim]; }
  INLINE char* at(Int member, Int d, Int h, Int w) const {
    return corner + member * member_pitch * sizeof(Floats) + offset(DEPTH, d) + offset(HEIGHT, h) +
           offset(WIDTH, w);
  }

  // Turns a view to this sample and block.
  INLINE void aim(const Tensor& tensor, Int sample, const Blocks& block) {
    if (!is_view) return;
    const Int channel = is_sheet ? block.begin * tensor.channel_stride : block.first(block.begin);
    corner = (char*)tensor.data + (sample * tensor.batch_stride + channel) * tensor.bytes();
    ROLLED for (int dim = DEPTH; dim <= WIDTH; dim++) corner += box.along[dim].begin * pitch[dim];
  }

  template <Direction DIRECTION>
  INLINE void move(const Tensor& tensor, Int sample, const Blocks& block, Pace& pace) {
    if (DIRECTION == READ) aim(tensor, sample, block);
    if (!vectors()) return;
    if (is_sheet) copy_sheet<DIRECTION>(tensor, sample, block.begin, pace);
    else copy<DIRECTION>(tensor, sample, block, pace);
  }

  INLINE void pair() const {
    if (HAS_BFLOAT16 && paired) make_pairs(data, vectors(), pitch[HEIGHT] / sizeof(Floats), data);
  }

 private:
  INLINE bool shape_sheet() {
    // Columns a multiple of 1024 bytes apart would fall in a few cache sets.
    const Int least = ceil_div(box.along[HEIGHT].size() + margin, LANES), column = least + (least % 16 == 0);
    const Int plane = (box.along[WIDTH].size() + gap) * column, before = (gap + 1) * column;
    pitch[DEPTH] = plane * sizeof(Floats), pitch[HEIGHT] = sizeof(float),
    pitch[WIDTH] = column * sizeof(Floats);
    member_pitch = box.along[DEPTH].size() * plane;
    const Int all = before + vectors() + column;  // the lanes beyond a column read the next
    Floats* first = memory_.reserve(all);
    if (!first) return false;
    clear(first, all);
    corner = (char*)(data = first + before);
    return true;
  }

  // The last vector of a column overlaps the one before.
  template <Direction DIRECTION>
  OUT_OF_LINE void copy_sheet(const Tensor& tensor, Int sample, Int channel, Pace& pace) const {
    const Int last = box.along[HEIGHT].size() - LANES, columns = box.along[WIDTH].size();
    const Int step = tensor.stride[WIDTH], own_step = pitch[WIDTH] / sizeof(float);
    for (Int d = box.along[DEPTH].begin; d < box.along[DEPTH].end; d++) {
      float* own = (float*)(corner + offset(DEPTH, d));
      const Int start = sample * tensor.batch_stride + channel * tensor.channel_stride +
                        d * tensor.stride[DEPTH] + box.along[WIDTH].begin * step;
      tensor.at(start, [&](auto* elements) INLINE_LAMBDA {
        auto one = [&](Int h) INLINE_LAMBDA {
          if constexpr (DIRECTION == READ) store(own + h, load(elements + h));
          else store(elements + h, load(own + h));
        };
        ROLLED for (Int w = 0; w < columns; w++, own += own_step, elements += step) {
          if (w % 4 == 0) pace.advance(4 * (last + LANES) * MOVE_WORK / LANES);
          ROLLED for (Int h = 0; h < last; h += LANES) one(h);
          one(last);
        }
      });
    }
  }

  template <Direction DIRECTION>
  OUT_OF_LINE void copy(const Tensor& tensor, Int sample, const Blocks& block, Pace& pace) const {
    // Channels-last members come as the vectors that hold them, which are then sorted.
    const bool as_vectors = can_deal(members) && tensor.channel_stride == 1 && block.overlaps;
    if (as_vectors && DIRECTION == WRITE) deal<true>(members, data, member_pitch);
    for (Int i = 0; i < members; i++) {
      const Tensor part = as_vectors ? tensor.from(block.first(block.begin) * members + i * LANES)
                                     : tensor.member(i, members);
      ::move<DIRECTION>(part, as_vectors ? Blocks(LANES, false) : block, sample, box, data + i * member_pitch,
                        0, gap, &pace);
    }
    if (as_vectors && DIRECTION == READ) deal<false>(members, data, member_pitch);
  }

  Scratch memory_;
};
