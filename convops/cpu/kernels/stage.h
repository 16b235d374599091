// A box of one sample, for one block of groups, as vectors of floats in the cache.
#pragma once
#include "pairs.h"
#include "tensor.h"
#include "threads.h"

// The rows lie one after the other, with zeros before, between and after them that serve as padding.
// Each of a group's channels, its members, has a box of its own.
class Stage {
 public:
  Box box;
  Int members, gap;
  Int pitch[3], member_pitch;  // in vectors
  Floats* data;
  bool paired = false;  // whether the sweeps are to find it as `pair` leaves it

  // False if there is not enough memory.
  OUT_OF_LINE bool shape(const Box& box, Int members, Int gap = 0) {
    this->box = box, this->members = members, this->gap = gap;
    pitch[WIDTH] = 1, pitch[HEIGHT] = box.along[WIDTH].size() + gap;
    pitch[DEPTH] = box.along[HEIGHT].size() * pitch[HEIGHT];
    member_pitch = box.along[DEPTH].size() * pitch[DEPTH];
    Floats* first = memory_.reserve(vectors() + gap);
    if (!first) return false;
    for (Int row = 0; gap && row <= vectors(); row += pitch[HEIGHT]) clear(first + row, gap);
    data = first + gap;
    return true;
  }

  INLINE Int vectors() const { return members * member_pitch; }
  INLINE Int work() const { return members * box.volume() * MOVE_WORK; }
  INLINE Int offset(int dim, Int position) const { return (position - box.along[dim].begin) * pitch[dim]; }
  INLINE Floats* at(Int member, Int d, Int h, Int w) const {
    return data + (member * member_pitch + offset(DEPTH, d) + offset(HEIGHT, h) + offset(WIDTH, w));
  }

  template <Direction DIRECTION>
  OUT_OF_LINE void move(const Tensor& tensor, Int sample, const Blocks& block, Pace& pace) const {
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

  INLINE void pair() const {
    if (HAS_BFLOAT16 && paired) make_pairs(data, vectors(), pitch[HEIGHT], data);
  }

 private:
  Scratch memory_;
};
