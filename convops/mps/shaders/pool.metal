// Which rows of the state a sequence reads and writes, and what it finds there.
//
// Indices cannot be checked without waiting for the GPU, so every one is brought into range here.

struct Names {
  device const StateIndices* state_indices;
  device const WriteIndices* write_indices;
  device const CuSeqlens* cu_seqlens;
};

// Either may be -1, for none.
struct Rows {
  Index read;
  Index written;
};

template <typename T>
inline long index_or(device const T* indices, constant List& list, Index number, long absent) {
  return list.present ? long(indices[number * list.step]) : absent;
}

inline Index row_in_pool(long row, constant UpdateArguments& args) {
  return row >= 0 && row < args.rows ? Index(row) : Index(-1);
}

inline bool is_packed(constant UpdateArguments& args) { return SERVING && args.packing.present; }

inline bool is_tree(constant UpdateArguments& args) { return SERVING && args.parents.present; }

inline Rows rows_of(thread const Names& names, constant UpdateArguments& args, Index number) {
  const Range range = range_of(names.cu_seqlens, args.packing, is_packed(args), number);
  Rows rows = {-1, -1};
  if (is_packed(args) && range.start == range.end) return rows;
  rows.read = row_in_pool(index_or(names.state_indices, args.state_indices, number, number), args);
  if (rows.read < 0 || is_tree(args)) return rows;
  rows.written = rows.read;
  if (SERVING) {
    rows.written = row_in_pool(index_or(names.write_indices, args.write_indices, number, rows.read), args);
  }
  return rows;
}

inline bool overwrites(Rows one, Rows other) {
  return one.written >= 0 && (one.written == other.read || one.written == other.written);
}

// Few enough for every thread to read all their findings, and enough to make a batch of hundreds quick.
constant constexpr int SEARCHERS = 16;

// Whether a sequence shares a written row with an earlier one. That is invalid, but it must not race.
// Every thread of the threadgroup must call this.
inline bool clashes(thread const Names& names, constant UpdateArguments& args, Index number, Rows own,
                    int lane, threadgroup int* findings) {
  if (lane < SEARCHERS) {
    int found = 0;
    for (Index earlier = lane; earlier < number; earlier += SEARCHERS) {
      const Rows other = rows_of(names, args, earlier);
      found |= int(overwrites(own, other) || overwrites(other, own));
    }
    findings[lane] = found;
  }
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  int found = 0;
  for (int i = 0; i < SEARCHERS; ++i) found |= findings[i];
  return found != 0;
}

// One channel of a row, as a ring. Without cache_seqlens its oldest column is its first.
struct History {
  device State* columns;
  Index step;
  Index size;
  Index oldest;
  Index dropped;  // of the newest columns: `rewind`, or all where there is no initial state
};

// What came before a sequence's first token, which is at position 0, as far back as -size.
inline float past_at(thread const History& history, Index position) {
  const Index age = history.size + position - history.dropped;
  if (SERVING && age < 0) return 0.0f;
  const Index column = history.oldest + age;
  return float(history.columns[(column < history.size ? column : column - history.size) * history.step]);
}
