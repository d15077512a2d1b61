// The kernels around the collectives of several ranks. Widths are counted in fours, the unit of a load.
#include "common.cuh"

struct SumRanks {
  const float4* parts;  // [rank][fours]
  float4* sum;
  int fours, ranks;
};

KERNEL(sum_ranks, 256, SumRanks) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= args.fours) return;
  float4 sum = args.parts[i];
  for (int rank = 1; rank < args.ranks; rank++)
    sum = add(sum, args.parts[static_cast<u64>(rank) * args.fours + i]);
  args.sum[i] = sum;
}

// Where a pick's logits are, and where its token goes. The slot is negative if it has none.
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
  int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= args.fours) return;
  u64 pick = blockIdx.x, output = args.places[pick].output;
  args.slices[pick * args.fours + i] = args.logits[output * args.fours + i];
}

struct JoinLogits {
  const float4* slices;  // [rank][row][fours]
  float4* logits;  // [row][rank][fours]
  int fours;
};

// The grid is (rows, pieces of a slice, ranks).
KERNEL(join_logits, 256, JoinLogits) {
  int i = blockIdx.y * blockDim.x + threadIdx.x;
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

// Leaves the tokens that all ranks drew in this rank's slots. A failed draw leaves token 0.
KERNEL(store_slots, 256, StoreSlots) {
  int pick = blockIdx.x * blockDim.x + threadIdx.x;
  if (pick >= args.picks) return;
  int slot = args.places[pick].slot;
  if (slot >= 0) args.slots[slot] = max(args.drawn[pick].taken.token, 0);
}
