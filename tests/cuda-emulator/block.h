// The interface between a compiled kernel and the scheduler that runs its threads.
#pragma once

struct Dim3 {
  unsigned x, y, z;
};

// What the KERNEL macro exports for the driver.
struct Kernel {
  void (*run)(const void* arguments);
  unsigned long argument_bytes;
  unsigned max_threads;
  char *shared_start, *shared_end;
};

// The most that any card gives a block.
constexpr unsigned MAX_SHARED_BYTES = 227 * 1024;

// Computes a warp-wide instruction from the operands of all 32 lanes.
using WarpInstruction = void (*)(void* const* lanes);

extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

[[noreturn]] void forbid(const char* what);

void run_grid(const Kernel& kernel, Dim3 grid, unsigned threads, unsigned shared_bytes,
              const void* arguments);

// Called by a kernel's thread.
void* dynamic_shared_memory(unsigned long bytes_used);
void wait_for_block(int line);
void wait_for_warp(WarpInstruction instruction, void* operands);
void start_copy(void* shared, const void* global, unsigned bytes, bool fill_with_zeros);
void commit_copies();
void finish_copies(unsigned groups_left_pending);

// One thread's instructions, from instructions.cpp.
unsigned prmt_b32(unsigned a, unsigned b, unsigned c);
unsigned fma_rn_bf16x2(unsigned a, unsigned b, unsigned c);

// Warp instructions, from there too, and their operands.
void meet_lanes(void* const* lanes);

struct Shuffle {
  unsigned long value, result;
  int source_lane;
};
void shuffle_lanes(void* const* lanes);

struct MatrixLoad {
  const unsigned short* row;
  unsigned* registers;
};
void ldmatrix_x4(void* const* lanes);
void ldmatrix_x4_trans(void* const* lanes);

struct MatrixProduct {
  float* accumulator;
  unsigned a[4], b[2];
};
void mma_m16n8k16_bf16(void* const* lanes);
