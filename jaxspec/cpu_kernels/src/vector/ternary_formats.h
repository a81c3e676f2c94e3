// How the ternary types unpack: each weight is its block's factor times -1, 0 or 1.
#pragma once

#include "formats.h"

namespace jaxspec {
namespace {

template <>
struct Format<WeightType::TQ2_0> : Coding<2, 1> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int, int) { return fields.half(64); }
  static JAXSPEC_INLINE Words codes(Fields fields, int n, int i) { return bits<2>(fields.word(32 * (n / 4) + 4 * i), 2 * (n % 4)); }
};

// A byte is a fraction of 256, and its digits in base 3 are codes.
JAXSPEC_INLINE Words ternary_digits(Words fractions, int place) {
  static constexpr uint16_t kPowers[] = {1, 3, 9, 27, 81};
  const Shorts even = (Shorts)fractions * kPowers[place] & 255, odd = ((Shorts)fractions >> 8) * kPowers[place] & 255;
  return (Words)(even * 3 >> 8 | (odd * 3 & 0x300));
}

// Runs of 32, 16 and 4 bytes each give all their first digits, then their second ones, and so on.
template <>
struct Format<WeightType::TQ1_0> : Coding<2, 1> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int, int) { return fields.half(52); }
  static JAXSPEC_INLINE Words codes(Fields fields, int n, int i) {
    const int half = 2 * (n - 5) + i / 4;  // Counted from the second run's first 16 weights.
    const int offset = half < 0 ? 4 * i : half < 5 ? 32 + i % 4 * 4 : 48;
    return ternary_digits(fields.word(offset), half < 0 ? n : half < 5 ? half : i % 4);
  }
};

}  // namespace
}  // namespace jaxspec
