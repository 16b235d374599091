// How a thread finds its work. arguments.py defines the structs.
//
// A grid is THREADS wide and one threadgroup to a row, so a thread has one number, however many there are.
// Its coordinates are the digits of that number in a mixed radix. The plan orders the digits as the
// dimensions lie in memory, so one shader serves every layout with neighbouring threads on neighbouring
// addresses, and no lanes idle on a narrow dimension.

// A run of registers. Loops over one are unrolled, because a variable index would move it to memory.
template <int N>
struct Floats {
  float at[N];
};

inline Index thread_number(uint2 place) { return Index(place.y) * THREADS + Index(place.x); }

// n / divisor for n >= 0. Apple GPUs have no integer divider, so 32 bits multiply by a reciprocal.
inline int quotient(int n, constant Divisor& divisor) {
  return int((metal::mulhi(uint(n), uint(divisor.reciprocal)) + uint(n)) >> uint(divisor.shift));
}

inline long quotient(long n, constant Divisor& divisor) { return n / long(divisor.value); }

inline Index digit(Index number, constant Digit& of) {
  const Index rest = quotient(number, of.unit);
  return rest - quotient(rest, of.radix) * of.radix.value;
}

// How many of first, first + step, ... lie below `end`.
inline Index steps_below(Index end, Index first, constant Divisor& step) {
  return first < end ? quotient(end - first - 1, step) + 1 : Index(0);
}

// The positions first, first + step, ... of one dimension. There may be none.
struct Tile {
  Index first;
  Index step;
  Index count;
};

inline Index position_in(Tile tile, Index j) { return tile.first + j * tile.step; }

inline Tile tile_of(Index number, constant Tiling& tiling) {
  Tile tile;
  tile.step = tiling.step.value;
  tile.first = digit(number, tiling.block) * tiling.length * tile.step + digit(number, tiling.phase);
  tile.count = metal::min(Index(tiling.length), steps_below(tiling.size, tile.first, tiling.step));
  return tile;
}
