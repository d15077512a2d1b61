// Types and reductions that the kernels share.
//
// The host defines HEAD_SIZE, PAGE_TOKENS, SPLIT_KEYS and MAX_TOP_LOGPROBS. It also forbids the
// compiler to fuse a multiply and an add, so that one formula gives the same bits in every kernel.
#pragma once

#include "ptx.cuh"

typedef unsigned short bf16;
typedef unsigned long long u64;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// One token of a step. An index is negative where the token has none, as in padding.
struct Token {
  int id;  // Negative to read it from the slot.
  int slot;
  int position;
  int page;
  int output;  // Its row of logits.
  int state;  // Its row of the hidden states that are read back.
};

struct TokenLogprob {
  int token;
  float logprob;
};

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
__device__ __forceinline__ float4 add(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// A layer of the pool is laid out as [page][KV head][keys, values][token][HEAD_SIZE].
constexpr int PAGE_ELEMENTS = PAGE_TOKENS * HEAD_SIZE;
__device__ __forceinline__ u64 keys_offset(int page, int kv_head, int kv_heads) {
  return static_cast<unsigned>(page * kv_heads + kv_head) * static_cast<u64>(2 * PAGE_ELEMENTS);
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

// Combines each run of LANES lanes in a fixed tree, and gives all of them the result.
template <int LANES = WARP, class T, class Combine>
__device__ __forceinline__ T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// The same over the block. Zero must be neutral, and `by_warp` is shared memory.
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
