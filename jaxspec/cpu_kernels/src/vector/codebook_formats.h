// How the IQ1, IQ2 and IQ3 types unpack. An index picks a codebook entry, which gives 4 or 8 weights a level each.
// A sign then negates a level, or in IQ1 the small amount that is added to it.
// Repacking gives all these types one layout (see codebook_packing.h), in which that takes few instructions.
#pragma once

#include "formats.h"

#if defined(__AVX512BW__)
#include "../isa/avx512_codebook_search.h"
#else
#include "codebook_search.h"
#endif

namespace jaxspec {
namespace {

enum class Signs { kEachWeight, kEachEntry, kInScale };

// Each family has the codes of its levels, and after them those under a set sign. `kUnit` is the weight of one step
// of a code, with a factor and a scale of 1.
struct Iq1Levels {
  static constexpr int kEntrySize = 8, kCodeBits = 5, kZeroCode = 16;
  static constexpr float kUnit = 0.125f;
  static constexpr uint8_t kCodes[16] = {16 - 7, 16 + 1, 16 + 9, 0, 16 - 9, 16 - 1, 16 + 7};
};

struct Iq2Levels {
  static constexpr int kEntrySize = 8, kCodeBits = 7, kZeroCode = 64;
  static constexpr float kUnit = 0.125f;
  static constexpr uint8_t kCodes[16] = {64 + 8, 64 + 25, 64 + 43, 0, 64 - 8, 64 - 25, 64 - 43};
};

struct Iq3XxsLevels {
  static constexpr int kEntrySize = 4, kCodeBits = 6, kZeroCode = 32;
  static constexpr float kUnit = 0.5f;
  static constexpr uint8_t kCodes[16] = {34, 38, 42, 46, 50, 54, 58, 63, 30, 26, 22, 18, 14, 10, 6, 1};
};

struct Iq3SLevels {
  static constexpr int kEntrySize = 4, kCodeBits = 5, kZeroCode = 16;
  static constexpr float kUnit = 1;
  static constexpr uint8_t kCodes[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};
};

// The low half of each byte, for `look_up`. The byte's top bit is clear, and x86 ignores the three below it.
JAXSPEC_INLINE Words low_halves(Words x) {
#if defined(__AVX2__)
  return x;
#else
  return bits<4>(x, 0);
#endif
}

template <WeightType kType, class Levels, int kBitsOfIndex, int kPartCount, Signs kSignsOf = Signs::kEachWeight>
struct CodebookFormat : Coding<Levels::kCodeBits, Levels::kZeroCode, kPartCount> {
  static constexpr Signs kSigns = kSignsOf;
  static constexpr int kIndexWords = 8 / Levels::kEntrySize;  // For 32 weights: a word holds four indices' low bytes.
  // An index's further bits lie in the same byte of another word: two in a plane of pairs, and an odd one in a plane
  // of single bits.
  static constexpr bool kHasPair = kBitsOfIndex >= 10, kHasSingle = kBitsOfIndex % 2 == 1;

  // The offsets of a packed block's fields. Each scale takes 4 bits.
  static constexpr int kPairsAt = 32 * kIndexWords;
  static constexpr int kSinglesAt = kPairsAt + (kHasPair ? 8 * kIndexWords : 0);
  static constexpr int kSignsAt = kSinglesAt + (kHasSingle ? 4 * kIndexWords : 0);
  static constexpr int kScalesAt = kSignsAt + (kSigns == Signs::kEachWeight ? 32 : kSigns == Signs::kEachEntry ? 4 : 0);
  static constexpr int kFactorAt = kScalesAt + 4 * kPartCount;
  static_assert(kFactorAt + 2 == layout_of(kType).bytes);

  static JAXSPEC_INLINE Floats scale(Fields fields, int n, int part) {
    const Words steps = fields.word(kScalesAt + 4 * part) >> (4 * n) & (kSigns == Signs::kInScale ? 7 : 15);
    return fields.half(kFactorAt) * fma(to_floats(steps), splat(2 * Levels::kUnit), splat(Levels::kUnit));
  }

  static JAXSPEC_INLINE void all_codes(Fields fields, int n, Words* codes) {
    Words entries[4 * kIndexWords];
    JAXSPEC_UNROLL
    for (int i = 0; i < kIndexWords; ++i) {
      const int word = kIndexWords * n + i;
      find_entries<kBitsOfIndex, Levels::kEntrySize>(codebooks[static_cast<int>(kType)], fields.at(4 * word),
                                                     high_index_bits(fields, word), entries + 4 * i);
    }
    if constexpr (Levels::kEntrySize == 4) {
      JAXSPEC_UNROLL
      for (int i = 0; i < 8; ++i)
        codes[i] = look_up(Levels::kCodes, entries[i] | bits<1>(fields.word(kSignsAt + 4 * n), i / 2 + i % 2 * 4, 3));
    } else {
      JAXSPEC_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Words both = entries[i] | (signs_of_entry(fields, n, i) & 0x44444444);
        codes[2 * i] = look_up(Levels::kCodes, low_halves(both));
        codes[2 * i + 1] = look_up(Levels::kCodes, low_halves(both >> 4));
      }
    }
  }

 private:
  static JAXSPEC_INLINE Words high_index_bits(Fields fields, unsigned word) {
    Words high{};
    if constexpr (kHasPair) high = bits<2>(fields.word(kPairsAt + word / 4 * 4), word % 4 * 2);
    if constexpr (kHasSingle) high |= bits<1>(fields.word(kSinglesAt + word / 8 * 4), word % 8) << (kHasPair ? 2 : 0);
    return high;
  }

  // With each weight's sign in bit 2 of its half byte.
  static JAXSPEC_INLINE Words signs_of_entry(Fields fields, int n, int entry) {
    if constexpr (kSigns == Signs::kEachWeight) {
      const Words signs = fields.word(kSignsAt + 4 * n);
      return entry < 2 ? signs << (2 - entry) : signs >> (entry - 2);
    } else {
      const Words on_top = kSigns == Signs::kEachEntry ? fields.word(kSignsAt) << (31 - 8 * entry - n)
                                                       : fields.word(kScalesAt) << (28 - 4 * n);
      return (Words)((Ints)on_top >> 31);
    }
  }
};

#define JAXSPEC_CODEBOOK_FORMAT(name, ...) \
  template <>                              \
  struct Format<WeightType::name> : CodebookFormat<WeightType::name, __VA_ARGS__> {}
// The name, levels, bits of an index and scales for 32 weights.
JAXSPEC_CODEBOOK_FORMAT(IQ1_S, Iq1Levels, 11, 1, Signs::kInScale);
JAXSPEC_CODEBOOK_FORMAT(IQ1_M, Iq1Levels, 11, 2, Signs::kEachEntry);
JAXSPEC_CODEBOOK_FORMAT(IQ2_XXS, Iq2Levels, 8, 1);
JAXSPEC_CODEBOOK_FORMAT(IQ2_XS, Iq2Levels, 9, 2);
JAXSPEC_CODEBOOK_FORMAT(IQ2_S, Iq2Levels, 10, 2);
JAXSPEC_CODEBOOK_FORMAT(IQ3_XXS, Iq3XxsLevels, 8, 1);
JAXSPEC_CODEBOOK_FORMAT(IQ3_S, Iq3SLevels, 9, 1);
#undef JAXSPEC_CODEBOOK_FORMAT

}  // namespace
}  // namespace jaxspec
