// The kernels between the matmuls that work on whole rows rather than on heads.
#include "rows.cuh"

struct Embed {
  const Token* tokens;
  const int* slots;
  const uint2* table;
  Target output;
  int first_id, end_id;
};

// The grid is (tokens, pieces of a row). A token whose row this rank does not hold gets zeros.
KERNEL(embed, 256, Embed) {
  int four = own_four(), id = id_of(args.tokens[blockIdx.x], args.slots);
  if (four >= args.output.fours) return;
  uint2 bits = {0, 0};
  if (id >= args.first_id && id < args.end_id)
    bits = args.table[static_cast<u64>(id - args.first_id) * args.output.fours + four];
  own_row(args.output).store_four(four, from_bf16(bits));
}

struct CopyRows {
  Source input;
  Target output;
  const Token* wanted;  // See `wanted_row`.
};

// Copies rows. Depending on its source and target, that also joins the ranks' slices after an all-gather, or rounds
// to bf16. The grid is (rows, pieces of a row).
KERNEL(copy_rows, 256, CopyRows) {
  int four = own_four();
  if (four < args.output.fours) wanted_row(args.output, args.wanted).store_four(four, *args.input.at(four));
}

struct AddRows {
  Source first, second;
  Target sum;  // It may be the same memory as `first`.
  float scale;  // Multiplies `second`.
};

// The grid is (rows, pieces of a row).
KERNEL(add_rows, 256, AddRows) {
  int four = own_four();
  if (four >= args.sum.fours) return;
  own_row(args.sum).store_four(four, add(*args.first.at(four), multiply(*args.second.at(four), args.scale)));
}

struct ScaleRows {
  const Token* tokens;
  Source input;
  Target output;
  const float4* columns;  // If not null, a factor for each column.
  Source gates;  // Otherwise, if not null, the factor is the sigmoid of the token's first gate.
  const float* learned;  // Otherwise, if not null, this is the factor.
  float constant;  // Otherwise this is the factor. With a period, it is `growth` of `Factor::ByPosition`.
  int period, rows_per_token;
};

// The grid is (rows, pieces of a row).
KERNEL(scale_rows, 256, ScaleRows) {
  int four = own_four();
  if (four >= args.output.fours) return;
  int token = blockIdx.x / args.rows_per_token;
  float factor = args.learned ? *args.learned : args.constant;
  if (args.gates.start) factor = sigmoid(args.gates.at(0, token, gridDim.x / args.rows_per_token)->x);
  if (args.period) {
    int periods = args.tokens[token].position / args.period;
    factor = 1.0f + args.constant * logf(1.0f + periods);
  }
  float4 input = *args.input.at(four);
  own_row(args.output).store_four(four, args.columns ? multiply(input, args.columns[four]) : multiply(input, factor));
}

struct AddNorm {
  Source input;
  Source update;  // Its start is null if there is nothing to add.
  Target sum;  // With an update, it must have the f32 form, which the kernel reads back.
  const float4* weight;
  Target normed;
  const Token* wanted;  // See `wanted_row`.
  int fours;  // The length of the weight. A longer row is cut into runs of this length, each normed separately.
  float update_scale, epsilon;
};

// Adds the update to the input, and stores the RMS norm of that. The grid is (rows, runs in a row).
KERNEL(add_norm, 1024, AddNorm) {
  __shared__ float by_warp[WARP];
  TargetRow sum = own_row(args.sum), normed = wanted_row(args.normed, args.wanted);
  if (!normed.is_stored()) return;

  int first = blockIdx.y * args.fours;
  float squares = 0;
  for (int i = threadIdx.x; i < args.fours; i += blockDim.x) {
    float4 x = *args.input.at(first + i);
    if (args.update.start) {
      x = add(x, multiply(*args.update.at(first + i), args.update_scale));
      sum.store_four(first + i, x);
    }
    squares += sum_of_squares(x);
  }
  float scale = 1.0f / sqrtf(reduce_block(squares, Sum(), by_warp) / (4 * args.fours) + args.epsilon);
  for (int four = threadIdx.x; four < args.fours; four += blockDim.x) {
    float4 w = args.weight[four];
    float4 x = args.update.start ? sum.exact[first + four] : *args.input.at(first + four);
    float4 y = {x.x * scale * w.x, x.y * scale * w.y, x.z * scale * w.z, x.w * scale * w.w};
    normed.store_four(first + four, y);
  }
}

enum Activation { SILU, GELU, SIGMOID, RELU, CLAMPED };

struct Activate {
  Source gate, up;
  Target product;
  int function;
  float slope, limit;  // For CLAMPED.
};

__device__ __forceinline__ float gated(const Activate& args, float gate, float up) {
  if (args.function == SILU) return silu(gate) * up;
  if (args.function == SIGMOID) return sigmoid(gate) * up;
  if (args.function == GELU) return tanh_gelu(gate) * up;
  // Comparisons keep a NaN, which fminf would drop.
  if (args.function == RELU) return (gate < 0.0f ? 0.0f : gate) * up;
  if (gate > args.limit) gate = args.limit;
  if (up > args.limit) up = args.limit;
  if (up < -args.limit) up = -args.limit;
  return gate / (1.0f + expf(-args.slope * gate)) * (up + 1.0f);
}

// The grid is (rows, pieces of a row).
KERNEL(activate, 256, Activate) {
  int four = own_four();
  if (four >= args.product.fours) return;
  float4 gate = *args.gate.at(four), up = *args.up.at(four);
  float4 product = {gated(args, gate.x, up.x), gated(args, gate.y, up.y), gated(args, gate.z, up.z),
                    gated(args, gate.w, up.w)};
  own_row(args.product).store_four(four, product);
}

struct CapLogits {
  Target logits;  // In f32, and changed in place.
  float divisor;
  float cap;  // 0 for none.
};

// The grid is (outputs, pieces of a row).
KERNEL(cap_logits, 256, CapLogits) {
  int four = own_four();
  if (four >= args.logits.fours) return;
  auto capped = [&](float logit) {
    logit /= args.divisor;
    return args.cap != 0 ? args.cap * tanhf(logit / args.cap) : logit;
  };
  float4& values = own_row(args.logits).exact[four];
  values = {capped(values.x), capped(values.y), capped(values.z), capped(values.w)};
}
