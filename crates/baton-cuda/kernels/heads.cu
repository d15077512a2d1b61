// What happens to heads before attention: a bias, a norm, RoPE and the write to the cache.
//
// `rotate` fuses all four. `norm_heads`, `rope` and `write_kv` each do one, with the same code and so the same
// bits. A warp takes one head, and the grid is (tokens, groups of heads).
#include "pages.cuh"
#include "rows.cuh"

constexpr int HALF_HEAD = HEAD_SIZE / 2, PAIRS_PER_LANE = (HALF_HEAD + WARP - 1) / WARP;

struct Rotation {
  const float* inverse_frequencies;
  const int* axes;  // For each pair, which of a token's three rotary positions it uses. May be null.
  float scale;

  // Rotates one pair of elements by the angle for `position`, or for the token's own rotary position if it has one.
  __device__ __forceinline__ void turn(const Token& token, int position, int pair, float& a, float& b) const {
    if (axes && token.rotary_positions[0] >= 0) position = token.rotary_positions[axes[pair]];
    float sine, cosine;
    sincosf(position * inverse_frequencies[pair], &sine, &cosine);
    sine *= scale;
    cosine *= scale;
    float first = a * cosine - b * sine;
    b = b * cosine + a * sine;
    a = first;
  }
};

__device__ __forceinline__ int own_head() { return (blockIdx.y * blockDim.x + threadIdx.x) / WARP; }

__device__ __forceinline__ const float* head_of(const Source& rows, int index) {
  return reinterpret_cast<const float*>(rows.at(index * (HEAD_SIZE / 4)));
}

// One head, spread over the lanes of a warp. Each lane holds both elements of some rotation pairs.
struct Head {
  float low[PAIRS_PER_LANE], high[PAIRS_PER_LANE];

  template <class Visit>
  __device__ __forceinline__ void each_pair(Visit visit) {
#pragma unroll
    for (int n = 0; n < PAIRS_PER_LANE; n++) {
      int pair = n * WARP + threadIdx.x % WARP;
      if (pair < HALF_HEAD) visit(pair, low[n], high[n]);
    }
  }

  // `bias` covers the whole row, and may be null.
  __device__ __forceinline__ Head(const Source& rows, int index, const float* bias = nullptr) {
    const float* source = head_of(rows, index);
    each_pair([&](int pair, float& a, float& b) {
      a = source[pair];
      b = source[pair + HALF_HEAD];
      if (bias) {
        a += bias[index * HEAD_SIZE + pair];
        b += bias[index * HEAD_SIZE + pair + HALF_HEAD];
      }
    });
  }

  __device__ __forceinline__ float sum_of_squares() {
    float squares = 0;
    each_pair([&](int, float& a, float& b) { squares += a * a + b * b; });
    return reduce_lanes(squares, Sum());
  }

  __device__ __forceinline__ void norm(const float* weight, float epsilon) {
    float scale = 1.0f / sqrtf(sum_of_squares() / HEAD_SIZE + epsilon);
    each_pair([&](int pair, float& a, float& b) {
      a = a * scale * weight[pair];
      b = b * scale * weight[pair + HALF_HEAD];
    });
  }

  __device__ __forceinline__ Head rotated(const Rotation& rotation, const Token& token, int position) const {
    Head head = *this;
    head.each_pair([&](int pair, float& a, float& b) { rotation.turn(token, position, pair, a, b); });
    return head;
  }

  __device__ __forceinline__ void store(const Target& target, int index) {
    TargetRow row = own_row(target);
    each_pair([&](int pair, float& a, float& b) {
      row.store(index * HEAD_SIZE + pair, a);
      row.store(index * HEAD_SIZE + pair + HALF_HEAD, b);
    });
  }
};

// Stores a token's key if `part` is 0, and its value if it is 1.
#ifdef INT8_KV
// This version rounds as `KvEncoding::round_to_int8` does. A head that is not finite gets NaN as its scale.
__device__ __forceinline__ void store_head(const Pages& pages, int page, int index, int token, int part,
                                           Head head) {
  unsigned largest = 0;  // Magnitudes are compared as bits, which puts a NaN above all numbers.
  head.each_pair([&](int, float& a, float& b) {
    largest = Max()(largest, Max()(__float_as_uint(a) & 0x7fffffffu, __float_as_uint(b) & 0x7fffffffu));
  });
  float magnitude = __uint_as_float(reduce_lanes(largest, Max()));
  // Adding 0xffff rounds the scale up to a bf16, so that no code exceeds 127.
  unsigned scale_bits = is_finite(magnitude) ? (__float_as_uint(magnitude / 127.0f) + 0xffff) >> 16 : 0x7fc0;
  float scale = __uint_as_float(scale_bits << 16);

  HeadCodes& target = pages.head(page, index);
  if (threadIdx.x % WARP == 0) target.scales[token][part] = scale_bits;
  auto store = [&](int column, float element) {
    int code = scale > 0 ? static_cast<int>(rintf(element / scale)) : 0;
    target.codes[part][column / PIECE][token][column % PIECE] = code;
  };
  head.each_pair([&](int pair, float& a, float& b) {
    store(pair, a);
    store(pair + HALF_HEAD, b);
  });
}
#else
__device__ __forceinline__ void store_head(const Pages& pages, int page, int index, int token, int part,
                                           Head head) {
  bf16* target = pages.start + pages.keys_offset(page, index) + part * PAGE_ELEMENTS + token * HEAD_SIZE;
  head.each_pair([&](int pair, float& a, float& b) {
    target[pair] = to_bf16(a);
    target[pair + HALF_HEAD] = to_bf16(b);
  });
}
#endif

// Writes one token's key and value to the cache. Attention multiplies a masked value by zero, so a NaN in a value
// would reach tokens that cannot see it. The NaN is therefore moved into the key, whose masked scores are replaced
// rather than multiplied.
__device__ __forceinline__ void write_head(const CacheLayer& layer, const Token& token, int index, Head key,
                                           Head value) {
  if (!is_finite(value.sum_of_squares())) {
    key.each_pair([](int, float& a, float& b) { a = b = __uint_as_float(0x7fc00000u); });
    value.each_pair([](int, float& a, float& b) { a = b = 0.0f; });
  }
  int page = layer.page_of(token);
  store_head(layer.pages, page, index, token.position % PAGE_TOKENS, 0, key);
  store_head(layer.pages, page, index, token.position % PAGE_TOKENS, 1, value);
}

struct NormHeads {
  Source input;
  const float* weight;
  Target output;
  int heads;
  float epsilon;
};

KERNEL(norm_heads, 128, NormHeads) {
  int index = own_head();
  if (index >= args.heads) return;
  Head head(args.input, index);
  head.norm(args.weight, args.epsilon);
  head.store(args.output, index);
}

struct Rope {
  const Token* tokens;
  Source input;
  Rotation rotation;
  Target output;
  int heads, last_position;
  int pairs;  // Element i pairs with i + `pairs`. Those after all pairs stay as they are.
};

KERNEL(rope, 128, Rope) {
  const Token& token = args.tokens[blockIdx.x];
  int index = own_head(), position = min(token.position, args.last_position);
  if (index >= args.heads) return;
  const float* head = head_of(args.input, index);
  TargetRow row = own_row(args.output);
  int lane = threadIdx.x % WARP, first = index * HEAD_SIZE;
  for (int pair = lane; pair < args.pairs; pair += WARP) {
    float a = head[pair], b = head[pair + args.pairs];
    args.rotation.turn(token, position, pair, a, b);
    row.store(first + pair, a);
    row.store(first + pair + args.pairs, b);
  }
  for (int i = 2 * args.pairs + lane; i < HEAD_SIZE; i += WARP) row.store(first + i, head[i]);
}

struct WriteKv {
  const Token* tokens;
  Source keys, values;
  CacheLayer layer;
  int kv_heads;
};

KERNEL(write_kv, 128, WriteKv) {
  Token token = args.tokens[blockIdx.x];
  int index = own_head();
  if (is_padding(token) || index >= args.kv_heads) return;
  write_head(args.layer, token, index, Head(args.keys, index), Head(args.values, index));
}

struct Rotate {
  const Token* tokens;
  Source queries, keys, values;
  const float *query_bias, *key_bias, *value_bias;  // May be null, as may the two norms.
  const float *query_norm, *key_norm;
  Rotation rotation;
  Target rotated_queries;
  Target sink_queries;  // Stores nothing in a layer without sinks.
  CacheLayer layer;
  int heads, kv_heads, last_sink_position;
  float epsilon;
};

// Adds the biases, norms and rotates whole heads, and writes the cache. A warp takes either a query head, or a key
// head and its value head.
KERNEL(rotate, 128, Rotate) {
  const Token& token = args.tokens[blockIdx.x];
  int index = own_head(), position = token.position;
  if (is_padding(token) || index >= args.heads + args.kv_heads) return;

  if (index < args.heads) {
    Head query(args.queries, index, args.query_bias);
    if (args.query_norm) query.norm(args.query_norm, args.epsilon);
    query.rotated(args.rotation, token, position).store(args.rotated_queries, index);
    if (!own_row(args.sink_queries).is_stored()) return;
    int sink_position = min(position, args.last_sink_position);
    query.rotated(args.rotation, token, sink_position).store(args.sink_queries, index);
    return;
  }

  index -= args.heads;
  Head key(args.keys, index, args.key_bias), value(args.values, index, args.value_bias);
  if (args.key_norm) key.norm(args.key_norm, args.epsilon);
  write_head(args.layer, token, index, key.rotated(args.rotation, token, position), value);
}
