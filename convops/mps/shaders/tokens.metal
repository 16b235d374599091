// What every causal kernel knows of a token: where it lies, its gates, and the sequence that it is packed in.
//
// The forward and the update both go from token_at, through taps in order from a sum of 0, to output_at. So
// they give the same bits. Without GATED, no code for a gate or a residual is left.

inline long row_offset(constant View& view, Index row, Index channel) {
  return row * view.row + channel * view.channel;
}

inline long element(constant View& view, Index row, Index channel, Index position) {
  return row_offset(view, row, channel) + position * view.step;
}

// One channel of one row of a tensor, which may be absent.
template <typename T>
struct Track {
  device const T* first;
  Index step;
  bool present;
};

template <typename T>
inline Track<T> track_of(device const T* tensor, constant View& view, Index row, Index channel) {
  const Track<T> track = {tensor + row_offset(view, row, channel), view.step, view.present != 0};
  return track;
}

template <typename T>
inline float read_at(Track<T> track, Index position) {
  return float(track.first[position * track.step]);
}

template <typename T>
inline float gate_at(Track<T> gate, Index token) {
  return GATED && gate.present ? read_at(gate, token) : 1.0f;
}

struct Tokens {
  Track<Input> input;
  Track<PreGate> pre_gate;
};

// What the filter sees of a token, and a state holds.
inline float token_at(thread const Tokens& tokens, Index token) {
  const float x = read_at(tokens.input, token);
  return GATED ? float(Input(x * gate_at(tokens.pre_gate, token))) : x;
}

template <typename T>
inline float output_at(float z, constant Filter& filter, Track<PostGate> post_gate, Track<T> residual,
                       Index token) {
  const float y = activate(z, int(filter.activation), filter.slope);
  if (!GATED) return y;
  return metal::fma(gate_at(post_gate, token), y, residual.present ? read_at(residual, token) : -0.0f);
}

inline float bias_of(device const Bias* bias, constant Filter& filter, Index channel) {
  return filter.bias.present ? float(bias[row_offset(filter.bias, 0, channel)]) : 0.0f;
}

// The tokens from `start` up to `end` of one batch row, and the number of their sequence.
struct Range {
  Index number;
  Index start;
  Index end;
};

// Offsets are clamped, so that wrong ones give wrong values and never a stray access.
inline Index boundary(device const CuSeqlens* cu_seqlens, constant Packing& packing, Index number) {
  const long offset = long(cu_seqlens[number * packing.step]);
  return Index(metal::min(metal::max(offset, long(0)), long(packing.length)));
}

inline Range range_of(device const CuSeqlens* cu_seqlens, constant Packing& packing, bool packed,
                      Index number) {
  Range range = {number, 0, packing.length};
  if (packed) {
    range.start = boundary(cu_seqlens, packing, number);
    range.end = metal::max(range.start, boundary(cu_seqlens, packing, number + 1));
  }
  return range;
}

// Bisects the offsets for the last sequence that starts at or before a token, or else for a given number.
// The range has all tokens whose search ends there, so ranges never overlap, even if the offsets do not rise.
inline Range bisect(device const CuSeqlens* cu_seqlens, constant Packing& packing, bool for_token,
                    Index key) {
  Range found = {0, 0, packing.length};
  for (Index beyond = packing.sequences; beyond - found.number > 1;) {
    const Index probe = found.number + (beyond - found.number) / 2;
    const Index offset = boundary(cu_seqlens, packing, probe);
    if ((for_token ? offset : probe) <= key) {
      found.number = probe;
      found.start = metal::max(found.start, offset);
    } else {
      beyond = probe;
      found.end = metal::min(found.end, offset);
    }
  }
  return found;
}
