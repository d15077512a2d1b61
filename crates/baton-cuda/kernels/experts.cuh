// How a step's work is shared out among the blocks of an expert matmul.
//
// Choice number c of a step is expert number c % per_token of token c / per_token.
#pragma once

// Some of the choices of one expert, which follow one another in the sorted list.
struct ExpertTile {
  int expert, first, count;
};
