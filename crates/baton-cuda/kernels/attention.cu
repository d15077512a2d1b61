// Paged attention on tensor cores.
//
// Keys are cut at fixed absolute positions into *splits* of SPLIT_KEYS, and those into tiles of 64. Each split
// starts a fresh softmax. The splits are then *folded*, that is, rescaled to a common maximum and added, in order
// of position with the attention sinks first. A tile or a split that a query cannot see leaves its result
// unchanged.
//
// A query's arithmetic thus depends only on its position. It does not matter which queries share a block, or
// whether one block folds all the splits or each split has a block and `merge_splits` folds them.
#include "fragments.cuh"
#include "tiles.cuh"

// A block of WARPS warps. Each warp takes FRAGMENTS fragments of a task's queries, and a fragment is 16 queries.
template <int WARPS, int FRAGMENTS>
struct Attention {
  static constexpr int THREADS = WARPS * WARP;
  // With two fragments, the results take so many registers that the queries must stay in shared memory.
  static constexpr bool SHARED_QUERIES = FRAGMENTS > 1;

  // The sizes of these two structs must match `shared_bytes` in src/attention/mod.rs.
  struct Shared {
    bf16 keys[TILE_KEYS * KEY_STRIDE], values[TILE_KEYS * VALUE_STRIDE];
    typename Total<THREADS, FRAGMENTS>::Values totals;
  };
  struct SharedWithQueries : Shared {
    uint4 queries[FRAGMENTS][COLUMNS / 16][THREADS];
  };

  const Attend& args;
  const Task& task;
  Total<THREADS, FRAGMENTS> total;
  uint4 held_queries[COLUMNS / 16];
  // This lane's two queries in global memory. A head with more than COLUMNS columns does not fit the registers, so
  // its queries are read again for each tile.
  const unsigned *upper_query, *lower_query;

  __device__ __forceinline__ Attention(const Attend& args, const Task& task)
      : args(args), task(task), total(shared().totals) {}

  static __device__ __forceinline__ Shared& shared() { return dynamic_shared<Shared>(); }

  // Where this lane keeps the result of `read_query_columns`.
  __device__ __forceinline__ uint4& query_columns(int fragment, int d) {
    if constexpr (SHARED_QUERIES)
      return dynamic_shared<SharedWithQueries>().queries[fragment][d][threadIdx.x];
    else
      return held_queries[d];
  }

  __device__ __forceinline__ void load_queries(const bf16* queries) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      auto pairs_of = [&](int half) {
        int query = clamped(task, own_query<FRAGMENTS>(2 * fragment + half));
        return lane_pairs(queries + query_offset(args, task, query));
      };
      upper_query = pairs_of(0);
      lower_query = pairs_of(1);
      if constexpr (HEAD_PARTS == 1) {
#pragma unroll
        for (int d = 0; d < COLUMNS / 16; d++)
          query_columns(fragment, d) = read_query_columns(upper_query, lower_query, d);
      }
    }
  }

  // Adds the products of COLUMNS columns, from `first` on, to the scores.
  __device__ __forceinline__ void score_keys(Scores (&scores)[FRAGMENTS], int first) {
    const bf16* row = key_row<KEY_STRIDE>(shared().keys) + first;
#pragma unroll
    for (int d = 0; d < COLUMNS / 16; d++) {
      uint4 queries[FRAGMENTS];
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; fragment++)
        queries[fragment] = HEAD_PARTS == 1 ? query_columns(fragment, d)
                                            : read_query_columns(upper_query, lower_query, first / 16 + d);
      add_scores<KEY_STRIDE>(scores, queries, row + 16 * d);
    }
  }

  // The first half of the soft cap: replaces each score by tanh(score / divisor / cap). The multiplication by the
  // cap is part of `args.scale`.
  __device__ __forceinline__ void cap(Scores (&scores)[FRAGMENTS]) const {
#pragma unroll
    for (int i = 0; i < FRAGMENTS * TILE_KEYS / 2; i++) {
      float& score = scores[i / (TILE_KEYS / 2)][i % (TILE_KEYS / 2) / 4][i % 4];
      score = fmaf(-2.0f, fast_reciprocal(fast_exp2(score * args.cap_scale) + 1.0f), 1.0f);
    }
  }

  // Adds one tile of keys and values to the softmax. The next keys are copied while these values are used, and the
  // next values while those keys are used.
  __device__ __forceinline__ void add_tile(Softmax (&splits)[FRAGMENTS], TileCopier<WARPS>& copier) {
    const KeyRange& keys = copier.keys;
    int tile = copier.tile;
    bool has_masks = tile < keys.first_unmasked || tile + TILE_KEYS > keys.end_unmasked;
    copier.move_to(tile + TILE_KEYS);
    Scores scores[FRAGMENTS] = {};
#pragma unroll 1
    for (int first = 0; first < HEAD_SIZE; first += COLUMNS) score_keys(scores, first);
    switch_buffers<WARPS>([&] { copier.fetch(shared().keys, KEYS); },
                          [&] { copier.finish(shared().values, VALUES); });

#ifdef SOFT_CAP
    cap(scores);
#endif
    if (has_masks) mask(args, task, scores, tile, keys);
    weigh_tile(splits, scores, tile, args.scale);
    add_values<VALUE_STRIDE>(splits, scores, shared().values);
    switch_buffers<WARPS>([&] { copier.fetch(shared().values, VALUES); },
                          [&] { copier.finish_keys(shared().keys); });
  }

  // Attends to `keys`, which are the task's sinks or its other keys, and folds each split into `total`.
  __device__ __forceinline__ void walk(const KeyRange& keys) {
    if (keys.first >= keys.end) return;
    TileCopier<WARPS> copier = {args, task, keys};
    copier.move_to(keys.first / TILE_KEYS * TILE_KEYS);
    copier.fetch(shared().keys, KEYS, keys.first % TILE_KEYS);
    copier.fetch(shared().values, VALUES, keys.first % TILE_KEYS);
    load_queries(keys.are_sinks ? args.sink_queries : args.queries);
    wait_async<1>();
    copier.finish(shared().keys, KEYS);
    __syncthreads();  // The first keys are there.
    do {
      Softmax splits[FRAGMENTS];
#pragma unroll
      for (Softmax& split : splits) split.clear();
      do add_tile(splits, copier);
      while (copier.tile % SPLIT_KEYS != 0 && copier.tile < keys.end);
      total.fold_in(splits, args.scale);
    } while (copier.tile < keys.end);
  }

  __device__ __forceinline__ void run() {
    // Walks the sinks and then the other keys. A loop with a counter would take one more register, and
    // `attend_widest` has none to spare.
    for (const KeyRange* keys = task.keys;; keys++) {
      walk(*keys);
      if (!keys->are_sinks) break;
    }
    store_results(args, task, total);
  }
};

// For decode. A block is one warp, so that many independent streams of keys share a multiprocessor.
KERNEL(attend_narrow, WARP, Attend) {
  each_task(args, [&](const Task& task) { Attention<1, 1>(args, task).run(); });
}

// For prefill: four warps share each tile.
KERNEL(attend_wide, 4 * WARP, Attend) {
  each_task(args, [&](const Task& task) { Attention<4, 1>(args, task).run(); });
}

// For long prefills. With 32 queries to a warp, the bandwidth of shared memory no longer limits the tensor cores.
// The kernel has no register to spare for a loop over tasks, so its grid has a block for each task. Nor does it
// have registers for a soft cap, int8 keys or a head of several parts, and the host never sends it those.
KERNEL(attend_widest, 8 * WARP, Attend) {
#if !defined(SOFT_CAP) && !defined(INT8_KV)
  if constexpr (HEAD_PARTS == 1) Attention<8, 2>(args, task_at(args, blockIdx.y)).run();
#endif
}
