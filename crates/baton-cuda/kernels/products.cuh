// What all matmuls by quantized weights share: their arguments, a warp's arithmetic, and the store.
//
// A row of weights is stored in chunks of 128 columns (see records.cuh), and its chunks are divided into SLICES
// slices. One accumulator adds up each slice from zero, 16 columns at a time, and the slices' sums are then added
// in order. The order of addition thus depends only on the length of the row.
#pragma once

#include "experts.cuh"
#include "records.cuh"

// These must match src/packed/mod.rs and src/arguments.rs.
constexpr int SLICES = 8, MAX_PRODUCTS = 3;
// A warp takes this many records of each chunk, and uses its inputs for all of them.
constexpr int RECORDS = 2, WARP_OUTPUTS = RECORDS * RECORD_ROWS;

struct PackedProduct {
  PackedMatrix matrix;
  const float* biases;  // [expert][output], or null.
  const bf16* inputs;
  float* results;  // [row][output]
};

// The grid is (tiles of rows, pieces of the outputs, products). So the blocks that read the same weights start
// together, and the L2 cache serves all but one.
struct PackedMatMul {
  PackedProduct products[MAX_PRODUCTS];
  const Token* tokens;  // Set if the rows are the step's tokens, so that a kernel can avoid reading the padding.
  const ExpertTile* tiles;  // `tiles` and `sorted` are null without experts.
  const int* sorted;
  int rows, tile_count;
  int tile_parts;  // How many of this kernel's tiles each of `tiles` is cut into.
  int choices_per_input;  // How many consecutive choices share one row of the inputs.
};

__device__ __forceinline__ int slice_chunks(const PackedMatrix& matrix) {
  return (matrix.chunks() + SLICES - 1) / SLICES;
}

// Up to ROWS rows that one matrix multiplies.
template <int ROWS>
struct RowTile {
  const PackedMatMul& args;
  int expert = 0, first, count;

  __device__ __forceinline__ RowTile(const PackedMatMul& args, int index) : args(args) {
    first = index * ROWS;
    count = args.rows - first;
    if (args.tiles) {
      ExpertTile whole = args.tiles[index / args.tile_parts];
      int skipped = index % args.tile_parts * ROWS;
      expert = whole.expert;
      first = whole.first + skipped;
      count = whole.count - skipped;
    }
  }

  __device__ __forceinline__ int result_row(int index) const {
    return args.tiles ? args.sorted[first + index] : first + index;
  }

  // Where this lane's inputs start, for the eight rows from `first_index` on. A row of padding reads the tile's
  // first row instead, which costs no extra memory traffic.
  __device__ __forceinline__ const bf16* lane_inputs(const PackedProduct& product, int first_index) const {
    int lane = threadIdx.x % WARP, index = first_index + lane / 4;
    if (index >= count || (args.tokens && is_padding(args.tokens[first + index]))) index = 0;
    u64 row = args.tiles ? result_row(index) / args.choices_per_input : first + index;
    return product.inputs + row * product.matrix.inputs + lane % 4 * 8;
  }
};

// One lane's part in copying the records of 16 outputs to shared memory, chunk after chunk.
struct RecordCopier {
  static constexpr int PIECES = sizeof(Record) / 16;

  const uint4* next;

  // Outputs past the matrix's end repeat its last ones, and are never stored.
  __device__ __forceinline__ void move_to(const PackedMatrix& matrix, int expert, int output, int chunk) {
    const Record* record = matrix.records(expert, min(output, matrix.outputs - RECORD_ROWS)) + chunk;
    next = reinterpret_cast<const uint4*>(record) + threadIdx.x % WARP;
  }

  __device__ __forceinline__ void fetch(Record& target, bool is_wanted) {
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int first = 0; first < PIECES; first += WARP) {
      if (is_wanted && (first + WARP <= PIECES || first + lane < PIECES))
        copy_async(reinterpret_cast<bf16*>(&target) + 8 * lane, 8 * first, next + first, true);
    }
    next += PIECES;
  }
};

// A warp's sums for its outputs in ROWS rows. The inputs are the tensor cores' right operand, which takes eight
// rows at a time where the left would take 16, so a tile with few rows wastes less.
template <int ROWS>
struct WarpSums {
  float sums[RECORDS][ROWS / 8][4] = {};

  // Adds one chunk. `inputs(segment, n)` gives this lane's eight inputs for the rows from `8 * n` on.
  template <class Inputs>
  __device__ __forceinline__ void add_chunk(const Record (&records)[RECORDS], Inputs inputs) {
    Unpacker unpackers[RECORDS];
#pragma unroll
    for (int segment = 0; segment < SEGMENTS; segment++) {
#pragma unroll
      for (int m = 0; m < RECORDS; m++) unpackers[m].unpack(records[m], threadIdx.x % WARP, segment);
#pragma unroll
      for (int n = 0; n < ROWS / 8; n++) {
        uint4 right = inputs(segment, n);
#pragma unroll
        for (int m = 0; m < RECORDS; m++) {
          const unsigned *upper = unpackers[m].pairs[0], *lower = unpackers[m].pairs[1];
          multiply_add(sums[m][n], {upper[0], lower[0], upper[1], lower[1]}, right.x, right.y);
          multiply_add(sums[m][n], {upper[2], lower[2], upper[3], lower[3]}, right.z, right.w);
        }
      }
    }
  }

  __device__ __forceinline__ float4 fragment(int m, int n) const {
    return {sums[m][n][0], sums[m][n][1], sums[m][n][2], sums[m][n][3]};
  }
};

// Applies the factors and the biases to a lane's totals for two of 16 outputs, and stores the results.
struct OutputPair {
  int output;
  float factors[2] = {}, biases[2] = {};

  __device__ __forceinline__ OutputPair(const PackedProduct& product, int expert, int first_output)
      : output(first_output + threadIdx.x % WARP / 4) {
    if (output >= product.matrix.outputs) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      factors[half] = product.matrix.factors(expert)[output + 8 * half];
      if (product.biases) biases[half] = product.biases[expert * product.matrix.outputs + output + 8 * half];
    }
  }

  // Stores this lane's two of the eight rows from `first_index` on.
  template <class Tile>
  __device__ __forceinline__ void store(const PackedProduct& product, const Tile& tile, int first_index,
                                        float4 totals) const {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      int index = first_index + threadIdx.x % 4 * 2 + i;
      if (index >= tile.count || output >= product.matrix.outputs) continue;
      float* row = product.results + static_cast<u64>(tile.result_row(index)) * product.matrix.outputs;
      row[output] = (i ? totals.y : totals.x) * factors[0] + biases[0];
      row[output + 8] = (i ? totals.w : totals.z) * factors[1] + biases[1];
    }
  }
};
