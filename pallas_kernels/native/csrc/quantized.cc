// y = x @ w.T for quantised weights. The codes lie in panels of 32 output columns, [panel][step][32][4 bytes], and
// the scales and zero points as [panel][group][32]. A slab of a panel is unpacked once, into the first-level cache,
// and all tiles of rows then pass over it.
#include "kernels.h"
#include "matmul.h"
#include "quantized_floats.h"
#include "quantized_integers.h"

namespace forest {
namespace {

constexpr int64_t kBlockRows = 72, kBlockBytes = 768 << 10;

template <typename Product>
void MultiplyPanel(const QuantizedArgs& args, const Product& product, int64_t panel, int64_t first_row, int64_t rows) {
  alignas(kCacheLine) float sums[kBlockRows * kPanel];
  typename Product::Slab slab;
  std::fill_n(sums, rows * kPanel, 0.f);
  const Panel weights(args, panel);
  const int64_t tile_rows = EvenPart(rows, Product::kTileRows), padded = RoundUp(args.inputs, kBlock);
  const int tiles = CeilDiv(rows, tile_rows) * (kPanel / (2 * kLanes));
  for (int64_t input = 0; input < padded; input += Product::kSlabInputs) {
    const int inputs = std::min<int64_t>(Product::kSlabInputs, padded - input);
    // Each pass over the slab fetches its share of a later one, so that memory and arithmetic are both always busy.
    Stream ahead = weights.Ahead(input, tiles + product.unpacks());
    product.Unpack(weights, input, inputs, slab, ahead);
    for (int64_t row = 0; row < rows; row += tile_rows) {
      for (int column = 0; column < kPanel; column += 2 * kLanes) {
        WithConstant<Product::kTileRows>(std::min(tile_rows, rows - row), [&](auto count) {
          product.template Tile<count()>(slab, first_row + row, input, inputs, column, sums + row * kPanel, ahead);
        });
      }
    }
  }
  const int64_t width = std::min<int64_t>(kPanel, args.outputs - panel * kPanel);
  for (int64_t row = 0; row < rows; ++row) {
    product.Finish(weights, first_row + row, sums + row * kPanel);
    std::copy_n(sums + row * kPanel, width, args.y + (first_row + row) * args.outputs + panel * kPanel);
  }
}

// Every panel reads a block of x's rows, which must stay in the second-level cache.
template <typename Product>
void Multiply(const QuantizedArgs& args) {
  const Product product(args);
  const int64_t rows = EvenPart(args.rows, std::clamp<int64_t>(kBlockBytes / product.row_bytes(), 24, kBlockRows));
  for (int64_t row = 0; row < args.rows; row += rows) {
    ForEachPanel(args.outputs, [&](int64_t panel) { MultiplyPanel(args, product, panel, row, std::min(rows, args.rows - row)); });
  }
}

}  // namespace

void RunQuantizedMatmul(const QuantizedArgs& args) {
#ifdef FOREST_INTEGER_DOT
  if (args.rounds && args.element != kFp8 && args.group % kBlock == 0) {
    if (kUnsignedWeights || args.element != kInt8) return Multiply<IntegerProduct<true>>(args);
    if constexpr (!kUnsignedWeights) return Multiply<IntegerProduct<false>>(args);
  }
#endif
  Multiply<FloatProduct>(args);
}

// With a second pool, the workers of each would stay awake on the cores that the other needs.
extern "C" [[gnu::visibility("default")]] QuantizedKernel forest_quantized_on(ThreadPool* pool) {
  ThreadPool::Get(pool);
  return RunQuantizedMatmul;
}

}  // namespace forest
