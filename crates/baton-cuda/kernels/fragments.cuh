// The steps that every attention kernel shares. A fragment is the 16 queries of one tensor-core product, and a warp
// has FRAGMENTS of them.
#pragma once

#include "softmax.cuh"
#include "tasks.cuh"

// Of every eight columns of a tensor-core product, a lane holds two neighbours. This is the first of them.
__device__ __forceinline__ int own_column() { return threadIdx.x % 4 * 2; }

// Which of the task's queries is in row `row` of this lane. A lane has two rows in each fragment.
template <int FRAGMENTS>
__device__ __forceinline__ int own_query(int row) {
  return query_group() * (FRAGMENTS * FRAGMENT_QUERIES) + 8 * row + threadIdx.x % WARP / 4;
}

// Clamps `query` to the task's last one, so that the rows past the end repeat it.
__device__ __forceinline__ int clamped(const Task& task, int query) { return min(query, task.queries - 1); }

__device__ __forceinline__ const unsigned* lane_pairs(const bf16* query) {
  return reinterpret_cast<const unsigned*>(query + own_column());
}

// This lane's part of the 16 columns of a fragment from `16 * d` on, in the form that the tensor cores take.
// `upper` and `lower` are the `lane_pairs` of its two queries.
__device__ __forceinline__ uint4 read_query_columns(const unsigned* upper, const unsigned* lower, int d) {
  return {upper[8 * d], lower[8 * d], upper[8 * d + 4], lower[8 * d + 4]};
}

// Where this lane's loads start in a tile of keys.
template <int STRIDE>
__device__ __forceinline__ const bf16* key_row(const bf16* keys) {
  int lane = threadIdx.x % WARP;
  return keys + (lane / 16 * 8 + lane % 8) * STRIDE + lane / 8 % 2 * 8;
}

// Adds the products of 16 columns to the scores. `row` is the result of `key_row`, advanced to those columns. Each
// load of keys serves all of the warp's fragments.
template <int STRIDE, int FRAGMENTS>
__device__ __forceinline__ void add_scores(Scores (&scores)[FRAGMENTS], const uint4 (&queries)[FRAGMENTS],
                                           const bf16* row) {
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; k++) {
    unsigned keys[4];
    load_matrices(keys, row + 16 * k * STRIDE);
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      multiply_add(scores[fragment][2 * k], queries[fragment], keys[0], keys[1]);
      multiply_add(scores[fragment][2 * k + 1], queries[fragment], keys[2], keys[3]);
    }
  }
}

// Sets the scores of the keys that a query does not see to minus infinity. `tile` is the position of the tile's
// first key.
template <int FRAGMENTS>
__device__ __forceinline__ void mask(const Attend& args, const Task& task, Scores (&scores)[FRAGMENTS], int tile,
                                     const KeyRange& keys) {
#pragma unroll
  for (int row = 0; row < 2 * FRAGMENTS; row++) {
    int fragment = row / 2, half = row % 2;
    int position = task.row_position + (task.first_query + clamped(task, own_query<FRAGMENTS>(row))) / args.group;
    int first_seen = keys.are_sinks ? 0 : max(keys.first, position + 1 - args.window);
    // A query sees up to the end of its mask block, which is just the query itself in causal attention.
    int end_seen = min(keys.end, (position | (task.block - 1)) + 1);
    int low = first_seen - tile - own_column(), high = end_seen - tile - own_column();
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; i++) {
      int key = i / 2 * 8 + i % 2;
      if (key < low || key >= high) scores[fragment][i / 2][2 * half + i % 2] = minus_infinity();
    }
  }
}

// Turns the scores of the tile that starts at key `tile` into softmax weights, and rescales the running sums to
// their new maxima.
template <int FRAGMENTS>
__device__ __forceinline__ void weigh_tile(Softmax (&splits)[FRAGMENTS], Scores (&scores)[FRAGMENTS], int tile,
                                           float scale) {
  float2 shrink[FRAGMENTS];
#pragma unroll
  for (int fragment = 0; fragment < FRAGMENTS; fragment++)
    shrink[fragment] = splits[fragment].raise_tops(scores[fragment], scale);
  // A split's first tile has no earlier terms.
  if (tile % SPLIT_KEYS != 0) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) splits[fragment].shrink_by(shrink[fragment]);
  }
#pragma unroll
  for (int fragment = 0; fragment < FRAGMENTS; fragment++) splits[fragment].weigh(scores[fragment], scale);
}

// Adds a tile's weighted values to the running sums. `tile` points at the warp's first column of the values.
template <int STRIDE, int FRAGMENTS>
__device__ __forceinline__ void add_values(Softmax (&splits)[FRAGMENTS], const Scores (&weights)[FRAGMENTS],
                                           const bf16* tile) {
  int lane = threadIdx.x % WARP;
  const bf16* row = tile + lane % 16 * STRIDE + lane / 16 * 8;
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; k++) {
    uint4 packed[FRAGMENTS];
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      const float *left = weights[fragment][2 * k], *right = weights[fragment][2 * k + 1];
      packed[fragment] = {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]),
                          pack_bf16(right[0], right[1]), pack_bf16(right[2], right[3])};
    }
#pragma unroll
    for (int d = 0; d < COLUMNS / 16; d++) {
      unsigned values[4];
      load_matrices_transposed(values, row + 16 * k * STRIDE + 16 * d);
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
        multiply_add(splits[fragment].values[2 * d], packed[fragment], values[0], values[1]);
        multiply_add(splits[fragment].values[2 * d + 1], packed[fragment], values[2], values[3]);
      }
    }
  }
}

// Stores the warp's columns of its queries' results. If the task is one split of a longer one, it stores partial
// results for `merge_splits` instead.
template <int THREADS, int FRAGMENTS>
__device__ __forceinline__ void store_results(const Attend& args, const Task& task,
                                              const Total<THREADS, FRAGMENTS>& total) {
#pragma unroll
  for (int row = 0; row < 2 * FRAGMENTS; row++) {
    int query = own_query<FRAGMENTS>(row);
    float top = total.top(row), weight = total.weight(row);
    if (query >= task.queries) continue;
    if (task.partial < 0) {
      u64 offset = query_offset(args, task, query) + first_column() + own_column();
      weight = total_weight(args, task, query, top, weight);
#pragma unroll
      for (int i = 0; i < COLUMNS / 8; i++) store_pair(args, offset + 8 * i, total.values(row, i), weight);
    } else {
      float2* target = partial_of(args, task, 0, query);
#pragma unroll
      for (int i = 0; i < COLUMNS / 8; i++)
        target[first_column() / 2 + 4 * i + own_column() / 2] = total.values(row, i);
      if (first_column() + own_column() == 0) target[HEAD_SIZE / 2] = {top, weight};
    }
  }
}
