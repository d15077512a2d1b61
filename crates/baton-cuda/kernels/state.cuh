// Where a step's rows find their recurrent states, and where they leave them. src/recurrent.rs writes the tables.
#pragma once

#include "common.cuh"

// A state is stored in *blocks* of this many floats. Its columns are cut into equal *shares*, so that ranks can
// divide it, and each page holds the same number of blocks of every share. See program/state.rs in baton-model.
constexpr int BLOCK_FLOATS = 256;

// Asks for the state to be stored, partway through a row or at its end. A state is identified by the index in the
// upload at which its list of pages starts.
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

  // The address of block number `index` of one `share` of a `state`.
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
