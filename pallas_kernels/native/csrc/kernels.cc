// Compiles each kernel for each number format.
#include "kernels.h"

#include "attention.h"
#include "matmul.h"
#include "rowwise.h"

namespace forest {

template <typename Body>
void WithFormat(Format format, const Body& body) {
  WithConstant<3>(format + 1, [&](auto number) { body(std::integral_constant<Format, Format(number() - 1)>()); });
}

void RunMatmul(Format format, const MatmulArgs& args) {
  WithFormat(format, [&](auto f) { Matmul<f()>(args).Run(); });
}

void RunAttention(Format format, const AttentionArgs& args) {
  WithFormat(format, [&](auto f) { Attend<f()>(args); });
}

void RunSplitHeads(Format format, const SplitHeadsArgs& args) {
  WithFormat(format, [&](auto f) { SplitHeads<f()>(args); });
}

void RunRmsNorm(const float* x, const float* weight, float epsilon, int64_t rows, int64_t width, float* y) {
  RmsNorm(x, weight, epsilon, rows, width, y);
}

void RunSwiGlu(const float* x, int64_t rows, int64_t width, float* y) { SwiGlu(x, rows, width, y); }

void RunSoftmax(const float* x, int64_t rows, int64_t width, float* y) { Softmax(x, rows, width, y); }

void RunWeightedSum(const WeightedSumArgs& args) { WeightedSum(args); }

std::atomic<QuantizedKernel> quantized_kernel{nullptr};

extern "C" [[gnu::visibility("default")]] void forest_add_quantized(QuantizedKernel (*kernel_on)(ThreadPool*)) {
  quantized_kernel = kernel_on(&ThreadPool::Get());
}

}  // namespace forest
