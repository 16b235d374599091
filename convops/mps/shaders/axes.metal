// Reading the input of a convolution, which is zero outside its bounds. See `Axis` in conv.py.

// The input along the run axis.
struct InputLine {
  device const Input* first;
  Index size;
  Index stride;
};

inline float value_at(thread const InputLine& line, Index position) {
  return position >= 0 && position < line.size ? float(line.first[position * line.stride]) : 0.0f;
}

// Where a tap of a result meets the input, in or out of bounds. In an adjoint it may fall between elements.
struct Meeting {
  Index position;
  bool exact;
};

inline Meeting meet(constant Axis& axis, Index result, Index tap) {
  const Index spread_out = result * axis.stride + tap * axis.dilation - axis.offset;
  Meeting meeting;
  meeting.position = spread_out < 0 ? -quotient(-spread_out, axis.spread) : quotient(spread_out, axis.spread);
  meeting.exact = meeting.position * axis.spread.value == spread_out;
  return meeting;
}

// The position that a tap of a result reads, or -1 if it reads none.
inline Index read_position(constant Axis& axis, Index result, Index tap) {
  const Meeting meeting = meet(axis, result, tap);
  const bool inside = meeting.position >= 0 && meeting.position < axis.input_size;
  return meeting.exact && inside ? meeting.position : Index(-1);
}

inline long line_offset(constant Strides& strides, Index sample, Index channel, Index outer, Index middle) {
  return sample * strides.sample + channel * strides.channel +
         (outer * strides.outer + middle * strides.middle);
}
