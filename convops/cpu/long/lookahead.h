// Memory would lie idle during a transform, so each butterfly prefetches a line of what is needed after it.
#pragma once
#include "rows.h"

class Lookahead {
 public:
  struct Lines {
    const char* next;
    Int step, count;
  };

  INLINE void forget() { taken_ = added_ = 0; }

  // A row of a panel or, if channels are the neighbours, as large a share of its tokens.
  void add(const Tensor& tensor, const Panel& panel, Int row) {
    const Int rows = panel.channels.size();
    if (!tensor || row >= rows || rows * panel.tokens.size() > LARGEST_PANEL) return;
    const Int stride = tensor.stride[WIDTH], bytes = tensor.bytes();
    const Range tokens = stride == 1 ? panel.tokens : panel.tokens.share(row, rows);
    const Int channel = panel.channels.begin + (stride == 1 ? row : 0);
    const char* first = (char*)tensor.from(channel).data +
                        (panel.sample * tensor.batch_stride + tokens.begin * stride) * bytes;
    wanted_[added_++] = stride == 1 ? Lines{first, CACHE_LINE, ceil_div(tokens.size() * bytes, CACHE_LINE)}
                                    : Lines{first, stride * bytes, tokens.size()};
  }

  // For so many butterflies. They may run past the end, which does no harm.
  INLINE Lines take(Int count) {
    if (taken_ == added_) return {(const char*)this, 0, 0};
    Lines &rest = wanted_[taken_], some = rest;
    rest.next += count * rest.step, rest.count -= count;
    taken_ += rest.count <= 0;
    return some;
  }

 private:
  static constexpr Int LARGEST_PANEL = 1 << 15;  // elements; more would push the window out of the cache
  Lines wanted_[8];
  Int taken_ = 0, added_ = 0;
};
