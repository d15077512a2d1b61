// The kernels between the matmuls that know nothing of heads.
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

// Joins gathered slices, rounds to bf16, or only copies. The grid is (tokens, pieces of a row).
KERNEL(copy_rows, 256, CopyRows) {
  int four = own_four();
  if (four < args.output.fours) wanted_row(args.output, args.wanted).store_four(four, *args.input.at(four));
}

struct AddRows {
  Source first, second;
  Target sum;  // It may be `first`.
};

// The grid is (tokens, pieces of a row).
KERNEL(add_rows, 256, AddRows) {
  int four = own_four();
  if (four >= args.sum.fours) return;
  own_row(args.sum).store_four(four, add(*args.first.at(four), *args.second.at(four)));
}

struct AddNorm {
  Source input;
  Source update;  // Its start is null if there is nothing to add.
  Target sum;  // With an update, it has the f32 form.
  const float4* weight;
  Target normed;
  const Token* wanted;  // See `wanted_row`.
  int fours;  // The length of the weight, and so of each run of columns that is normed apart.
  float epsilon;
};

// Adds the update to the input, and stores the RMS norm of that. The grid is (tokens, runs in a row).
KERNEL(add_norm, 1024, AddNorm) {
  __shared__ float by_warp[WARP];
  TargetRow sum = own_row(args.sum), normed = wanted_row(args.normed, args.wanted);
  if (!normed.is_stored()) return;

  int first = blockIdx.y * args.fours;
  float squares = 0;
  for (int i = threadIdx.x; i < args.fours; i += blockDim.x) {
    float4 x = *args.input.at(first + i);
    if (args.update.start) {
      x = add(x, *args.update.at(first + i));
      sum.store_four(first + i, x);
    }
    squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
  }
  float scale = 1.0f / sqrtf(reduce_block(squares, Sum(), by_warp) / (4 * args.fours) + args.epsilon);
  for (int four = threadIdx.x; four < args.fours; four += blockDim.x) {
    float4 w = args.weight[four];
    float4 x = args.update.start ? sum.exact[first + four] : *args.input.at(first + four);
    float4 y = {x.x * scale * w.x, x.y * scale * w.y, x.z * scale * w.z, x.w * scale * w.w};
    normed.store_four(first + four, y);
  }
}

struct SiluMultiply {
  Source gate, up;
  Target product;
};

__device__ __forceinline__ float gated(float gate, float up) { return gate / (1.0f + expf(-gate)) * up; }

// The grid is (tokens, pieces of a row).
KERNEL(silu_multiply, 256, SiluMultiply) {
  int four = own_four();
  if (four >= args.product.fours) return;
  float4 gate = *args.gate.at(four), up = *args.up.at(four);
  float4 product = {gated(gate.x, up.x), gated(gate.y, up.y), gated(gate.z, up.z), gated(gate.w, up.w)};
  own_row(args.product).store_four(four, product);
}
