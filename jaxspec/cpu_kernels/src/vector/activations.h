// Rounds activations to 8 bits. Every instruction set rounds alike, to what the most restricted of them can multiply.
#pragma once

#if defined(__AVX512VNNI__)
#include "../isa/avx512_winograd.h"
#define JAXSPEC_HAS_WINOGRAD true
#else
#define JAXSPEC_HAS_WINOGRAD false
#endif

namespace jaxspec {
namespace {

// Codes of up to 4 bits take activations within 120, as Winograd's product needs. Longer codes take them within 127,
// and the sum of each neighbouring pair too, so that x86 without VNNI never saturates a 16-bit lane.
constexpr bool bounds_pairs(int code_bits) { return code_bits > 4; }

template <bool kBoundsPairs>
JAXSPEC_INLINE Floats peaks_of_block(const float* x) {
  Floats peak{};
  JAXSPEC_UNROLL
  for (int at = 0; at < kBlock; at += kLanes) {
    const Floats values = load<Floats>(x + at);
    peak = max(peak, kBoundsPairs ? max(abs(values), abs(values + swap_lanes<1>(values))) : abs(values));
  }
  return peak;
}

// Takes kLanes blocks at a time, so that a vector holds their scales or their sums.
template <int kZero, int kParts, bool kBoundsPairs>
void quantize(const float* x, int columns, ActivationBlock* blocks, int stride) {
  constexpr int kVectors = kBlock / kLanes;
  constexpr float kLargest = kBoundsPairs ? 127 : 120;
  constexpr bool kHasOwnTerm = kSignedBytes ? kZero == 128 : JAXSPEC_HAS_WINOGRAD && !kBoundsPairs;
  Floats peaks[kLanes] = {}, sums[kParts][kLanes] = {}, own_terms[kLanes] = {};
  for (int left = columns / kBlock; left > 0; left -= kLanes, x += kLanes * kBlock, blocks += kLanes * stride) {
    const int count = left < kLanes ? left : kLanes;
    for (int b = 0; b < count; ++b) peaks[b] = peaks_of_block<kBoundsPairs>(x + b * kBlock);
    const Floats scales = max(reduce_each<max>(peaks), splat(1e-30f)) * (1.f / kLargest), inverses = 1.f / scales;
    for (int b = 0; b < count; ++b) {
      Floats rounded[kVectors];
      JAXSPEC_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        rounded[i] = round(load<Floats>(x + b * kBlock + i * kLanes) * inverses[b]);
        store_int8(blocks[b * stride].values + i * kLanes, to_ints(rounded[i]));
        Floats& sum = sums[i * kParts / kVectors][b];
        sum = i * kParts % kVectors ? sum + rounded[i] : rounded[i];
      }
#if JAXSPEC_HAS_WINOGRAD
      if constexpr (kHasOwnTerm) own_terms[b] = Winograd::own_terms(rounded);
#else
      if constexpr (kHasOwnTerm) own_terms[b] = sums[0][b] * float{kZero};  // What reading the codes as signed leaves out.
#endif
      blocks[b * stride].scale = scales[b];
    }
    for (int part = 0; part < kParts; ++part) {
      const Floats offsets = reduce_each<add>(sums[part]) * -kZero * scales;
      for (int b = 0; b < count; ++b) blocks[b * stride].offsets[part] = offsets[b];
    }
    if constexpr (kHasOwnTerm) {
      const Ints terms = to_ints(reduce_each<add>(own_terms));
      for (int b = 0; b < count; ++b) blocks[b * stride].own_term = terms[b];
    }
  }
}

}  // namespace
}  // namespace jaxspec
