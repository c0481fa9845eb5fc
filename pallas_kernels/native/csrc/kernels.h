// What the FFI handlers call. They and the kernels compile side by side, so this header holds neither.
#pragma once

#include <atomic>
#include <cstdint>

namespace forest {

enum Format { kBFloat16, kFloat16, kFloat32 };
enum Element { kInt8, kInt4, kFp8, kFp4 };

constexpr int Bits(Element element) { return element == kInt8 || element == kFp8 ? 8 : 4; }

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

constexpr int kPanel = 32;  // output columns that are stored together
constexpr int kBlock = 32;  // a row of quantised codes is padded to this many

struct MatmulArgs {
  const float* x;
  const void* weights;
  float* y;
  int64_t rows, inputs, outputs;
};

struct QuantizedArgs {
  const float* x;
  const uint8_t* codes;
  const void* scales;
  const uint8_t* zero_points;  // null if there are none
  float* y;
  int64_t rows, inputs, outputs, group;
  Element element;
  bool has_short_scales;  // bfloat16, and not float32
  bool rounds;            // whether x may be rounded to 8 bits
};

constexpr int kScaleBytes = 2;  // of a key or a value in 8 bits

struct AttentionArgs {
  const float* queries;  // rounded to the format already
  const void *pending, *pages;
  float* output;  // rounded to it too
  // TreeLayout, field by field.
  const int32_t *page_table, *context_length, *query_offsets, *query_label, *query_position;
  const int32_t *key_offsets, *key_start, *key_end, *key_position;
  int64_t requests, max_pages, page_size, heads, kv_heads, head_dim;
  float scale;
  int32_t window;      // 0 for none
  float soft_cap;      // 0 for none
  const float* sinks;  // null for none
  int64_t row_bytes;
  bool is_int8;  // if so, the rows are as in tree_attention/int8.py
};

struct SplitHeadsArgs {
  const float* projected;  // each row has its queries, keys and values first
  const float *cos, *sin;  // [rows][half]
  const float *query_norm, *key_norm;  // both null if the heads have no norm
  float* queries;
  void* pending;
  int64_t rows, width, heads, kv_heads, head_dim, half;
  float epsilon;
};

// Each row of y is the sum of `terms` rows of x, each times its weight. A negative index adds nothing.
struct WeightedSumArgs {
  const float *x, *weight;
  const int32_t* index;
  float* y;
  int64_t rows, terms, width;
};

void RunSplitHeads(Format format, const SplitHeadsArgs& args);
void RunMatmul(Format format, const MatmulArgs& args);
void RunAttention(Format format, const AttentionArgs& args);
void RunRmsNorm(const float* x, const float* weight, float epsilon, int64_t rows, int64_t width, float* y);
void RunSwiGlu(const float* x, int64_t rows, int64_t width, float* y);
void RunSoftmax(const float* x, int64_t rows, int64_t width, float* y);
void RunWeightedSum(const WeightedSumArgs& args);

// The quantised matmul is a library of its own, which is built only for a model that needs it.
using QuantizedKernel = void (*)(const QuantizedArgs& args);
extern std::atomic<QuantizedKernel> quantized_kernel;  // null until then

}  // namespace forest
