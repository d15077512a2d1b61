// Multiplies by quantized weights on tensor cores. All four kernels give the same bits; products.cuh says why.
//
// The sizes of their blocks and of their shared memory must match src/packed/mod.rs.
#include "products.cuh"

// A lane's inputs for one slice. They are loaded a chunk ahead of their use.
template <int ROWS>
struct InputQueue {
  const bf16* rows[ROWS / 8];
  // How many columns of the slice remain, from this lane's first column of the chunk that is being loaded.
  int columns_left;
  uint4 held[SEGMENTS][ROWS / 8];

  __device__ __forceinline__ InputQueue(const PackedProduct& product, const RowTile<ROWS>& tile, int first_chunk,
                                        int chunks) {
    int first = first_chunk * CHUNK;
    columns_left = min(product.matrix.inputs - first, chunks * CHUNK) - threadIdx.x % 4 * 8;
#pragma unroll
    for (int n = 0; n < ROWS / 8; n++) {
      rows[n] = tile.lane_inputs(product, 8 * n) + first;
#pragma unroll
      for (int segment = 0; segment < SEGMENTS; segment++) load(segment, n);
    }
  }

  __device__ __forceinline__ void load(int segment, int n) {
    held[segment][n] =
        segment * SEGMENT < columns_left ? load_read_only(rows[n] + segment * SEGMENT) : uint4{0, 0, 0, 0};
  }

  __device__ __forceinline__ void next_chunk() {
    columns_left -= CHUNK;
#pragma unroll
    for (int n = 0; n < ROWS / 8; n++) rows[n] += CHUNK;
  }

  __device__ __forceinline__ uint4 take(int segment, int n) {
    uint4 inputs = held[segment][n];
    load(segment, n);
    return inputs;
  }
};

// The kernel for few rows, which is bound by memory bandwidth. A block has few outputs and one warp for each slice,
// so that even a small matrix is read by every multiprocessor at once. The warps share nothing until they add up
// their sums, so the inputs go straight to registers.
template <int ROWS>
struct SlicedProduct {
  static constexpr int FRAGMENTS = RECORDS * ROWS / 8, STAGES = 16 / CODE_BITS;
  static_assert(FRAGMENTS <= SLICES, "each fragment needs a warp to add it up");

  union WarpShared {
    Record stages[STAGES][RECORDS];
    float4 sums[FRAGMENTS][WARP];
  };

  static __device__ __forceinline__ WarpShared& shared(int warp) {
    return dynamic_shared<WarpShared[SLICES]>()[warp];
  }
  static __device__ __forceinline__ int first_output(int m) { return blockIdx.y * WARP_OUTPUTS + m * RECORD_ROWS; }

  static __device__ __forceinline__ void add_slice(const PackedProduct& product, const RowTile<ROWS>& tile) {
    const PackedMatrix& matrix = product.matrix;
    int slice = threadIdx.x / WARP, first = slice * slice_chunks(matrix);
    int count = min(slice_chunks(matrix), matrix.chunks() - first);
    RecordCopier copiers[RECORDS];
#pragma unroll
    for (int m = 0; m < RECORDS; m++) copiers[m].move_to(matrix, tile.expert, first_output(m), first);
    auto fetch = [&](Record(&stage)[RECORDS], bool is_wanted) {
#pragma unroll
      for (int m = 0; m < RECORDS; m++) copiers[m].fetch(stage[m], is_wanted);
      commit_async();
    };
#pragma unroll
    for (int chunk = 0; chunk < STAGES; chunk++) fetch(shared(slice).stages[chunk], chunk < count);

    InputQueue<ROWS> inputs(product, tile, first, count);
    WarpSums<ROWS> sums;
#pragma unroll 1
    for (int chunk = 0; chunk < count; chunk++) {
      auto& stage = shared(slice).stages[chunk % STAGES];
      inputs.next_chunk();
      wait_async<STAGES - 1>();
      __syncwarp();  // All lanes' parts of this chunk are there.
      sums.add_chunk(stage, [&](int segment, int n) { return inputs.take(segment, n); });
      __syncwarp();  // Its stage is free.
      fetch(stage, chunk + STAGES < count);
    }
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++)
      shared(slice).sums[i][threadIdx.x % WARP] = sums.fragment(i % RECORDS, i / RECORDS);
  }

  // Each block loops over tiles, so the host can launch fewer blocks than tiles when it expects most to be empty.
  // Empty tiles come last, so a block stops at the first that it meets.
  static __device__ __forceinline__ void run(const PackedMatMul& args) {
    const PackedProduct& product = args.products[blockIdx.z];
    if (first_output(0) >= product.matrix.outputs) return;
    for (int index = blockIdx.x; index < args.tile_count; index += gridDim.x) {
      RowTile<ROWS> tile(args, index);
      if (tile.count <= 0) return;
      int fragment = threadIdx.x / WARP;
      // This loads the outputs' factors and biases before the product, which hides their latency.
      OutputPair outputs(product, tile.expert, first_output(fragment % RECORDS));
      add_slice(product, tile);
      __syncthreads();  // All slices are added up.
      if (fragment < FRAGMENTS) {
        float4 totals = {0, 0, 0, 0};
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++)
          totals = add(totals, shared(slice).sums[fragment][threadIdx.x % WARP]);
        outputs.store(product, tile, fragment / RECORDS * 8, totals);
      }
      __syncthreads();  // The next tile may overwrite the sums.
    }
  }
};

// The kernel for many rows, which is bound by the tensor cores. Each warp has 32 outputs of its own, and walks all
// the slices. It uses each unpacked weight for 64 rows, whose inputs the whole block shares.
template <int WARPS>
struct TiledProduct {
  static constexpr int ROWS = 64, STAGES = CODE_BITS == 4 ? 3 : 2;
  // Each warp copies the inputs of this many groups of eight rows.
  static constexpr int OWN_EIGHTS = ROWS / 8 / WARPS;

  struct Stage {
    Record records[WARPS][RECORDS];
    uint4 inputs[ROWS / 8][SEGMENTS][WARP];
  };

  RecordCopier copiers[RECORDS];
  const bf16* rows[OWN_EIGHTS];
  // How many columns are not yet fetched, counted from this lane's first column.
  int columns_left;

  static __device__ __forceinline__ Stage& stage_at(int index) { return dynamic_shared<Stage[STAGES]>()[index]; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / WARP; }
  static __device__ __forceinline__ int first_output(int m) {
    return (blockIdx.y * WARPS + warp()) * WARP_OUTPUTS + m * RECORD_ROWS;
  }

  // Starts copying the next chunk to `stage`. If it is not wanted, the committed group of copies is empty.
  __device__ __forceinline__ void fetch(Stage& stage, bool is_wanted) {
    if (is_wanted) {
#pragma unroll
      for (int m = 0; m < RECORDS; m++) copiers[m].fetch(stage.records[warp()][m], true);
      bf16* target = reinterpret_cast<bf16*>(&stage.inputs[warp() * OWN_EIGHTS][0][threadIdx.x % WARP]);
#pragma unroll
      for (int n = 0; n < OWN_EIGHTS; n++) {
#pragma unroll
        for (int segment = 0; segment < SEGMENTS; segment++)
          copy_async(target, (n * SEGMENTS + segment) * WARP * 8, rows[n] + segment * SEGMENT,
                     segment * SEGMENT < columns_left);
        rows[n] += CHUNK;
      }
      columns_left -= CHUNK;
    }
    commit_async();
  }

  __device__ __forceinline__ void run(const PackedMatMul& args) {
    const PackedProduct& product = args.products[blockIdx.z];
    const PackedMatrix& matrix = product.matrix;
    RowTile<ROWS> tile(args, blockIdx.x);
    if (tile.count <= 0 || blockIdx.y * WARPS * WARP_OUTPUTS >= matrix.outputs) return;
#pragma unroll
    for (int m = 0; m < RECORDS; m++) copiers[m].move_to(matrix, tile.expert, first_output(m), 0);
#pragma unroll
    for (int n = 0; n < OWN_EIGHTS; n++) rows[n] = tile.lane_inputs(product, 8 * (warp() * OWN_EIGHTS + n));
    columns_left = matrix.inputs - threadIdx.x % 4 * 8;
    int chunks = matrix.chunks();
#pragma unroll
    for (int chunk = 0; chunk < STAGES - 1; chunk++) fetch(stage_at(chunk), chunk < chunks);

    float4 totals[RECORDS][ROWS / 8] = {};
    bool has_outputs = first_output(0) < matrix.outputs;
    for (int chunk = 0, used = STAGES - 1; chunk < chunks;) {
      WarpSums<ROWS> sums;
#pragma unroll 1
      for (int end = min(chunk + slice_chunks(matrix), chunks); chunk < end; chunk++) {
        wait_async<STAGES - 2>();
        __syncthreads();  // This chunk is there, and the stage that was used last is free.
        fetch(stage_at(used), chunk + STAGES - 1 < chunks);
        used = used == STAGES - 1 ? 0 : used + 1;
        const Stage& stage = stage_at(used);
        auto inputs = [&](int segment, int n) { return stage.inputs[n][segment][threadIdx.x % WARP]; };
        if (has_outputs) sums.add_chunk(stage.records[warp()], inputs);
      }
#pragma unroll
      for (int i = 0; i < RECORDS * ROWS / 8; i++) {
        float4& total = totals[i % RECORDS][i / RECORDS];
        total = add(total, sums.fragment(i % RECORDS, i / RECORDS));
      }
    }

#pragma unroll
    for (int m = 0; m < RECORDS; m++) {
      OutputPair outputs(product, tile.expert, first_output(m));
#pragma unroll
      for (int n = 0; n < ROWS / 8; n++) outputs.store(product, tile, 8 * n, totals[m][n]);
    }
  }
};

KERNEL(packed_narrow, SLICES * WARP, PackedMatMul) { SlicedProduct<8>::run(args); }
KERNEL(packed_medium, SLICES * WARP, PackedMatMul) { SlicedProduct<32>::run(args); }
KERNEL(packed_wide, 4 * WARP, PackedMatMul) { TiledProduct<4>().run(args); }
// This reads a third less from the L2 cache than `packed_wide`, but has half as many blocks, so only a large
// product fills the card.
KERNEL(packed_widest, 8 * WARP, PackedMatMul) { TiledProduct<8>().run(args); }
