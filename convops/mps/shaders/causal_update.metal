// causal_update. Only a sequence's first outputs, its head, read the state. One thread owns a channel of the
// head and of the row: it computes those outputs from the old row and then writes the new, so no two threads
// meet. Its threadgroup stays within one sequence. A tree writes no row, so there each token has a thread.
//
// The threads after those of the heads take all other tokens, in tiles as causal_forward does, from the input
// alone. Without SERVING a sequence is all head, and no code for the arguments of a server is left.

#include "indexing.metal"
#include "activations.metal"
#include "tokens.metal"
#include "pool.metal"
#include "sliding.metal"

// One channel of one batch row.
struct Lane {
  Tokens tokens;
  Index length;
  Filters<Weight> taps;
  float shift;
  Track<PostGate> post_gate;
  Track<Residual> residual;
  device Output* outputs;
};

// A window may pass the start of a sequence, but only for a token in its head, whose sum is not used.
inline float value_at(thread const Lane& lane, Index position) {
  return position >= 0 && position < lane.length ? token_at(lane.tokens, position) : 0.0f;
}

inline void store_output(thread const Lane& lane, constant UpdateArguments& args, Index token, bool live,
                         float sum) {
  lane.outputs[token * args.output.step] =
      Output(live ? output_at(sum + lane.shift, args.filter, lane.post_gate, lane.residual, token) : 0.0f);
}

inline void compute_tile(thread const Lane& lane, thread const Names& names, constant UpdateArguments& args,
                         Index row, Tile tile) {
  uint owned = 0, live = 0;  // a bit for each token
  Range found = {row, 0, 0};
  Range range = found;
  bool has_row = false;
  for (Index j = 0; j < tile.count; ++j) {
    const Index token = position_in(tile, j);
    if (token >= found.end) {
      found.end = lane.length;
      if (is_packed(args)) found = bisect(names.cu_seqlens, args.packing, true, token);
      range = range_of(names.cu_seqlens, args.packing, is_packed(args), found.number);
      has_row = rows_of(names, args, found.number).read >= 0;
    }
    const bool inside = token >= range.start && token < range.end;
    if (inside && token - range.start < args.head) continue;
    owned |= 1u << uint(j);
    live |= uint(inside && has_row) << uint(j);
  }
  Sums sums = {};
  if (live != 0) slide(sums, lane.taps, lane, tile.first - args.span, tile.step);
#pragma unroll
  for (int j = 0; j < TILE; ++j) {
    const uint bit = 1u << uint(j);
    if ((owned & bit) != 0) store_output(lane, args, position_in(tile, j), (live & bit) != 0, sums.at[j]);
  }
}

// The position that lies `steps` before a token in its sequence: by its parents, if it has any.
inline Index behind(Track<Parents> parents, Index position, Index steps) {
  for (; SERVING && parents.present && steps > 0 && position >= 0; --steps) {
    const long parent = long(parents.first[position * parents.step]);
    position = parent >= 0 && parent < position ? Index(parent) : Index(-1);
  }
  return position - steps;
}

inline void write_ring(device State* row, thread const History& history, thread const Lane& lane, Range range,
                       bool is_row_read) {
  const Index size = history.size;
  Index oldest = history.oldest;
  if (SERVING && (!is_row_read || history.dropped > 0)) {
    for (Index at = 0; at < size; ++at) {
      row[at * history.step] = State(history.dropped > 0 ? 0.0f : float(history.columns[at * history.step]));
    }
  }
  if (SERVING && range.end - range.start > size) {  // earlier tokens would be overwritten
    oldest = (oldest + range.end - range.start) % size;
    range.start = range.end - size;
  }
  for (Index token = range.start; token < range.end; ++token) {
    row[oldest * history.step] = State(token_at(lane.tokens, token));
    oldest = oldest + 1 < size ? oldest + 1 : Index(0);
  }
}

inline void write_shifted(device State* row, thread const History& history, thread const Lane& lane,
                          Range range) {
  const Index count = range.end - range.start;
  const bool moves_up = SERVING && count < history.dropped;  // a column must be read before it is written
  for (Index i = 0; i < history.size; ++i) {
    const Index column = moves_up ? history.size - 1 - i : i;
    const Index position = column + count - history.size;
    row[column * history.step] =
        State(position >= 0 ? token_at(lane.tokens, range.start + position) : past_at(history, position));
  }
}

kernel void causal_update(device const Input* input [[buffer(0)]],
                          device State* state [[buffer(1)]],
                          device const Weight* weight [[buffer(2)]],
                          device const Bias* bias [[buffer(3)]],
                          device const StateIndices* state_indices [[buffer(4)]],
                          device const CacheSeqlens* cache_seqlens [[buffer(5)]],
                          device const PreGate* pre_gate [[buffer(6)]],
                          device const PostGate* post_gate [[buffer(7)]],
                          device const Residual* residual [[buffer(8)]],
                          device const CuSeqlens* cu_seqlens [[buffer(9)]],
                          device const HasInitialState* has_initial_state [[buffer(10)]],
                          device const WriteIndices* write_indices [[buffer(11)]],
                          device const Rewind* rewind [[buffer(12)]],
                          device const Parents* parents [[buffer(13)]],
                          device Output* output [[buffer(14)]],
                          constant UpdateArguments& args [[buffer(15)]],
                          uint2 place [[thread_position_in_grid]]) {
  threadgroup int findings[SEARCHERS];
  const Names names = {state_indices, write_indices, cu_seqlens};
  constant Filter& filter = args.filter;
  const bool in_head = !SERVING || thread_number(place) < args.heads;
  const Index number = in_head ? thread_number(place) : thread_number(place) - args.heads;
  const Index sequence = in_head ? digit(number, args.sequence) : digit(number, args.tiles.row);
  const Index channel = in_head ? digit(number, args.channel) : digit(number, args.tiles.channel);

  Rows rows = {-1, -1};
  if (in_head) {
    rows = rows_of(names, args, sequence);
    if (args.may_clash && clashes(names, args, sequence, rows, int(place.x), findings)) rows.read = -1;
  }
  if (in_head ? channel >= args.channels : number >= args.tiles.total) return;

  const Index batch_row = is_packed(args) ? Index(0) : sequence;
  Lane lane;
  lane.tokens.input = track_of(input, args.input, batch_row, channel);
  lane.tokens.pre_gate = track_of(pre_gate, args.pre_gate, batch_row, channel);
  lane.length = args.packing.length;
  lane.taps = one_filter(weight + row_offset(filter.weight, 0, channel), Index(filter.taps),
                         Index(filter.weight.step));
  lane.shift = bias_of(bias, filter, channel);
  lane.post_gate = track_of(post_gate, args.post_gate, batch_row, channel);
  lane.residual = track_of(residual, args.residual, batch_row, channel);
  lane.outputs = output + row_offset(args.output, batch_row, channel);
  if (!in_head) {
    compute_tile(lane, names, args, batch_row, tile_of(number, args.tiles.along));
    return;
  }

  const Range range = range_of(cu_seqlens, args.packing, is_packed(args), sequence);
  Range head = range;
  if (is_tree(args)) {
    head.start = digit(number, args.token);
    head.end = head.start + 1;
  } else if (SERVING) {
    const Range found = is_packed(args) ? bisect(cu_seqlens, args.packing, false, sequence) : range;
    head.start = metal::max(range.start, found.start);
    head.end = metal::min(metal::min(range.end, found.end), range.start + args.head);
  }
  if (rows.read < 0) {
    for (Index token = head.start; token < head.end; ++token) store_output(lane, args, token, false, 0.0f);
    return;
  }

  History history = {state + row_offset(args.state, rows.read, channel), args.state.step, args.columns, 0, 0};
  if (args.cache_seqlens.present) {
    history.oldest = Index(cache_seqlens[sequence * args.cache_seqlens.step] % history.size);
    if (history.oldest < 0) history.oldest += history.size;
  }
  if (SERVING) {
    const long most = history.size - args.span;
    const long rejected = metal::min(metal::max(index_or(rewind, args.rewind, sequence, 0), long(0)), most);
    const bool has_history = index_or(has_initial_state, args.has_initial_state, sequence, 1) != 0;
    history.dropped = has_history ? Index(rejected) : history.size;
  }

  const Track<Parents> tree = track_of(parents, args.parents, sequence, 0);
  for (Index token = head.start; token < head.end; ++token) {
    float sum = 0.0f;
    for (Index k = 0; k < filter.taps; ++k) {
      const Index position = behind(tree, token - range.start, (filter.taps - 1 - k) * filter.dilation);
      const float x =
          position >= 0 ? token_at(lane.tokens, range.start + position) : past_at(history, position);
      sum = metal::fma(float(lane.taps.first[k * lane.taps.tap_stride]), x, sum);
    }
    store_output(lane, args, token, true, sum);
  }

  if (rows.written < 0) return;
  device State* row = state + row_offset(args.state, rows.written, channel);
  if (args.cache_seqlens.present) {
    write_ring(row, history, lane, range, rows.written == rows.read);
  } else {
    write_shifted(row, history, lane, range);
  }
}
