// Folds the partial results of a task whose splits ran in separate blocks. It gives the bits that a single block
// would have.
#include "softmax.cuh"
#include "tasks.cuh"

// Returns the highest `top` among the lanes before this one, and sets `all` to the highest of the whole warp.
__device__ __forceinline__ float top_before(float top, float& all) {
  float before = NO_SCORE;
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    float other = __shfl_xor_sync(ALL_LANES, top, distance);
    if (threadIdx.x & distance) before = fmaxf(before, other);
    top = fmaxf(top, other);
  }
  all = top;
  return before;
}

// Folds all splits of one query, with one pair of columns for each lane. The warp loads 32 splits at once, and each
// lane computes the rescaling factors of one of them. Only the final multiply-adds, whose order decides the bits,
// run one after another.
__device__ __forceinline__ void merge_columns(const Attend& args, const Task& task, int query, int pair) {
  int lane = threadIdx.x % WARP, last = task.splits - 1;
  float2 total = {0, 0};
  float top = NO_SCORE, weight = 0;
  for (int start = 0; start <= last; start += WARP) {
    float2 softmax = partial_of(args, task, min(start + lane, last), query)[HEAD_SIZE / 2];
    float2 values[WARP];
#pragma unroll
    for (int i = 0; i < WARP; i++)
      if (start + i <= last)
        values[i] = partial_of(args, task, start + i, query)[min(pair, HEAD_SIZE / 2 - 1)];

    float highest;
    Fold own = fold_of(fmaxf(top, top_before(softmax.x, highest)), softmax.x, args.scale);
    top = fmaxf(top, highest);
#pragma unroll
    for (int i = 0; i < WARP; i++) {
      if (start + i > last) break;
      Fold fold = {__shfl_sync(ALL_LANES, own.earlier, i), __shfl_sync(ALL_LANES, own.later, i)};
      weight = fold(weight, __shfl_sync(ALL_LANES, softmax.y, i));
      total = {fold(total.x, values[i].x), fold(total.y, values[i].y)};
    }
  }
  weight = total_weight(args, task, query, top, weight);
  if (pair < HEAD_SIZE / 2) store_pair(args, query_offset(args, task, query) + 2 * pair, total, weight);
}

// A warp takes 64 columns of a query. The grid's z shares out the queries of a large task.
KERNEL(merge_splits, 256, Attend) {
  constexpr int QUERY_WARPS = (HEAD_SIZE / 2 + WARP - 1) / WARP;
  int warp = (blockIdx.z * blockDim.x + threadIdx.x) / WARP, warps = gridDim.z * blockDim.x / WARP;
  each_task(args, [&](Task task) {
    for (int at = warp; at < task.queries * QUERY_WARPS; at += warps)
      merge_columns(args, task, at / QUERY_WARPS, at % QUERY_WARPS * WARP + threadIdx.x % WARP);
  });
}
