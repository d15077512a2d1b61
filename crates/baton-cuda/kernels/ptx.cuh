// All inline PTX. The emulator replaces this file and compiles the others as they are.
#pragma once

// Declares a kernel. It takes one struct, which src/arguments.rs mirrors. Asking for only one block on a
// multiprocessor keeps ptxas from spilling registers to make room for a second.
#define KERNEL(name, max_threads, Arguments) \
  extern "C" __global__ void __launch_bounds__(max_threads, 1) name(const Arguments args)

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// The shared memory that the launch asked for, which may be over the 48 KiB that a kernel can declare.
template <class T>
__device__ __forceinline__ T& dynamic_shared() {
  extern __shared__ uint4 dynamic_memory[];
  return *reinterpret_cast<T*>(dynamic_memory);
}

__device__ __forceinline__ unsigned long long nanoseconds_now() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Reads `threadIdx.x` in a way that the compiler cannot hoist. Values that are derived from it then take no
// registers between the iterations of a loop.
__device__ __forceinline__ unsigned thread_index_again() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Rounds two floats to bf16, to nearest even, and packs them into one word.
__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
  unsigned packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// a times b plus c, for two bf16 at once. It rounds once, to nearest even, and keeps subnormal numbers.
__device__ __forceinline__ unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// (bits & mask) | set, in one instruction. With two constants, the compiler would emit two.
__device__ __forceinline__ unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) {
  unsigned result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(set));
  return result;
}

// Builds a word from the eight bytes of `low` and `high`. Each of the four low nibbles of `picks` selects one byte.
// If 8 is added to a nibble, it selects that byte's sign, repeated eight times.
__device__ __forceinline__ unsigned permute_bytes(unsigned low, unsigned high, unsigned picks) {
  unsigned result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(picks));
  return result;
}

// Loads 16 bytes through the read-only cache. The kernel must not write them.
__device__ __forceinline__ uint4 load_read_only(const void* global) {
  return __ldg(static_cast<const uint4*>(global));
}

// An approximate 2^x. It is exactly 1 at 0 and exactly 0 at minus infinity, which attention relies on.
__device__ __forceinline__ float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// Starts to copy 16 bytes to `shared[offset]`. If they are not `wanted`, it reads nothing and writes zeros. The
// offset is a separate argument so that copies with the same base share a register.
__device__ __forceinline__ void copy_async(unsigned short* shared, int offset, const void* global,
                                           bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared) + 2 * offset),
               "l"(__cvta_generic_to_global(global)), "r"(wanted ? 16 : 0)
               : "memory");
}

// Like `copy_async`, for four bytes.
__device__ __forceinline__ void copy_word_async(unsigned short* shared, int offset, const void* global,
                                                bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared) + 2 * offset),
               "l"(__cvta_generic_to_global(global)), "r"(wanted ? 4 : 0)
               : "memory");
}

// Makes the copies that this thread has started since the last call into one group, for `wait_async`.
__device__ __forceinline__ void commit_async() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups of copies but the newest PENDING.
template <int PENDING>
__device__ __forceinline__ void wait_async() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices from shared memory, as operands for `multiply_add`. Lanes 8m to 8m + 7 each pass the
// address of one row of matrix m.
__device__ __forceinline__ void load_matrices(unsigned (&registers)[4], const unsigned short* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(unsigned (&registers)[4],
                                                         const unsigned short* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
               : "r"(shared_address(row))
               : "memory");
}

// One tensor-core product, made by the whole warp: adds `a` (16 x 16) times `b` (16 x 8), both bf16, to a 16 x 8
// accumulator. Most of the index arithmetic in the kernels follows from how the matrices are spread over the lanes.
//
// Lane l has two rows of `a` and of the accumulator: its *upper* row l / 4 (`half` 0), and its *lower* row l / 4 +
// 8 (`half` 1). Let c be 2 * (l % 4). The accumulator holds columns c and c + 1 of the upper row, and then of the
// lower row. `a.x` and `a.y` hold those columns of the upper and the lower row, and `a.z` and `a.w` the two that
// lie eight further on. `b0` holds rows c and c + 1 of column l / 4, and `b1` the two that lie eight further down.
__device__ __forceinline__ void multiply_add(float (&accumulator)[4], uint4 a, unsigned b0, unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
