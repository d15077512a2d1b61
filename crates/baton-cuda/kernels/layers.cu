// The kernels between the matmuls. Widths are counted in fours, the unit of a load.
#include "common.cuh"

struct Embed {
  const Token* tokens;
  const int* slots;
  const uint2* table;
  float4* update;
  float4* residual;
  int fours, first_id, end_id;
};

// One block per token. A rank that does not hold the token's row adds zeros.
KERNEL(embed, 1024, Embed) {
  Token token = args.tokens[blockIdx.x];
  int id = token.slot >= 0 ? args.slots[token.slot] : token.id;
  bool held = id >= args.first_id && id < args.end_id;
  u64 row = static_cast<u64>(blockIdx.x) * args.fours;
  for (int i = threadIdx.x; i < args.fours; i += blockDim.x) {
    uint2 bits = {0, 0};
    if (held) bits = args.table[static_cast<u64>(id - args.first_id) * args.fours + i];
    args.update[row + i] = {__uint_as_float(bits.x << 16), __uint_as_float(bits.x & 0xffff0000u),
                            __uint_as_float(bits.y << 16), __uint_as_float(bits.y & 0xffff0000u)};
    args.residual[row + i] = {0, 0, 0, 0};
  }
}

struct AddNorm {
  float4* residual;
  const float4* update;  // Null if the residual is complete.
  const float4* weight;
  uint2* normed;
  const Token* tokens;  // Only for the last norm, which writes the rows that each token names.
  float4* states;
  int fours;
  float epsilon;
};

// One block per token: adds the update to the residual, and writes its RMS norm.
KERNEL(add_norm, 1024, AddNorm) {
  __shared__ float by_warp[WARP];
  int output = args.tokens ? args.tokens[blockIdx.x].output : blockIdx.x;
  int state = args.tokens ? args.tokens[blockIdx.x].state : -1;
  if (output < 0 && state < 0) return;

  u64 row = static_cast<u64>(blockIdx.x) * args.fours;
  float squares = 0;
  for (int i = threadIdx.x; i < args.fours; i += blockDim.x) {
    float4 x = args.residual[row + i];
    if (args.update) args.residual[row + i] = x = add(x, args.update[row + i]);
    squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
  }
  float scale = 1.0f / sqrtf(reduce_block(squares, Sum(), by_warp) / (4 * args.fours) + args.epsilon);
  for (int four = threadIdx.x; four < args.fours; four += blockDim.x) {
    float4 w = args.weight[four], x = args.residual[row + four];
    float4 y = {x.x * scale * w.x, x.y * scale * w.y, x.z * scale * w.z, x.w * scale * w.w};
    if (output >= 0) args.normed[static_cast<u64>(output) * args.fours + four] = to_bf16(y);
    if (state >= 0) args.states[static_cast<u64>(state) * args.fours + four] = y;
  }
}

struct SiluMultiply {
  const float4* gate_up;
  uint2* product;
  int fours;
};

__device__ __forceinline__ float gated(float gate, float up) { return gate / (1.0f + expf(-gate)) * up; }

// The grid is (tokens, pieces of a row).
KERNEL(silu_multiply, 256, SiluMultiply) {
  int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= args.fours) return;
  u64 row = static_cast<u64>(blockIdx.x) * args.fours;
  float4 gate = args.gate_up[2 * row + i], up = args.gate_up[2 * row + args.fours + i];
  float4 product = {gated(gate.x, up.x), gated(gate.y, up.y), gated(gate.z, up.z), gated(gate.w, up.w)};
  args.product[row + i] = to_bf16(product);
}

struct CopyRuns {
  const uint4* from;
  uint4* to;
  u64 pitch;  // From one run to the next, on both sides.
  u64 width;
};

// Each row of blocks copies one run: one layer of a page, or a row of logits.
KERNEL(copy_runs, 256, CopyRuns) {
  u64 i = static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < args.width) args.to[blockIdx.y * args.pitch + i] = args.from[blockIdx.y * args.pitch + i];
}
