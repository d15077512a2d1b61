// Chooses each token's experts, sorts the choices by expert, and adds up the experts' results.
//
// A row of choices has the numbers of a token's experts in rising order, then their weights, then zeros.
#include "rows.cuh"
#include "sorting.cuh"

struct Route {
  Source logits;
  const float* selection_bias;  // May be null, as may the scales.
  const float* expert_scales;
  Target choices;
  int experts, per_token;
  int groups, kept_groups;  // Both 0 if a token may choose any expert.
  int is_softmax, normalizes;
  float scale;
};

// Replaces NaN and minus infinity by the lowest number, so that all candidates have an order.
__device__ __forceinline__ float comparable(float score) { return fmaxf(score, -3.4e38f); }

// How many of the `scores` beat the one at index `own`. Among equal scores, the earlier wins.
__device__ __forceinline__ int place_of(const float* scores, int count, int own) {
  int place = 0;
  for (int other = 0; other < count; other++)
    place += scores[other] > scores[own] || (scores[other] == scores[own] && other < own);
  return place;
}

__device__ __forceinline__ float sum_of_best_two(const float* scores, int count) {
  float best = minus_infinity(), second = minus_infinity();
  for (int i = 0; i < count; i++) {
    second = fmaxf(second, fminf(best, scores[i]));
    best = fmaxf(best, scores[i]);
  }
  return count > 1 ? best + second : best;
}

// Writes each token's row of choices. There is one block for each token, with one thread for each expert.
KERNEL(route, MAX_EXPERTS, Route) {
  __shared__ float scores[MAX_EXPERTS], ranking[MAX_EXPERTS], group_scores[MAX_EXPERTS], by_warp[WARP];
  __shared__ bool is_chosen[MAX_EXPERTS];
  int expert = threadIdx.x;
  bool is_expert = expert < args.experts;
  float logit = is_expert ? reinterpret_cast<const float*>(args.logits.at(expert / 4))[expert % 4] : 0.0f;

  float score = sigmoid(logit);
  if (args.is_softmax) {
    ranking[expert] = logit;
    __syncthreads();  // All logits are there.
    float top = minus_infinity();
    for (int other = 0; other < args.experts; other++) top = fmaxf(top, ranking[other]);
    score = is_expert ? expf(logit - top) : 0.0f;
    score /= reduce_block(score, Sum(), by_warp);
  }
  scores[expert] = score;
  ranking[expert] = comparable(args.selection_bias && is_expert ? score + args.selection_bias[expert] : score);
  __syncthreads();  // All scores are there.

  if (args.groups) {
    int size = args.experts / args.groups, group = threadIdx.x;
    if (group < args.groups) group_scores[group] = comparable(sum_of_best_two(ranking + group * size, size));
    __syncthreads();  // All groups are scored.
    if (is_expert && place_of(group_scores, args.groups, expert / size) >= args.kept_groups)
      ranking[expert] = minus_infinity();
    __syncthreads();  // The experts of the other groups are out.
  }
  is_chosen[expert] = is_expert && place_of(ranking, args.experts, expert) < args.per_token;
  __syncthreads();  // All choices are made.

  TargetRow row = own_row(args.choices);
  for (int column = 2 * args.per_token + threadIdx.x; column < 4 * args.choices.fours; column += blockDim.x)
    row.store(column, 0.0f);
  if (!is_chosen[expert]) return;
  int earlier = 0;
  float total = 0;
  for (int other = 0; other < args.experts; other++) {
    if (!is_chosen[other]) continue;
    earlier += other < expert;
    total += scores[other];
  }
  float weight = (args.normalizes ? score / total : score) * args.scale;
  row.store(earlier, expert);
  row.store(args.per_token + earlier, args.expert_scales ? weight * args.expert_scales[expert] : weight);
}

struct SortChoices {
  const Token* tokens;
  const float* choices;
  int* sorted;
  ExpertTile* tiles;
  int pitch;  // The width of a row of choices.
  int token_count, experts, per_token;
  int tile_choices, tile_count;  // The most choices in a tile, and the length of `tiles`.
};

// Sorts a step's choices by expert, and cuts the list into tiles. The grid is one block.
KERNEL(sort_choices, MAX_EXPERTS, SortChoices) {
  __shared__ ChoiceSorter sorter;
  // The tiles that the sort does not fill stay empty.
  for (int tile = threadIdx.x; tile < args.tile_count; tile += blockDim.x) args.tiles[tile] = {0, 0, 0};
  // Padding has no choices, and so reads no expert.
  auto choice_at = [&](int number) {
    int token = number / args.per_token;
    if (is_padding(args.tokens[token])) return Choice{number, -1};
    return Choice{number, static_cast<int>(args.choices[token * args.pitch + number % args.per_token])};
  };
  auto set_tile = [&](int number, ExpertTile tile) { args.tiles[number] = tile; };
  sorter.sort(args.token_count * args.per_token, args.experts, args.tile_choices, args.sorted, choice_at, set_tile);
}

struct Combine {
  Source input, choices;
  Target output;
  int per_token;
};

// Adds up each token's results from its experts, times their weights. The grid is (tokens, pieces of a row).
KERNEL(combine, 256, Combine) {
  int four = own_four();
  if (four >= args.output.fours) return;
  const float* weights = reinterpret_cast<const float*>(args.choices.at(0)) + args.per_token;
  float4 sum = {0, 0, 0, 0};
  for (int i = 0; i < args.per_token; i++) {
    float4 values = *args.input.at(four, blockIdx.x * args.per_token + i, gridDim.x * args.per_token);
    sum = add(sum, multiply(values, weights[i]));
  }
  own_row(args.output).store_four(four, sum);
}
