// Kernels that test and measure the card. No step uses them.
#include "common.cuh"

struct RepeatRow {
  uint4* rows;
  int width;
};

// Block i copies row 0 to row i + 1.
KERNEL(repeat_row, 256, RepeatRow) {
  for (int i = threadIdx.x; i < args.width; i += blockDim.x)
    args.rows[(blockIdx.x + 1ull) * args.width + i] = args.rows[i];
}

struct CompareRows {
  const uint4* rows;
  int* differs;
  int width;
};

// Block i sets `differs` unless row i has the bits of row 0.
KERNEL(compare_rows, 256, CompareRows) {
  const uint4* row = args.rows + static_cast<u64>(blockIdx.x) * args.width;
  unsigned difference = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < args.width; i += blockDim.x) {
    uint4 a = row[i], b = args.rows[i];
    difference |= (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
  }
  if (difference) *args.differs = 1;
}

struct FillRandom {
  unsigned* pairs;
  u64 count;
};

// Writes pairs of bf16 with random signs and mantissas, between 1/4 and 4 in size. Repeated values would
// switch fewer transistors, and the card would run at a higher clock than a model allows.
KERNEL(fill_random, 256, FillRandom) {
  u64 threads = static_cast<u64>(gridDim.x) * blockDim.x;
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < args.count; i += threads) {
    unsigned bits = static_cast<unsigned>(mix_bits(i + 1));
    args.pairs[i] = ((bits & 0x01ff01ffu) + 0x3e803e80u) | (bits & 0x80008000u);
  }
}

struct ReadAll {
  uint4* rows;
  int width;
};

// Block i reads row i. The store almost never happens, and is there so that the compiler keeps the loads.
KERNEL(read_all, 256, ReadAll) {
  const uint4* row = args.rows + static_cast<u64>(blockIdx.x) * args.width;
  unsigned digest = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < args.width; i += blockDim.x) {
    uint4 words = row[i];
    digest ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (digest == ALL_LANES) args.rows[0].x = digest;
}

struct Delay {
  int microseconds;
};

// Holds the stream up while the host queues what is to be timed, so that the card never waits for a launch.
KERNEL(delay, WARP, Delay) {
  if (args.microseconds == 0) return;
  u64 end = nanoseconds_now() + 1000ull * args.microseconds;
  while (nanoseconds_now() < end) continue;
}
