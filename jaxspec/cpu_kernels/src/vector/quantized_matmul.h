// Quantised weights times 8-bit activations. Each output sums its blocks in order, with the same
// operations in the register tile and the wide loop, so a row's result never depends on the others.
#pragma once

#include "activations.h"
#include "rearranging.h"

namespace jaxspec {
namespace {

template <class F>
constexpr bool kShiftedToSigned = kSignedBytes && F::kBits == 8;

// What a block's offset multiplies the activations' sum by.
template <class F>
constexpr int kOffsetFactor = F::kHasMinimum ? 1 : F::kZero;

// Of 32 columns of one tile.
template <class F>
struct Factors {
  Floats scales[F::kParts], minima[F::kParts];

  JAXSPEC_INLINE void read(Fields fields, int n) {
    JAXSPEC_UNROLL
    for (int part = 0; part < F::kParts; ++part) {
      scales[part] = F::scale(fields, n, part);
      if constexpr (F::kHasMinimum) minima[part] = F::minimum(fields, n, part);
    }
  }
};

// Those of kWidth tiles, of which each is kLanes weight rows. Rows lie a panel apart.
using RowSums = Floats[kPanel / kLanes];

template <class F, int kRows, int kWidth>
JAXSPEC_INLINE void scale_and_add(const Ints (*products)[kWidth], const Factors<F>* factors, int part, const ActivationBlock* x, RowSums* sums) {
  JAXSPEC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats scale = splat(x[r].scale), offset = splat(x[r].offsets[part]);
    JAXSPEC_UNROLL
    for (int t = 0; t < kWidth; ++t) {
      const Floats product = to_floats(products[r][t]);
      Floats& sum = sums[r][t];
      if constexpr (F::kHasMinimum) sum = fma(product * scale, factors[t].scales[part], fma(offset, factors[t].minima[part], sum));
      else sum = fma(fma(product, scale, offset), factors[t].scales[part], sum);
    }
  }
}

// Adds the products of 32 columns, whose i-th word of codes in tile t is codes(i, t).
template <class F, int kRows, int kWidth, class Codes>
JAXSPEC_INLINE void add_strip(const Codes& codes, const Factors<F>* factors, const ActivationBlock* x, RowSums* sums) {
  constexpr int kWords = 8 / F::kParts;
  JAXSPEC_UNROLL
  for (int part = 0; part < F::kParts; ++part) {
    const auto words = [&](int i, int t) JAXSPEC_INLINE_LAMBDA {
      return codes(part * kWords + i, t) ^ (kShiftedToSigned<F> ? 128 * kEachByte : 0);
    };
    Ints products[kRows][kWidth];
    JAXSPEC_UNROLL
    for (int i = 0; i < kRows * kWidth; ++i) products[i / kWidth][i % kWidth] = Ints{} + (kShiftedToSigned<F> ? x[i / kWidth].own_term : 0);
    dot<F::kBits, kWords, kRows, kIsZipped<F>>(words, x, 4 * part * kWords, products);
    scale_and_add<F, kRows>(products, factors, part, x, sums);
  }
}

// 32 columns of kWidth neighbouring tiles, unpacked.
template <WeightType kType, int kWidth = kTiles>
struct Strip {
  Words codes[kWidth][8];
  Factors<Format<kType>> factors[kWidth];

  JAXSPEC_INLINE Strip(const uint8_t* stored, size_t tile_bytes, int n) {
    JAXSPEC_UNROLL
    for (int t = 0; t < kWidth; ++t) {
      factors[t].read({stored + t * tile_bytes}, n);
      unpack_codes<kType>({stored + t * tile_bytes}, n, codes[t]);
    }
  }

  template <int kRows>
  JAXSPEC_INLINE void add_products(const ActivationBlock* x, RowSums* sums) const {
    add_strip<Format<kType>, kRows, kWidth>([this](int i, int t) JAXSPEC_INLINE_LAMBDA { return codes[t][i]; }, factors, x, sums);
  }
};

#if JAXSPEC_HAS_WINOGRAD
// The same sums, by fewer multiplications. Fewer rows than these do not repay the preparing of the weights.
constexpr int kLeastWinogradRows = 8;

template <WeightType kType>
struct WinogradStrip : Strip<kType> {
  Winograd paired;

  JAXSPEC_INLINE WinogradStrip(const uint8_t* stored, size_t tile_bytes, int n) : Strip<kType>(stored, tile_bytes, n), paired(this->codes) {}

  template <int kRows>
  JAXSPEC_INLINE void add_products(const ActivationBlock* x, RowSums* sums) const {
    Ints products[kRows][kTiles];
    paired.dot<kRows>(x, products);
    scale_and_add<Format<kType>, kRows>(products, this->factors, 0, x, sums);
  }
};
#endif

// Walks the stored blocks of kWidth tiles. Each tile is its own stream through memory: a core reads two faster than one.
template <WeightType kType, int kWidth>
class Blocks {
 public:
  static constexpr int kStrips = layout_of(kType).values / kBlock, kBytes = layout_of(kType).bytes * kLanes;

  JAXSPEC_INLINE Blocks(const uint8_t* weights, size_t tile_bytes) : at_(weights), end_(weights + tile_bytes), tile_bytes_(tile_bytes) {
    // A K type's fields are not read in order, so more of its block must have arrived.
    const size_t lead = prefetch_distance() / kWidth + (kStrips > 1 ? kBytes / 2 : 0);
    const uint8_t* group = weights + lead / tile_bytes * kWidth * tile_bytes;
    wanted_ = group + (lead % tile_bytes + kBytes / 2) / kBytes * kBytes, wanted_end_ = group + tile_bytes;
    wrap();
  }

  JAXSPEC_INLINE bool remain() const { return at_ != end_; }
  JAXSPEC_INLINE void advance() { at_ += kBytes, wanted_ += kBytes, wrap(); }

  JAXSPEC_INLINE const uint8_t* stored() const {
    const uint8_t* stored = at_;
    asm volatile("" : "+r"(stored));  // Or the compiler keeps fields for the next strip in registers that the rows need.
    return stored;
  }

  // Asks for one of kSteps parts of the n-th strip of a later block.
  template <int kSteps = 1>
  JAXSPEC_INLINE void ask(int n, int tile, int step = 0) const {
    constexpr int kLines = (kBytes / kStrips + 63) / 64;
    const uint8_t* strip = wanted_ + tile * tile_bytes_ + n * (kBytes / kStrips);
    if (kSteps == 1) return prefetch<kBytes / kStrips>(strip);
    JAXSPEC_UNROLL
    for (int line = kLines * step / kSteps; line < kLines * (step + 1) / kSteps; ++line) prefetch<64>(strip + 64 * line);
  }

 private:
  // Past a tile's end, its stream goes on in the same tile of the next group.
  JAXSPEC_INLINE void wrap() {
    if (wanted_ == wanted_end_) wanted_ += (kWidth - 1) * tile_bytes_, wanted_end_ += kWidth * tile_bytes_;
  }

  const uint8_t *at_, *end_, *wanted_, *wanted_end_;
  size_t tile_bytes_;
};

// For few rows: their integer sums stay in registers, and each word is unpacked just before its use.
template <WeightType kType, int kRows = kTileRows>
__attribute__((noinline)) void multiply_tile(const uint8_t* weights, size_t tile_bytes, const ActivationBlock* x, int rows, float* out) {
  using F = Format<kType>;
  if constexpr (kRows > 1)
    if (rows < kRows) return multiply_tile<kType, kRows - 1>(weights, tile_bytes, x, rows, out);
  constexpr bool kHoldsSums = kLanes == 16 || kRows <= 2;  // Otherwise they would be spilled.
  RowSums own[kRows] = {}, *const sums = kHoldsSums ? own : reinterpret_cast<RowSums*>(out);
  for (Blocks<kType, kTiles> blocks(weights, tile_bytes); blocks.remain(); blocks.advance()) {
    constexpr int kStrips = blocks.kStrips;
    Factors<F> factors[kStrips][kTiles];
    const uint8_t* const block = blocks.stored();
    JAXSPEC_UNROLL
    for (int i = 0; i < kStrips * kTiles; ++i) factors[i % kStrips][i / kStrips].read({block + i / kStrips * tile_bytes}, i % kStrips);
    JAXSPEC_ROLLED
    for (int step = 0; step < kStrips / F::kUnrolled; ++step) {
      JAXSPEC_UNROLL
      for (int within = 0; within < F::kUnrolled; ++within, x += kRows) {
        const int n = step * F::kUnrolled + within;
        constexpr bool kSpreads = kLanes == 16;  // Its strips have so many lines that asking at once stalls the core.
        const uint8_t* stored = blocks.stored();
        JAXSPEC_UNROLL
        for (int t = 0; t < kTiles && !kSpreads; ++t) blocks.ask(n, t);
        const auto codes = [&](int i, int t) JAXSPEC_INLINE_LAMBDA {
          if (kSpreads) blocks.template ask<8>(n, t, i);
          return F::codes({stored + t * tile_bytes}, n, i);
        };
        add_strip<F, kRows, kTiles>(codes, factors[n], x, sums);
      }
    }
  }
  JAXSPEC_UNROLL
  for (int i = 0; kHoldsSums && i < kRows * kTiles; ++i) store(out + i / kTiles * kPanel + i % kTiles * kLanes, own[i / kTiles][i % kTiles]);
}

// For more rows: a strip's weights stay in registers while every row passes them.
template <WeightType kType, int kWidth = kTiles, class Unpacked = Strip<kType, kWidth>>
void multiply_wide(const uint8_t* weights, size_t tile_bytes, const ActivationBlock* x, int rows, float* out) {
  for (Blocks<kType, kWidth> blocks(weights, tile_bytes); blocks.remain(); blocks.advance()) {
    const auto pass_rows = [&](int n) JAXSPEC_INLINE_LAMBDA {
      JAXSPEC_UNROLL
      for (int t = 0; t < kWidth; ++t) blocks.ask(n, t);
      const Unpacked strip(blocks.stored(), tile_bytes, n);
      const ActivationBlock* const end = x + rows;
      RowSums* sums = reinterpret_cast<RowSums*>(out);
      if (rows % kRowsAtOnce) {
        strip.template add_products<1>(x, sums);
        ++x, ++sums;
        if (x == end) return;
      }
      do {
        strip.template add_products<kRowsAtOnce>(x, sums);
        x += kRowsAtOnce, sums += kRowsAtOnce;
      } while (x != end);
    };
    if constexpr (has_codebook(kType)) {  // Unrolled, its long look-ups are slower to run and to compile.
      JAXSPEC_ROLLED
      for (int n = 0; n < blocks.kStrips; ++n) pass_rows(n);
    } else {
      JAXSPEC_UNROLL
      for (int n = 0; n < blocks.kStrips; ++n) pass_rows(n);
    }
  }
}

// With AVX2's 16 registers, the codes of one tile would be spilled during the look-ups of the next.
template <WeightType kType>
void multiply_tile_by_tile(const uint8_t* weights, size_t tile_bytes, const ActivationBlock* x, int, float* sums) {
  for (int t = 0; t < kTiles; ++t) multiply_wide<kType, 1>(weights + t * tile_bytes, tile_bytes, x, 1, sums + t * kLanes);
}

template <WeightType kType>
void multiply_quantized(const uint8_t* weights, int columns, const void* activations, int rows, float* sums) {
  const size_t tile_bytes = row_bytes(kType, columns) * kLanes;
  auto multiply = multiply_wide<kType>;
#if JAXSPEC_HAS_WINOGRAD
  if constexpr (kType == WeightType::Q4_K || kType == WeightType::Q4_0)
    if (adds_beside_multiplying && rows >= kLeastWinogradRows) multiply = multiply_wide<kType, kTiles, WinogradStrip<kType>>;
#endif
  if constexpr (Format<kType>::kIsTiled)
    if (rows <= kTileRows) multiply = multiply_tile<kType>;
  if constexpr (has_codebook(kType) && kLanes == 8)
    if (rows == 1) multiply = multiply_tile_by_tile<kType>;
  std::memset(sums, 0, rows * kPanel * sizeof(float));
  for (int output = 0; output < kPanel; output += kTiles * kLanes, weights += kTiles * tile_bytes)
    multiply(weights, tile_bytes, static_cast<const ActivationBlock*>(activations), rows, sums + output);
}

template <WeightType kType>
void dequantize_quantized_row(const uint8_t* weights, int columns, int row, float* out) {
  using F = Format<kType>;
  const int lane = row % kLanes;
  weights += row_bytes(kType, columns) * (row - lane);
  for (int column = 0; column < columns; column += kBlock) {
    Strip<kType, 1> strip(weights + row_bytes(kType, column) * kLanes, 0, column % layout_of(kType).values / kBlock);
    if constexpr (kIsZipped<F>)
      for (int i = 0; i < 8; i += 2) unzip(strip.codes[0] + i);
    for (int i = 0; i < kBlock; ++i) {
      const int code = strip.codes[0][i / 4][lane] >> (8 * (i % 4)) & 255, part = i * F::kParts / kBlock;
      out[column + i] = strip.factors->scales[part][lane] * float(code - F::kZero);
      if constexpr (F::kHasMinimum) out[column + i] -= strip.factors->minima[part][lane];
    }
  }
}

}  // namespace
}  // namespace jaxspec
