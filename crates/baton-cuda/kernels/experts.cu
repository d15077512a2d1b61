// Multiplies each choice's input by its expert's matrix, on tensor cores.
//
// One accumulator adds up each result, 16 columns at a time from the first to the last. So its bits depend neither
// on the other choices of its tile, nor on the tile's size, nor on how the outputs are divided among ranks.
//
// The same kernels multiply by a matrix for each head. That is as if every token chose every expert, so nothing
// needs sorting.
#include "common.cuh"
#include "experts.cuh"

struct ExpertMatMul {
  const ExpertTile* tiles;  // `tiles` and `sorted` are null with a matrix for each head.
  const int* sorted;
  const bf16* weights;  // [expert][output][input]
  const float* biases;  // [expert][output], or null.
  const bf16* inputs;
  float* exact;  // The products as [choice][output], in f32 and in bf16. One of the two may be null.
  bf16* rounded;
  int output_count, input_count;
  int choices_per_input;  // How many consecutive choices share one row of `inputs`.
  int tokens;  // Used only with a matrix for each head.
};

// The columns that are copied to shared memory at a time. The padding keeps ldmatrix free of bank conflicts.
constexpr int CHUNK = 64, CHUNK_STRIDE = CHUNK + 8;
constexpr int EXPERT_WARPS = 4;
// A thread copies 16 bytes at a time, so the block copies this many rows of a chunk at once.
constexpr int CHUNK_ROW_THREADS = CHUNK / 8, CHUNK_ROUND_ROWS = EXPERT_WARPS * WARP / CHUNK_ROW_THREADS;

// A block multiplies OUTPUTS rows of a matrix by the inputs of CHOICES choices, with a pipeline of STAGES chunks.
// The grid is (pieces of the outputs, tiles, heads). These sizes must match src/experts.rs.
template <int OUTPUTS, int CHOICES, int STAGES>
struct ExpertProduct {
  static constexpr int WARP_OUTPUTS = OUTPUTS / EXPERT_WARPS;

  struct Stage {
    bf16 weights[OUTPUTS * CHUNK_STRIDE], inputs[CHOICES * CHUNK_STRIDE];
  };

  const ExpertMatMul& args;
  const ExpertTile tile = own_tile();
  // The rows of `args.inputs` that this thread helps to copy; negative past the tile's end.
  int input_rows[CHOICES / CHUNK_ROUND_ROWS];
  float sums[WARP_OUTPUTS / 16][CHOICES / 8][4];

  static __device__ __forceinline__ Stage& stage_of(int chunk) {
    return dynamic_shared<Stage[STAGES]>()[chunk % STAGES];
  }

  static __device__ __forceinline__ int first_output() { return blockIdx.x * OUTPUTS; }
  static __device__ __forceinline__ int copied_row() { return threadIdx.x / CHUNK_ROW_THREADS; }

  __device__ __forceinline__ ExpertTile own_tile() const {
    if (args.tiles) return args.tiles[blockIdx.y];
    int head = blockIdx.z, first = blockIdx.y * CHOICES;
    return {head, first, min(CHOICES, args.tokens - first)};
  }

  __device__ __forceinline__ int choice_at(int index) const {
    return args.tiles ? args.sorted[tile.first + index] : (tile.first + index) * gridDim.z + tile.expert;
  }

  // Starts copying `chunk` to its stage. Past the last chunk it commits an empty group of copies, so that
  // `wait_async` always counts the same number of groups. What lies outside the matrix or the tile becomes zeros.
  __device__ __forceinline__ void fetch(int chunk) const {
    if (chunk * CHUNK < args.input_count) {
      int column = threadIdx.x % CHUNK_ROW_THREADS * 8, place = copied_row() * CHUNK_STRIDE + column;
      column += chunk * CHUNK;
      auto copy = [&](bf16* target, int round, const bf16* rows, int row, bool is_there) {
        bool wanted = is_there && column < args.input_count;
        const bf16* from = wanted ? rows + static_cast<u64>(row) * args.input_count + column : rows;
        copy_async(target + place, round * CHUNK_ROUND_ROWS * CHUNK_STRIDE, from, wanted);
      };
      const bf16* matrix = args.weights + static_cast<u64>(tile.expert) * args.output_count * args.input_count;
#pragma unroll
      for (int round = 0; round < OUTPUTS / CHUNK_ROUND_ROWS; round++) {
        int output = first_output() + round * CHUNK_ROUND_ROWS + copied_row();
        copy(stage_of(chunk).weights, round, matrix, output, output < args.output_count);
      }
#pragma unroll
      for (int round = 0; round < CHOICES / CHUNK_ROUND_ROWS; round++)
        copy(stage_of(chunk).inputs, round, args.inputs, input_rows[round], input_rows[round] >= 0);
    }
    commit_async();
  }

  // Adds one chunk's products to `sums`. The inputs are the tensor cores' right operand, which takes eight choices
  // at a time where the left would take 16, so a tile with few choices wastes less.
  __device__ __forceinline__ void multiply(const Stage& stage) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const bf16* weight_row = stage.weights + (warp * WARP_OUTPUTS + lane % 16) * CHUNK_STRIDE + lane / 16 * 8;
    const bf16* input_row = stage.inputs + (lane / 16 * 8 + lane % 8) * CHUNK_STRIDE + lane / 8 % 2 * 8;
#pragma unroll
    for (int column = 0; column < CHUNK; column += 16) {
      unsigned weights[WARP_OUTPUTS / 16][4];
#pragma unroll
      for (int m = 0; m < WARP_OUTPUTS / 16; m++)
        load_matrices(weights[m], weight_row + 16 * m * CHUNK_STRIDE + column);
#pragma unroll
      for (int n = 0; n < CHOICES / 16; n++) {
        unsigned inputs[4];
        load_matrices(inputs, input_row + 16 * n * CHUNK_STRIDE + column);
#pragma unroll
        for (int m = 0; m < WARP_OUTPUTS / 16; m++) {
          uint4 left = {weights[m][0], weights[m][1], weights[m][2], weights[m][3]};
          multiply_add(sums[m][2 * n], left, inputs[0], inputs[1]);
          multiply_add(sums[m][2 * n + 1], left, inputs[2], inputs[3]);
        }
      }
    }
  }

  // Adds the biases, and stores the results. A lane holds one of every eight outputs, for two of every eight
  // choices.
  __device__ __forceinline__ void store() const {
    int lane = threadIdx.x % WARP, own_output = first_output() + threadIdx.x / WARP * WARP_OUTPUTS + lane / 4;
#pragma unroll
    for (int n = 0; n < CHOICES / 4; n++) {
      int index = n / 2 * 8 + lane % 4 * 2 + n % 2;
      if (index >= tile.count) continue;
      u64 row = static_cast<u64>(choice_at(index)) * args.output_count;
#pragma unroll
      for (int m = 0; m < WARP_OUTPUTS / 8; m++) {
        int output = own_output + 8 * m;
        if (output >= args.output_count) continue;
        float sum = sums[m / 2][n / 2][m % 2 * 2 + n % 2];
        if (args.biases) sum += args.biases[tile.expert * args.output_count + output];
        if (args.exact) args.exact[row + output] = sum;
        if (args.rounded) args.rounded[row + output] = to_bf16(sum);
      }
    }
  }

  __device__ __forceinline__ void run() {
    if (tile.count == 0) return;
#pragma unroll
    for (int round = 0; round < CHOICES / CHUNK_ROUND_ROWS; round++) {
      int index = round * CHUNK_ROUND_ROWS + copied_row();
      input_rows[round] = index < tile.count ? choice_at(index) / args.choices_per_input : -1;
    }
    for (int chunk = 0; chunk < STAGES - 1; chunk++) fetch(chunk);
    for (int chunk = 0; chunk * CHUNK < args.input_count; chunk++) {
      wait_async<STAGES - 2>();
      __syncthreads();  // This chunk is there, and the stage of the one before is free.
      fetch(chunk + STAGES - 1);
      multiply(stage_of(chunk));
    }
    store();
  }
};

// For decode: small blocks, so that a few experts' weights stream through every multiprocessor.
KERNEL(experts_narrow, EXPERT_WARPS * WARP, ExpertMatMul) { ExpertProduct<64, 16, 4>{args}.run(); }

// For steps that give each expert many tokens.
KERNEL(experts_wide, EXPERT_WARPS * WARP, ExpertMatMul) { ExpertProduct<128, 64, 3>{args}.run(); }
