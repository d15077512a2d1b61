// The linear recurrence of a hybrid model. The host defines KEY_SIZE, and DELTA_RULE to select the gated delta rule
// instead of Mamba-2.
//
// The state S has KEY_SIZE rows, and a column for each element of the values. No column depends on another, so a
// block takes a strip of 16 columns, and keeps it in registers over all of a row's tokens. Every token takes the
// same arithmetic, and a state is stored exactly. So no bit depends on where a sequence is cut into rows.
#include "rows.cuh"
#include "state.cuh"

// These three, and the size of `Shared`, must match src/recurrent.rs.
constexpr int STRIP_COLUMNS = 16, SCAN_THREADS = 128, TILE_TOKENS = 16;
// A warp has four columns, and eight lanes share the rows of each. Four neighbouring lanes have the same rows of
// the four columns, so that they load the same elements of a key.
constexpr int WARP_COLUMNS = 4, COLUMN_LANES = WARP / WARP_COLUMNS;
// A lane's rows come in pieces, each of which is one load. A strip is stored as [piece][thread][row].
constexpr int PIECE_ROWS = KEY_SIZE % (4 * COLUMN_LANES) == 0 ? 4 : 2;
constexpr int PIECES = KEY_SIZE / COLUMN_LANES / PIECE_ROWS;
// The threads that fetch one token of a tile.
constexpr int TOKEN_THREADS = SCAN_THREADS / TILE_TOKENS;

struct Scan {
  Source queries, keys, values, time_steps;
  Source strengths;  // For the delta rule.
  const float *time_bias, *log_rates;
  const float* skips;  // For Mamba-2, as are `least_step` and `most_step`.
  Target output;
  States states;
  StateLayer layer;
  int step_tokens;  // The number of tokens in the step, padding included.
  int head_size, first_head;
  int group;  // The value heads that share each key head.
  float least_step, most_step, length_epsilon;
};

struct alignas(PIECE_ROWS * sizeof(float)) Piece {
  float rows[PIECE_ROWS];
};

// One token's factors, which put both rules in one form. The delta rule normalizes q and k through these factors,
// and not in place. k' and q' are transposes.
//   S = decay S + k (write v - erase k'S);  output = read q'S + skip v
struct alignas(16) Gates {
  float decay, write, erase, read;
};

struct TileToken {
  Piece query[PIECES][COLUMN_LANES], key[PIECES][COLUMN_LANES];
  float4 values[STRIP_COLUMNS / 4];
  Gates gates;
  float time_step, strength;
};

typedef TileToken Tile[TILE_TOKENS];

__device__ __forceinline__ float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

struct StripScan {
  struct Shared {
    Tile tiles[2];
    // Each lane's part of q'S, by warp and token. One float4 of padding keeps the tokens in different banks.
    float4 parts[SCAN_THREADS / WARP][TILE_TOKENS][COLUMN_LANES + 1];
  };

  const Scan& args;
  const StateRow& row;
  const int first_token, tokens;
  const int head;  // Among this rank's value heads.
  Piece state[PIECES] = {};
  int writes_done = 0;

  __device__ __forceinline__ StripScan(const Scan& args, const StateRow& row)
      : args(args), row(row), first_token(row.first_token), tokens(row.tokens), head(first_column() / args.head_size) {}

  static __device__ __forceinline__ Shared& shared() { return dynamic_shared<Shared>(); }
  static __device__ __forceinline__ Tile& tile_at(int first) { return shared().tiles[first / TILE_TOKENS % 2]; }
  static __device__ __forceinline__ int first_column() { return blockIdx.x * STRIP_COLUMNS; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / WARP; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % WARP; }

  // Where one of this thread's pieces lies in a stored state.
  __device__ __forceinline__ Piece& stored(int state_id, int piece) const {
    int share = first_column() / args.layer.share_columns;
    int at = first_column() % args.layer.share_columns * KEY_SIZE + (piece * SCAN_THREADS + threadIdx.x) * PIECE_ROWS;
    float* block = args.states.block(state_id, share, args.layer.first_block + at / BLOCK_FLOATS);
    return *reinterpret_cast<Piece*>(block + at % BLOCK_FLOATS);
  }

  // Visits the fours of a query or a key that this thread fetches.
  template <class Visit>
  static __device__ __forceinline__ void each_four(Visit visit) {
#pragma unroll
    for (int skipped = 0; skipped < KEY_SIZE / 4; skipped += TOKEN_THREADS) {
      int four = skipped + threadIdx.x % TOKEN_THREADS;
      if (four < KEY_SIZE / 4) visit(four);
    }
  }

  // Starts one group of copies, for the tile that begins with the row's token `first`.
  __device__ __forceinline__ void fetch(int first) const {
    int index = threadIdx.x / TOKEN_THREADS, token_thread = threadIdx.x % TOKEN_THREADS;
    if (first + index < tokens) {
      TileToken& token = tile_at(first)[index];
      auto at = [&](const Source& source, int four) {
        return source.at(four, first_token + first + index, args.step_tokens);
      };
      auto copy_four = [&](void* target, int four, const Source& source, int column) {
        copy_async(static_cast<bf16*>(target), 8 * four, at(source, column / 4 + four), true);
      };
      auto copy_of_head = [&](float& target, const Source& source) {
        int column = args.first_head + head;
        const float* value = reinterpret_cast<const float*>(at(source, column / 4)) + column % 4;
        copy_word_async(reinterpret_cast<bf16*>(&target), 0, value, true);
      };
      int key_column = head / args.group * KEY_SIZE;
      each_four([&](int four) {
        copy_four(token.query, four, args.queries, key_column);
        copy_four(token.key, four, args.keys, key_column);
      });
      if (token_thread < STRIP_COLUMNS / 4) copy_four(token.values, token_thread, args.values, first_column());
      if (token_thread == 0) copy_of_head(token.time_step, args.time_steps);
#ifdef DELTA_RULE
      if (token_thread == 0) copy_of_head(token.strength, args.strengths);
#endif
    }
    commit_async();
  }

  __device__ __forceinline__ float inverse_length(const void* vector) const {
    float squares = 0;
    each_four([&](int four) { squares += sum_of_squares(static_cast<const float4*>(vector)[four]); });
    return 1.0f / sqrtf(reduce_lanes<TOKEN_THREADS>(squares, Sum()) + args.length_epsilon);
  }

  // Computes the gates of a tile's tokens. A thread reads only what it fetched itself, so no barrier is needed
  // after the wait for the copies.
  __device__ __forceinline__ void compute_gates(int first) const {
    if (first + warp() * (WARP / TOKEN_THREADS) >= tokens) return;
    TileToken& token = tile_at(first)[threadIdx.x / TOKEN_THREADS];
#ifdef DELTA_RULE
    float of_query = inverse_length(token.query), of_key = inverse_length(token.key);
#endif
    if (threadIdx.x % TOKEN_THREADS != 0) return;
    float step = softplus(token.time_step + args.time_bias[args.first_head + head]);
    float rate = expf(args.log_rates[args.first_head + head]);
#ifdef DELTA_RULE
    float decay = expf(-rate * step), write = sigmoid(token.strength) * of_key;
    token.gates = {decay, write, write * of_key * decay, of_query / sqrtf(KEY_SIZE)};
#else
    // Comparisons keep a NaN, which fminf would drop.
    if (step < args.least_step) step = args.least_step;
    if (step > args.most_step) step = args.most_step;
    token.gates = {expf(-rate * step), step, 0.0f, 1.0f};
#endif
  }

  // This lane's part of the product of its column with a query or a key. It keeps two sums, so that each addition
  // waits for fewer earlier ones.
  __device__ __forceinline__ float part_of_product(const Piece (&vector)[PIECES]) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < PIECES * PIECE_ROWS; i++) {
      int piece = i / PIECE_ROWS, at = i % PIECE_ROWS;
      sums[i % 2] = fmaf(vector[piece].rows[at], state[piece].rows[at], sums[i % 2]);
    }
    return sums[0] + sums[1];
  }

  // Updates the state with one token of the tile. Only the delta rule's k'S passes between lanes here. The parts of
  // q'S are added up after the whole tile.
  __device__ __forceinline__ void apply_token(const Tile& tile, int index) {
    const TileToken& token = tile[index];
    Piece query[PIECES], key[PIECES];
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      key[piece] = token.key[piece][lane() / WARP_COLUMNS];
      query[piece] = token.query[piece][lane() / WARP_COLUMNS];
    }
    Gates gates = token.gates;
    float change = gates.write * reinterpret_cast<const float*>(token.values + warp())[lane() % WARP_COLUMNS];
#ifdef DELTA_RULE
    change = fmaf(-gates.erase, reduce_lanes<COLUMN_LANES, WARP_COLUMNS>(part_of_product(key), Sum()), change);
#endif
#pragma unroll
    for (int i = 0; i < PIECES * PIECE_ROWS; i++) {
      float& element = state[i / PIECE_ROWS].rows[i % PIECE_ROWS];
      element = fmaf(key[i / PIECE_ROWS].rows[i % PIECE_ROWS], change, gates.decay * element);
    }
    reinterpret_cast<float*>(shared().parts[warp()][index])[lane()] = part_of_product(query);
  }

  // Updates the state with a tile's tokens, and stores it after each token for which the row asks.
  __device__ __forceinline__ void apply_tile(int first) {
    int count = min(tokens - first, TILE_TOKENS);
    for (int index = 0;;) {
      int next_write = writes_done < row.write_count ? row.writes[writes_done].tokens - first : count + 1;
#pragma unroll 4
      for (int end = min(count, next_write); index < end; index++) apply_token(tile_at(first), index);
      if (index < next_write) break;
      int state_id = row.writes[writes_done++].state;
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) stored(state_id, piece) = state[piece];
    }
  }

  // Stores a tile's outputs. Each lane stores its warp's columns for one token.
  __device__ __forceinline__ void store_tile(int first) const {
    if (lane() >= min(tokens - first, TILE_TOKENS)) return;
    const TileToken& token = tile_at(first)[lane()];
    float4 sum = {0, 0, 0, 0};
#pragma unroll
    for (int part = 0; part < COLUMN_LANES; part++) sum = add(sum, shared().parts[warp()][lane()][part]);
#ifdef DELTA_RULE
    float4 output = multiply(sum, token.gates.read);
#else
    float4 output = add(sum, multiply(token.values[warp()], args.skips[args.first_head + head]));
#endif
    int at = first_token + first + lane();
    TargetRow(args.output, at, at).store_four(first_column() / 4 + warp(), output);
  }

  __device__ __forceinline__ void run() {
    if (tokens == 0) return;
    fetch(0);
    if (row.read >= 0) {
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) state[piece] = stored(row.read, piece);
    }
    for (int first = 0; first < tokens; first += TILE_TOKENS) {
      wait_async<0>();
      compute_gates(first);
      __syncthreads();  // This tile is ready, and all warps are done with the previous one.
      fetch(first + TILE_TOKENS);
      apply_tile(first);
      __syncwarp();  // All lanes' parts are there.
      store_tile(first);
    }
  }
};

// The grid is (strips, rows).
KERNEL(scan, SCAN_THREADS, Scan) { StripScan(args, args.states.rows[blockIdx.y]).run(); }
