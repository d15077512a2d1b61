// Copies tiles of keys and values from their pages to shared memory.
#pragma once

#include "codes.cuh"
#include "softmax.cuh"
#include "tasks.cuh"

constexpr int TILE_PAGES = TILE_KEYS / PAGE_TOKENS;
// Sixteen bytes of padding put the eight rows of an ldmatrix in different banks.
constexpr int KEY_STRIDE = HEAD_SIZE + 8, VALUE_STRIDE = COLUMNS + 8;
// Where the keys and the values start in one head's part of a page.
constexpr int KEYS = 0, VALUES = PAGE_ELEMENTS;

// One thread's part in copying a sequence's keys and values, a tile at a time. In a block of one warp, every thread
// works on all of a tile's pages. A larger block divides the pages among its threads, so that each looks up only
// one.
template <int WARPS>
struct TileCopier {
  static constexpr int OWN_PAGES = WARPS == 1 ? TILE_PAGES : 1;
  static constexpr int PAGE_THREADS = WARPS * WARP * OWN_PAGES / TILE_PAGES;

  const Attend& args;
  // `task` and `keys` are references, read again for each tile, which costs less than holding them in registers.
  const Task& task;
  const KeyRange& keys;
  int tile;  // The first key of the tile that is copied next.
  int pages[OWN_PAGES];

  static __device__ __forceinline__ int first_page() { return WARPS == 1 ? 0 : threadIdx.x / PAGE_THREADS; }

  // Looks up the pages of the tile that starts at key `start`, once for both its keys and its values.
  __device__ __forceinline__ void move_to(int start) {
    tile = start;
#pragma unroll
    for (int page = 0; page < OWN_PAGES; page++) {
      unsigned key = min(tile + (first_page() + page) * PAGE_TOKENS, keys.end - 1);
      pages[page] = args.step[task.page_table + key / PAGE_TOKENS];
    }
  }

  // Starts copying the current tile to `target`. Past the last tile it commits an empty group of copies, so that
  // `wait_async` always counts the same number of groups. `part` is KEYS or VALUES. Rows before `first_row`, and
  // keys past the range, become zeros, since their pages may be stale or missing.
  __device__ __forceinline__ void fetch(bf16* target, int part, int first_row = 0) const {
    int end = keys.end;
    if (tile < end && has_work()) {
      // Only a lone warp makes enough copies to gain from a version without the bounds checks.
      if (WARPS == 1 && first_row == 0 && tile + TILE_KEYS <= end)
        copy(target, part, 0, TILE_KEYS);
      else
        copy(target, part, first_row, end - tile);
    }
    commit_async();
  }

  // Calls `finish` on the keys, unless the last tile has been passed and none were fetched.
  __device__ __forceinline__ void finish_keys(bf16* target) const {
    if (tile < keys.end) finish(target, KEYS);
  }

#ifdef INT8_KV
  // A thread takes some pieces of one token in each of its pages. It copies their int8 codes to where their bf16
  // values belong, and widens them in place. That needs neither more shared memory nor another barrier.
  static constexpr int ROW_THREADS = PAGE_THREADS / PAGE_TOKENS;

  struct Share {
    int row, first_piece;

    __device__ __forceinline__ Share() {
      unsigned thread = thread_index_again();
      row = thread % (WARPS * WARP) / PAGE_THREADS * PAGE_TOKENS + thread % PAGE_TOKENS;
      first_piece = thread % PAGE_THREADS / PAGE_TOKENS;
    }

    // Whether this thread has a piece at `skipped` pieces after its first.
    __device__ __forceinline__ bool has_piece(int part, int skipped) const {
      return skipped + ROW_THREADS <= pieces(part) || skipped + first_piece < pieces(part);
    }

    // Where this thread's first piece of one of its pages lies in `target`.
    __device__ __forceinline__ bf16* place(bf16* target, int part, int page) const {
      return target + (page * PAGE_TOKENS + row) * (part == KEYS ? KEY_STRIDE : VALUE_STRIDE) + first_piece * PIECE;
    }
  };

  static __device__ __forceinline__ bool has_work() { return true; }

  // The number of pieces in a row: all columns of the keys, or this block's columns of the values.
  static __device__ constexpr int pieces(int part) { return (part == KEYS ? HEAD_SIZE : COLUMNS) / PIECE; }

  // Starts this thread's copies. The token's two scales are put just after the codes of the thread's first piece.
  __device__ __forceinline__ void copy(bf16* target, int part, int first_row, int end_row) const {
    Share own;
    if (!own.has_piece(part, 0)) return;
    int token = own.row % PAGE_TOKENS, first_piece = own.first_piece + (part == KEYS ? 0 : first_column() / PIECE);
#pragma unroll
    for (int page = 0; page < OWN_PAGES; page++) {
      int row = page * PAGE_TOKENS + own.row;
      bool wanted = row >= first_row && row < end_row;
      const HeadCodes& head = args.pages.head(pages[page], own_kv_head());
      bf16* to = own.place(target, part, page);
      copy_word_async(to, PIECE / 2, head.scales[token], wanted);
#pragma unroll
      for (int skipped = 0; skipped < pieces(part); skipped += ROW_THREADS) {
        if (own.has_piece(part, skipped))
          copy_async(to, skipped * PIECE, head.codes[part == VALUES][first_piece + skipped][token], wanted);
      }
    }
  }

  // Replaces each code that this thread fetched by the code times its scale, in bf16. The copies must have arrived.
  static __device__ __forceinline__ void finish(bf16* target, int part) {
    Share own;
    if (!own.has_piece(part, 0)) return;
#pragma unroll 1
    for (int page = 0; page < OWN_PAGES; page++) {
      uint4* place = reinterpret_cast<uint4*>(own.place(target, part, page));
      unsigned scale = repeat_half(place[1].x, part == VALUES);
      auto widen = [&](unsigned bytes, int pair) {
        return multiply_pairs(widen_int8(spread_bytes(bytes, pair)), scale);
      };
      // A lone warp has no other warp to hide its load latency, so it unrolls. With more warps there are no
      // registers to spare for that.
#pragma unroll(WARPS == 1 ? 2 : 1)
      for (int skipped = 0; skipped < pieces(part); skipped += ROW_THREADS) {
        if (!own.has_piece(part, skipped)) break;
        uint4 *piece = place + 2 * skipped, codes = *piece;
        piece[0] = {widen(codes.x, 0), widen(codes.x, 1), widen(codes.y, 0), widen(codes.y, 1)};
        piece[1] = {widen(codes.z, 0), widen(codes.z, 1), widen(codes.w, 0), widen(codes.w, 1)};
      }
    }
  }
#else
  // A thread copies 16 bytes at a time, so a page takes several rounds of this many rows.
  static constexpr int ROW_THREADS = COLUMNS / 8, ROUND_ROWS = PAGE_THREADS / ROW_THREADS;

  static __device__ __forceinline__ int row() { return threadIdx.x % PAGE_THREADS / ROW_THREADS; }
  static __device__ __forceinline__ int column() { return threadIdx.x % PAGE_THREADS % ROW_THREADS * 8; }
  static __device__ __forceinline__ bool has_work() { return PAGE_THREADS % ROW_THREADS == 0 || row() < ROUND_ROWS; }

  // Starts this thread's copies: of all columns of the keys, or of this block's columns of the values.
  __device__ __forceinline__ void copy(bf16* target, int part, int first_row, int end_row) const {
    if (part == VALUES) return copy_columns(target, VALUE_STRIDE, VALUES + first_column(), first_row, end_row);
#pragma unroll 1
    for (int first = 0; first < HEAD_SIZE; first += COLUMNS)
      copy_columns(target + first, KEY_STRIDE, KEYS + first, first_row, end_row);
  }

  // Copies COLUMNS columns of each row, from element `start` of the head's part of a page.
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

  // Copies of bf16 need no conversion.
  static __device__ __forceinline__ void finish(bf16*, int) {}
#endif
};

// Called when the block has finished with one of its two buffers. It runs `fetch` to refill that buffer, waits for
// the other one's copies, and runs `finish` on them.
template <int WARPS, class Fetch, class Finish>
__device__ __forceinline__ void switch_buffers(Fetch fetch, Finish finish) {
  if constexpr (WARPS == 1) {
    // A decode is bound by memory, so it starts the refill before it waits. That takes a second barrier, which is
    // cheap in a block of one warp.
    __syncthreads();
    fetch();
    wait_async<1>();
    finish();
    __syncthreads();
  } else {
    wait_async<0>();
    finish();
    __syncthreads();  // All warps are done with one buffer, and the other has arrived.
    fetch();
  }
}
