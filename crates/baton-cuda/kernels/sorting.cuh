// Sorts choices by their expert within one block, and cuts the list into tiles.
#pragma once

#include "common.cuh"
#include "experts.cuh"

// Each expert gets one thread of a block. This must match src/experts.rs.
constexpr int MAX_EXPERTS = 1024;

struct Choice {
  int number;
  int expert;  // Negative to leave the choice out.
};

// A counting sort, which must lie in shared memory. The block needs at least one thread for each expert.
struct ChoiceSorter {
  unsigned counts[MAX_EXPERTS], next_places[MAX_EXPERTS];

  // Sorts `choice_at(0)` to `choice_at(choices - 1)` into `sorted`, and calls `set_tile(number, tile)` for each
  // tile. Those calls come after a barrier, so the caller may clear all tiles beforehand. The order within an
  // expert varies from run to run, but changes no bit.
  template <class ChoiceAt, class SetTile>
  __device__ __forceinline__ void sort(int choices, int experts, int tile_choices, int* sorted, ChoiceAt choice_at,
                                       SetTile set_tile) {
    int expert = threadIdx.x;
    counts[expert] = 0;
    __syncthreads();  // All counts are zero.
    for (int index = threadIdx.x; index < choices; index += blockDim.x) {
      Choice choice = choice_at(index);
      if (choice.expert >= 0) atomicAdd(&counts[choice.expert], 1u);
    }
    __syncthreads();  // All choices are counted.

    if (expert < experts) {
      int first = 0, tile = 0, count = counts[expert];
      for (int other = 0; other < expert; other++) {
        first += counts[other];
        tile += (counts[other] + tile_choices - 1) / tile_choices;
      }
      next_places[expert] = first;
      for (int done = 0; done < count; done += tile_choices)
        set_tile(tile++, ExpertTile{expert, first + done, min(tile_choices, count - done)});
    }
    __syncthreads();  // Every expert has its places.
    for (int index = threadIdx.x; index < choices; index += blockDim.x) {
      Choice choice = choice_at(index);
      if (choice.expert >= 0) sorted[atomicAdd(&next_places[choice.expert], 1u)] = choice.number;
    }
  }
};
