// Stands in for the kernels' own ptx.cuh, and for what the CUDA compiler has built in.
#pragma once

#include "block.h"

#define __device__
#define __forceinline__ inline
// One section holds all shared memory, so that the scheduler can fill it with NaNs for each block.
#define __shared__ static __attribute__((section("shared_memory")))
// Weak, since the section is missing where no kernel declares any.
extern "C" __attribute__((weak)) char __start_shared_memory[], __stop_shared_memory[];

#define KERNEL(name, max_threads, Arguments)                                                 \
  static void name##_body(const Arguments args);                                             \
  extern "C" const Kernel name = {                                                           \
      [](const void* arguments) { name##_body(*static_cast<const Arguments*>(arguments)); }, \
      sizeof(Arguments), max_threads, __start_shared_memory, __stop_shared_memory};          \
  static void name##_body(const Arguments args)

#define __syncthreads() wait_for_block(__LINE__)
#define __syncwarp() wait_for_warp(meet_lanes, nullptr)

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern "C" {
float erff(float), expf(float), exp2f(float), logf(float), log1pf(float), sqrtf(float), tanhf(float), rintf(float);
float fmaf(float, float, float);
void sincosf(float, float*, float*);
}
// Both prefer a number to a NaN.
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// Threads take turns, so a plain update is atomic.
inline unsigned atomicAdd(unsigned* target, unsigned value) { return (*target += value) - value; }

template <class T>
T __shfl_sync(unsigned lanes, T value, int source_lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  if (lanes != 0xffffffffu) forbid("the emulator shuffles whole warps only");
  Shuffle shuffle = {0, 0, source_lane % 32};
  __builtin_memcpy(&shuffle.value, &value, sizeof value);
  wait_for_warp(shuffle_lanes, &shuffle);
  __builtin_memcpy(&value, &shuffle.result, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int lane_mask) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ lane_mask);
}

// A second passes between two readings, so no kernel waits.
inline unsigned long long nanoseconds_now() {
  static unsigned long long now;
  return now += 1'000'000'000;
}

template <class T>
T& dynamic_shared() {
  return *static_cast<T*>(dynamic_shared_memory(sizeof(T)));
}

inline unsigned thread_index_again() { return threadIdx.x; }

// cvt.rn: to nearest, ties to even, and a NaN stays one.
inline unsigned round_to_bf16(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline unsigned pack_bf16(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }

inline unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) { return (bits & mask) | set; }

inline unsigned permute_bytes(unsigned low, unsigned high, unsigned picks) { return prmt_b32(low, high, picks); }

inline unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) { return fma_rn_bf16x2(a, b, c); }

inline uint4 load_read_only(const void* global) { return *static_cast<const uint4*>(global); }

inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }

inline float fast_reciprocal(float x) { return 1.0f / x; }

inline void copy_async(unsigned short* shared, int offset, const void* global, bool wanted) {
  start_copy(shared + offset, global, 16, !wanted);
}
inline void copy_word_async(unsigned short* shared, int offset, const void* global, bool wanted) {
  start_copy(shared + offset, global, 4, !wanted);
}
inline void commit_async() { commit_copies(); }
template <int PENDING>
void wait_async() {
  finish_copies(PENDING);
}

inline void load_matrices(unsigned (&registers)[4], const unsigned short* row) {
  MatrixLoad load = {row, registers};
  wait_for_warp(ldmatrix_x4, &load);
}

inline void load_matrices_transposed(unsigned (&registers)[4], const unsigned short* row) {
  MatrixLoad load = {row, registers};
  wait_for_warp(ldmatrix_x4_trans, &load);
}

inline void multiply_add(float (&accumulator)[4], uint4 a, unsigned b0, unsigned b1) {
  MatrixProduct product = {accumulator, {a.x, a.y, a.z, a.w}, {b0, b1}};
  wait_for_warp(mma_m16n8k16_bf16, &product);
}
