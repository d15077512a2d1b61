// The tokens that a draw may still take, and the filters that narrow them without a sort.
//
// Top-k and top-p find their cutoff by radix selection: they make a histogram of one digit of the logits, choose
// the bin in which the cutoff lies, and repeat with the next digit. The histograms hold integers, so that their
// sums do not depend on the order of the atomic additions.
#pragma once

#include "common.cuh"

constexpr int BINS = 2048, SHORTLIST = 2048;

// The sampler's shared memory.
struct Scratch {
  unsigned low_words[BINS], high_words[BINS];  // The two halves of each bin of the histogram.
  u64 shortlist[SHORTLIST];
  u64 keys_by_warp[WARP];
  float sums_by_warp[WARP];
  u64 weight_before;
  unsigned bin, shortlisted;
};

// Maps floats to unsigned integers that have the same order. `unordered` is the inverse.
__device__ __forceinline__ unsigned ordered(float x) {
  unsigned bits = __float_as_uint(x + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}
__device__ __forceinline__ float unordered(unsigned bits) {
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

// Packs a token and its logit into one integer. The greatest key has the greatest logit and, among equals, the
// lowest id. No token has key 0.
__device__ __forceinline__ u64 key_of(int id, float logit) {
  return static_cast<u64>(ordered(logit)) << 32 | ~static_cast<unsigned>(id);
}
__device__ __forceinline__ int id_of(u64 key) { return ~static_cast<unsigned>(key); }
__device__ __forceinline__ float logit_of(u64 key) { return unordered(key >> 32); }

// Visits every `stride`-th group of four logits, from group `first` on.
template <class Visit>
__device__ __forceinline__ void each_logit(const float* logits, int end, int first, int stride, Visit visit) {
#pragma unroll 2
  for (int id = 4 * first; id < end; id += 4 * stride) {
    float4 four = *reinterpret_cast<const float4*>(logits + id);
    visit(id, four.x);
    if (id + 1 < end) visit(id + 1, four.y);
    if (id + 2 < end) visit(id + 2, four.z);
    if (id + 3 < end) visit(id + 3, four.w);
  }
}

// A prefix sum over the block: returns the sum of `value` over all earlier threads, and sets `total` to the sum
// over all threads.
__device__ __forceinline__ u64 sum_before(u64 value, u64& total, Scratch& scratch) {
  u64 before = 0;
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    u64 other = __shfl_xor_sync(ALL_LANES, value, distance);
    if (threadIdx.x & distance) before += other;
    value += other;
  }
  if (threadIdx.x % WARP == 0) scratch.keys_by_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  total = 0;
#pragma unroll 1
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
    if (warp == threadIdx.x / WARP) before += total;
    total += scratch.keys_by_warp[warp];
  }
  return before;
}

// The tokens of one row of logits that are allowed and reach `floor`. Every thread of the block has its own copy.
struct Candidates {
  const float* logits;
  const unsigned* allowed;  // Null to allow every id below `end`.
  int end;
  Scratch& scratch;
  float top, floor;  // The highest logit, and the lowest that the filters keep.
  int shortlisted;  // Negative until the candidates are few enough to be listed in shared memory.

  __device__ __forceinline__ bool allows(int id) const {
    return id < end && (!allowed || allowed[id / 32] >> id % 32 & 1);
  }

  // Visits this thread's share of the candidates. Once there is a shortlist, which thread gets which token is
  // arbitrary.
  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
    if (shortlisted < 0) {
      each_logit(logits, end, threadIdx.x, blockDim.x, [&](int id, float logit) {
        if (logit >= floor && allows(id)) visit(id, logit);
      });
    }
#pragma unroll 1
    for (int index = threadIdx.x; index < shortlisted; index += blockDim.x) {
      u64 key = scratch.shortlist[index];
      if (logit_of(key) >= floor) visit(id_of(key), logit_of(key));
    }
  }

  // The sort key for radix selection: four digits of 11 bits, which rise as the logit falls. The first digit is the
  // distance below the top logit in 64ths, which spreads the atomic additions over many bins. The other three are
  // the logit's own bits.
  __device__ __forceinline__ u64 rank_of(float logit) const {
    return static_cast<u64>(static_cast<unsigned>(fminf((top - logit) * 64.0f, BINS - 1))) << 33 |
           ~ordered(logit);
  }

  __device__ __forceinline__ u64 bin_weight(int bin) const {
    return static_cast<u64>(scratch.high_words[bin]) << 32 | scratch.low_words[bin];
  }

  // Makes a histogram of the next digit, over the tokens whose rank starts with `prefix`. With a temperature of 0,
  // each token counts 1. Otherwise it counts its probability relative to the top token's, in units of 2^-40.
  __device__ __forceinline__ void fill_bins(u64 prefix, int shift, float temperature) {
    for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x)
      scratch.low_words[bin] = scratch.high_words[bin] = 0;
    __syncthreads();
    each([&](int, float logit) {
      u64 digits = rank_of(logit) >> shift;
      if (digits / BINS != prefix) return;
      u64 weight =
          temperature > 0 ? static_cast<u64>(expf((logit - top) / temperature) * 1099511627776.0f) : 1;
      if (weight == 0) return;
      // Shared memory has native atomics only for 32 bits, so the carry is added separately.
      unsigned low = static_cast<unsigned>(weight), high = weight >> 32;
      if (atomicAdd(&scratch.low_words[digits % BINS], low) + low < low) high++;
      if (high) atomicAdd(&scratch.high_words[digits % BINS], high);
    });
    __syncthreads();
  }

  // Lists the tokens whose first digit is at most `last_bin` in shared memory, if they fit.
  __device__ __forceinline__ void shortlist(unsigned last_bin) {
    if (threadIdx.x == 0) scratch.shortlisted = 0;
    __syncthreads();
    each([&](int id, float logit) {
      if (rank_of(logit) >> 33 > last_bin) return;
      unsigned index = atomicAdd(&scratch.shortlisted, 1u);
      if (index < SHORTLIST) scratch.shortlist[index] = key_of(id, logit);
    });
    __syncthreads();
    if (scratch.shortlisted <= SHORTLIST) shortlisted = scratch.shortlisted;
  }

  // Raises `floor` for top-k or top-p. With a temperature of 0 it keeps the best `count` tokens, and otherwise the
  // fewest best tokens that hold `share` of the probability. It finds the last kept token's rank digit by digit, so
  // tokens that tie with it are kept too.
  __device__ __forceinline__ void keep_best(unsigned count, float share, float temperature) {
    int own_bins = BINS / blockDim.x, first_bin = threadIdx.x * own_bins;
    u64 prefix = 0, wanted = count;
#pragma unroll 1
    for (int shift = 33; shift >= 0; shift -= 11) {
      fill_bins(prefix, shift, temperature);
      u64 own = 0, total;
      for (int bin = first_bin; bin < first_bin + own_bins; bin++) own += bin_weight(bin);
      u64 before = sum_before(own, total, scratch);
      if (shift == 33) {
        if (temperature > 0) wanted = static_cast<u64>(static_cast<double>(share) * total);
        wanted = wanted < 1 ? 1 : wanted > total ? total : wanted;
      }
      for (int bin = first_bin; bin < first_bin + own_bins && before < wanted; before += bin_weight(bin++)) {
        if (before + bin_weight(bin) < wanted) continue;
        scratch.bin = bin;
        scratch.weight_before = before;
      }
      __syncthreads();
      prefix = prefix * BINS + scratch.bin;
      wanted -= scratch.weight_before;
      if (shift == 33 && shortlisted < 0) shortlist(prefix);
    }
    floor = unordered(~static_cast<unsigned>(prefix));
  }
};
