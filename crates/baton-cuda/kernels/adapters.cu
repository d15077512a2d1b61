// Adds LoRA updates to a matmul's results. `adapter_shrink` multiplies the matmul's inputs by `down` (lora_A),
// which gives *narrow* rows as wide as the LoRA rank. `adapter_expand` multiplies those by `up` (lora_B), and adds
// that to the results. Both work on tiles of rows that share an adapter, and touch no other row.
//
// An input is cut into chunks of 128 columns, and eight chunks make a split. One accumulator adds up each chunk,
// and then the chunks and the splits are added in order. So a row's bits depend neither on its tile nor on the
// number of tensor-parallel ranks.
//
// The host defines MAX_ADAPTER_RANK.
#include "sorting.cuh"

// These must match src/adapters/mod.rs and src/arguments.rs.
constexpr int TILE_ROWS = 16, MAX_OUTPUTS = 8;
constexpr int CHUNK_COLUMNS = 128, SPLIT_CHUNKS = 8;
constexpr int EXPAND_WARPS = 4, EXPAND_WARP_OUTPUTS = 64;

// Rows that follow one another in a sorted list, and have the same adapter and the same expert.
struct AdapterTile {
  int slot, expert, first, count;
};

// One entry of the table at the start of an adapter slot. There is one for each *target*: a matrix of the program
// that an adapter can update.
struct LowRank {
  u64 start;  // The byte of the slot at which `down` starts. `up` follows it.
  int rank;  // 0 if the adapter leaves the target alone.
  float scale;
};

// One output of the matmul, such as the keys of a stacked QKV projection.
struct AdaptedOutput {
  float* results;
  int pitch, width;  // With a matrix for each head, both are those of one head.
  int first_target;  // The index of its `LowRank`. Those of the other experts or heads follow.
  int first_piece;  // Its first `blockIdx.y` in `adapter_expand`.
};

// The arguments of both kernels. A row is a token, one of its choices of experts, or one of its heads. The grids
// are (tiles, pieces of the work on a tile, heads).
struct AdapterProduct {
  AdaptedOutput outputs[MAX_OUTPUTS];
  const AdapterTile* tiles;
  const int* sorted;
  const char* slots;
  const bf16* inputs;
  float4* partials;  // [row][output][split][MAX_ADAPTER_RANK / 4]
  u64 slot_bytes;
  int output_count, input_count, splits;
  int choices_per_input;  // 1 if each row has an input of its own.
};

// Sixteen rows of weights take two tensor-core products, in which the tile's rows are the left operand. This
// returns the row of weights that this lane supplies to product number `mma`. The rows are shuffled so that each
// lane ends up with four neighbouring results, which it can store as one float4.
__device__ __forceinline__ int weight_row(int mma) {
  int column = threadIdx.x % WARP / 4;
  return column / 2 * 4 + mma * 2 + column % 2;
}

// A warp's results for the tile and 16 rows of weights.
struct TileSums {
  float sums[2][4] = {};

  __device__ __forceinline__ float4 get(int half) const {
    return {sums[0][2 * half], sums[0][2 * half + 1], sums[1][2 * half], sums[1][2 * half + 1]};
  }

  __device__ __forceinline__ void set(int half, float4 values) {
    sums[0][2 * half] = values.x;
    sums[0][2 * half + 1] = values.y;
    sums[1][2 * half] = values.z;
    sums[1][2 * half + 1] = values.w;
  }

  // Adds the products of 16 columns. The lane supplies the same four columns of its two input rows, `upper` and
  // `lower`, and of its two rows of weights.
  __device__ __forceinline__ void add_columns(uint2 upper, uint2 lower, uint2 weights0, uint2 weights1) {
    multiply_add(sums[0], {upper.x, lower.x, upper.y, lower.y}, weights0.x, weights0.y);
    multiply_add(sums[1], {upper.x, lower.x, upper.y, lower.y}, weights1.x, weights1.y);
  }
};

// The block's tile, and its adapter's update of one output.
struct TileUpdate {
  const AdapterProduct& args;
  int output_number;
  AdaptedOutput output;
  LowRank update = {0, 0, 0};
  const bf16* down = nullptr;
  int rows[2] = {-1, -1};  // This lane's two rows. Negative past the tile's end.

  __device__ __forceinline__ TileUpdate(const AdapterProduct& args, int output_number)
      : args(args), output_number(output_number), output(args.outputs[0]) {
    // An index that is not a constant would move the arguments to the stack.
#pragma unroll
    for (int number = 1; number < MAX_OUTPUTS; number++)
      if (number == output_number) output = args.outputs[number];
    AdapterTile tile = args.tiles[blockIdx.x];
    if (tile.count == 0) return;
    const char* slot = args.slots + tile.slot * args.slot_bytes;
    update = reinterpret_cast<const LowRank*>(slot)[output.first_target + tile.expert + blockIdx.z];
    down = reinterpret_cast<const bf16*>(slot + update.start);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int index = threadIdx.x % WARP / 4 + 8 * half;
      if (index < tile.count) rows[half] = args.sorted[tile.first + index] * gridDim.z + blockIdx.z;
    }
  }

  // This lane's four sums of one split, for the 16 rows of `down` from `first` on.
  __device__ __forceinline__ float4& partial(int half, int split, int first) const {
    u64 vector = (static_cast<u64>(rows[half]) * args.output_count + output_number) * args.splits + split;
    return args.partials[vector * (MAX_ADAPTER_RANK / 4) + first / 4 + threadIdx.x % 4];
  }
};

// A lane's share of one chunk of a row: eight of every 32 columns. What lies outside the row is zeros.
struct RowChunk {
  static constexpr int LOADS = CHUNK_COLUMNS / 32;
  uint4 eights[LOADS];

  // A negative `row` is all zeros.
  __device__ __forceinline__ RowChunk(const bf16* rows, int row, int width, int chunk) {
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      int column = chunk * CHUNK_COLUMNS + load * 32 + threadIdx.x % 4 * 8;
      eights[load] = {0, 0, 0, 0};
      if (row >= 0 && column < width) eights[load] = load_read_only(rows + static_cast<u64>(row) * width + column);
    }
  }

  __device__ __forceinline__ uint2 four(int number) const {
    uint4 eight = eights[number / 2];
    return number % 2 ? uint2{eight.z, eight.w} : uint2{eight.x, eight.y};
  }
};

// Multiplies a tile's inputs by `down`. A block takes one split for one output, and each of its warps one chunk.
// With so many small blocks, even a few decodes keep many multiprocessors reading weights.
KERNEL(adapter_shrink, SPLIT_CHUNKS * WARP, AdapterProduct) {
  // The rounds of the loop below use two buffers in turn, so that one barrier in each round is enough.
  __shared__ float4 chunk_sums[2][SPLIT_CHUNKS][2][WARP];
  const TileUpdate tile(args, blockIdx.y % args.output_count);
  if (tile.update.rank == 0) return;
  int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  int split = blockIdx.y / args.output_count, chunk = split * SPLIT_CHUNKS + warp;
  auto input_row = [&](int half) { return tile.rows[half] < 0 ? -1 : tile.rows[half] / args.choices_per_input; };
  const RowChunk upper(args.inputs, input_row(0), args.input_count, chunk);
  const RowChunk lower(args.inputs, input_row(1), args.input_count, chunk);

#pragma unroll 1
  for (int first = 0; first < tile.update.rank; first += 16) {
    const RowChunk weights0(tile.down, first + weight_row(0), args.input_count, chunk);
    const RowChunk weights1(tile.down, first + weight_row(1), args.input_count, chunk);
    TileSums sums;
#pragma unroll
    for (int four = 0; four < 2 * RowChunk::LOADS; four++)
      sums.add_columns(upper.four(four), lower.four(four), weights0.four(four), weights1.four(four));
    auto& by_warp = chunk_sums[first / 16 % 2];
    by_warp[warp][0][lane] = sums.get(0);
    by_warp[warp][1][lane] = sums.get(1);
    __syncthreads();  // Every chunk of the split is there.
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (warp > 0 || tile.rows[half] < 0) continue;
      float4 total = by_warp[0][half][lane];
      for (int other = 1; other < blockDim.x / WARP; other++) total = add(total, by_warp[other][half][lane]);
      tile.partial(half, split, first) = total;
    }
  }
}

// Multiplies the narrow rows by `up`, and adds that to the results. A block takes some columns of one output. Each
// warp adds up the splits for itself, so no warp waits for another.
KERNEL(adapter_expand, EXPAND_WARPS * WARP, AdapterProduct) {
  constexpr int GROUPS = EXPAND_WARP_OUTPUTS / 16;
  int output_number = 0;
#pragma unroll
  for (int number = 1; number < MAX_OUTPUTS; number++)
    if (number < args.output_count && blockIdx.y >= args.outputs[number].first_piece) output_number = number;
  const TileUpdate tile(args, output_number);
  const int rank = tile.update.rank, width = tile.output.width;
  int piece = blockIdx.y - tile.output.first_piece;
  int first_column = (piece * EXPAND_WARPS + threadIdx.x / WARP) * EXPAND_WARP_OUTPUTS;
  if (rank == 0 || first_column >= width) return;

  // The lane's four results among each 16 columns, in each of its two rows.
  auto has_result = [&](int group, int half) { return tile.rows[half] >= 0 && first_column + 16 * group < width; };
  auto result = [&](int group, int half) -> float4& {
    float* row = tile.output.results + static_cast<u64>(tile.rows[half]) * tile.output.pitch + first_column;
    return reinterpret_cast<float4*>(row)[4 * group + threadIdx.x % 4];
  };
  TileSums sums[GROUPS];
#pragma unroll
  for (int index = 0; index < 2 * GROUPS; index++)
    if (has_result(index / 2, index % 2)) sums[index / 2].set(index % 2, result(index / 2, index % 2));

  const bf16* up = tile.down + static_cast<u64>(rank) * args.input_count;
#pragma unroll 1
  for (int first = 0; first < rank; first += 16) {
    uint2 weights[GROUPS][2];
#pragma unroll
    for (int index = 0; index < 2 * GROUPS; index++) {
      // Columns past the output's end repeat its last ones, and are never stored.
      u64 row = min(first_column + index / 2 * 16, width - 16) + weight_row(index % 2);
      weights[index / 2][index % 2] = reinterpret_cast<const uint2*>(up + row * rank + first)[threadIdx.x % 4];
    }
    float4 totals[2] = {};
#pragma unroll 4
    for (int split = 0; split < args.splits; split++) {
#pragma unroll
      for (int half = 0; half < 2; half++)
        if (tile.rows[half] >= 0) totals[half] = add(totals[half], tile.partial(half, split, first));
    }
    uint2 upper = to_bf16(multiply(totals[0], tile.update.scale));
    uint2 lower = to_bf16(multiply(totals[1], tile.update.scale));
#pragma unroll
    for (int group = 0; group < GROUPS; group++)
      sums[group].add_columns(upper, lower, weights[group][0], weights[group][1]);
  }
#pragma unroll
  for (int index = 0; index < 2 * GROUPS; index++)
    if (has_result(index / 2, index % 2)) result(index / 2, index % 2) = sums[index / 2].get(index % 2);
}

struct SortAdaptedChoices {
  const AdapterTile* runs;  // For each adapter, the part of `tokens` that uses it.
  const int* tokens;
  const float* choices;
  int* sorted;
  AdapterTile* tiles;
  int pitch;  // The width of a row of choices.
  int experts, per_token;
  int tile_count;  // The length of `tiles`. Those that are not needed get a count of 0.
};

// Cuts the choices of the tokens that have adapters into tiles. Each block takes the tokens of one adapter, and has
// room for as many tiles as they could need.
KERNEL(sort_adapted_choices, MAX_EXPERTS, SortAdaptedChoices) {
  __shared__ ChoiceSorter sorter;
  // The most tiles that one adapter can need, as `max_tiles` in src/experts.rs counts them.
  auto room = [&](int run) {
    int choices = args.runs[run].count * args.per_token, used = min(args.experts, choices);
    return used + (choices - used) / TILE_ROWS;
  };
  int first_tile = 0;
  for (int run = 0; run < blockIdx.x; run++) first_tile += room(run);
  int end_tile = blockIdx.x + 1 == gridDim.x ? args.tile_count : first_tile + room(blockIdx.x);
  for (int tile = first_tile + threadIdx.x; tile < end_tile; tile += blockDim.x) args.tiles[tile] = {0, 0, 0, 0};

  const AdapterTile run = args.runs[blockIdx.x];
  if (run.count == 0) return;
  int first_place = run.first * args.per_token;
  auto choice_at = [&](int index) {
    int token = args.tokens[run.first + index / args.per_token], column = index % args.per_token;
    return Choice{token * args.per_token + column, static_cast<int>(args.choices[token * args.pitch + column])};
  };
  auto set_tile = [&](int number, ExpertTile tile) {
    args.tiles[first_tile + number] = {run.slot, tile.expert, first_place + tile.first, tile.count};
  };
  sorter.sort(run.count * args.per_token, args.experts, TILE_ROWS, args.sorted + first_place, choice_at, set_tile);
}
