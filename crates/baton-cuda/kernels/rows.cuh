// How kernels read and write a program's buffers. Widths are counted in fours: groups of four values, which one
// load reads.
//
// In the grid of such a kernel, x is the row. A token has one row, or one for each of its experts.
#pragma once

#include "common.cuh"

// A buffer in f32. One that is wider than `pitch` is the result of an all-gather, and is laid out as
// [rank][row][pitch].
struct Source {
  const float4* start;
  int pitch;  // The fours from one row to the next. With 0, all rows are the same one.
  int first;  // The four at which the buffer starts in a row.

  // The four values from column `4 * four` on, in row `row` of a buffer with this many `rows`.
  __device__ __forceinline__ const float4* at(int four, u64 row, u64 rows) const {
    four += first;
    if (four < pitch || pitch == 0) return start + row * pitch + four;
    return start + (four / pitch * rows + row) * pitch + four % pitch;
  }

  // The four values from column `4 * four` on, in this block's row.
  __device__ __forceinline__ const float4* at(int four) const { return at(four, blockIdx.x, gridDim.x); }
};

// Where a kernel stores its result. Rows follow one another with no gap.
struct Target {
  float4* exact;  // Null if nothing reads the result in f32.
  uint2* rounded;  // Null if nothing reads it in bf16.
  int fours;
};

// One row of a target.
struct TargetRow {
  float4* exact;
  uint2* rounded;

  // A negative row is not stored.
  __device__ __forceinline__ TargetRow(const Target& target, int exact_row, int rounded_row) {
    u64 fours = target.fours;
    exact = target.exact && exact_row >= 0 ? target.exact + exact_row * fours : nullptr;
    rounded = target.rounded && rounded_row >= 0 ? target.rounded + rounded_row * fours : nullptr;
  }

  __device__ __forceinline__ bool is_stored() const { return exact || rounded; }

  __device__ __forceinline__ void store_four(int four, float4 values) const {
    if (exact) exact[four] = values;
    if (rounded) rounded[four] = to_bf16(values);
  }

  __device__ __forceinline__ void store(int column, float value) const {
    if (exact) reinterpret_cast<float*>(exact)[column] = value;
    if (rounded) reinterpret_cast<bf16*>(rounded)[column] = to_bf16(value);
  }
};

__device__ __forceinline__ TargetRow own_row(const Target& target) {
  return TargetRow(target, blockIdx.x, blockIdx.x);
}

// This block's row of `target`. If `tokens` is null, that is `own_row`. Otherwise the target is the end of the
// step: the f32 hidden states that are read back, and the bf16 inputs of the output head. Each token then names its
// own row in both, and may have none.
__device__ __forceinline__ TargetRow wanted_row(const Target& target, const Token* tokens) {
  if (!tokens) return own_row(target);
  return TargetRow(target, tokens[blockIdx.x].hidden, tokens[blockIdx.x].output);
}

// The four that this thread takes, in a grid of (rows, pieces of a row).
__device__ __forceinline__ int own_four() { return blockIdx.y * blockDim.x + threadIdx.x; }
