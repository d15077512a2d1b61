// The sampler, as baton-core's `Draw` defines it. One block draws from one row of logits.
#include "candidates.cuh"

struct LogitEdit {
  int token;
  float bias, repetition, penalty;
};

// One draw, as `pack` in src/sampler.rs writes it. An index or a count is negative where the draw has none. `edits`
// and `allowed` are the indices in `Sample::upload` at which its logit edits and its bitmask start.
struct Pick {
  int output, slot, given, logprobs, processed, certainty;
  int edits, edit_count, allowed, first_masked;
  unsigned noise_low, noise_high, top_k;
  float temperature, top_p, min_p, greedy_above;
};

struct Sample {
  int* upload;
  const Pick* picks;
  float* logits;
  int* slots;
  Drawn* drawn;
  int vocab, stride;
};

// No two values of the Gumbel noise differ by this much, so a token this far below the top cannot win.
constexpr float NOISE_RANGE = 19.5f;
// Stands for the key of a NaN or an infinite logit. It is above every real key, so it wins a reduction.
constexpr u64 NOT_FINITE = ~0ull;

// baton-core's `NoiseKey::gumbel`.
__device__ __forceinline__ float gumbel(u64 noise, int id) {
  u64 bits = mix_bits(noise + 0x9E3779B97F4A7C15ull * (id + 1ull));
  return -logf(-logf((static_cast<unsigned>(bits >> 41) + 0.5f) / 8388608.0f));
}

// baton-core's `LogitEdit::apply`.
__device__ __forceinline__ float edited(const LogitEdit& edit, float logit) {
  if (edit.penalty == -minus_infinity()) return minus_infinity();
  float biased = logit + edit.bias;
  float scaled = biased > 0 ? biased / edit.repetition : biased * edit.repetition;
  return fminf(fmaxf(scaled - edit.penalty, -1e30f), 1e30f);
}

// Writes the `count` likeliest tokens for which `keeps` is true to `report`. If there are fewer, a negative token
// ends the list. `own` is the best key among this thread's logits. After each round, the whole block searches the
// winning thread's logits for their next best.
template <class Keeps, class LogprobOf>
__device__ __forceinline__ void report_top(const float* logits, int vocab, int count, u64 own, Keeps keeps,
                                           LogprobOf logprob_of, TokenLogprob* report, Scratch& scratch) {
  for (int place = 0; place < count; place++) {
    u64 taken = reduce_block(own, Max(), scratch.keys_by_warp), next = 0;
    if (threadIdx.x == 0) report[place] = {id_of(taken), logprob_of(logit_of(taken))};
    if (taken == 0) return;
    unsigned winner = id_of(taken) / 4 % blockDim.x;
    each_logit(logits, vocab, winner + threadIdx.x * blockDim.x, blockDim.x * blockDim.x,
               [&](int id, float logit) {
                 if (key_of(id, logit) < taken && keeps(id, logit)) next = Max()(next, key_of(id, logit));
               });
    next = reduce_block(next, Max(), scratch.keys_by_warp);
    if (threadIdx.x == winner) own = next;
  }
}

// The best key after the edits, or 0 if they mask every token.
__device__ __forceinline__ u64 best_edited(const Pick& pick, const Candidates& candidates, u64 raw_best) {
  if (pick.edit_count == 0 && candidates.allows(id_of(raw_best))) return raw_best;
  u64 best = 0;
  candidates.each([&](int id, float logit) { best = Max()(best, key_of(id, logit)); });
  return reduce_block(best, Max(), candidates.scratch.keys_by_warp);
}

// Returns the candidates' total weight, in which the top token weighs 1, and their entropy.
__device__ __forceinline__ float2 spread(const Candidates& candidates, float temperature) {
  float sum = 0, moment = 0;
  candidates.each([&](int, float logit) {
    float scaled = (logit - candidates.top) / temperature, weight = expf(scaled);
    sum += weight;
    if (weight > 0) moment += weight * scaled;
  });
  sum = reduce_block(sum, Sum(), candidates.scratch.sums_by_warp);
  return {sum, logf(sum) - reduce_block(moment, Sum(), candidates.scratch.sums_by_warp) / sum};
}

// Applies top-k and top-p to the `candidates`, and draws a token unless one is given.
__device__ __forceinline__ int draw(const Pick& pick, Candidates& candidates, u64 best) {
  float top = candidates.top, temperature = pick.temperature;
  if (temperature == 0) return pick.given >= 0 ? pick.given : id_of(best);
  if (pick.greedy_above <= 1 && 1.0f / spread(candidates, 1).x >= pick.greedy_above) return id_of(best);

  // Top-k and then top-p. They are a loop so that `keep_best` is inlined only once.
#pragma unroll 1
  for (int is_top_p = 0; is_top_p < 2; is_top_p++)
    if (is_top_p ? pick.top_p < 1 : pick.top_k > 0)
      candidates.keep_best(pick.top_k, pick.top_p, is_top_p ? temperature : 0);
  if (pick.given >= 0) return pick.given;

  float lowest = fmaxf(logf(pick.min_p), -NOISE_RANGE);
  u64 noise = static_cast<u64>(pick.noise_high) << 32 | pick.noise_low;
  best = 0;
  candidates.each([&](int id, float logit) {
    float scaled = (logit - top) / temperature;
    if (scaled >= lowest) best = Max()(best, key_of(id, scaled + gumbel(noise, id)));
  });
  return id_of(reduce_block(best, Max(), candidates.scratch.keys_by_warp));
}

// Reports the likeliest of the tokens that the filters kept, and returns the log-prob of `token` among those. It
// reads all logits and not the shortlist, whose order varies from run to run and would change the sum's bits.
__device__ __forceinline__ float report_processed(const Pick& pick, const Candidates& candidates, int token,
                                                  TokenLogprob* report) {
  float temperature = pick.temperature > 0 ? pick.temperature : 1;
  float lowest = pick.temperature > 0 ? logf(pick.min_p) : minus_infinity();
  auto scaled = [&](float logit) { return (logit - candidates.top) / temperature; };
  auto keeps = [&](int id, float logit) {
    return logit >= candidates.floor && candidates.allows(id) && scaled(logit) >= lowest;
  };
  float sum = 0;
  u64 own = 0;
  each_logit(candidates.logits, candidates.end, threadIdx.x, blockDim.x, [&](int id, float logit) {
    if (!keeps(id, logit)) return;
    sum += expf(scaled(logit));
    own = Max()(own, key_of(id, logit));
  });
  float log_sum = logf(reduce_block(sum, Sum(), candidates.scratch.sums_by_warp));
  auto logprob_of = [&](float logit) { return scaled(logit) - log_sum; };
  report_top(candidates.logits, candidates.end, pick.logprobs, own, keeps, logprob_of, report, candidates.scratch);
  float logit = candidates.logits[token];
  return keeps(token, logit) ? logprob_of(logit) : minus_infinity();
}

// The block's size decides the order of the sums, so the host derives it from the size of the vocabulary alone.
KERNEL(sample, 1024, Sample) {
  __shared__ Scratch scratch;
  const Pick& pick = args.picks[blockIdx.x];
  Drawn& drawn = args.drawn[blockIdx.x];
  float* logits = args.logits + static_cast<u64>(pick.output) * args.stride;

  u64 own = 0;
  each_logit(logits, args.vocab, threadIdx.x, blockDim.x, [&](int id, float logit) {
    own = Max()(own, is_finite(logit) ? key_of(id, logit) : NOT_FINITE);
  });
  u64 raw_best = reduce_block(own, Max(), scratch.keys_by_warp);
  float top = logit_of(raw_best), log_sum = 0, processed_logprob = 0;
  int token = raw_best == NOT_FINITE ? -1 : pick.given;

  if (raw_best != NOT_FINITE && pick.logprobs >= 0 && !pick.processed) {
    float sum = 0;
    each_logit(logits, args.vocab, threadIdx.x, blockDim.x,
               [&](int, float logit) { sum += expf(logit - top); });
    log_sum = logf(reduce_block(sum, Sum(), scratch.sums_by_warp));
    auto keeps_all = [](int, float) { return true; };
    auto logprob_of = [&](float logit) { return logit - top - log_sum; };
    report_top(logits, args.vocab, pick.logprobs, own, keeps_all, logprob_of, drawn.top, scratch);
  }

  if (raw_best != NOT_FINITE && (pick.given < 0 || pick.processed || pick.certainty)) {
    // Each edit's `bias` field is reused to save the raw logit. The logits are restored below, for the raw log-prob
    // of the drawn token.
    LogitEdit* edits = reinterpret_cast<LogitEdit*>(args.upload + pick.edits);
    for (int index = threadIdx.x; index < pick.edit_count; index += blockDim.x) {
      LogitEdit edit = edits[index];
      edits[index].bias = logits[edit.token];
      logits[edit.token] = edited(edit, logits[edit.token]);
    }
    __syncthreads();
    const unsigned* allowed =
        pick.allowed < 0 ? nullptr : reinterpret_cast<unsigned*>(args.upload + pick.allowed);
    float lowest_finite = __uint_as_float(0xff7fffffu);
    Candidates candidates = {logits, allowed, pick.first_masked, scratch, top, lowest_finite, -1};
    u64 best = best_edited(pick, candidates, raw_best);
    candidates.top = logit_of(best);
    float temperature = pick.temperature > 0 ? pick.temperature : 1;
    float2 unfiltered = pick.certainty ? spread(candidates, temperature) : float2{1, 0};
    if (pick.given < 0 || pick.processed) token = best != 0 ? draw(pick, candidates, best) : -1;
    if (threadIdx.x == 0 && token >= 0) {
      bool possible = best != 0 && candidates.allows(token);
      drawn.confidence = possible ? expf((logits[token] - candidates.top) / temperature) / unfiltered.x : 0;
      drawn.entropy = best != 0 ? unfiltered.y : 0;
    }
    if (pick.processed && pick.logprobs >= 0 && token >= 0)
      processed_logprob = report_processed(pick, candidates, token, drawn.top);
    __syncthreads();
    for (int index = threadIdx.x; index < pick.edit_count; index += blockDim.x)
      logits[edits[index].token] = edits[index].bias;
    __syncthreads();
  }

  if (threadIdx.x == 0) {
    float raw_logprob = token < 0 ? 0.0f : logits[token] - top - log_sum;
    drawn.taken = {token, pick.processed ? processed_logprob : raw_logprob};
    if (pick.slot >= 0) args.slots[pick.slot] = max(token, 0);
  }
}
