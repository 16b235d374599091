// Sums over many threads, in a fixed order and without atomics. See `Reduction` in reduction.py.

// What one thread adds up: the items first_item, first_item + item_step, ... of one result.
struct Share {
  Index result;  // may lie past the last; such a thread has no items, but must reach the barriers
  Index part;
  Index first_item;
  int slot;
  bool leads;  // whether it ends up with the threadgroup's total
};

inline Share share_of(Index number, constant Reduction& reduction) {
  const Index row = digit(number, reduction.row);
  const Index column = digit(number, reduction.column);
  Share share;
  share.result = digit(number, reduction.block) * reduction.column.radix.value + column;
  share.part = digit(number, reduction.part);
  const bool exists = share.result < reduction.results;
  share.first_item = exists ? share.part * reduction.row.radix.value + row : Index(reduction.items);
  share.slot = int(row * reduction.column.radix.value + column);
  share.leads = exists && row == 0;
  return share;
}

// Adds up each column of the threadgroup, as a tree. Every thread must call it; `room` holds N * THREADS.
template <int N>
inline void add_rows(thread Floats<N>& sums, threadgroup float* room, int slot,
                     constant Reduction& reduction) {
  for (int distance = THREADS / 2; distance >= reduction.column.radix.value; distance /= 2) {
    // Each slot is written once in all, so a level needs no second barrier.
    if (slot >= distance && slot < 2 * distance) {
#pragma unroll
      for (int i = 0; i < N; ++i) room[i * THREADS + slot] = sums.at[i];
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    if (slot < distance) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums.at[i] += room[i * THREADS + slot + distance];
    }
  }
}
