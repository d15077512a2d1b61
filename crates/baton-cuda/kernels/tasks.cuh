// What the attention kernels are given: a list of tasks, which src/attention/planner.rs plans.
//
// Their grid is (KV heads, tasks, parts of a head), or for latents (1, tasks). The longest tasks are listed first,
// and the card starts blocks with x running fastest, so every head starts with its longest tasks.
#pragma once

#include "pages.cuh"

// A partial result is HEAD_SIZE weighted values, then the top score and the total weight.
constexpr int PARTIAL_FLOATS = HEAD_SIZE + 2;

struct KeyRange {
  int first, end;
  int first_unmasked, end_unmasked;  // Every query of the task sees the keys between these two.
  int are_sinks;
};

// Some queries of one row against some keys. A row's queries are numbered by token, then by head
// within the group that shares a KV head.
struct Task {
  // The index in the step and the position of the row's first token, and the index in the upload of its page table.
  int row_start, row_position, page_table;
  int block;  // The size of a mask block, a power of two. In a bidirectional range it exceeds any sequence.
  int first_query, queries;
  KeyRange keys[2];  // The attention sinks, and then the others.
  int partial;  // The index of its first partial result. Negative if it has all the keys, and stores final results.
  int splits;  // For a merge: how many tasks' partial results follow one another there.
};

struct Attend {
  const int* step;  // The upload.
  const int* list;  // Two words: the index in the upload at which the tasks start, and their number.
  const bf16* queries;
  const bf16* sink_queries;
  Pages pages;
  float* partials;
  float* exact;  // The results in f32 and in bf16. One of the two may be null.
  bf16* rounded;
  int group, kv_heads, window;
  float scale;  // log2(e) / the scores' divisor. With a soft cap, it is log2(e) * the cap.
  float cap_scale;  // With a soft cap: 2 log2(e) / (the divisor * the cap).
  const float* null_logits;  // For each query head, the score of an extra key whose value is zero.
  const bf16* rotated_queries;  // For latents.
};

__device__ __forceinline__ const Task& task_at(const Attend& args, int index) {
  return reinterpret_cast<const Task*>(args.step + args.list[0])[index];
}

// Visits this block's tasks. A CUDA graph has a fixed grid, which may have more or fewer blocks than the step has
// tasks.
template <class Visit>
__device__ __forceinline__ void each_task(const Attend& args, Visit visit) {
  for (int index = blockIdx.y; index < args.list[1]; index += gridDim.y) visit(task_at(args, index));
}

__device__ __forceinline__ int own_kv_head() { return blockIdx.x; }

// The index of one of the task's queries among all queries of the step.
__device__ __forceinline__ u64 query_index(const Attend& args, const Task& task, int query) {
  int index = task.first_query + query;
  u64 token = task.row_start + index / args.group;
  return (token * args.kv_heads + own_kv_head()) * args.group + index % args.group;
}

// Where that query lies in `queries`, and its result in the outputs.
__device__ __forceinline__ u64 query_offset(const Attend& args, const Task& task, int query) {
  return query_index(args, task, query) * HEAD_SIZE;
}

__device__ __forceinline__ float2* partial_of(const Attend& args, const Task& task, int split, int query) {
  u64 index = task.partial + (split * args.kv_heads + own_kv_head()) * task.queries + query;
  return reinterpret_cast<float2*>(args.partials + index * PARTIAL_FLOATS);
}

// What a query's weighted values are divided by, given its top score and the weight of all its keys.
__device__ __forceinline__ float total_weight(const Attend& args, const Task& task, int query, float top,
                                              float weight) {
#ifdef NULL_LOGITS
  constexpr float LOG2_E = 1.44269504f;
  float logit = args.null_logits[own_kv_head() * args.group + (task.first_query + query) % args.group];
  weight += fast_exp2(logit * LOG2_E - top * args.scale);
#endif
  return weight;
}

// Divides a pair of weighted values by their total weight, and stores it at `offset` in the results.
__device__ __forceinline__ void store_pair(const Attend& args, u64 offset, float2 pair, float weight) {
  float inverse = 1.0f / weight;
  float2 result = {pair.x * inverse, pair.y * inverse};
  if (args.exact) *reinterpret_cast<float2*>(args.exact + offset) = result;
  if (args.rounded) *reinterpret_cast<unsigned*>(args.rounded + offset) = pack_bf16(result.x, result.y);
}
