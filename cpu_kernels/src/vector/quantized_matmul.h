// Quantised weights times 8-bit activations. Each output sums its blocks in order, and the number
// of rows only sets the length of a loop, so a row's result never depends on the others.
#pragma once

#include "formats.h"

namespace jaxspec {
namespace {

// The scale bounds each value and also the sum of each neighbouring pair. That costs a little
// precision, and lets x86 multiply unsigned 8-bit weights without saturating a 16-bit lane.
template <int kZero, int kParts>
void quantize(const float* x, int columns, ActivationBlock* blocks, int stride) {
  constexpr int kVectors = kBlock / kLanes;
  for (int at = 0; at < columns; at += kBlock, blocks += stride) {
    Floats values[kVectors], peak{}, sums[kParts] = {};
    JAXSPEC_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      values[i] = load<Floats>(x + at + i * kLanes);
      peak = max(peak, max(abs(values[i]), abs(values[i] + swap_lanes<1>(values[i]))));
    }
    const Floats scale = max(max_lanes(peak), splat(1e-30f)) * (1.f / 127);
    const float inverse = 1.f / scale[0];
    JAXSPEC_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Floats rounded = round(values[i] * inverse);
      store_int8(blocks->values + i * kLanes, to_ints(rounded));
      sums[i * kParts / kVectors] += rounded;
    }
    blocks->scale = scale[0];
    JAXSPEC_UNROLL
    for (int part = 0; part < kParts; ++part) blocks->offsets[part] = sum_lanes(sums[part])[0] * -kZero * scale[0];
  }
}

template <class F>
constexpr bool kShiftedToSigned = kSignedBytes && F::kBits == 8;

// What a block's offset multiplies the activations' sum by.
template <class F>
constexpr int kOffsetFactor = F::kHasMinimum ? 1 : F::kZero - (kShiftedToSigned<F> ? 128 : 0);

template <class F>
JAXSPEC_INLINE Floats add_block(const Unpacked& weights, const ActivationBlock& x, Floats sum) {
  constexpr int kWords = 8 / F::kParts;
  JAXSPEC_UNROLL
  for (int part = 0; part < F::kParts; ++part) {
    const Floats product = to_floats(dot<F::kBits, kWords>(weights.codes + part * kWords, x.values + 4 * part * kWords));
    if constexpr (F::kHasMinimum)
      sum = fma(product * x.scale, weights.scales[part], fma(splat(x.offsets[part]), weights.minima[part], sum));
    else
      sum = fma(fma(product, splat(x.scale), splat(x.offsets[part])), weights.scales[part], sum);
  }
  return sum;
}

// A block's weights are unpacked once and stay in registers while every row passes them.
template <WeightType kType>
void multiply_quantized(const uint8_t* weights, int columns, const void* activations, int rows, float* sums) {
  using F = Format<kType>;
  constexpr int kValues = layout_of(kType).values, kBlocks = kValues / kBlock;
  constexpr int kStripeBytes = layout_of(kType).bytes * kStripe;
  for (int i = 0; i < rows * kPanel; i += kLanes) store(sums + i, Floats{});
  for (int output = 0; output < kPanel; output += kStripe) {
    const ActivationBlock* x = static_cast<const ActivationBlock*>(activations);
    for (int column = 0; column < columns; column += kValues, weights += kStripeBytes) {
      JAXSPEC_UNROLL
      for (int n = 0; n < kBlocks; ++n) {
        prefetch_ahead<kStripeBytes / kBlocks>(weights + n * (kStripeBytes / kBlocks));
        Unpacked tiles[kTiles];
        JAXSPEC_UNROLL
        for (int t = 0; t < kTiles; ++t) {
          F::unpack({weights, t * kLanes}, n, tiles[t]);
          if constexpr (kShiftedToSigned<F>) {
            JAXSPEC_UNROLL
            for (int i = 0; i < 8; ++i) tiles[t].codes[i] ^= 128 * kEachByte;
          }
        }
        float* sum = sums + output;
        const ActivationBlock* const end = x + rows;
        do {
          Floats updated[kTiles];
          JAXSPEC_UNROLL
          for (int t = 0; t < kTiles; ++t) updated[t] = add_block<F>(tiles[t], *x, load<Floats>(sum + t * kLanes));
          JAXSPEC_UNROLL
          for (int t = 0; t < kTiles; ++t) store(sum + t * kLanes, updated[t]);
          sum += kPanel;
        } while (++x != end);
      }
    }
  }
}

template <WeightType kType>
void dequantize_quantized_row(const uint8_t* weights, int columns, int row, float* out) {
  using F = Format<kType>;
  constexpr int kValues = layout_of(kType).values;
  const int lane = row % kLanes;
  weights += row_bytes(kType, columns) * (row - row % kStripe);
  for (int column = 0; column < columns; column += kBlock) {
    Unpacked block{};
    const uint8_t* stripe = weights + row_bytes(kType, column) * kStripe;
    F::unpack({stripe, row % kStripe - lane}, column % kValues / kBlock, block);
    for (int i = 0; i < kBlock; ++i) {
      const int code = block.codes[i / 4][lane] >> (8 * (i % 4)) & 255, part = i * F::kParts / kBlock;
      out[column + i] = block.scales[part][lane] * float(code - F::kZero) - block.minima[part][lane];
    }
  }
}

}  // namespace
}  // namespace jaxspec
