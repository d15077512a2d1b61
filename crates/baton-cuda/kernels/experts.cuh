// How a step's work is shared out among the blocks of an expert matmul.
//
// A *choice* is one token paired with one of the `per_token` experts that it chose. Choices are numbered token
// after token, so choice c belongs to token c / per_token. The *sorted list* has their numbers in order of expert.
#pragma once

// Some of the choices of one expert, which follow one another in the sorted list.
struct ExpertTile {
  int expert, first, count;
};
