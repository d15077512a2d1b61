// Types and reductions that the kernels share.
//
// The host defines PAGE_TOKENS, SPLIT_KEYS, MAX_TOP_LOGPROBS and MAX_STATE_WRITES. Some kernels are compiled once
// for each kind of head. For those it also defines HEAD_SIZE, and whichever of SOFT_CAP, NULL_LOGITS, INT8_KV and
// ROTATED_SIZE that kind needs.
//
// The compiler is not allowed to fuse a multiply and an add, so one formula gives the same bits in every kernel.
//
// A function named `own_x` returns the x that belongs to the calling thread, warp or block. A *four* is a float4:
// four neighbouring values, which one load reads. *The upload* is the array of 32-bit words in which the host
// describes a step, and src/step.rs lists its parts.
#pragma once

#include "ptx.cuh"

typedef unsigned short bf16;
typedef unsigned long long u64;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// One token of a step. An index is negative where the token has none. Steps are padded to fixed sizes, with tokens
// whose indices are all negative.
struct Token {
  int id;  // Negative if the id is to be read from the slot.
  int slot;
  int position;
  int page_entry;  // The index in the upload of its page table entry for the first cache group.
  int table_length;  // The distance from that word to the same entry in the next cache group.
  int output;  // Its row of logits.
  int hidden;  // Its row of the hidden states that are read back.
  int state_row;  // Its `StateRow`, in a model with recurrent layers.
  int feature_row;  // Its row of the step's features.
  int rotary_positions[3];  // One for each axis. Negative in a step that has none.
};

__device__ __forceinline__ bool is_padding(const Token& token) { return token.page_entry < 0; }

// The token's id, which is negative for padding. `slots` holds the token that each sequence drew last.
__device__ __forceinline__ int id_of(const Token& token, const int* slots) {
  return token.slot >= 0 ? slots[token.slot] : token.id;
}

struct TokenLogprob {
  int token;
  float logprob;
};

// The sampler's result for one row of logits.
struct Drawn {
  TokenLogprob taken;  // The token is negative if the draw failed.
  float confidence, entropy;
  TokenLogprob top[MAX_TOP_LOGPROBS];
};

// SplitMix64's last step, after which every bit depends on every bit of `z`.
__device__ __forceinline__ u64 mix_bits(u64 z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }
__device__ __forceinline__ bool is_finite(float x) {
  return (__float_as_uint(x) & 0x7f800000u) != 0x7f800000u;
}
__device__ __forceinline__ bf16 to_bf16(float x) { return static_cast<bf16>(pack_bf16(x, 0.0f)); }
__device__ __forceinline__ uint2 to_bf16(float4 x) { return {pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)}; }
__device__ __forceinline__ float4 from_bf16(uint2 bits) {
  return {__uint_as_float(bits.x << 16), __uint_as_float(bits.x & 0xffff0000u), __uint_as_float(bits.y << 16),
          __uint_as_float(bits.y & 0xffff0000u)};
}
__device__ __forceinline__ float4 add(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}
__device__ __forceinline__ float4 multiply(float4 a, float factor) {
  return {a.x * factor, a.y * factor, a.z * factor, a.w * factor};
}
__device__ __forceinline__ float4 multiply(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
__device__ __forceinline__ float sum_of_squares(float4 a) { return a.x * a.x + a.y * a.y + a.z * a.z + a.w * a.w; }
__device__ __forceinline__ float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
__device__ __forceinline__ float silu(float x) { return x / (1.0f + expf(-x)); }
__device__ __forceinline__ float tanh_gelu(float x) {
  // (1 + tanh y) / 2 is the sigmoid of 2 y.
  float doubled = 1.5957691f * (x + 0.044715f * x * x * x);
  return x / (1.0f + expf(-doubled));
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};
struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Reduces `value` over each group of LANES lanes that lie STRIDE apart, and gives all of them the result. The order
// of the operations is fixed, so a sum always has the same bits.
template <int LANES = WARP, int STRIDE = 1, class T, class Combine>
__device__ __forceinline__ T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance * STRIDE));
  return value;
}

// Combines `value` over the whole block in a fixed tree, and gives every thread the result. Zero must be neutral
// for `combine`, and `by_warp` must be in shared memory.
template <class T, class Combine>
__device__ __forceinline__ T reduce_block(T value, Combine combine, T (&by_warp)[WARP]) {
  unsigned lane = threadIdx.x % WARP;
  value = reduce_lanes(value, combine);
  if (lane == 0) by_warp[threadIdx.x / WARP] = value;
  __syncthreads();  // Every warp's result is there.
  value = lane < blockDim.x / WARP ? by_warp[lane] : T(0);
  __syncthreads();  // The next reduction may overwrite them.
  return reduce_lanes(value, combine);
}
