// Widens quantized codes to pairs of bf16. The results are exact, and the card's slow conversion instructions are
// not used.
#pragma once

#include "common.cuh"

// A *pair* is two bf16 in one 32-bit word. This makes a word with `bits` in both of its 16-bit halves.
__device__ constexpr unsigned in_both_halves(unsigned bits) { return bits * 0x10001u; }

__device__ __forceinline__ unsigned add_pairs(unsigned a, unsigned b) {
  constexpr unsigned ONE = 0x3f80;
  return multiply_add_pairs(a, in_both_halves(ONE), b);
}

__device__ __forceinline__ unsigned multiply_pairs(unsigned a, unsigned b) {
  constexpr unsigned MINUS_ZERO = 0x8000;
  return multiply_add_pairs(a, b, in_both_halves(MINUS_ZERO));
}

// Copies the low (0) or the high (1) `half` of `pair` into both halves.
__device__ __forceinline__ unsigned repeat_half(unsigned pair, int half) {
  return permute_bytes(pair, 0, half ? 0x3232 : 0x1010);
}

// Takes bytes `2 * pair` and `2 * pair + 1` of `bytes`, and sign-extends each to 16 bits.
__device__ __forceinline__ unsigned spread_bytes(unsigned bytes, int pair) {
  return permute_bytes(bytes, 0, pair ? 0xb3a2 : 0x9180);
}

// Between 128 and 256, the seven bits of a bf16's mantissa count whole numbers. So writing a small integer into the
// mantissa of 128 gives 128 plus that integer.
constexpr unsigned BF16_128 = 0x4300, BF16_MINUS_128 = 0xc300;

// Widens the signed byte at the bottom of each half of `codes`. Its low seven bits go into the mantissa of 128. Its
// sign bit goes into the exponent of -128, and so doubles it. The sum of the two is the byte's value.
__device__ __forceinline__ unsigned widen_int8(unsigned codes) {
  return add_pairs(mask_and_set(codes, in_both_halves(0x7f), in_both_halves(BF16_128)),
                   mask_and_set(codes, in_both_halves(0x80), in_both_halves(BF16_MINUS_128)));
}

// Widens the four bits at the bottom of each half of `codes`, where 0 stands for -8.
__device__ __forceinline__ unsigned widen_int4(unsigned codes) {
  unsigned plus_136 = mask_and_set(codes, in_both_halves(0xf), in_both_halves(BF16_128));
  return add_pairs(plus_136, in_both_halves(BF16_MINUS_128 + 8));
}

// Widens the sign-extended E4M3 byte in each half of `codes`. Shifting its bits into a bf16's fields leaves the
// exponent with the wrong bias. A multiplication corrects that, for subnormal numbers too.
__device__ __forceinline__ unsigned widen_fp8(unsigned codes) {
  constexpr unsigned TWO_TO_THE_120 = 0x7b80;
  return multiply_pairs(codes << 4 & in_both_halves(0x87f0), in_both_halves(TWO_TO_THE_120));
}

// Widens the E2M1 number that starts at bit `shift`, 0 or 4, of each half of `codes`. The results are twice the
// numbers' values.
__device__ __forceinline__ unsigned widen_fp4(unsigned codes, int shift) {
  constexpr unsigned TWO_TO_THE_127 = 0x7f00;
  // The multiplication makes two copies of the four bits. One puts the sign at bf16's sign, and the other puts the
  // remaining three bits at its exponent and mantissa.
  unsigned copies = (codes & in_both_halves(0xf << shift)) * (0x1040 >> shift);
  return multiply_pairs(copies & in_both_halves(0x81c0), in_both_halves(TWO_TO_THE_127));
}

// The bytes of `table` that the low four nibbles of `codes` pick.
__device__ __forceinline__ unsigned look_up(uint4 table, unsigned codes) {
  unsigned places = codes & 0x7777;
  unsigned lower = permute_bytes(table.x, table.y, places), upper = permute_bytes(table.z, table.w, places);
  return permute_bytes(lower, upper, mask_and_set(codes >> 1, 0x4444, 0x3210));
}
