// The XLA FFI handlers: they check what the kernels trust.
#include <algorithm>
#include <cstring>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace forest {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;

// Returns the number of rows that a kernel computes, and clears the others unless nobody reads them.
template <typename Buffer>
int64_t LiveRows(S32 live_rows, Buffer y, bool clears = true) {
  const int64_t rows = y.dimensions()[0], live = std::clamp<int64_t>(*live_rows.typed_data(), 0, rows);
  const size_t used = rows ? y.size_bytes() / rows * live : 0;
  if (clears) std::memset(static_cast<char*>(y.untyped_data()) + used, 0, y.size_bytes() - used);
  return live;
}

ffi::Error SplitHeadsHandler(F32 projected, F32 cos, F32 sin, F32 query_norm, F32 key_norm, S32 live_rows,
                             ffi::Result<F32> queries, ffi::Result<Any> pending, float epsilon, int32_t format) {
  const int64_t rows = projected.dimensions()[0], width = projected.dimensions()[1], half = cos.dimensions().back();
  const int64_t heads = queries->dimensions()[1], head_dim = queries->dimensions()[2];
  const int64_t kv_heads = pending->dimensions()[1] / (2 * head_dim), norm = query_norm.element_count();
  if (width < (heads + 2 * kv_heads) * head_dim || 2 * half > head_dim || cos.element_count() != rows * half ||
      sin.element_count() != rows * half || (norm && norm != head_dim) || key_norm.element_count() != norm) {
    return ffi::Error::InvalidArgument("split heads: the projections, the rotation or the norms do not fit the heads");
  }
  LiveRows(live_rows, *pending);
  RunSplitHeads(Format(format), {projected.typed_data(), cos.typed_data(), sin.typed_data(),
                                 norm ? query_norm.typed_data() : nullptr, norm ? key_norm.typed_data() : nullptr,
                                 queries->typed_data(), pending->untyped_data(), LiveRows(live_rows, *queries), width,
                                 heads, kv_heads, head_dim, half, epsilon});
  return ffi::Error::Success();
}

ffi::Error RmsNormHandler(F32 x, F32 weight, ffi::Result<F32> y, float epsilon) {
  const int64_t width = weight.element_count();
  if (x.dimensions().back() != width) return ffi::Error::InvalidArgument("rms_norm: the weight has another width");
  RunRmsNorm(x.typed_data(), weight.typed_data(), epsilon, x.element_count() / width, width, y->typed_data());
  return ffi::Error::Success();
}

ffi::Error SwiGluHandler(F32 x, S32 live_rows, ffi::Result<F32> y) {
  RunSwiGlu(x.typed_data(), LiveRows(live_rows, *y, false), y->dimensions()[1], y->typed_data());
  return ffi::Error::Success();
}

ffi::Error SoftmaxHandler(F32 x, ffi::Result<F32> y) {
  RunSoftmax(x.typed_data(), x.dimensions()[0], x.dimensions()[1], y->typed_data());
  return ffi::Error::Success();
}

ffi::Error WeightedSumHandler(F32 x, F32 weight, S32 index, ffi::Result<F32> y) {
  const int32_t* first = index.typed_data();
  const auto is_outside = [&](int32_t row) { return row >= x.dimensions()[0]; };
  if (weight.element_count() != index.element_count() || std::any_of(first, first + index.element_count(), is_outside)) {
    return ffi::Error::InvalidArgument("weighted sum: the weights or the indices do not fit the rows");
  }
  RunWeightedSum({x.typed_data(), weight.typed_data(), first, y->typed_data(), index.dimensions()[0],
                  index.dimensions()[1], x.dimensions()[1]});
  return ffi::Error::Success();
}

size_t PackedBytes(int64_t inputs, int64_t outputs, int32_t format) {
  return RoundUp(outputs, kPanel) * RoundUp(inputs, format == kBFloat16 ? 2 : 1) * (format == kFloat32 ? 4 : 2);
}

// A product may leave out the last panels.
bool HoldsPanels(Any weights, int64_t outputs, size_t panel_bytes) {
  const int64_t panels = weights.dimensions()[0];
  return panels * kPanel >= outputs && weights.size_bytes() == panels * panel_bytes;
}

ffi::Error MatmulHandler(F32 x, Any weights, S32 live_rows, ffi::Result<F32> y, int32_t format, bool clears) {
  const int64_t inputs = x.dimensions()[1], outputs = y->dimensions()[1];
  if (!HoldsPanels(weights, outputs, PackedBytes(inputs, 1, format))) {
    return ffi::Error::InvalidArgument("matmul: the packed weights do not have this shape and dtype");
  }
  const int64_t live = LiveRows(live_rows, *y, clears);
  const MatmulArgs args{x.typed_data(), weights.untyped_data(), y->typed_data(), live, inputs, outputs};
  if (live > 0) RunMatmul(Format(format), args);
  return ffi::Error::Success();
}

bool AreOffsets(const int32_t* offsets, int64_t requests, int64_t total) {
  return offsets[0] >= 0 && offsets[requests] <= total && std::is_sorted(offsets, offsets + requests + 1);
}

ffi::Error GroupedMatmulHandler(F32 x, Any weights, S32 offsets, ffi::Result<F32> y, int32_t format) {
  const int64_t inputs = x.dimensions()[1], outputs = y->dimensions()[1], groups = offsets.element_count() - 1;
  const size_t stride = PackedBytes(inputs, outputs, format);
  const int32_t* first = offsets.typed_data();
  if (weights.size_bytes() != groups * stride || !AreOffsets(first, groups, x.dimensions()[0])) {
    return ffi::Error::InvalidArgument("grouped matmul: the packed weights or the offsets do not fit the rows");
  }
  for (int64_t group = 0; group < groups; ++group, ++first) {
    const MatmulArgs args{x.typed_data() + *first * inputs, static_cast<char*>(weights.untyped_data()) + group * stride,
                          y->typed_data() + *first * outputs, first[1] - *first, inputs, outputs};
    if (args.rows > 0) RunMatmul(Format(format), args);
  }
  return ffi::Error::Success();
}

ffi::Error QuantizedMatmulHandler(F32 x, Any codes, Any scales, Any zero_points, S32 offsets, ffi::Result<F32> y,
                                  int32_t element, int32_t group, bool rounds, bool clears) {
  const int64_t inputs = x.dimensions()[1], outputs = y->dimensions()[1], padded = RoundUp(inputs, kBlock);
  const bool is_stack = offsets.element_count() > 1, has_short_scales = scales.element_type() == ffi::U16;
  const int32_t whole[] = {0, is_stack ? 0 : int32_t(LiveRows(offsets, *y, clears))};
  const int32_t* first = is_stack ? offsets.typed_data() : whole;
  const int64_t matrices = is_stack ? offsets.element_count() - 1 : 1, columns = codes.dimensions()[is_stack] * kPanel;
  if (group == 0) group = RoundUp(inputs, 2 * kBlock);
  const size_t code_bytes = columns * padded * Bits(Element(element)) / 8, groups = columns * CeilDiv(inputs, group);
  const size_t scale_bytes = groups * (has_short_scales ? 2 : 4), zeros = zero_points.size_bytes();
  if (columns < outputs || codes.size_bytes() != matrices * code_bytes || scales.size_bytes() != matrices * scale_bytes ||
      (zeros && zeros != matrices * groups) || !AreOffsets(first, matrices, x.dimensions()[0])) {
    return ffi::Error::InvalidArgument("quantized matmul: the packed weights or the offsets do not fit the rows");
  }
  const QuantizedKernel multiply = quantized_kernel;
  if (!multiply) return ffi::Error::Internal("quantized matmul: its library has not been loaded");
  const auto bytes = [](Any& buffer) { return static_cast<const uint8_t*>(buffer.untyped_data()); };
  for (int64_t matrix = 0; matrix < matrices; ++matrix, ++first) {
    if (first[0] == first[1]) continue;
    multiply({x.typed_data() + *first * inputs, bytes(codes) + matrix * code_bytes,
              bytes(scales) + matrix * scale_bytes, zeros ? bytes(zero_points) + matrix * groups : nullptr,
              y->typed_data() + *first * outputs, first[1] - *first, inputs, outputs, group, Element(element),
              has_short_scales, rounds});
  }
  return ffi::Error::Success();
}

bool StaysInPages(const AttentionArgs& args, int64_t pages) {
  for (int64_t request = 0; request < args.requests; ++request) {
    const int32_t begin = args.query_offsets[request], end = args.query_offsets[request + 1];
    if (begin == end) continue;
    const int64_t used = CeilDiv(args.context_length[request], args.page_size);
    const int32_t* table = args.page_table + request * args.max_pages;
    if (args.context_length[request] < 0 || used > args.max_pages) return false;
    // The pages behind a window may have been freed.
    const int64_t earliest = *std::min_element(args.query_position + begin, args.query_position + end);
    const int64_t first = args.window ? std::clamp<int64_t>((earliest - args.window + 1) / args.page_size, 0, used) : 0;
    if (std::any_of(table + first, table + used, [&](int32_t page) { return page < 0 || page >= pages; })) return false;
  }
  return true;
}

ffi::Error AttentionHandler(F32 queries, Any pending, Any pages, F32 sinks, S32 page_table, S32 context_length,
                            S32 query_offsets, S32 query_label, S32 query_position, S32 key_offsets, S32 key_start,
                            S32 key_end, S32 key_position, ffi::Result<F32> output, float scale, int32_t window,
                            float soft_cap, int32_t format) {
  const int64_t heads = queries.dimensions()[1], head_dim = queries.dimensions()[2], width = pending.dimensions()[1];
  const bool is_int8 = pending.element_type() == ffi::S8;
  if (sinks.element_count() && sinks.element_count() != heads) {
    return ffi::Error::InvalidArgument("tree attention: there must be one sink for each head");
  }
  const AttentionArgs args{
      queries.typed_data(), pending.untyped_data(), pages.untyped_data(), output->typed_data(),
      page_table.typed_data(), context_length.typed_data(), query_offsets.typed_data(), query_label.typed_data(),
      query_position.typed_data(), key_offsets.typed_data(), key_start.typed_data(), key_end.typed_data(),
      key_position.typed_data(), page_table.dimensions()[0], page_table.dimensions()[1], pages.dimensions()[1],
      heads, width / (2 * (head_dim + (is_int8 ? kScaleBytes : 0))), head_dim, scale, window, soft_cap,
      sinks.element_count() ? sinks.typed_data() : nullptr, width * int64_t(ffi::ByteWidth(pending.element_type())), is_int8};
  if (!AreOffsets(args.query_offsets, args.requests, queries.dimensions()[0]) ||
      !AreOffsets(args.key_offsets, args.requests, pending.dimensions()[0]) ||
      !StaysInPages(args, pages.dimensions()[0])) {
    return ffi::Error::InvalidArgument("tree attention: the layout points outside the queries, keys or pages");
  }
  std::memset(args.output, 0, output->size_bytes());
  RunAttention(Format(format), args);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(forest_rms_norm, RmsNormHandler,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Ret<F32>().Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(forest_swiglu, SwiGluHandler, ffi::Ffi::Bind().Arg<F32>().Arg<S32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(forest_softmax, SoftmaxHandler, ffi::Ffi::Bind().Arg<F32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(forest_weighted_sum, WeightedSumHandler,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<S32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(forest_split_heads, SplitHeadsHandler,
                              ffi::Ffi::Bind()
                                  .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<S32>()
                                  .Ret<F32>().Ret<Any>()
                                  .Attr<float>("epsilon").Attr<int32_t>("format"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(forest_matmul, MatmulHandler,
                              ffi::Ffi::Bind()
                                  .Arg<F32>().Arg<Any>().Arg<S32>().Ret<F32>()
                                  .Attr<int32_t>("format").Attr<bool>("clears"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(forest_quantized_matmul, QuantizedMatmulHandler,
                              ffi::Ffi::Bind()
                                  .Arg<F32>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<S32>().Ret<F32>()
                                  .Attr<int32_t>("element").Attr<int32_t>("group").Attr<bool>("rounds").Attr<bool>("clears"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(forest_grouped_matmul, GroupedMatmulHandler,
                              ffi::Ffi::Bind().Arg<F32>().Arg<Any>().Arg<S32>().Ret<F32>().Attr<int32_t>("format"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(forest_attention, AttentionHandler,
                              ffi::Ffi::Bind()
                                  .Arg<F32>().Arg<Any>().Arg<Any>().Arg<F32>()
                                  .Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>()
                                  .Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>()
                                  .Ret<F32>()
                                  .Attr<float>("scale").Attr<int32_t>("window").Attr<float>("soft_cap")
                                  .Attr<int32_t>("format"));
#pragma GCC visibility pop

}  // namespace forest
