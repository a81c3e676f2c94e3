// Rearranges GGUF's blocks of the codebook types, already interleaved, into the layout of `CodebookFormat`.
#pragma once

#include "../kernels.h"
#include "codebook_formats.h"

namespace jaxspec {
namespace {

// 32 weights of each lane's row.
struct CodebookFields {
  Words low[2], high[2];  // Of the indices, a byte each.
  Words signs;            // Bit i belongs to weight i; or in IQ1_M, byte i to entry i.
  Words scales[2];
};

// The lowest four fields of kBits bits, each in a byte of its own.
template <int kBits>
JAXSPEC_INLINE Words spread_to_bytes(Words x) {
  Words spread{};
  JAXSPEC_UNROLL
  for (int i = 0; i < 4; ++i) spread |= (x >> (kBits * i) & ((1 << kBits) - 1)) << (8 * i);
  return spread;
}

// Seven signs in each byte. The eighth makes the number of negative weights even.
JAXSPEC_INLINE Words with_eighth_signs(Words seven) {
  Words parity = seven ^ seven >> 4;
  parity ^= parity >> 2;
  return seven | bits<1>(parity ^ parity >> 1, 0, 7);
}

// Bytes 0 and 2 of each word.
JAXSPEC_INLINE Words even_bytes(Words first, Words second) {
  return byte_of(first, 0) | byte_of(first, 2) << 8 | byte_of(second, 0) << 16 | byte_of(second, 2) << 24;
}

// The n-th of an array of narrow fields.
template <int kBits>
JAXSPEC_INLINE Words field_of(Fields stored, int offset, int n) {
  return stored.word(offset + n * kBits / 32 * 4) >> (n * kBits % 32) & ((1 << kBits) - 1);
}

template <WeightType kType>
JAXSPEC_INLINE CodebookFields read_fields(Fields stored, int n) {
  CodebookFields out{};
  if constexpr (kType == WeightType::IQ1_S) {
    const Words rest = field_of<16>(stored, 34, n);
    out.low[0] = stored.word(2 + 4 * n);
    out.high[0] = spread_to_bytes<3>(rest);
    out.scales[0] = rest >> 12;
  } else if constexpr (kType == WeightType::IQ1_M) {
    const Words rest = spread_to_bytes<4>(field_of<16>(stored, 32, n));
    const Words scales = field_of<16>(stored, 48, n / 2) >> (n % 2 * 6);
    out.low[0] = stored.word(4 * n);
    out.high[0] = bits<3>(rest, 0);
    out.signs = bits<1>(rest, 3);
    out.scales[0] = scales & 7, out.scales[1] = scales >> 3 & 7;
  } else if constexpr (kType == WeightType::IQ2_XXS) {
    const Words rest = stored.word(6 + 8 * n);
    out.low[0] = stored.word(2 + 8 * n);
    out.signs = with_eighth_signs(spread_to_bytes<7>(rest));
    out.scales[0] = rest >> 28;
  } else if constexpr (kType == WeightType::IQ2_XS) {
    const Words first = stored.word(2 + 8 * n), second = stored.word(6 + 8 * n), rest = even_bytes(first >> 8, second >> 8);
    out.low[0] = even_bytes(first, second);
    out.high[0] = bits<1>(rest, 0);
    out.signs = with_eighth_signs(bits<7>(rest, 1));
    for (int part = 0; part < 2; ++part) out.scales[part] = field_of<4>(stored, 66, 2 * n + part);
  } else if constexpr (kType == WeightType::IQ2_S) {
    out.low[0] = stored.word(2 + 4 * n);
    out.high[0] = spread_to_bytes<2>(field_of<8>(stored, 66, n));
    out.signs = stored.word(34 + 4 * n);
    for (int part = 0; part < 2; ++part) out.scales[part] = field_of<4>(stored, 74, 2 * n + part);
  } else if constexpr (kType == WeightType::IQ3_XXS) {
    const Words rest = stored.word(66 + 4 * n);
    for (int i = 0; i < 2; ++i) out.low[i] = stored.word(2 + 8 * n + 4 * i);
    out.signs = with_eighth_signs(spread_to_bytes<7>(rest));
    out.scales[0] = rest >> 28;
  } else {
    static_assert(kType == WeightType::IQ3_S);
    for (int i = 0; i < 2; ++i) {
      out.low[i] = stored.word(2 + 8 * n + 4 * i);
      out.high[i] = spread_to_bytes<1>(field_of<4>(stored, 66, 2 * n + i));
    }
    out.signs = stored.word(74 + 4 * n);
    out.scales[0] = field_of<4>(stored, 106, n);
  }
  return out;
}

template <WeightType kType>
JAXSPEC_INLINE void copy_factors(Fields stored, uint8_t* to) {
  if constexpr (kType == WeightType::IQ1_M) {  // Its float16 is scattered over the tops of four shorts.
    Words factors{};
    for (int i = 0; i < 4; ++i) factors |= field_of<4>(stored, 48, 4 * i + 3) << (4 * i);
    for (int lane = 0; lane < kLanes; ++lane) store<uint16_t>(to + 2 * lane, factors[lane]);
  } else {
    std::memcpy(to, stored.at(0), 2 * kLanes);
  }
}

// Exchanges the bits in `mask` with those `distance` above them.
JAXSPEC_INLINE Words swap_bits(Words x, uint32_t mask, int distance) {
  const Words differing = (x ^ x >> distance) & mask;
  return x ^ differing ^ differing << distance;
}

// Moves the sign of weight 8e + 4h + j to bit 4h + e of byte j, where one shift brings it beside its level.
JAXSPEC_INLINE Words regroup_signs(Words signs) { return swap_bits(swap_bits(signs, 0x00aa00aa, 7), 0x0000cccc, 14); }

template <WeightType kType>
void rearrange_codebook_block(Fields stored, uint8_t* packed) {
  using F = Format<kType>;
  Words words[F::kFactorAt / 4] = {};
  for (int n = 0; n < 8; ++n) {
    const CodebookFields fields = read_fields<kType>(stored, n);
    for (int i = 0; i < F::kIndexWords; ++i) {
      const int word = F::kIndexWords * n + i;
      words[word] = fields.low[i];
      if constexpr (F::kHasPair) words[F::kPairsAt / 4 + word / 4] |= bits<2>(fields.high[i], 0) << (word % 4 * 2);
      if constexpr (F::kHasSingle)
        words[F::kSinglesAt / 4 + word / 8] |= bits<1>(fields.high[i], F::kHasPair ? 2 : 0) << (word % 8);
    }
    if constexpr (F::kSigns == Signs::kEachWeight) words[F::kSignsAt / 4 + n] = regroup_signs(fields.signs);
    if constexpr (F::kSigns == Signs::kEachEntry) words[F::kSignsAt / 4] |= fields.signs << n;
    for (int part = 0; part < F::kParts; ++part) words[F::kScalesAt / 4 + part] |= fields.scales[part] << (4 * n);
  }
  for (int i = 0; i < F::kSignsAt / 4; ++i) words[i] = in_search_order(words[i]);
  std::memcpy(packed, words, sizeof words);
  copy_factors<kType>(stored, packed + sizeof words);
}

}  // namespace
}  // namespace jaxspec
