// The steps between the products. XLA sums a norm in an order that depends on the number of rows, which in 16 bits
// is enough to make a tree's logits differ from those of plain decoding.
#pragma once

#include <cmath>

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

inline void RmsNorm(const float* x, const float* weight, float epsilon, int64_t rows, int64_t width, float* y) {
  ForEachRow(rows, width, [&](int64_t row) {
    Floats squares = {};
    ForEachVector(width, [&](int64_t i, int count) {
      const Floats value = LoadSome(x + row * width + i, count);
      squares += value * value;
    });
    float total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += squares[lane];
    const float scale = 1 / std::sqrt(total / width + epsilon);
    for (int64_t i = 0; i < width; ++i) y[row * width + i] = x[row * width + i] * scale * weight[i];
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

}  // namespace forest
