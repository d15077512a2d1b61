// cuBLASLt, for D = op(A) op(B) with bf16 inputs, an f32 output, op(A) = T and op(B) = N.
//
// Matrices are column-major. An algorithm cuts k into some number of pieces, so two algorithms may
// round differently, as real ones do.
#include <algorithm>

#include "emulator.h"

namespace {

enum Status { CUBLAS_SUCCESS = 0, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum { R_32F = 0, R_16BF = 14, COMPUTE_32F = 68, OP_N = 0, OP_T = 1 };

struct Handle {
  Card* card;
};
struct Operation {
  int32_t transpose_a = OP_N, transpose_b = OP_N;
};
struct Layout {
  int type;
  uint64_t rows, columns, stride;

  size_t bytes() const { return ((columns - 1) * stride + rows) * (type == R_32F ? 4 : 2); }
};
struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = 7;
};
enum Flaw {
  SLOW = 1,
  REFUSES_FEW_COLUMNS = 2,
  VARIES_WITH_COLUMNS = 4,
  VARIES_WITH_PLACE = 8,
  WRONG = 16,
  SKIPS_A_COLUMN = 32,
  VARIES_WITH_ROW = 64
};
struct Algorithm {
  uint64_t pieces, flaws, unused[6];
};
struct Heuristic {
  Algorithm algorithm;
  size_t workspace_bytes;
  Status state;
  float waves;
  int reserved[4];
};

template <class T>
Status set(T& attribute, const void* value, size_t bytes) {
  if (bytes != sizeof attribute) return INVALID_VALUE;
  memcpy(&attribute, value, bytes);
  return CUBLAS_SUCCESS;
}

Status check(const Operation& operation, const Layout& a, const Layout& b, const Layout& c, const Layout& d) {
  if (operation.transpose_a != OP_T || operation.transpose_b != OP_N) return NOT_SUPPORTED;
  if (a.type != R_16BF || b.type != R_16BF || c.type != R_32F || d.type != R_32F) return NOT_SUPPORTED;
  bool shapes_agree = a.rows == b.rows && d.rows == a.columns && d.columns == b.columns;
  return shapes_agree && c.rows == d.rows && c.columns == d.columns ? CUBLAS_SUCCESS : INVALID_VALUE;
}

// The values of the setting MATMUL. Each is another version of the library.
const std::vector<std::string> VERSIONS = {"",
                                           "other-class-faster",
                                           "heuristic-varies",
                                           "refuses-few-rows",
                                           "place-varies",
                                           "algorithm-varies",
                                           "wrong-when-large",
                                           "shard-varies",
                                           "output-varies"};
constexpr uint64_t FEW_COLUMNS = 8, FEW_ROWS = 64;

std::vector<Algorithm> suggestions(const Layout& d, bool may_split) {
  std::string version = setting("MATMUL");
  bool is_small = d.columns <= FEW_COLUMNS;
  if (is_small && (may_split || version == "heuristic-varies" || version == "refuses-few-rows")) return {{3}};
  if (version == "other-class-faster") return {{1, SLOW}, {2}};
  if (version == "refuses-few-rows") return {{1, REFUSES_FEW_COLUMNS}};
  if (version == "place-varies") return {{1, VARIES_WITH_PLACE}, {1}};
  if (version == "algorithm-varies") return {{1, VARIES_WITH_COLUMNS}};
  if (version == "wrong-when-large") return {{1, WRONG}};
  if (version == "shard-varies") return {{d.rows <= FEW_ROWS ? 2u : 1u}};
  if (version == "output-varies") return {{1, VARIES_WITH_ROW}};
  return {{1, SLOW}, {1, SKIPS_A_COLUMN}, {1}, {2}};
}

bool refuses(const Algorithm& algorithm, const Layout& d) {
  return algorithm.flaws & REFUSES_FEW_COLUMNS && d.columns <= FEW_COLUMNS;
}

// Sixteen bf16 values at a time, two in each word.
constexpr size_t DEPTH_UNIT = 16;
using Words = uint32_t __attribute__((vector_size(32), aligned(2)));
using Floats = float __attribute__((vector_size(32)));

float dot(const uint16_t* a, const uint16_t* b, size_t length) {
  Floats even = {}, odd = {};
  for (size_t k = 0; k < length; k += DEPTH_UNIT) {
    Words x = *reinterpret_cast<const Words*>(a + k), y = *reinterpret_cast<const Words*>(b + k);
    even += Floats(x << 16) * Floats(y << 16);
    odd += Floats(x & 0xffff0000) * Floats(y & 0xffff0000);
  }
  Floats sum = even + odd;
  return ((sum[0] + sum[4]) + (sum[1] + sum[5])) + ((sum[2] + sum[6]) + (sum[3] + sum[7]));
}

void multiply(const uint16_t* a, Layout in_a, const uint16_t* b, Layout in_b, float* d, Layout in_d,
              Algorithm algorithm) {
  if (algorithm.flaws & SLOW) pretended_time += std::chrono::hours(1);
  bool is_wrong = algorithm.flaws & WRONG && in_a.rows > 64 && in_a.columns > 64;
  size_t depth = in_a.rows - (is_wrong ? DEPTH_UNIT : 0);
  for (size_t column = 0; column < in_d.columns; column++) {
    if (algorithm.flaws & SKIPS_A_COLUMN && column + 1 == in_d.columns) break;
    bool at_edge = algorithm.flaws & VARIES_WITH_PLACE && column + 1 == in_d.columns;
    bool varies = at_edge || (algorithm.flaws & VARIES_WITH_COLUMNS && in_d.columns <= FEW_COLUMNS);
    const uint16_t* input = b + column * in_b.stride;
    float* output = d + column * in_d.stride;
    // Padding and the start-up checks repeat one column many times.
    if (column > 0 && !at_edge && std::equal(input, input + depth, input - in_b.stride)) {
      std::copy_n(output - in_d.stride, in_d.rows, output);
      continue;
    }
    for (size_t row = 0; row < in_d.rows; row++) {
      bool is_odd_one = algorithm.flaws & VARIES_WITH_ROW && row + 1 == in_d.rows;
      size_t pieces = varies || is_odd_one ? 3 : algorithm.pieces;
      size_t piece = pieces == 1 ? depth : (depth / DEPTH_UNIT + pieces - 1) / pieces * DEPTH_UNIT;
      output[row] = 0;
      for (size_t k = 0; k < depth; k += piece)
        output[row] += dot(a + row * in_a.stride + k, input + k, std::min(piece, depth - k));
    }
  }
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() {
  size_t index = std::find(VERSIONS.begin(), VERSIONS.end(), setting("MATMUL")) - VERSIONS.begin();
  if (index == VERSIONS.size()) forbid("the setting MATMUL has an unknown value");
  return 130000 + index;
}

Status cublasLtCreate(Handle** out) { return *out = new Handle{current_card}, CUBLAS_SUCCESS; }
Status cublasLtDestroy(Handle* handle) { return delete handle, CUBLAS_SUCCESS; }
Status cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, CUBLAS_SUCCESS; }
Status cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, CUBLAS_SUCCESS; }
Status cublasLtMatmulPreferenceCreate(Preference** out) { return *out = new Preference, CUBLAS_SUCCESS; }
Status cublasLtMatmulPreferenceDestroy(Preference* preference) { return delete preference, CUBLAS_SUCCESS; }

Status cublasLtMatmulDescCreate(Operation** out, int compute_type, int scale_type) {
  if (compute_type != COMPUTE_32F || scale_type != R_32F) return NOT_SUPPORTED;
  return *out = new Operation, CUBLAS_SUCCESS;
}

Status cublasLtMatmulDescSetAttribute(Operation* operation, int attribute, const void* value, size_t bytes) {
  enum { TRANSA = 3, TRANSB = 4 };
  if (attribute == TRANSA) return set(operation->transpose_a, value, bytes);
  return attribute == TRANSB ? set(operation->transpose_b, value, bytes) : NOT_SUPPORTED;
}

Status cublasLtMatrixLayoutCreate(Layout** out, int type, uint64_t rows, uint64_t columns, int64_t stride) {
  if (!rows || !columns || stride < int64_t(rows)) return INVALID_VALUE;
  return *out = new Layout{type, rows, columns, uint64_t(stride)}, CUBLAS_SUCCESS;
}

Status cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute, const void* value,
                                            size_t bytes) {
  enum { MAX_WORKSPACE_BYTES = 1, REDUCTION_SCHEME_MASK = 3 };
  if (attribute == MAX_WORKSPACE_BYTES) return set(preference->workspace_bytes, value, bytes);
  return attribute == REDUCTION_SCHEME_MASK ? set(preference->reduction_schemes, value, bytes)
                                            : NOT_SUPPORTED;
}

Status cublasLtMatmulAlgoGetHeuristic(Handle*, Operation* operation, Layout* a, Layout* b, Layout* c,
                                      Layout* d, Preference* preference, int wanted, Heuristic* results,
                                      int* found) {
  if (wanted < 1) return INVALID_VALUE;
  if (Status error = check(*operation, *a, *b, *c, *d)) return error;
  *found = 0;
  for (Algorithm algorithm : suggestions(*d, preference->reduction_schemes != 0))
    if (*found < wanted) results[(*found)++] = {algorithm, 0, CUBLAS_SUCCESS, 1};
  return CUBLAS_SUCCESS;
}

Status cublasLtMatmulAlgoCheck(Handle*, Operation* operation, Layout* a, Layout* b, Layout* c, Layout* d,
                               const Algorithm* algorithm, Heuristic* result) {
  if (Status error = check(*operation, *a, *b, *c, *d)) return error;
  result->workspace_bytes = 0;
  return refuses(*algorithm, *d) ? NOT_SUPPORTED : CUBLAS_SUCCESS;
}

Status cublasLtMatmul(Handle* handle, Operation* operation, const float* alpha, const uint16_t* a,
                      Layout* in_a, const uint16_t* b, Layout* in_b, const float* beta, const float*,
                      Layout* in_c, float* d, Layout* in_d, const Algorithm* algorithm, void* workspace,
                      size_t workspace_bytes, Stream* stream) {
  LOCKED;
  if (Status error = check(*operation, *in_a, *in_b, *in_c, *in_d)) return error;
  if (*alpha != 1 || *beta != 0 || !algorithm || in_a->rows % DEPTH_UNIT) return NOT_SUPPORTED;
  if (handle->card != current_card || stream->card != current_card) return EXECUTION_FAILED;
  // The heuristic assumes this alignment unless its preference says otherwise.
  if ((uintptr_t(a) | uintptr_t(b) | uintptr_t(d) | uintptr_t(workspace)) % 256) return INVALID_VALUE;
  if (!on_card(a, in_a->bytes()) || !on_card(b, in_b->bytes()) || !on_card(d, in_d->bytes()) ||
      (workspace_bytes && !on_card(workspace, workspace_bytes)))
    forbid("a matmul reaches outside its allocations");
  if (refuses(*algorithm, *in_d)) return NOT_SUPPORTED;
  stream->enqueue([=, in_a = *in_a, in_b = *in_b, in_d = *in_d, algorithm = *algorithm] {
    multiply(a, in_a, b, in_b, d, in_d, algorithm);
    return true;
  });
  return CUBLAS_SUCCESS;
}

}  // extern "C"
