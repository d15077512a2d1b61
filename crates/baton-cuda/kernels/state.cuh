// Where a step's rows find their recurrent states, and where they leave them. src/recurrent.rs writes the tables.
#pragma once

#include "common.cuh"

// The unit in which a state is laid out. baton-model's program/state.rs says how blocks lie in pages.
constexpr int BLOCK_FLOATS = 256;

// A write of the state partway through a row or at its end. A state is identified by the word of the upload at
// which its pages are listed.
struct StateWrite {
  int tokens;  // The state is written after this many of the row's tokens.
  int state;
};

// Consecutive tokens of one sequence. The rows that pad a step have no tokens.
struct StateRow {
  int first_token, tokens;
  int read;  // The state before the first token; negative for zeros. One of the writes may overwrite it.
  int write_count;
  StateWrite writes[MAX_STATE_WRITES];
};

struct States {
  const int* step;  // The upload.
  const StateRow* rows;
  char* pool;
  unsigned pitch;  // From one page to the next, in bytes.
  int page_blocks;

  __device__ __forceinline__ float* block(int state, int share, int index) const {
    u64 page = step[state + index / page_blocks];
    return reinterpret_cast<float*>(pool + page * pitch) + (share * page_blocks + index % page_blocks) * BLOCK_FLOATS;
  }
};

// One operation's part of a state.
struct StateLayer {
  int first_block;  // Within each share.
  int share_columns;
};
