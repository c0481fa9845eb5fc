// The steps between the products. XLA sums a norm in an order that depends on the number of rows, which in 16 bits
// is enough to make a tree's logits differ from those of plain decoding.
#pragma once

#include <cmath>
#include <numeric>

#include "simd.h"
#include "threads.h"

namespace forest {

// Calls body(offset, count) for each vector of a row. Only the last count can be below kLanes.
template <typename Body>
void ForEachVector(int64_t width, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) body(i, kLanes);
  if (i < width) body(i, width - i);
}

inline Floats LoadSome(const float* from, int count) {
  Floats value = {};
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

inline void NormaliseRow(const float* x, const float* weight, float epsilon, int64_t width, float* y) {
  Floats squares = {};
  ForEachVector(width, [&](int64_t i, int count) {
    const Floats value = LoadSome(x + i, count);
    squares += value * value;
  });
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += squares[lane];
  const float scale = 1 / std::sqrt(total / width + epsilon);
  for (int64_t i = 0; i < width; ++i) y[i] = x[i] * scale * weight[i];
}

inline void RmsNorm(const float* x, const float* weight, float epsilon, int64_t rows, int64_t width, float* y) {
  ForEachRow(rows, width, [&](int64_t row) { NormaliseRow(x + row * width, weight, epsilon, width, y + row * width); });
}

// a * b + c, with the one rounding that XLA gives it wherever the processor can.
inline float Fused(float a, float b, float c) {
#ifdef __FP_FAST_FMAF
  return std::fma(a, b, c);
#else
  return a * b + c;
#endif
}

// One head after its norm, if it has one, and its rotation.
inline void RotateHead(const SplitHeadsArgs& args, int64_t row, const float* x, const float* norm, float* __restrict y) {
  if (norm) {
    NormaliseRow(x, norm, args.epsilon, args.head_dim, y);
  } else {
    std::copy_n(x, args.head_dim, y);
  }
  const int64_t half = args.half;
  const float *cos = args.cos + row * half, *sin = args.sin + row * half;
  for (int64_t i = 0; i < half; ++i) {
    const float first = y[i], second = y[half + i];
    y[i] = Fused(first, cos[i], -(second * sin[i]));
    y[half + i] = Fused(second, cos[i], first * sin[i]);
  }
}

// From the projections to what attention reads: the queries, and each KV head's key followed by its value.
template <Format F>
void SplitHeads(const SplitHeadsArgs& args) {
  const int64_t dim = args.head_dim;
  ForEachRow(args.rows, args.width, [&](int64_t row) {
    static thread_local Scratch scratch;
    float* key = scratch.Reserve<float>(2 * dim);
    float* value = key + dim;
    const float* x = args.projected + row * args.width;
    for (int64_t head = 0; head < args.heads; ++head, x += dim) {
      RotateHead(args, row, x, args.query_norm, key);
      RoundRow<F>(key, dim, args.queries + (row * args.heads + head) * dim);
    }
    for (int64_t head = 0; head < args.kv_heads; ++head, x += dim) {
      RotateHead(args, row, x, args.key_norm, key);
      RoundRow<F>(x + args.kv_heads * dim, dim, value);
      for (int64_t i = 0; i < dim; ++i) {  // as in `interleave_kv`, a value's fault moves to its key
        const bool is_finite = std::abs(value[i]) < INFINITY;
        key[i] = is_finite ? key[i] : NAN;
        value[i] = is_finite ? value[i] : 0;
      }
      NarrowRow<F>(key, 2 * dim, static_cast<Stored<F>*>(args.pending) + (row * args.kv_heads + head) * 2 * dim);
    }
  });
}

// y = silu(gate) * up, where each row of x is its gates and then its ups.
inline void SwiGlu(const float* x, int64_t rows, int64_t width, float* y) {
  ForEachRow(rows, width, [&](int64_t row) {
    ForEachVector(width, [&](int64_t i, int count) {
      const Floats gate = LoadSome(x + 2 * row * width + i, count), up = LoadSome(x + (2 * row + 1) * width + i, count);
      const Floats decay = Exp(Select(gate < 0.f, gate, -gate));
      const Floats result = gate * Select(gate < 0.f, decay, Splat(1)) / (1.f + decay) * up;
      std::memcpy(y + row * width + i, &result, count * sizeof(float));
    });
  });
}

// For a router's few scores, so one thread is enough.
inline void Softmax(const float* x, int64_t rows, int64_t width, float* y) {
  for (; rows > 0; --rows, x += width, y += width) {
    const float best = *std::max_element(x, x + width);
    ForEachVector(width, [&](int64_t i, int count) {
      const Floats mass = Exp(LoadSome(x + i, count) - best);
      std::memcpy(y + i, &mass, count * sizeof(float));
    });
    const float total = std::accumulate(y, y + width, 0.f);
    for (int64_t i = 0; i < width; ++i) y[i] /= total;
  }
}

inline void WeightedSum(const WeightedSumArgs& args) {
  ForEachRow(args.rows, args.terms * args.width, [&](int64_t row) {
    float* __restrict y = args.y + row * args.width;
    std::fill_n(y, args.width, 0.f);
    for (int64_t term = row * args.terms; term < (row + 1) * args.terms; ++term) {
      if (args.index[term] < 0) continue;
      const float* x = args.x + args.index[term] * args.width;
      for (int64_t i = 0; i < args.width; ++i) y[i] = Fused(args.weight[term], x[i], y[i]);
    }
  });
}

}  // namespace forest
