// Attention over one chunk of the cache.
#pragma once

#include "column_matmul.h"

namespace jaxspec {
namespace {

constexpr int kChunkSquares = kChunkTokens / kPageTokens * kMaxHeadSize / kBlock;  // Of keys, at most.
constexpr int kSquaresAhead = 4;

// A cheaper exp(x) for x <= 0, whose error is below 2e-7. It is exactly 1 at 0, and exactly 0 from -88 down.
JAXSPEC_INLINE Floats weight_of(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Leaves the biased exponent in the lowest bits.
  const Floats log2_e = splat(1.44269504f);
  x = max(x, splat(-88.f));
  const Floats rounded = fma(x, log2_e, splat(kRounder)), rest = fma(x, log2_e, kRounder - rounded);
  Floats series = splat(0.00132647423f);
  series = fma(series, rest, splat(0.00967151798f));
  series = fma(series, rest, splat(0.0555073376f));
  series = fma(series, rest, splat(0.24022242f));
  series = fma(series, rest, splat(0.693146978f));
  series = fma(series, rest, splat(1.f));
  return series * (Floats)((Words)rounded << 23);
}

JAXSPEC_INLINE bool is_seen_by_all(const ChunkQuery& q, int page) {
  return q.first[q.count - 1] <= page * kPageTokens && (page + 1) * kPageTokens - 1 <= q.last[0];
}

// Sets a page's scores that a query may not see to minus infinity, and raises its peak to the others.
void mask_page(const ChunkQuery& q, int page, float* scores, Floats* peaks) {
  for (int i = 0; i < q.count; ++i, scores += kBlock) {
    for (int at = 0; at < kPageTokens; at += kLanes) {
      const Ints position = kLaneNumbers + (page * kPageTokens + at);
      const Floats seen = ((position >= q.first[i]) & (position <= q.last[i])) ? load<Floats>(scores + at) : splat(-kInfinity);
      store(scores + at, seen);
      peaks[i] = max(peaks[i], seen);
    }
  }
}

// Turns a query's scores into weights, and returns their sum.
JAXSPEC_INLINE float weigh_scores(float* scores, ptrdiff_t pitch, int pages, float peak) {
  Total total;
  for (int page = 0; page < pages; ++page, scores += pitch) {
    JAXSPEC_UNROLL
    for (int at = 0; at < Total::kStep; at += kLanes) {
      float *first = scores + at, *second = first + Total::kStep;
      const Floats low = weight_of(load<Floats>(first) - peak), high = weight_of(load<Floats>(second) - peak);
      store(first, low), store(second, high);
      total.lanes(at) += low + high;
    }
  }
  return total.sum();
}

void soften(const ChunkQuery& q) {
  const Floats* peaks = reinterpret_cast<const Floats*>(q.peaks);
  const int pitch = slab_pitch(q.count);
  for (int i = 0; i < q.count; ++i) q.result.maxima[i] = max_lanes(peaks[i])[0];
  for (int i = 0; i < q.count; ++i)
    q.result.totals[i] = weigh_scores(q.scores + i * kBlock, pitch, q.keys.count, q.result.maxima[i]);
}

struct SquareLists {
  // Keys by page, values by feature, and then the first of the next keys.
  const uint8_t* in_use_order[2 * kChunkSquares + kSquaresAhead];
  // The values and then the next keys, by page.
  const uint8_t* in_memory_order[2 * kChunkSquares];

  SquareLists(const ChunkQuery& q, int head_squares, size_t bytes) {
    const int pages = q.keys.count, half = pages * head_squares;
    const auto start = [&](const PageList& list, int page) { return list.pool + list.numbers[page] * bytes * head_squares; };
    for (int page = 0; page < pages; ++page) {
      const uint8_t *keys = start(q.keys, page), *values = start(q.values, page);
      const uint8_t* next = page < q.next_keys.count ? start(q.next_keys, page) : values;
      for (int index = 0, at = page * head_squares; index < head_squares; ++index, ++at) {
        in_use_order[at] = keys + index * bytes;
        in_use_order[half + index * pages + page] = in_memory_order[at] = values + index * bytes;
        in_memory_order[half + at] = next + index * bytes;
      }
    }
    for (int i = 0; i < kSquaresAhead; ++i) in_use_order[2 * half + i] = in_memory_order[half + (i < half ? i : 0)];
  }
};

// Queries come in order of position. Positions that only other queries see get a weight of exactly 0,
// and values that no query sees, which may never have been written, are not read.
template <CacheType kType>
void attend(const ChunkQuery& q) {
  const int head_squares = (q.head_size + kBlock - 1) / kBlock, pages = q.keys.count, pitch = slab_pitch(q.count);
  const SquareLists squares(q, head_squares, square_bytes(kType));
  Prefetcher prefetcher(squares.in_use_order + kSquaresAhead, squares.in_memory_order, square_bytes(kType),
                        passes_over_column<kType>(q.count));
  const uint8_t* const* column = squares.in_use_order;

  Floats* const peaks = reinterpret_cast<Floats*>(q.peaks);
  for (int i = 0; i < q.count; ++i) peaks[i] = splat(kNoScore);
  for (int page = 0; page < pages; ++page, column += head_squares) {
    const bool seen_by_all = is_seen_by_all(q, page);
    float* scores = q.scores + page * pitch;
    multiply_column<kType, true>(q.count, {q.queries, pitch, column, 0, q.head_size, scores, seen_by_all ? peaks : nullptr},
                                 prefetcher);
    if (!seen_by_all) mask_page(q, page, scores, peaks);
  }
  soften(q);

  const int from = q.first[0] > 0 ? q.first[0] : 0;
  const int to = q.last[q.count - 1] < pages * kPageTokens ? q.last[q.count - 1] + 1 : pages * kPageTokens;
  for (int index = 0; index < head_squares; ++index, column += pages)
    multiply_column<kType, false>(q.count, {q.scores, pitch, column, from, to, q.result.outputs + index * pitch, nullptr},
                                 prefetcher);
}

// A chunk in which a query sees nothing leaves its result exactly as it was.
void merge_partials(const Partial& next, int count, int head_size, const Partial& sum) {
  const int pitch = slab_pitch(count);
  for (int first = 0; first < count; first += kLanes) {
    const Floats old_peak = load<Floats>(sum.maxima + first), next_peak = load<Floats>(next.maxima + first);
    const Floats peak = max(old_peak, next_peak), kept = weight_of(old_peak - peak), added = weight_of(next_peak - peak);
    store(sum.maxima + first, peak);
    store(sum.totals + first, fma(load<Floats>(next.totals + first), added, load<Floats>(sum.totals + first) * kept));
    const int queries = count - first < kLanes ? count - first : kLanes;
    for (int slab = 0; slab * kBlock < head_size; ++slab) {
      const float* from = next.outputs + slab * pitch + first * kBlock;
      float* to = sum.outputs + slab * pitch + first * kBlock;
      for (int i = 0; i < queries; ++i, from += kBlock, to += kBlock) {
        JAXSPEC_UNROLL
        for (int at = 0; at < kBlock; at += kLanes)
          store(to + at, fma(load<Floats>(from + at), splat(added[i]), load<Floats>(to + at) * kept[i]));
      }
    }
  }
}

}  // namespace
}  // namespace jaxspec
