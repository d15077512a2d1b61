// The kernels that only encoders need, and the one that brings their features into a language model.
#include "rows.cuh"

struct LayerNorm {
  Source input;
  const float4 *weight, *bias;
  Target output;
  float epsilon;
};

// Layer norm, with one block for each row. The mean is subtracted before squaring, so that a large mean costs the
// variance no precision.
KERNEL(layer_norm, 1024, LayerNorm) {
  __shared__ float by_warp[WARP];
  int fours = args.output.fours;
  float sum = 0;
  for (int four = threadIdx.x; four < fours; four += blockDim.x) {
    float4 x = *args.input.at(four);
    sum += x.x + x.y + x.z + x.w;
  }
  float mean = reduce_block(sum, Sum(), by_warp) / (4 * fours);
  auto centered = [&](int four) { return add(*args.input.at(four), {-mean, -mean, -mean, -mean}); };

  float squares = 0;
  for (int four = threadIdx.x; four < fours; four += blockDim.x) squares += sum_of_squares(centered(four));
  float scale = 1.0f / sqrtf(reduce_block(squares, Sum(), by_warp) / (4 * fours) + args.epsilon);

  TargetRow row = own_row(args.output);
  for (int four = threadIdx.x; four < fours; four += blockDim.x)
    row.store_four(four, add(multiply(multiply(centered(four), scale), args.weight[four]), args.bias[four]));
}

struct Gelu {
  Source input;
  Target output;
  int is_exact;
};

// The grid is (rows, pieces of a row).
KERNEL(gelu, 256, Gelu) {
  int four = own_four();
  if (four >= args.output.fours) return;
  auto of = [&](float x) { return args.is_exact ? 0.5f * x * (1.0f + erff(x * 0.70710678f)) : tanh_gelu(x); };
  float4 x = *args.input.at(four);
  own_row(args.output).store_four(four, {of(x.x), of(x.y), of(x.z), of(x.w)});
}

struct Feed {
  const Token* tokens;
  Source base;  // What the features replace or are added to. Its start is null if there is none.
  Source features;  // A row for each token that has some.
  Target output;  // It may be the same memory as `base`.
  int is_added;
};

// Copies `base`, and replaces or adds to the rows of the tokens that have features. The grid is (tokens, pieces of
// a row).
KERNEL(feed, 256, Feed) {
  int four = own_four(), row = args.tokens[blockIdx.x].feature_row;
  if (four >= args.output.fours) return;
  float4 values = {0, 0, 0, 0};
  if (args.base.start) values = *args.base.at(four);
  if (row >= 0) {
    float4 features = *args.features.at(four, row, 0);
    values = args.is_added ? add(values, features) : features;
  }
  own_row(args.output).store_four(four, values);
}
