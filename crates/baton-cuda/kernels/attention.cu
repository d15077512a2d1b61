// Paged attention on tensor cores.
//
// A query's bits depend only on its position. Keys are walked in tiles of 64 and splits of
// SPLIT_KEYS, both fixed by absolute position. Each split starts a fresh softmax, and the splits are
// folded in rising order, sinks first. A tile or a split that a query cannot see changes nothing.
// So it does not matter which queries share a block, or whether one block folds all the splits or
// each split has a block and `merge_splits` folds them.
#include "tiles.cuh"

// A block of WARPS warps, each of which has FRAGMENTS times 16 of a task's queries.
template <int WARPS, int FRAGMENTS>
struct Attention {
  static constexpr int THREADS = WARPS * WARP, WARP_QUERIES = FRAGMENTS * FRAGMENT_QUERIES;
  // The results of two fragments leave no registers for their queries.
  static constexpr bool SHARED_QUERIES = FRAGMENTS > 1;

  // src/attention/mod.rs also knows the sizes of these two.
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
  // A head of several parts is too large to hold, so each tile reads this lane's two queries again.
  const unsigned *upper_query, *lower_query;

  __device__ __forceinline__ Attention(const Attend& args, const Task& task)
      : args(args), task(task), total(shared().totals) {}

  static __device__ __forceinline__ Shared& shared() { return dynamic_shared<Shared>(); }

  // A lane holds two of every eight columns, from this one on.
  static __device__ __forceinline__ int own_column() { return threadIdx.x % 4 * 2; }

  // The task's query in one of this lane's rows, of which it has two in each fragment.
  static __device__ __forceinline__ int own_query(int row) {
    return threadIdx.x / WARP * WARP_QUERIES + 8 * row + threadIdx.x % WARP / 4;
  }

  // Rows past the task's last query repeat it.
  __device__ __forceinline__ int clamped(int query) const { return min(query, task.queries - 1); }

  __device__ __forceinline__ int position_of(int query) const {
    return task.row_position + (task.first_query + clamped(query)) / args.group;
  }

  // This lane's share of a fragment's columns from 16 d on, as the tensor cores take it.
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
        u64 offset = query_offset(args, task, clamped(own_query(2 * fragment + half)));
        return reinterpret_cast<const unsigned*>(queries + offset + own_column());
      };
      upper_query = pairs_of(0);
      lower_query = pairs_of(1);
      if constexpr (HEAD_PARTS == 1) {
#pragma unroll
        for (int d = 0; d < COLUMNS / 16; d++) query_columns(fragment, d) = read_query_columns(d);
      }
    }
  }

  __device__ __forceinline__ uint4 read_query_columns(int d) const {
    return {upper_query[8 * d], lower_query[8 * d], upper_query[8 * d + 4], lower_query[8 * d + 4]};
  }

  // Adds the products of COLUMNS columns, from `first` on, to the scores. Each load of keys, and of values
  // below, serves all the warp's fragments.
  __device__ __forceinline__ void score_keys(Scores (&scores)[FRAGMENTS], int first) {
    int lane = threadIdx.x % WARP;
    const bf16* row = shared().keys + (lane / 16 * 8 + lane % 8) * KEY_STRIDE + lane / 8 % 2 * 8 + first;
#pragma unroll
    for (int d = 0; d < COLUMNS / 16; d++) {
      uint4 queries[FRAGMENTS];
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; fragment++)
        queries[fragment] = HEAD_PARTS == 1 ? query_columns(fragment, d) : read_query_columns(first / 16 + d);
#pragma unroll
      for (int k = 0; k < TILE_KEYS / 16; k++) {
        unsigned keys[4];
        load_matrices(keys, row + 16 * k * KEY_STRIDE + 16 * d);
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
          multiply_add(scores[fragment][2 * k], queries[fragment], keys[0], keys[1]);
          multiply_add(scores[fragment][2 * k + 1], queries[fragment], keys[2], keys[3]);
        }
      }
    }
  }

  // Replaces each score by its tanh, which `args.scale` later multiplies by the cap.
  __device__ __forceinline__ void cap(Scores (&scores)[FRAGMENTS]) const {
#pragma unroll
    for (int i = 0; i < FRAGMENTS * TILE_KEYS / 2; i++) {
      float& score = scores[i / (TILE_KEYS / 2)][i % (TILE_KEYS / 2) / 4][i % 4];
      score = fmaf(-2.0f, fast_reciprocal(fast_exp2(score * args.cap_scale) + 1.0f), 1.0f);
    }
  }

  static __device__ __forceinline__ void add_values(Softmax (&splits)[FRAGMENTS],
                                                    const Scores (&weights)[FRAGMENTS]) {
    int lane = threadIdx.x % WARP;
    const bf16* row = shared().values + lane % 16 * VALUE_STRIDE + lane / 16 * 8;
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
        load_matrices_transposed(values, row + 16 * k * VALUE_STRIDE + 16 * d);
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
          multiply_add(splits[fragment].values[2 * d], packed[fragment], values[0], values[1]);
          multiply_add(splits[fragment].values[2 * d + 1], packed[fragment], values[2], values[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void mask(Scores (&scores)[FRAGMENTS], int tile, const KeyRange& keys) const {
#pragma unroll
    for (int row = 0; row < 2 * FRAGMENTS; row++) {
      int fragment = row / 2, half = row % 2, position = position_of(own_query(row));
      int first_seen = keys.are_sinks ? 0 : max(keys.first, position + 1 - args.span);
      int end_seen = min(keys.end, (position | (task.block - 1)) + 1);
      int low = first_seen - tile - own_column(), high = end_seen - tile - own_column();
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 4; i++) {
        int key = i / 2 * 8 + i % 2;
        if (key < low || key >= high) scores[fragment][i / 2][2 * half + i % 2] = minus_infinity();
      }
    }
  }

  // The next keys arrive while these values are used, and the next values while those keys are.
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
    if (has_masks) mask(scores, tile, keys);
    float2 shrink[FRAGMENTS];
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++)
      shrink[fragment] = splits[fragment].raise_tops(scores[fragment], args.scale);
    // A split's first tile has no earlier terms.
    if (tile % SPLIT_KEYS != 0) {
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; fragment++) splits[fragment].shrink_by(shrink[fragment]);
    }
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++)
      splits[fragment].weigh(scores[fragment], args.scale);
    add_values(splits, scores);
    switch_buffers<WARPS>([&] { copier.fetch(shared().values, VALUES); },
                          [&] { copier.finish_keys(shared().keys); });
  }

  // Folds one of the task's two ranges of keys into `total`.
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

  __device__ __forceinline__ void store(int row) const {
    int query = own_query(row);
    float top = total.top(row), weight = total.weight(row);
    if (query >= task.queries) return;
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

  __device__ __forceinline__ void run() {
    // A counted loop would hold one more register, and `attend_widest` has none to spare.
    for (const KeyRange* keys = task.keys;; keys++) {
      walk(*keys);
      if (!keys->are_sinks) break;
    }
#pragma unroll
    for (int row = 0; row < 2 * FRAGMENTS; row++) store(row);
  }
};

// For decode: a warp alone, so that many independent streams of keys share a multiprocessor.
KERNEL(attend_narrow, WARP, Attend) {
  each_task(args, [&](const Task& task) { Attention<1, 1>(args, task).run(); });
}

// For prefill: four warps share each tile.
KERNEL(attend_wide, 4 * WARP, Attend) {
  each_task(args, [&](const Task& task) { Attention<4, 1>(args, task).run(); });
}

// For long prefills. With 32 queries to a warp, shared memory's bandwidth no longer bounds the tensor cores.
// It has no register for a loop over tasks, so its grid has a block for each.
// Nor has it room for a soft cap, int8 keys or a head of several parts, which the host never sends here.
KERNEL(attend_widest, 8 * WARP, Attend) {
#if !defined(SOFT_CAP) && !defined(INT8_KV)
  if constexpr (HEAD_PARTS == 1) Attention<8, 2>(args, task_at(args, blockIdx.y)).run();
#endif
}
