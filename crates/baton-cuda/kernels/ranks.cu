// The kernels around the collectives of several ranks. Widths are counted in fours: groups of four values, which
// one load reads.
#include "rows.cuh"

struct PickEmbeddings {
  const Token* tokens;
  const int* slots;
  const uint2* gathered;  // [rank][token][fours]
  Target output;
  int vocab_stride;
};

// Takes each token's embedding from the rank that holds it. The grid is (tokens, pieces of a row).
KERNEL(pick_embeddings, 256, PickEmbeddings) {
  int four = own_four();
  if (four >= args.output.fours) return;
  u64 rank = max(id_of(args.tokens[blockIdx.x], args.slots), 0) / args.vocab_stride;
  uint2 bits = args.gathered[(rank * gridDim.x + blockIdx.x) * args.output.fours + four];
  own_row(args.output).store_four(four, from_bf16(bits));
}

// A *pick* asks for one token to be drawn. This says which row of logits it reads, and which slot takes its token.
// The slot is negative if it has none.
struct PickPlace {
  int output, slot;
};

struct GatherSlices {
  const PickPlace* places;
  const float4* logits;  // [output][fours]
  float4* slices;  // [pick][fours]
  int fours;
};

// Puts this rank's slices of the logits in the order of the picks. The grid is (picks, pieces of a slice).
KERNEL(gather_slices, 256, GatherSlices) {
  int i = own_four();
  if (i >= args.fours) return;
  u64 pick = blockIdx.x, output = args.places[pick].output;
  args.slices[pick * args.fours + i] = args.logits[output * args.fours + i];
}

struct JoinLogits {
  const float4* slices;  // [rank][row][fours]
  float4* logits;  // [row][rank][fours]
  int fours;
};

// Joins the ranks' slices into whole rows of logits. The grid is (rows, pieces of a slice, ranks).
KERNEL(join_logits, 256, JoinLogits) {
  int i = own_four();
  if (i >= args.fours) return;
  u64 row = blockIdx.x, rank = blockIdx.z;
  args.logits[(row * gridDim.z + rank) * args.fours + i] =
      args.slices[(rank * gridDim.x + row) * args.fours + i];
}

struct StoreSlots {
  const PickPlace* places;
  const Drawn* drawn;
  int* slots;
  int picks;
};

// Stores the tokens that all ranks drew in this rank's slots. A failed draw stores token 0.
KERNEL(store_slots, 256, StoreSlots) {
  int pick = blockIdx.x * blockDim.x + threadIdx.x;
  if (pick >= args.picks) return;
  int slot = args.places[pick].slot;
  if (slot >= 0) args.slots[slot] = max(args.drawn[pick].taken.token, 0);
}
