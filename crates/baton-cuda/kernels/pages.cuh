// The layout of one layer's part of a page: [KV head][keys, values][token][HEAD_SIZE].
#pragma once

#include "common.cuh"

// The keys of one head in one page. Its values follow them.
constexpr int PAGE_ELEMENTS = PAGE_TOKENS * HEAD_SIZE;

// One layer's keys and values.
struct Pages {
  bf16* start;  // Of its part of page 0.
  // From one page to the next, counted in heads' parts. These are 1 KiB or more, so 32 bits span 4 TiB.
  int pitch;

  // Where a head's keys lie in a page, counted from `start`.
  __device__ __forceinline__ u64 keys_offset(int page, int kv_head) const {
    return static_cast<unsigned>(page * pitch + kv_head) * static_cast<u64>(2 * PAGE_ELEMENTS);
  }
};
