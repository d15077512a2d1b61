// The causal convolution of recurrent layers, with its SiLU.
//
// Its state is the last three inputs. One block of the state (see state.cuh) holds 64 columns of each, the oldest
// first, and then 64 zeros.
#include "rows.cuh"
#include "state.cuh"

// BLOCK_FOURS and MAX_CONVS must match src/recurrent.rs and src/arguments.rs.
constexpr int TAPS = 4, BLOCK_FOURS = BLOCK_FLOATS / TAPS / 4, MAX_CONVS = 3;
// A thread takes a run of this many tokens, so that it loads its weights and each input only once for the run.
constexpr int CONV_RUN = 8;

struct Conv {
  Source input;
  const float4* weights;  // [tap][column]
  const float4* bias;  // May be null.
  Target output;
  StateLayer layer;
};

struct Convolve {
  Conv convs[MAX_CONVS];
  const Token* tokens;
  States states;
  int shares;
};

// One thread's four columns of one row of the step. Columns that only pad a share to whole blocks are zeros.
struct ConvColumns {
  const States& states;
  const Conv& conv;
  const StateRow& row;
  int share, four_in_share;
  // The three inputs before the row's first token. They are loaded only for the row's first run.
  float4 oldest = {}, older = {}, newest = {};

  __device__ __forceinline__ bool only_pad() const { return 4 * four_in_share >= conv.layer.share_columns; }
  __device__ __forceinline__ int four() const { return share * (conv.layer.share_columns / 4) + four_in_share; }

  __device__ __forceinline__ float4* in_state(int state) const {
    float* block = states.block(state, share, conv.layer.first_block + four_in_share / BLOCK_FOURS);
    return reinterpret_cast<float4*>(block) + four_in_share % BLOCK_FOURS;
  }

  __device__ __forceinline__ void read_state() {
    if (row.read < 0) return;
    const float4* kept = in_state(row.read);
    oldest = kept[0];
    older = kept[BLOCK_FOURS];
    newest = kept[2 * BLOCK_FOURS];
  }

  // The input of `token`, which is counted from the row's first token and may be as low as -3.
  __device__ __forceinline__ float4 input(int token) const {
    float4 values = {0, 0, 0, 0};
    if (token == -3) values = oldest;
    if (token == -2) values = older;
    if (token == -1) values = newest;
    if (token >= 0 && token < row.tokens && !only_pad())
      values = *conv.input.at(four(), row.first_token + token, gridDim.x);
    return values;
  }

  __device__ __forceinline__ void write_state(const StateWrite& write) const {
    float4* kept = in_state(write.state);
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) kept[i * BLOCK_FOURS] = input(write.tokens - (TAPS - 1) + i);
    kept[(TAPS - 1) * BLOCK_FOURS] = {0, 0, 0, 0};
  }

  __device__ __forceinline__ void convolve_run(int first) const {
    float4 inputs[CONV_RUN + TAPS - 1], weights[TAPS];
#pragma unroll
    for (int i = 0; i < CONV_RUN + TAPS - 1; i++) inputs[i] = input(first - (TAPS - 1) + i);
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) weights[tap] = conv.weights[tap * conv.output.fours + four()];
    float4 bias = {0, 0, 0, 0};
    if (conv.bias) bias = conv.bias[four()];
#pragma unroll
    for (int i = 0; i < CONV_RUN; i++) {
      if (first + i >= row.tokens) break;
      float4 sum = bias;
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) sum = add(sum, multiply(inputs[i + tap], weights[tap]));
      int token = row.first_token + first + i;
      TargetRow(conv.output, token, token).store_four(four(), {silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w)});
    }
  }
};

// The grid is (tokens, pieces of the padded shares, convolutions). Only the blocks at the first token of a run have
// work. A row may overwrite the state that it reads, so one thread does both for each column: the thread of the
// row's first run.
KERNEL(convolve, 128, Convolve) {
  const Conv& conv = args.convs[blockIdx.z];
  const Token& token = args.tokens[blockIdx.x];
  int share_fours = (conv.layer.share_columns / 4 + BLOCK_FOURS - 1) / BLOCK_FOURS * BLOCK_FOURS;
  if (is_padding(token) || own_four() >= args.shares * share_fours) return;
  const StateRow& row = args.states.rows[token.state_row];
  int first = blockIdx.x - row.first_token;
  if (first % CONV_RUN != 0) return;

  ConvColumns columns = {args.states, conv, row, own_four() / share_fours, own_four() % share_fours};
  if (first == 0) columns.read_state();
  if (!columns.only_pad()) columns.convolve_run(first);
  if (first > 0) return;
#pragma unroll 1
  for (int i = 0; i < row.write_count; i++) columns.write_state(row.writes[i]);
}
