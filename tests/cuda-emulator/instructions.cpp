// Instructions that C++ has no operator for, with the formulas of the PTX ISA.
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "block.h"

namespace {

template <class Operands>
Operands& of(void* const* lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

// Element i of a fragment: two bf16 values to a register, the lower index in the lower half.
float element(const unsigned* registers, int i) {
  unsigned bits = i % 2 ? registers[i / 2] & 0xffff0000u : registers[i / 2] << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// "Warp-level matrix load instruction: ldmatrix". Lanes 8m to 8m + 7 give the rows of matrix m.
// Each group of four lanes receives one row, or one column under .trans.
template <bool transposed>
void ldmatrix(void* const* lanes) {
  for (int matrix = 0; matrix < 4; matrix++) {
    const unsigned short* rows[8];
    for (int row = 0; row < 8; row++) {
      rows[row] = of<MatrixLoad>(lanes, 8 * matrix + row).row;
      if (uintptr_t(rows[row]) % 16) forbid("an ldmatrix row is misaligned");
    }
    for (int lane = 0; lane < 32; lane++) {
      int line = lane / 4, at = lane % 4 * 2;
      unsigned low = transposed ? rows[at][line] : rows[line][at];
      unsigned high = transposed ? rows[at + 1][line] : rows[line][at + 1];
      of<MatrixLoad>(lanes, lane).registers[matrix] = low | high << 16;
    }
  }
}

// A double holds the exact result, unless one term is over 2^36 times the other.
unsigned fma_rn_bf16(float a, float b, float c) {
  double exact = double(a) * b + c;
  float nearest = exact;
  if (std::isnan(nearest)) return 0x7fff;
  // Rounding to odd first keeps the rounding to bf16 from seeing a tie that the exact result does not have.
  unsigned bits = std::bit_cast<unsigned>(nearest);
  if (nearest != exact) bits = (bits - (std::abs(nearest) > std::abs(exact))) | 1;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

// "Data movement and conversion instructions: prmt", in its generic form.
unsigned prmt_b32(unsigned a, unsigned b, unsigned c) {
  uint64_t bytes = uint64_t(b) << 32 | a;
  unsigned result = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) {
    unsigned selector = c >> 4 * i, byte = bytes >> 8 * (selector & 7) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

// "Half precision floating point instructions: fma".
unsigned fma_rn_bf16x2(unsigned a, unsigned b, unsigned c) {
  auto half = [&](int i) { return fma_rn_bf16(element(&a, i), element(&b, i), element(&c, i)); };
  return half(0) | half(1) << 16;
}

void meet_lanes(void* const*) {}

void shuffle_lanes(void* const* lanes) {
  for (int lane = 0; lane < 32; lane++) {
    Shuffle& own = of<Shuffle>(lanes, lane);
    own.result = of<Shuffle>(lanes, own.source_lane).value;
  }
}

void ldmatrix_x4(void* const* lanes) { ldmatrix<false>(lanes); }
void ldmatrix_x4_trans(void* const* lanes) { ldmatrix<true>(lanes); }

// "Matrix fragments for mma.m16n8k16 with floating point type".
void mma_m16n8k16_bf16(void* const* lanes) {
  using Row = float __attribute__((vector_size(32)));
  float a[16][16];
  Row b[16], product[16];
  for (int lane = 0; lane < 32; lane++) {
    const MatrixProduct& own = of<MatrixProduct>(lanes, lane);
    int group = lane >> 2, in_group = lane % 4;
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = element(own.a, i);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = element(own.b, i);
  }
  for (int row = 0; row < 16; row++) {
    Row sum = {};
#pragma GCC unroll 16
    for (int k = 0; k < 16; k++) sum += a[row][k] * b[k];
    product[row] = sum;
  }
  for (int lane = 0; lane < 32; lane++) {
    float* c = of<MatrixProduct>(lanes, lane).accumulator;
    int group = lane >> 2, in_group = lane % 4;
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) c[i] += product[i < 2 ? group : group + 8][in_group * 2 + (i & 1)];
  }
}
