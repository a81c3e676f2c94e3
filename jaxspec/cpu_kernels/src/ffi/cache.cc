// Handlers for attention and its cache.
#include <algorithm>

#include "../ops/attention.h"
#include "../scalar_math.h"
#include "../work.h"
#include "operands.h"

namespace jaxspec {
namespace {

// Leaves the buffer unwritten, so that the system commits memory only as the context fills.
ffi::Error reserve_handler(Result) { return ffi::Error::Success(); }

ffi::Error rope_table_handler(Buffer spans, Result rope_table, ffi::Span<const float> frequencies, float magnitude) {
  const Timed timed("attention");
  share_live_rows(spans, *rope_table, [&](int row, int, int position) {
    float *cosines = row_of<float>(*rope_table, row), *sines = cosines + frequencies.size();
    for (size_t i = 0; i < frequencies.size(); ++i) {
      const float angle = position * frequencies[i];
      cosines[i] = magnitude * scalar::cos(angle), sines[i] = magnitude * scalar::sin(angle);
    }
  });
  return ffi::Error::Success();
}

void count_work(const AttentionCall& call, const Span& span) {
  const int64_t limit = call.window ? call.window : INT32_MAX;
  const int64_t read = std::min<int64_t>(span.start, limit) + span.count;
  const int64_t seen_by_a_row = std::min<int64_t>(span.start + (span.count + 1) / 2, limit);
  work_done.bytes += 2 * read * call.kv_heads * call.head_size * square_bytes(call.cache_type) / (kPageTokens * kBlock);
  work_done.float_products += 2 * seen_by_a_row * span.count * call.heads * call.head_size;
}

// The pool is [layers][keys, values][kv_heads][pages][page bytes]. It is also the second result, unless the call borrows.
ffi::Error attention_handler(Buffer spans, Buffer qkv, Buffer pool, Buffer page_table, Buffer layer, ffi::RemainingArgs rest,
                             Result output, ffi::RemainingRets, int64_t present, int32_t head_size, int32_t pairs,
                             int32_t window, bool sees_span, bool window_from_start, bool keys_as_values, bool borrows,
                             float scale, float epsilon, bool norm_across_heads, int32_t cache_type, Integers rotations) {
  const Timed timed("attention");
  Optionals operands(rest, present);
  AttentionCall call;
  call.rows = rows_of(spans, qkv);
  call.qkv = data<float>(qkv), call.output = data<float>(*output);
  call.heads = size(*output, 1) / head_size, call.kv_heads = size(pool, 2), call.head_size = head_size;
  call.window = window, call.sees_span = sees_span, call.window_from_start = window_from_start, call.scale = scale;
  call.keys_as_values = keys_as_values, call.borrows = borrows;
  call.rope_table = operands.next<float>(), call.pairs = pairs;
  call.sinks = operands.next<float>();
  call.query_norm = operands.next<float>(), call.key_norm = operands.next<float>(), call.value_norm = operands.next<float>();
  call.norm_across_heads = norm_across_heads, call.epsilon = epsilon;
  call.cache = data<uint8_t>(pool) + pool.size_bytes() / size(pool, 0) * *data<int32_t>(layer);
  call.cache_type = static_cast<CacheType>(cache_type), call.pages = size(pool, 3);
  call.page_table = data<int32_t>(page_table), call.pages_per_slot = size(page_table, 1);
  call.key_rotation = rotations[0], call.value_rotation = rotations[1];
  for (int s = 0; s < call.rows.span_count; ++s) {
    const Span& span = call.rows.spans[s];
    if (span.count > 0 && (span.start < 0 || span.start + span.count > call.pages_per_slot * kPageTokens))
      return ffi::Error::InvalidArgument("a live row lies outside the context");
    if (span.count > 0) count_work(call, span);
  }
  attention(call);
  return ffi::Error::Success();
}

}  // namespace

JAXSPEC_HANDLER(reserve, .Ret<Buffer>())

JAXSPEC_HANDLER(rope_table,
                .Arg<Buffer>().Ret<Buffer>().Attr<ffi::Span<const float>>("frequencies").Attr<float>("magnitude"))

JAXSPEC_HANDLER(attention, .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().RemainingArgs()
                           .Ret<Buffer>().RemainingRets()
                           .Attr<int64_t>("present").Attr<int32_t>("head_size").Attr<int32_t>("pairs")
                           .Attr<int32_t>("window").Attr<bool>("sees_span").Attr<bool>("window_from_start")
                           .Attr<bool>("keys_as_values").Attr<bool>("borrows").Attr<float>("scale").Attr<float>("epsilon")
                           .Attr<bool>("norm_across_heads").Attr<int32_t>("cache_type").Attr<Integers>("rotations"))

}  // namespace jaxspec
