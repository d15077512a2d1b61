// Latent attention: the write to the cache, and attention on tensor cores. The host defines ROTATED_SIZE, and the
// size of a latent as HEAD_SIZE.
//
// All heads attend to the same latents, so the heads of one token can fill the rows of a tensor-core product. One
// tile of latents in shared memory serves as both the keys and the values. Tiles, splits and their folds are fixed
// by absolute position, as in attention.cu.
#include "fragments.cuh"
#include "rows.cuh"

struct WriteLatent {
  const Token* tokens;
  Source latents, rotated_keys;
  CacheLayer layer;
};

// A warp writes one token. Attention multiplies a masked latent by zero, so a NaN in it would reach tokens that
// cannot see it. The NaN is therefore moved into the rotated key, whose masked scores are replaced rather than
// multiplied.
KERNEL(write_latent, WARP, WriteLatent) {
  Token token = args.tokens[blockIdx.x];
  if (is_padding(token)) return;
  float squares = 0;
  for (int four = threadIdx.x; four < HEAD_SIZE / 4; four += WARP) squares += sum_of_squares(*args.latents.at(four));
  bool all_finite = is_finite(reduce_lanes(squares, Sum()));

  constexpr unsigned TWO_NANS = 0x7fc07fc0u;
  bf16* entry = args.layer.pages.entry(args.layer.page_of(token), token.position % PAGE_TOKENS);
  uint2 *latent = reinterpret_cast<uint2*>(entry), *key = reinterpret_cast<uint2*>(entry + HEAD_SIZE);
  for (int four = threadIdx.x; four < HEAD_SIZE / 4; four += WARP)
    latent[four] = all_finite ? to_bf16(*args.latents.at(four)) : uint2{0, 0};
  for (int four = threadIdx.x; four < ROTATED_SIZE / 4; four += WARP)
    key[four] = all_finite ? to_bf16(*args.rotated_keys.at(four)) : uint2{TWO_NANS, TWO_NANS};
}

// Sixteen bytes of padding put the eight rows of an ldmatrix in different banks.
constexpr int ENTRY_STRIDE = ENTRY_SIZE + 8;
// The rotated key is divided among a fragment's warps, 16 columns to a warp in each of this many rounds.
constexpr int ROTATED_ROUNDS = (ROTATED_SIZE / 16 + HEAD_PARTS - 1) / HEAD_PARTS;

// A block with FRAGMENTS fragments of 16 queries. Each fragment has one warp for each part of the latent. Each warp
// scores its own columns, the warps add up their scores, and each warp then sums its own columns of the values.
// Only the softmax is computed more than once, and a warp's queries and totals stay in its registers.
template <int FRAGMENTS>
struct LatentAttention {
  static constexpr int THREADS = FRAGMENTS * HEAD_PARTS * WARP;

  // The size of this struct must match `shared_bytes` in src/attention/mod.rs.
  struct Shared {
    bf16 tiles[2][TILE_KEYS * ENTRY_STRIDE];
    float4 scores[FRAGMENTS][HEAD_PARTS][TILE_KEYS / 8][WARP];
  };

  const Attend& args;
  const Task& task;
  uint4 queries[COLUMNS / 16][1], rotated_queries[ROTATED_ROUNDS][1];

  static __device__ __forceinline__ Shared& shared() { return dynamic_shared<Shared>(); }
  static __device__ __forceinline__ bf16* tile_at(int tile) { return shared().tiles[tile / TILE_KEYS % 2]; }
  static __device__ __forceinline__ int rotated_column(int round) { return 16 * (round * HEAD_PARTS + own_part()); }

  // The task's keys. A latent layer has neither sinks nor a window, so they start at the beginning of a split.
  __device__ __forceinline__ const KeyRange& keys() const { return task.keys[1]; }

  __device__ __forceinline__ void load_queries() {
    u64 upper = query_index(args, task, clamped(task, own_query<1>(0)));
    u64 lower = query_index(args, task, clamped(task, own_query<1>(1)));
    auto read = [&](const bf16* heads, int size, int column) {
      return read_query_columns(lane_pairs(heads + upper * size), lane_pairs(heads + lower * size), column / 16);
    };
#pragma unroll
    for (int d = 0; d < COLUMNS / 16; d++) queries[d][0] = read(args.queries, HEAD_SIZE, first_column() + 16 * d);
#pragma unroll
    for (int round = 0; round < ROTATED_ROUNDS; round++) {
      if (rotated_column(round) < ROTATED_SIZE)
        rotated_queries[round][0] = read(args.rotated_queries, ROTATED_SIZE, rotated_column(round));
    }
  }

  // Starts copying the tile whose first key is at position `tile`. Past the last tile it commits an empty group of
  // copies. A thread takes some 16-byte pieces of one token in each page. Keys past the range become zeros, since
  // their pages may be stale or missing.
  __device__ __forceinline__ void fetch(int tile) const {
    constexpr int ROW_THREADS = THREADS / PAGE_TOKENS, PIECES = ENTRY_SIZE / 8;
    unsigned thread = thread_index_again();
    int token = thread / ROW_THREADS, first_piece = thread % ROW_THREADS, end = keys().end;
    if (tile < end) {
#pragma unroll
      for (int row = 0; row < TILE_KEYS; row += PAGE_TOKENS) {
        int page = args.step[task.page_table + min(tile + row, end - 1) / PAGE_TOKENS];
        const bf16* from = args.pages.entry(page, token) + 8 * first_piece;
        bf16* to = tile_at(tile) + (row + token) * ENTRY_STRIDE + 8 * first_piece;
#pragma unroll
        for (int skipped = 0; skipped < PIECES; skipped += ROW_THREADS) {
          if (skipped + ROW_THREADS <= PIECES || skipped + first_piece < PIECES)
            copy_async(to, 8 * skipped, from + 8 * skipped, tile + row + token < end);
        }
      }
    }
    commit_async();
  }

  __device__ __forceinline__ void score_own_columns(Scores (&scores)[1], int tile) const {
    const bf16* row = key_row<ENTRY_STRIDE>(tile_at(tile));
#pragma unroll
    for (int d = 0; d < COLUMNS / 16; d++) add_scores<ENTRY_STRIDE>(scores, queries[d], row + first_column() + 16 * d);
#pragma unroll
    for (int round = 0; round < ROTATED_ROUNDS; round++) {
      if (rotated_column(round) < ROTATED_SIZE)
        add_scores<ENTRY_STRIDE>(scores, rotated_queries[round], row + HEAD_SIZE + rotated_column(round));
    }
  }

  // Replaces this warp's partial scores by the sums over all of the fragment's warps. Every warp adds them in the
  // same order, so that all have the same softmax.
  static __device__ __forceinline__ void add_up_parts(Scores& scores) {
    auto& parts = shared().scores[query_group()];
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 8; i++)
      parts[own_part()][i][lane] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
    __syncthreads();  // All parts are scored.
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 8; i++) {
      float4 sum = parts[0][i][lane];
#pragma unroll
      for (int part = 1; part < HEAD_PARTS; part++) sum = add(sum, parts[part][i][lane]);
      scores[i][0] = sum.x;
      scores[i][1] = sum.y;
      scores[i][2] = sum.z;
      scores[i][3] = sum.w;
    }
  }

  // Adds one tile to the softmax. The next tile is copied meanwhile.
  __device__ __forceinline__ void add_tile(Softmax (&split)[1], int tile) const {
    wait_async<0>();
    __syncthreads();  // This tile has arrived, and all warps are done with the previous one and its scores.
    fetch(tile + TILE_KEYS);
    Scores scores[1] = {};
    score_own_columns(scores, tile);
    add_up_parts(scores[0]);
    if (tile + TILE_KEYS > keys().end_unmasked) mask(args, task, scores, tile, keys());
    weigh_tile(split, scores, tile, args.scale);
    add_values<ENTRY_STRIDE>(split, scores, tile_at(tile) + first_column());
  }

  __device__ __forceinline__ void run() {
    int tile = keys().first;
    fetch(tile);
    load_queries();
    Total<1, 1>::Values in_registers;
    Total<1, 1> total(in_registers);
    do {
      Softmax split[1];
      split[0].clear();
      do {
        add_tile(split, tile);
        tile += TILE_KEYS;
      } while (tile % SPLIT_KEYS != 0 && tile < keys().end);
      total.fold_in(split, args.scale);
    } while (tile < keys().end);
    store_results(args, task, total);
    __syncthreads();  // The block's next task may overwrite the tiles.
  }
};

// For decode. A block takes 16 queries, and is small enough for two blocks to share a multiprocessor.
KERNEL(attend_latent_narrow, HEAD_PARTS * WARP, Attend) {
  each_task(args, [&](const Task& task) { LatentAttention<1>{args, task}.run(); });
}

// For prefill: two fragments share each tile.
KERNEL(attend_latent_wide, 2 * HEAD_PARTS * WARP, Attend) {
  each_task(args, [&](const Task& task) { LatentAttention<2>{args, task}.run(); });
}
