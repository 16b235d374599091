// A box of one sample, for one block of groups, as vectors of floats in the cache.
#pragma once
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
  void move(const Tensor& tensor, Int sample, const Blocks& block, Pace& pace) const {
    for (Int member = 0; member < members; member++) {
      ::move<DIRECTION>(tensor.member(member, members), block, sample, box, data + member * member_pitch, 0,
                        gap, &pace);
    }
  }

 private:
  Scratch memory_;
};
