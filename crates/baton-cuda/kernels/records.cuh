// How a quantized matrix lies on the card, and how a lane unpacks its share. src/packed/layout.rs writes it.
//
// The host defines CODES, SCALES and GROUP, and TABLE for codes that pick from one. A weight is its code times
// its scale plus its offset, rounded to bf16. Each row also has a factor in f32, which multiplies its results.
#pragma once

#include "codes.cuh"

enum Codes { INT8_CODES, FP8_CODES, INT4_CODES, FP4_CODES, TABLE_CODES };
enum Scales { NO_SCALES, EXPONENT_SCALES, FP8_SCALES, BF16_SCALES, BF16_SCALES_AND_OFFSETS };

// A record holds 16 rows of one chunk of columns, and a chunk is cut into segments. Lane l takes eight columns of
// each segment, from column 8 * (l % 4) on, in rows l / 4 (its upper row) and l / 4 + 8 (its lower row). That is
// not the order in which the tensor cores expect columns, but the inputs come in the same order, so the products
// are right.
constexpr int RECORD_ROWS = 16, CHUNK = 128, SEGMENT = 32, SEGMENTS = CHUNK / SEGMENT;
constexpr int CODE_BITS = CODES == INT8_CODES || CODES == FP8_CODES ? 8 : 4;
// How many segments' codes of one row a lane gets with one load of 16 bytes.
constexpr int LOAD_SEGMENTS = 16 / CODE_BITS;
// A *group* is GROUP columns that share a scale. LANE_GROUPS is how many of a chunk's groups one lane has columns
// in. With groups of 16, a segment has two groups, so a row's four lanes form two sets that need different scales.
constexpr int LANE_GROUPS = GROUP < SEGMENT ? SEGMENTS : CHUNK / GROUP, LANE_SETS = CHUNK / GROUP / LANE_GROUPS;

// A scale or an offset for each of a lane's groups. Each `Pair` has the number for the lane's upper row, and then
// that for its lower row.
template <class Pair>
struct alignas(LANE_GROUPS * sizeof(Pair)) GroupNumbers {
  Pair pairs[LANE_GROUPS];
};

template <class Pair>
struct RecordNumbers {
  GroupNumbers<Pair> by_row[8][LANE_SETS];

  __device__ __forceinline__ GroupNumbers<Pair> of(int lane) const {
    return by_row[lane / 4][lane % 4 * LANE_SETS / 4];
  }
};

struct RecordCodes {
  uint4 codes[2][SEGMENTS / LOAD_SEGMENTS][WARP];  // Of the upper rows, and of the lower ones.
};
template <Scales>
struct RecordOf : RecordCodes {
  RecordNumbers<unsigned short> scales;
};
template <>
struct RecordOf<NO_SCALES> : RecordCodes {};
template <>
struct RecordOf<BF16_SCALES> : RecordCodes {
  RecordNumbers<unsigned> scales;
};
template <>
struct RecordOf<BF16_SCALES_AND_OFFSETS> : RecordCodes {
  RecordNumbers<unsigned> scales, offsets;
};
typedef RecordOf<SCALES> Record;

// A quantized matrix. It holds the records, by rows and then by chunks; then an f32 factor for each row; and then,
// if the columns are reordered, the input that each column multiplies. The matrices of experts follow one another.
struct PackedMatrix {
  const char* start;
  u64 expert_bytes;
  int outputs, inputs;  // Both are multiples of 16.

  __device__ __forceinline__ int chunks() const { return (inputs + CHUNK - 1) / CHUNK; }

  // The first record of the 16 rows that include `output`.
  __device__ __forceinline__ const Record* records(int expert, int output) const {
    u64 before = static_cast<unsigned>(output) / RECORD_ROWS * chunks();
    return reinterpret_cast<const Record*>(start + expert * expert_bytes) + before;
  }

  __device__ __forceinline__ const float* factors(int expert) const {
    return reinterpret_cast<const float*>(records(expert, outputs));
  }

  __device__ __forceinline__ const int* order(int expert) const {
    return reinterpret_cast<const int*>(factors(expert) + outputs);
  }
};

__device__ __forceinline__ unsigned word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// Widens columns `2 * pair` and `2 * pair + 1` of this lane's eight in a segment. A word of nibbles has the even
// columns in its low half, and the odd ones in its high half.
__device__ __forceinline__ unsigned widen_pair(const uint4& codes, int segment, int pair) {
  unsigned word = word_of(codes, CODE_BITS == 8 ? segment % LOAD_SEGMENTS * 2 + pair / 2 : segment);
#ifdef TABLE
  uint4 table = {TABLE};
  return widen_int8(permute_bytes(look_up(table, word), look_up(table, word >> 16), 0x0400 + 0x0101 * pair));
#else
  if (CODES == INT8_CODES) return widen_int8(spread_bytes(word, pair % 2));
  if (CODES == FP8_CODES) return widen_fp8(spread_bytes(word, pair % 2));
  if (CODES == FP4_CODES) return widen_fp4(word >> pair / 2 * 8, pair % 2 * 4);
  return widen_int4(word >> 4 * pair);
#endif
}

// Applies a record's scales and offsets for one lane.
template <Scales KIND>
struct Scaler {
  decltype(RecordOf<KIND>::scales.of(0)) scales, offsets;

  __device__ __forceinline__ void load(const RecordOf<KIND>& record, int lane) {
    scales = record.scales.of(lane);
    if constexpr (KIND == BF16_SCALES_AND_OFFSETS) offsets = record.offsets.of(lane);
  }

  __device__ __forceinline__ unsigned apply(unsigned codes, int segment, int half) const {
    int group = segment * LANE_GROUPS / SEGMENTS;
    unsigned both = scales.pairs[group];
    if (KIND == EXPONENT_SCALES) both = permute_bytes(both, 0, 0x4140) << 7;
    if (KIND == FP8_SCALES) both = widen_fp8(spread_bytes(both, 0));
    if (KIND != BF16_SCALES_AND_OFFSETS) return multiply_pairs(codes, repeat_half(both, half));
    return multiply_add_pairs(codes, repeat_half(both, half), repeat_half(offsets.pairs[group], half));
  }
};
template <>
struct Scaler<NO_SCALES> {
  __device__ __forceinline__ void load(const RecordOf<NO_SCALES>&, int) {}
  __device__ __forceinline__ unsigned apply(unsigned codes, int, int) const { return codes; }
};

// Unpacks one lane's weights of a record. It must be called for the segments in order.
struct Unpacker {
  Scaler<SCALES> scaler;
  uint4 codes[2];
  // Eight weights in each of the lane's two rows.
  unsigned pairs[2][4];

  __device__ __forceinline__ void unpack(const Record& record, int lane, int segment) {
    if (segment == 0) scaler.load(record, lane);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (segment % LOAD_SEGMENTS == 0) codes[half] = record.codes[half][segment / LOAD_SEGMENTS][lane];
#pragma unroll
      for (int pair = 0; pair < 4; pair++)
        pairs[half][pair] = scaler.apply(widen_pair(codes[half], segment, pair), segment, half);
    }
  }
};
