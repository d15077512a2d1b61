// The kernels for quantized weights other than matmuls: the embedding lookup, and the reordering of inputs.
#include "products.cuh"
#include "rows.cuh"

struct EmbedPacked {
  const Token* tokens;
  const int* slots;
  PackedMatrix table;
  Target output;
  int first_id, end_id, is_reordered;
};

// Does what `embed` does, for a quantized table. Four threads share each chunk of the row, and unpack it as four
// lanes of a matmul would. The values are rounded to bf16, because ranks gather embeddings in bf16 and one rank
// must give the same bits as several.
KERNEL(embed_packed, 256, EmbedPacked) {
  int chunk = own_four() / 4, first = chunk * CHUNK + threadIdx.x % 4 * 8;
  if (first >= args.table.inputs) return;
  int id = id_of(args.tokens[blockIdx.x], args.slots);
  bool is_held = id >= args.first_id && id < args.end_id;
  int row = is_held ? id - args.first_id : 0;
  float factor = is_held ? args.table.factors(0)[row] : 0.0f;
  Unpacker unpacker;
#pragma unroll
  for (int segment = 0; segment < SEGMENTS; segment++) {
    unpacker.unpack(args.table.records(0, row)[chunk], row % 8 * 4 + threadIdx.x % 4, segment);
    int column = first + segment * SEGMENT;
    if (column >= args.table.inputs) return;
    auto pair = [&](int i) { return row % RECORD_ROWS < 8 ? unpacker.pairs[0][i] : unpacker.pairs[1][i]; };
#pragma unroll
    for (int i = 0; i < 2; i++) {
      float4 values = from_bf16(to_bf16(multiply(from_bf16({pair(2 * i), pair(2 * i + 1)}), factor)));
      TargetRow target = own_row(args.output);
      if (args.is_reordered) {
        uint4 order = reinterpret_cast<const uint4*>(args.table.order(0))[column / 4 + i];
        target.store(order.x, values.x);
        target.store(order.y, values.y);
        target.store(order.z, values.z);
        target.store(order.w, values.w);
      } else {
        target.store_four(column / 4 + i, values);
      }
    }
  }
}

struct Reordering {
  PackedMatrix matrix;
  uint2* reordered;
};

struct ReorderInputs {
  Reordering reorderings[MAX_PRODUCTS];
  const bf16* inputs;
  const float* choices;  // Null without experts.
  int pitch, per_token;  // The width of a row of choices, and the experts that a token chooses.
  int choices_per_input;
};

// Some quantized matrices store their columns in another order. This copies each token's inputs into that order.
// Each expert has an order of its own, so with experts there is a copy for each choice. The grid is (rows, pieces
// of a row, matrices).
KERNEL(reorder_inputs, 256, ReorderInputs) {
  // An index that is not a constant would move the arguments to the stack.
  const auto& [first, second, third] = args.reorderings;
  auto [matrix, reordered] = blockIdx.z == 0 ? first : blockIdx.z == 1 ? second : third;
  int four = own_four(), row = blockIdx.x;
  if (4 * four >= matrix.inputs) return;
  int expert = args.choices ? args.choices[row / args.per_token * args.pitch + row % args.per_token] : 0;
  uint4 order = reinterpret_cast<const uint4*>(matrix.order(expert))[four];
  const bf16* inputs = args.inputs + static_cast<u64>(row / args.choices_per_input) * matrix.inputs;
  auto pair = [&](unsigned low, unsigned high) { return inputs[low] | static_cast<unsigned>(inputs[high]) << 16; };
  reordered[static_cast<u64>(row) * (matrix.inputs / 4) + four] = {pair(order.x, order.y), pair(order.z, order.w)};
}
