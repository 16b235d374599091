// The two ends of a causal backward: from grad_output to the filter, and from the filter to its inputs.
// Padding may hold NaN, so its gradients are set to 0, and never multiplied by it.

// The tensors at those ends, in one channel of one batch row.
struct Ends {
  Track<GradOutput> grad_output;
  Track<PostGate> post_gate;
  device GradPostGate* grad_post_gate;
  device GradResidual* grad_residual;
  device GradInput* grad_input;
  device GradPreGate* grad_pre_gate;
};

struct Buffers {
  Operands operands;
  device const PostGate* post_gate;
  device const GradOutput* grad_output;
  device const GradFinalState* grad_final_state;
  device GradInput* grad_input;
  device GradInitialState* grad_initial_state;
  device GradPreGate* grad_pre_gate;
  device GradPostGate* grad_post_gate;
  device GradResidual* grad_residual;
};

inline Ends ends_of(thread const Buffers& buffers, constant BackwardArguments& args, Index row,
                    Index channel) {
  Ends ends;
  ends.grad_output = track_of(buffers.grad_output, args.grad_output, row, channel);
  ends.post_gate = track_of(buffers.post_gate, args.post_gate, row, channel);
  ends.grad_post_gate = buffers.grad_post_gate + row_offset(args.grad_post_gate, row, channel);
  ends.grad_residual = buffers.grad_residual + row_offset(args.grad_residual, row, channel);
  ends.grad_input = buffers.grad_input + row_offset(args.grad_input, row, channel);
  ends.grad_pre_gate = buffers.grad_pre_gate + row_offset(args.grad_pre_gate, row, channel);
  return ends;
}

// The gradient of a token's pre-activation z. Its owner also stores those of the post_gate and the residual.
inline float before_activation(thread const Ends& ends, constant BackwardArguments& args,
                               thread const Sequence& sequence, Index token, float z, bool owned) {
  const int activation = int(args.filter.activation);
  const bool live = sequence.id >= 0 && holds_token(sequence, token);
  const float grad = live ? read_at(ends.grad_output, token) : 0.0f;
  if (GATED && owned && args.grad_post_gate.present) {
    ends.grad_post_gate[token * args.grad_post_gate.step] =
        GradPostGate(live ? grad * activate(z, activation, args.filter.slope) : 0.0f);
  }
  if (GATED && owned && args.grad_residual.present) {
    ends.grad_residual[token * args.grad_residual.step] = GradResidual(grad);
  }
  if (!live) return 0.0f;
  return activation_gradient(grad * gate_at(ends.post_gate, token), z, activation, args.filter.slope);
}

// Stores the gradients at a token, or a column of the initial state, given what the filter passes back to it.
inline void after_filter(thread const Buffers& buffers, thread const Ends& ends,
                         constant BackwardArguments& args, thread const Sequence& sequence, bool of_state,
                         Index position, float grad) {
  const bool live = sequence.id >= 0;
  const Index column = position - (sequence.end - args.stream.span);
  if (args.grad_final_state.present && live && column >= 0 && column < args.stream.span) {
    grad += float(
        buffers.grad_final_state[element(args.grad_final_state, sequence.number, sequence.channel, column)]);
  }
  if (of_state) {
    const long at =
        element(args.grad_initial_state, sequence.number, sequence.channel, position - sequence.earliest);
    buffers.grad_initial_state[at] = GradInitialState(live ? grad : 0.0f);
    return;
  }
  ends.grad_input[position * args.grad_input.step] =
      GradInput(live ? grad * gate_at(sequence.tokens.pre_gate, position) : 0.0f);
  if (GATED && args.grad_pre_gate.present) {
    ends.grad_pre_gate[position * args.grad_pre_gate.step] =
        GradPreGate(live ? grad * read_at(sequence.tokens.input, position) : 0.0f);
  }
}
