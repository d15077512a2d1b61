// The layout of one layer's part of a page. It must match src/kv_cache.rs.
#pragma once

#include "common.cuh"

// The number of elements in one head's keys in one page. As many values follow them.
constexpr int PAGE_ELEMENTS = PAGE_TOKENS * HEAD_SIZE;

#if defined(ROTATED_SIZE)

// A token's latent, and then its rotated key.
constexpr int ENTRY_SIZE = HEAD_SIZE + ROTATED_SIZE;

// One layer's latents, as [token][ENTRY_SIZE] in each page.
struct Pages {
  char* start;  // The layer's part of page 0.
  unsigned pitch;  // From one page to the next, in bytes.

  __device__ __forceinline__ bf16* entry(unsigned page, int token) const {
    return reinterpret_cast<bf16*>(start + static_cast<u64>(page) * pitch) + token * ENTRY_SIZE;
  }
};

#elif defined(INT8_KV)

// The int8 codes in one 16-byte copy.
constexpr int PIECE = 16;

// One head's part of an int8 page. The codes are ordered so that threads which each take one token read
// neighbouring bytes.
struct HeadCodes {
  signed char codes[2][HEAD_SIZE / PIECE][PAGE_TOKENS][PIECE];  // Of the keys, and of the values.
  bf16 scales[PAGE_TOKENS][2];
};

// One layer's keys and values.
struct Pages {
  char* start;  // The layer's part of page 0.
  unsigned pitch;  // From one page to the next, in bytes.

  __device__ __forceinline__ HeadCodes& head(unsigned page, int kv_head) const {
    return reinterpret_cast<HeadCodes*>(start + static_cast<u64>(page) * pitch)[kv_head];
  }
};

#else

// One layer's keys and values, as [KV head][keys, values][token][HEAD_SIZE] in each page.
struct Pages {
  bf16* start;  // The layer's part of page 0.
  // The distance from one page to the next, in units of one head's part of a page. Such a part is at least 1 KiB,
  // so 32 bits reach 4 TiB.
  int pitch;

  // Where a head's keys lie in a page, counted from `start`.
  __device__ __forceinline__ u64 keys_offset(int page, int kv_head) const {
    return static_cast<unsigned>(page * pitch + kv_head) * static_cast<u64>(2 * PAGE_ELEMENTS);
  }
};

#endif

// Where a step's keys and values go.
struct CacheLayer {
  const int* step;  // The upload, which holds the page tables.
  Pages pages;
  int group;

  __device__ __forceinline__ int page_of(const Token& token) const {
    return step[token.page_entry + group * token.table_length];
  }
};
