// Attention in 16-bit integers, which x86 multiplies twice as fast as floats. There it stands in for the float16 cache,
// in the same bytes and about as precisely.
//
// Each key and value has a scale of its own, and so has each query, and its weights in a chunk. So no rounding depends
// on another row or token, and the sums are exact. Both products take two lines of a square at once: a word holds a
// cell of line k and the same cell of line k + kPairs.
#pragma once

#include "attention.h"

namespace jaxspec {
namespace {

constexpr int kPairs = kBlock / 2, kPairedLineBytes = 4 * kBlock, kShortSquareBytes = square_bytes(CacheType::kF16);
// The bounds on a cached number, and on the sum of a row's magnitudes, keep every sum within 32 bits.
constexpr float kLargestCached = 8191, kLargestRowSum = (1 << 18) - kMaxHeadSize, kLargestShort = 32767;

// A token's scale is coded in 8 bits: those from bit 20 of a float that bounds its magnitudes, counted from 2^-15.
// The key's code and the value's lie in the lowest bits of the two halves of the key's first eight words.
constexpr int kCodeBits = 8, kCodeShift = 20;
constexpr uint32_t kLeastBound = (127 - 15) << 23;

JAXSPEC_INLINE Floats scale_of(Words code) { return (Floats)((code << kCodeShift) + kLeastBound) * (1 / kLargestCached); }

// Divides x by its scale, and returns the code of that. The range is that of float16.
uint32_t scale_down(const float* x, int size, float* out) {
  Floats peak = (Floats)(kLeastBound + Words{});
  for (int at = 0; at < size; at += kLanes) peak = max(peak, abs(clamp(load<Floats>(x + at), -65504.f, 65504.f)));
  const Words code = ((Words)max_lanes(peak) - kLeastBound + ((1 << kCodeShift) - 1)) >> kCodeShift;
  const Floats factor = 1.f / scale_of(code);
  for (int at = 0; at < size; at += kLanes)
    store(out + at, clamp(load<Floats>(x + at) * factor, -kLargestCached, kLargestCached));
  return code[0];
}

void write_short_token(const float* key, const float* value, int head_size, int token, uint8_t* key_page, uint8_t* value_page) {
  const int size = (head_size + kBlock - 1) / kBlock * kBlock;
  float keys[kMaxHeadSize], values[kMaxHeadSize];
  const uint32_t key_code = scale_down(key, size, keys), value_code = scale_down(value, size, values);
  for (int at = 0; at < size; at += kLanes) {
    const Words code = at % kBlock < kPairs ? key_code + Words{} : value_code + Words{};
    const Ints line = kLaneNumbers + at % kPairs;
    const Floats exact = load<Floats>(keys + at), bit = to_floats(code >> (Words)line & 1);
    const Floats with_bit = 2.f * round(0.5f * (clamp(exact, 1 - kLargestCached, kLargestCached - 1) - bit)) + bit;
    const Ints key_cells = to_ints(line + at / kBlock * kPairs < kCodeBits ? with_bit : round(exact));
    const Ints value_cells = to_ints(round(load<Floats>(values + at)));
    const size_t square = at / kBlock * kShortSquareBytes;
    uint8_t* const to_key = key_page + square + at % kPairs * kPairedLineBytes + 4 * token + at % kBlock / kPairs * 2;
    uint8_t* const to_value = value_page + square + token % kPairs * kPairedLineBytes + at % kBlock * 4 + token / kPairs * 2;
    JAXSPEC_UNROLL
    for (int i = 0; i < kLanes; ++i)
      store<int16_t>(to_key + i * kPairedLineBytes, key_cells[i]), store<int16_t>(to_value + 4 * i, value_cells[i]);
  }
}

// Those of a page's tokens. They are finite even where nothing was ever written.
JAXSPEC_INLINE void read_scales(const uint8_t* key_page, float* key_scales, float* value_scales) {
  for (int token = 0; token < kPageTokens; token += kLanes) {
    Words codes{};
    JAXSPEC_UNROLL
    for (int bit = 0; bit < kCodeBits; ++bit) codes |= (load<Words>(key_page + bit * kPairedLineBytes + 4 * token) & 0x10001) << bit;
    store(key_scales + token, scale_of(codes & 0xffff)), store(value_scales + token, scale_of(codes >> 16));
  }
}

// From a row's largest magnitudes, and the sum of its magnitudes.
JAXSPEC_INLINE float scale_for_row(Floats peaks, float sum) {
  return max(splat(1e-30f), max(max_lanes(peaks) * (1 / kLargestShort), splat(sum) * (1 / kLargestRowSum)))[0];
}

// In place: in each slab a row starts with its words, and in the first its scale follows them.
JAXSPEC_INLINE void round_row(float* row, int slabs, ptrdiff_t pitch, float scale) {
  const Floats factor = splat(1 / scale), rounder = splat(0x1.8p23f);  // Leaves the integer in the lowest bits.
  const auto rounded = [&](const float* x) { return (Words)fma(load<Floats>(x), factor, rounder); };
  for (float* x = row; slabs > 0; --slabs, x += pitch) {
    JAXSPEC_UNROLL
    for (int at = 0; at < kPairs; at += kLanes)
      store(x + at, (rounded(x + at) & 0xffff) | rounded(x + kPairs + at) << 16);
  }
  row[kPairs] = scale;
}

void round_queries(float* queries, int count, int head_size) {
  const int slabs = (head_size + kBlock - 1) / kBlock, pitch = slab_pitch(count);
  for (int i = 0; i < count; ++i, queries += kBlock) {
    Floats peaks{};
    const float sum = Total::of(slabs * kBlock, [&](Floats& sums, int at) {
      const Floats magnitudes = abs(load<Floats>(queries + at / kBlock * pitch + at % kBlock));
      peaks = max(peaks, magnitudes), sums += magnitudes;
    });
    round_row(queries, slabs, pitch, scale_for_row(peaks, sum));
  }
}

// Turns the scores into weights, times the scales of their values, and rounds them.
void soften_and_round(const ChunkQuery& q, const float* value_scales) {
  const int pitch = slab_pitch(q.count), pages = q.keys.count;
  Floats* const peaks = reinterpret_cast<Floats*>(q.peaks);
  for (int i = 0; i < q.count; ++i) q.result.maxima[i] = max_lanes(peaks[i])[0];
  for (int i = 0; i < q.count; ++i) {
    const float largest = q.result.maxima[i];
    Total total, sum;
    Floats peak{};
    for (int page = 0; page < pages; ++page) {
      float* scores = q.scores + page * pitch + i * kBlock;
      JAXSPEC_UNROLL
      for (int at = 0; at < kPageTokens; at += kLanes) {
        const Floats weights = weight_of(load<Floats>(scores + at) - largest);
        const Floats scaled = weights * load<Floats>(value_scales + page * kPageTokens + at);
        store(scores + at, scaled);
        total.lanes(at) += weights, peak = max(peak, scaled), sum.lanes(at) += scaled;
      }
    }
    q.result.totals[i] = total.sum();
    q.peaks[i] = scale_for_row(peak, sum.sum());
  }
  for (int i = 0; i < q.count; ++i) round_row(q.scores + i * kBlock, pages, pitch, q.peaks[i]);
}

// As a ColumnProduct, on whole squares and rounded rows.
struct ShortProduct {
  const float* slabs;
  ptrdiff_t pitch;
  const uint8_t* const* squares;
  int square_count;
  const float* cell_scales;  // [kBlock]; may be null.
  float* sums;
  Floats* peaks;
};

template <int kRows>
__attribute__((noinline)) void multiply_short_tile(const ShortProduct& p, int first_row, int cell, Prefetcher& prefetcher) {
  Ints low[kRows] = {}, high[kRows] = {};
  const float* const rows = p.slabs + first_row * kBlock;
  for (int square = 0; square < p.square_count; ++square) {
    const float* x = rows + square * p.pitch;
    const uint8_t* line = p.squares[square] + 4 * cell;
    const Prefetcher::Part ahead = prefetcher.next_part();
    JAXSPEC_ROLLED
    for (ptrdiff_t k = 0, asked = 0; k < kPairs; ++k, line += kPairedLineBytes, asked += 2 * ahead.step) {
      JAXSPEC_UNROLL
      for (int i = 0; i < 4 * kFloatStripe; i += 64) {
        __builtin_prefetch(ahead.near + asked + i);
        if (kLanes < 16) __builtin_prefetch(ahead.far + asked + i, 0, 2);  // At AVX-512's pace it holds up the near ones.
      }
      const Words first = load<Words>(line), second = load<Words>(line + sizeof(Words));
      JAXSPEC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words pair = load<uint32_t>(x + r * kBlock + k) + Words{};
        low[r] = add_short_dot(low[r], first, pair), high[r] = add_short_dot(high[r], second, pair);
      }
    }
  }
  const Pair scales = p.cell_scales ? load<Pair>(p.cell_scales + cell) : Pair{splat(1), splat(1)};
  float* const out = p.sums + first_row * kBlock + cell;
  Floats* const peaks = p.peaks;
  JAXSPEC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float scale = rows[r * kBlock + kPairs];
    const Pair sums{to_floats(low[r]) * scales.low * scale, to_floats(high[r]) * scales.high * scale};
    store(out + r * kBlock, sums.low), store(out + r * kBlock + kLanes, sums.high);
    if (peaks) peaks[first_row + r] = max(peaks[first_row + r], max(sums.low, sums.high));
  }
}

template <int kRows = kFloatRows>
JAXSPEC_INLINE void multiply_short_tile_of(int rows, const ShortProduct& p, int first_row, int cell, Prefetcher& prefetcher) {
  if (rows == kRows) multiply_short_tile<kRows>(p, first_row, cell, prefetcher);
  else if constexpr (kRows > 1) multiply_short_tile_of<kRows - 1>(rows, p, first_row, cell, prefetcher);
}

void multiply_shorts(int rows, const ShortProduct& p, Prefetcher& prefetcher) {
  for (int row = 0, tiles = tiles_for(rows); tiles > 0; --tiles) {
    const int tile = (rows - row) / tiles;
    for (int cell = 0; cell < kBlock; cell += kFloatStripe) multiply_short_tile_of(tile, p, row, cell, prefetcher);
    row += tile;
  }
}

// Takes queries from `round_queries`. Values that a query does not see may be any bits, since their weight is 0.
void attend_in_shorts(const ChunkQuery& q) {
  const int head_squares = (q.head_size + kBlock - 1) / kBlock, pages = q.keys.count, pitch = slab_pitch(q.count);
  const SquareLists squares(q, head_squares, kShortSquareBytes);
  Prefetcher prefetcher(squares.in_use_order + kSquaresAhead, squares.in_memory_order, kShortSquareBytes,
                        passes_over_column<CacheType::kF16>(q.count));
  const uint8_t* const* column = squares.in_use_order;
  alignas(64) float key_scales[kPageTokens], value_scales[kChunkTokens];

  Floats* const peaks = reinterpret_cast<Floats*>(q.peaks);
  for (int i = 0; i < q.count; ++i) peaks[i] = splat(kNoScore);
  for (int page = 0; page < pages; ++page, column += head_squares) {
    read_scales(column[0], key_scales, value_scales + page * kPageTokens);
    const bool seen_by_all = is_seen_by_all(q, page);
    float* scores = q.scores + page * pitch;
    multiply_shorts(q.count, {q.queries, pitch, column, head_squares, key_scales, scores, seen_by_all ? peaks : nullptr}, prefetcher);
    if (!seen_by_all) mask_page(q, page, scores, peaks);
  }
  soften_and_round(q, value_scales);
  for (int index = 0; index < head_squares; ++index, column += pages)
    multiply_shorts(q.count, {q.scores, pitch, column, pages, nullptr, q.result.outputs + index * pitch, nullptr}, prefetcher);
}

}  // namespace
}  // namespace jaxspec
