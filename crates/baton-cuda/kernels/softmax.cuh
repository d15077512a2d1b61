// Attention's running softmax, as the lanes of a warp hold it, and the fold of two such softmaxes.
#pragma once

#include "common.cuh"

// The largest multiple of 16, up to `most`, that divides the head's size. This must match `parts` in
// src/attention/mod.rs.
__device__ constexpr int columns_from(int most) { return HEAD_SIZE % most == 0 ? most : columns_from(most - 16); }
// A warp's registers hold at most 128 columns of a result, so a larger head is cut into equal *parts*.
constexpr int COLUMNS = columns_from(128), HEAD_PARTS = HEAD_SIZE / COLUMNS;
// The rows of one tensor-core product.
constexpr int FRAGMENT_QUERIES = 16;
// The maximum of no scores. Minus infinity would not do, because subtracting it from itself gives NaN.
constexpr float NO_SCORE = -1e30f;

// `own_part` is the part of the head that this warp adds up. Warps of a block that have the same queries have the
// same `query_group`.
#ifdef ROTATED_SIZE
// Latent attention gives the parts to neighbouring warps of one block. Its tiles are short, since two of them must
// fit every card's shared memory.
constexpr int TILE_KEYS = 32;
__device__ __forceinline__ unsigned own_part() { return threadIdx.x / WARP % HEAD_PARTS; }
__device__ __forceinline__ unsigned query_group() { return threadIdx.x / WARP / HEAD_PARTS; }
#else
// Other attention gives each part its own block, along the grid's z. Each block scores the whole head, and adds up
// only its part of the values.
constexpr int TILE_KEYS = 64;
__device__ __forceinline__ unsigned own_part() { return HEAD_PARTS == 1 ? 0 : blockIdx.z; }
__device__ __forceinline__ unsigned query_group() { return threadIdx.x / WARP; }
#endif

__device__ __forceinline__ int first_column() { return own_part() * COLUMNS; }

// A lane's share of one fragment's scores for a tile: two queries, and two of every eight keys.
typedef float Scores[TILE_KEYS / 8][4];

// The factors that bring two softmaxes to their common maximum.
struct Fold {
  float earlier, later;

  __device__ __forceinline__ float operator()(float a, float b) const { return fmaf(a, earlier, b * later); }
};

__device__ __forceinline__ Fold fold_of(float earlier_top, float later_top, float scale) {
  float top = fmaxf(earlier_top, later_top);
  return {fast_exp2((earlier_top - top) * scale), fast_exp2((later_top - top) * scale)};
}

// One lane's share of a fragment's running softmax: two queries, and two of every eight columns. For each query,
// `top` is the highest score so far and `weight` is the sum of the weights.
struct Softmax {
  float values[COLUMNS / 8][4], top[2], weight[2];

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) values[i / 4][i % 4] = 0;
    top[0] = top[1] = NO_SCORE;
    weight[0] = weight[1] = 0;
  }

  // Raises the tops to cover a tile's scores. Returns what each query's earlier terms must be multiplied by.
  __device__ __forceinline__ float2 raise_tops(const Scores& scores, float scale) {
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float best = top[half];
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 4; i++) best = fmaxf(best, scores[i / 2][2 * half + i % 2]);
      best = reduce_lanes<4>(best, Max());
      shrink[half] = fast_exp2((top[half] - best) * scale);
      top[half] = best;
    }
    return {shrink[0], shrink[1]};
  }

  __device__ __forceinline__ void shrink_by(float2 factors) {
    weight[0] *= factors.x;
    weight[1] *= factors.y;
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) values[i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
  }

  // Turns a tile's scores into weights.
  __device__ __forceinline__ void weigh(Scores& scores, float scale) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; i++) {
      int half = i % 4 / 2;
      float& score = scores[i / 4][i % 4];
      score = fast_exp2(fmaf(score, scale, -top[half] * scale));
      weight[half] += score;
    }
  }
};

// The softmax over all splits so far, for a warp's FRAGMENTS. This is one lane's share of it.
//
// It changes only once in each split, so it is stored compactly, to leave the registers to the inner loop. Its
// values are in shared memory. Four lanes hold the same rows, and each of them keeps the top and the weight of only
// one. A kernel with registers to spare sets THREADS to 1, and passes a local array for the values.
template <int THREADS, int FRAGMENTS>
struct Total {
  typedef float4 Values[FRAGMENTS][COLUMNS / 8][THREADS];

  Values& all_values;
  float own_top = NO_SCORE, own_weight = 0;

  __device__ __forceinline__ Total(Values& values) : all_values(values) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++)
#pragma unroll
      for (int i = 0; i < COLUMNS / 8; i++) values[fragment][i][thread()] = {0, 0, 0, 0};
  }

  static __device__ __forceinline__ unsigned thread() { return THREADS == 1 ? 0 : threadIdx.x; }

  // Fetches `own` from the lane that keeps the top and the weight of `row`.
  static __device__ __forceinline__ float of_row(int row, float own) {
    return __shfl_sync(ALL_LANES, own, threadIdx.x % WARP / 4 * 4 + row);
  }

  __device__ __forceinline__ float top(int row) const { return of_row(row, own_top); }
  __device__ __forceinline__ float weight(int row) const { return of_row(row, own_weight); }

  __device__ __forceinline__ float2 values(int row, int i) const {
    float4 both = all_values[row / 2][i][thread()];
    return row % 2 ? float2{both.z, both.w} : float2{both.x, both.y};
  }

  __device__ __forceinline__ void fold_in(const Softmax (&splits)[FRAGMENTS], float scale) {
    float later_top = NO_SCORE, later_weight = 0;
#pragma unroll
    for (int row = 0; row < 2 * FRAGMENTS; row++) {
      float top = splits[row / 2].top[row % 2];
      float weight = reduce_lanes<4>(splits[row / 2].weight[row % 2], Sum());
      // Each lane keeps one row. With a plain `if`, the compiler would index `splits` by lane, which would move it
      // from registers to local memory.
      later_top = fmaxf(later_top, threadIdx.x % 4 == row ? top : NO_SCORE);
      later_weight += threadIdx.x % 4 == row ? weight : 0.0f;
    }
    Fold own = fold_of(own_top, later_top, scale);
    own_top = fmaxf(own_top, later_top);
    own_weight = own(own_weight, later_weight);

#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      Fold upper = {of_row(2 * fragment, own.earlier), of_row(2 * fragment, own.later)};
      Fold lower = {of_row(2 * fragment + 1, own.earlier), of_row(2 * fragment + 1, own.later)};
#pragma unroll
      for (int i = 0; i < COLUMNS / 8; i++) {
        float4& a = all_values[fragment][i][thread()];
        const float* b = splits[fragment].values[i];
        a = {upper(a.x, b[0]), upper(a.y, b[1]), lower(a.z, b[2]), lower(a.w, b[3])};
      }
    }
  }
};
