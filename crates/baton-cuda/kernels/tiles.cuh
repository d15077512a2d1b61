// Copies tiles of keys and values from their pages to shared memory.
#pragma once

#include "softmax.cuh"
#include "tasks.cuh"

constexpr int TILE_PAGES = TILE_KEYS / PAGE_TOKENS;
// Sixteen bytes of padding put the eight rows of an ldmatrix in different banks.
constexpr int KEY_STRIDE = HEAD_SIZE + 8, VALUE_STRIDE = COLUMNS + 8;
// Where the two parts of a page start.
constexpr int KEYS = 0, VALUES = PAGE_ELEMENTS;

// One thread's part in copying a sequence's keys and values, a tile at a time. A lone warp copies all of
// a tile's pages. More warps divide them, so that each thread looks up only one.
template <int WARPS>
struct TileCopier {
  static constexpr int OWN_PAGES = WARPS == 1 ? TILE_PAGES : 1;
  static constexpr int PAGE_THREADS = WARPS * WARP * OWN_PAGES / TILE_PAGES;
  // A thread copies 16 bytes at a time, so a page takes several rounds of this many rows.
  static constexpr int ROW_THREADS = COLUMNS / 8, ROUND_ROWS = PAGE_THREADS / ROW_THREADS;

  const Attend& args;
  // These two are read again for each tile, which costs less than the registers to hold them.
  const Task& task;
  const KeyRange& keys;
  int tile;  // The first key of the tile that is copied next.
  int pages[OWN_PAGES];

  static __device__ __forceinline__ int first_page() { return WARPS == 1 ? 0 : threadIdx.x / PAGE_THREADS; }
  static __device__ __forceinline__ int row() { return threadIdx.x % PAGE_THREADS / ROW_THREADS; }
  static __device__ __forceinline__ int column() { return threadIdx.x % PAGE_THREADS % ROW_THREADS * 8; }

  // Looks up the pages of the tile that starts at key `start`, once for both its keys and its values.
  __device__ __forceinline__ void move_to(int start) {
    tile = start;
#pragma unroll
    for (int page = 0; page < OWN_PAGES; page++) {
      unsigned key = min(tile + (first_page() + page) * PAGE_TOKENS, keys.end - 1);
      pages[page] = args.step[task.page_table + key / PAGE_TOKENS];
    }
  }

  // Starts one group of copies, which is empty past the last tile. `part` is KEYS or VALUES. Rows before
  // `first_row`, and keys past the range, become zeros, since their pages may be stale or missing.
  __device__ __forceinline__ void fetch(bf16* target, int part, int first_row = 0) const {
    int end = keys.end;
    if (tile < end && (PAGE_THREADS % ROW_THREADS == 0 || row() < ROUND_ROWS)) {
      // Only a lone warp makes so many copies that a version without the checks pays.
      if (WARPS == 1 && first_row == 0 && tile + TILE_KEYS <= end)
        copy(target, part, 0, TILE_KEYS);
      else
        copy(target, part, first_row, end - tile);
    }
    commit_async();
  }

  // All columns of the keys, or the block's own of the values.
  __device__ __forceinline__ void copy(bf16* target, int part, int first_row, int end_row) const {
    if (part == VALUES) return copy_columns(target, VALUE_STRIDE, VALUES + first_column(), first_row, end_row);
#pragma unroll 1
    for (int first = 0; first < HEAD_SIZE; first += COLUMNS)
      copy_columns(target + first, KEY_STRIDE, KEYS + first, first_row, end_row);
  }

  // COLUMNS of each row, from `start` in the head's part of a page.
  __device__ __forceinline__ void copy_columns(bf16* target, int stride, int start, int first_row,
                                               int end_row) const {
    int own_row = first_page() * PAGE_TOKENS + row();
    bf16* to = target + own_row * stride + column();
    int first_wanted = first_row - own_row, end_wanted = end_row - own_row;
#pragma unroll
    for (int page = 0; page < OWN_PAGES; page++) {
      const bf16* from = args.pages.start + args.pages.keys_offset(pages[page], own_kv_head()) +
                         (start + row() * HEAD_SIZE + column());
#pragma unroll
      for (int down = 0; down < PAGE_TOKENS; down += ROUND_ROWS) {
        int below = page * PAGE_TOKENS + down;
        if (PAGE_TOKENS % ROUND_ROWS == 0 || down + row() < PAGE_TOKENS)
          copy_async(to, below * stride, from + down * HEAD_SIZE,
                     (first_row == 0 || below >= first_wanted) && below < end_wanted);
      }
    }
  }
};

// The block has used one of its two buffers. Runs `fetch` to refill that one, and waits for the other.
template <int WARPS, class Fetch>
__device__ __forceinline__ void switch_buffers(Fetch fetch) {
  if constexpr (WARPS == 1) {
    // Decode waits for memory and its barriers cost nothing, so it keeps both copies in flight.
    __syncthreads();
    fetch();
    wait_async<1>();
    __syncthreads();
  } else {
    wait_async<0>();
    __syncthreads();  // One buffer is used, and the other is full.
    fetch();
  }
}
