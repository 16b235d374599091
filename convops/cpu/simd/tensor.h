// A caller's tensor, of any strides and element type, and ranges of its indices.
#pragma once
#include "records.h"

// Half open, and empty unless begin < end.
struct Range {
  Int begin, end;

  INLINE Int size() const { return max(end - begin, 0); }
  INLINE bool holds(Int i) const { return begin <= i && i < end; }
  INLINE Range within(Range other) const { return {max(begin, other.begin), min(end, other.end)}; }
  INLINE Range operator+(Int shift) const { return {begin + shift, end + shift}; }
  INLINE Range operator-(Int shift) const { return *this + -shift; }
  // Piece i of `size` elements, and piece i of `count` nearly equal ones.
  INLINE Range piece(Int i, Int size) const { return (Range{0, size} + (begin + i * size)).within(*this); }
  INLINE Range share(Int i, Int count) const {
    return Range{size() * i / count, size() * (i + 1) / count} + begin;
  }
};

// Every problem has three spatial dimensions here; those that it lacks come first, with a size of 1.
enum Dimension { DEPTH, HEIGHT, WIDTH };

struct Box {
  Range along[3];

  INLINE Int volume() const { return along[DEPTH].size() * along[HEIGHT].size() * along[WIDTH].size(); }
};

struct Tensor : Layout {
  void* data;  // null if the tensor is absent

  INLINE Tensor() : Layout(), data() {}
  INLINE Tensor(const Layout& layout, void* data) : Layout(layout), data(data) {}
  INLINE explicit operator bool() const { return data; }

  // Calls `function` with a pointer of the right type to the element at `offset`.
  template <class Function>
  INLINE void at(Int offset, Function function) const {
    if (type == FLOAT32) return function((float*)data + offset);
    if (type == BFLOAT16) return function((BFloat16*)data + offset);
    function((Float16*)data + offset);
  }

  INLINE Int bytes() const { return type == FLOAT32 ? 4 : 2; }  // of an element

  // The channels from this one on, and every `count`th from channel i on.
  INLINE Tensor from(Int channel) const {
    Tensor some = *this;
    some.data = (char*)data + channel * channel_stride * bytes();
    return some;
  }
  INLINE Tensor every(Int i, Int count) const {
    Tensor some = from(i);
    some.channel_stride *= count;
    return some;
  }

  // An element of a tensor of indices.
  INLINE Int index(Int row, Int i) const {
    Int offset = row * batch_stride + i * stride[WIDTH];
    if (type == BOOL) return ((char*)data)[offset];
    return type == INT32 ? ((int*)data)[offset] : ((Int*)data)[offset];
  }
};

enum Direction { READ, WRITE };
