// How each quantised type unpacks. Every type is read as unsigned codes, with
//   weight = scale * (code - kZero)   or, where kHasMinimum,   weight = scale * code - minimum.
// The offsets below are those of GGUF's blocks: repacking interleaves the blocks of several rows.
#pragma once

#include "../weight_types.h"

namespace jaxspec {
namespace {

// One stored block of kLanes rows, a row to a lane.
struct Fields {
  const uint8_t* block;

  JAXSPEC_INLINE const uint8_t* at(int offset) const { return block + offset * kLanes; }
  JAXSPEC_INLINE Words word(int offset) const { return load<Words>(at(offset)); }
  JAXSPEC_INLINE Floats half(int offset) const { return load_halves(at(offset)); }
};

constexpr uint32_t kEachByte = 0x01010101;

// From each byte, the kBits bits at `from`, moved to bit `to`.
template <int kBits>
JAXSPEC_INLINE Words bits(Words x, int from, int to = 0) {
  return (from >= to ? shift_bytes(x, from - to) : x << (to - from)) & ((kEachByte * ((1 << kBits) - 1)) << to);
}

JAXSPEC_INLINE Ints signed_byte_of(Words x, int index) { return (Ints)(x << (24 - 8 * index)) >> 24; }

// Of 16 bytes whose low halves are codes 0 to 15 and whose high halves are codes 16 to 31.
JAXSPEC_INLINE Words nibbles(Fields fields, int offset, int i) { return bits<4>(fields.word(offset + 4 * (i % 4)), 4 * (i / 4)); }

template <int kBitsOfCode, int kZeroPoint, int kPartCount = 1>
struct Coding {
  static constexpr int kBits = kBitsOfCode, kParts = kPartCount;
  static constexpr bool kHasMinimum = kZeroPoint == 0;
  static constexpr int kZero = kZeroPoint;
  static constexpr bool kIsTiled = false;
  static constexpr int kCodesEnd = 0;
};
constexpr int kWithMinimum = 0;

// Each width of the register tile is a loop to compile, so only the types that most files hold have one. These bytes
// of a stored block are its codes, unless their words are not all alike. `codes` needs to know n modulo kUnrolled.
template <class Base, int kFirst, int kEnd, int kUnrolledStrips = 1>
struct Tiled : Base {
  static constexpr bool kIsTiled = true;
  static constexpr int kCodesAt = kFirst, kCodesEnd = kEnd, kUnrolled = kUnrolledStrips;
};

// For the n-th 32 weights of a block: codes(fields, n, i) gives those from 4i to 4i + 3, and scale(fields, n, part) and
// minimum(fields, n, part) their factors. A type with two parts has factors for each 16.
template <WeightType>
struct Format;

template <>
struct Format<WeightType::Q8_0> : Tiled<Coding<8, 128>, 2, 34> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int, int) { return fields.half(0); }
  static JAXSPEC_INLINE Words codes(Fields fields, int, int i) { return fields.word(2 + 4 * i) ^ (128 * kEachByte); }
};

template <>
struct Format<WeightType::Q4_0> : Tiled<Coding<4, 8>, 2, 18> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int, int) { return fields.half(0); }
  static JAXSPEC_INLINE Words codes(Fields fields, int, int i) { return nibbles(fields, 2, i); }
};

template <>
struct Format<WeightType::Q4_1> : Coding<4, kWithMinimum> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int, int) { return fields.half(0); }
  static JAXSPEC_INLINE Floats minimum(Fields fields, int, int) { return -fields.half(2); }
  static JAXSPEC_INLINE Words codes(Fields fields, int, int i) { return nibbles(fields, 4, i); }
};

// Repacking has put the fifth bit of code 4i + j at bit i of byte j.
template <>
struct Format<WeightType::Q5_0> : Tiled<Coding<5, 16>, 0, 0> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int, int) { return fields.half(0); }
  static JAXSPEC_INLINE Words codes(Fields fields, int, int i) { return nibbles(fields, 6, i) | bits<1>(fields.word(2), i, 4); }
};

template <>
struct Format<WeightType::Q5_1> : Coding<5, kWithMinimum> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int, int) { return fields.half(0); }
  static JAXSPEC_INLINE Floats minimum(Fields fields, int, int) { return -fields.half(2); }
  static JAXSPEC_INLINE Words codes(Fields fields, int, int i) { return nibbles(fields, 8, i) | bits<1>(fields.word(4), i, 4); }
};

template <>
struct Format<WeightType::Q2_K> : Coding<2, kWithMinimum, 2> {
  static JAXSPEC_INLINE Words both(Fields fields, int n, int part) { return byte_of(fields.word(4 * (n / 2)), 2 * (n % 2) + part); }
  static JAXSPEC_INLINE Floats scale(Fields fields, int n, int part) { return fields.half(80) * to_floats(both(fields, n, part) & 15); }
  static JAXSPEC_INLINE Floats minimum(Fields fields, int n, int part) { return fields.half(82) * to_floats(both(fields, n, part) >> 4); }
  static JAXSPEC_INLINE Words codes(Fields fields, int n, int i) { return bits<2>(fields.word(16 + 32 * (n / 4) + 4 * i), 2 * (n % 4)); }
};

template <>
struct Format<WeightType::Q3_K> : Coding<3, 4, 2> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int n, int part) {
    const Words four = bits<4>(fields.word(96 + 4 * (n / 2 % 2)), 4 * (n / 4)) | bits<2>(fields.word(104), 2 * (n / 2), 4);
    return fields.half(108) * to_floats(byte_of(four, 2 * (n % 2) + part) - 32);
  }
  static JAXSPEC_INLINE Words codes(Fields fields, int n, int i) {
    return bits<2>(fields.word(32 + 32 * (n / 4) + 4 * i), 2 * (n % 4)) | bits<1>(fields.word(4 * i), n, 2);
  }
};

// Q4_K and Q5_K keep eight scales and eight minima of 6 bits in 12 bytes.
JAXSPEC_INLINE Floats six_bit_factor(Fields fields, int n, int which) {
  const Words first = fields.word(4 + 4 * which);
  const Words four = n < 4 ? bits<6>(first, 0) : bits<4>(fields.word(12), 4 * which) | bits<2>(first, 6, 4);
  return fields.half(2 * which) * to_floats(byte_of(four, n % 4));
}

template <>
struct Format<WeightType::Q4_K> : Tiled<Coding<4, kWithMinimum>, 16, 144, 2> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int n, int) { return six_bit_factor(fields, n, 0); }
  static JAXSPEC_INLINE Floats minimum(Fields fields, int n, int) { return six_bit_factor(fields, n, 1); }
  static JAXSPEC_INLINE Words codes(Fields fields, int n, int i) { return bits<4>(fields.word(16 + 32 * (n >> 1) + 4 * i), 4 * (n & 1)); }
};

template <>
struct Format<WeightType::Q5_K> : Coding<5, kWithMinimum> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int n, int) { return six_bit_factor(fields, n, 0); }
  static JAXSPEC_INLINE Floats minimum(Fields fields, int n, int) { return six_bit_factor(fields, n, 1); }
  static JAXSPEC_INLINE Words codes(Fields fields, int n, int i) {
    return bits<4>(fields.word(48 + 32 * (n / 2) + 4 * i), 4 * (n % 2)) | bits<1>(fields.word(16 + 4 * i), n, 4);
  }
};

// Rearranged: three words hold three words of codes in their bytes' low six bits, and a fourth in their top bits.
template <>
struct Format<WeightType::Q6_K> : Tiled<Coding<6, 32, 2>, 0, 192> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int n, int part) {
    return fields.half(208) * to_floats(signed_byte_of(fields.word(192 + 4 * (n / 2)), 2 * (n % 2) + part));
  }
  static JAXSPEC_INLINE Words codes(Fields fields, int n, int i) {
    const int at = 24 * n + 12 * (i / 4);
    return i % 4 < 3 ? bits<6>(fields.word(at + 4 * (i % 4)), 0) : fourth(fields.word(at), fields.word(at + 4), fields.word(at + 8));
  }

  static void rearrange(Fields stored, uint8_t* packed) {
    for (int n = 0; n < 8; ++n) {
      Words c[8];
      for (int i = 0; i < 8; ++i)
        c[i] = bits<4>(stored.word(64 * (n / 4) + 32 * (n % 2) + 4 * i), 4 * (n / 2 % 2)) |
               bits<2>(stored.word(128 + 32 * (n / 4) + 4 * i), 2 * (n % 4), 4);
      for (int i = 0; i < 8; i += 4) {
        const Words wrong = fourth(c[i], c[i + 1], c[i + 2]) ^ c[i + 3];  // The top bits cancel what the shifts drag along.
        for (int j = 0; j < 3; ++j, packed += sizeof(Words)) store(packed, c[i + j] | bits<2>(wrong, 4 - 2 * j, 6));
      }
    }
    std::memcpy(packed, stored.at(192), 18 * kLanes);
  }

 private:
  static JAXSPEC_INLINE Words fourth(Words a, Words b, Words c) {
    return bits<6>(shift_bytes(a, 2) ^ shift_bytes(b, 4) ^ shift_bytes(c, 6), 0);
  }
};

// The 16 levels of the IQ4 types, plus 128.
constexpr uint8_t kNonlinearLevels[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

template <>
struct Format<WeightType::IQ4_NL> : Coding<8, 128> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int, int) { return fields.half(0); }
  static JAXSPEC_INLINE Words codes(Fields fields, int, int i) { return look_up(kNonlinearLevels, nibbles(fields, 2, i)); }
};

template <>
struct Format<WeightType::IQ4_XS> : Coding<8, 128> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int n, int) {
    const Words six = (fields.word(4) >> (4 * n) & 15) | (load_uint16(fields.at(2)) >> (2 * n) & 3) << 4;
    return fields.half(0) * to_floats(six - 32);
  }
  static JAXSPEC_INLINE Words codes(Fields fields, int n, int i) { return look_up(kNonlinearLevels, nibbles(fields, 8 + 16 * n, i)); }
};

// Twice the values of the 4-bit floats, plus 12.
constexpr uint8_t kFloat4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

template <>
struct Format<WeightType::MXFP4> : Tiled<Coding<5, 12>, 1, 17> {
  static JAXSPEC_INLINE Floats scale(Fields fields, int, int) { return (Floats)(load_uint8(fields.at(0)) << 23) * 0.5f; }
  static JAXSPEC_INLINE Words codes(Fields fields, int, int i) { return look_up(kFloat4Levels, nibbles(fields, 1, i)); }
};

// All eight words of codes. A type with a codebook finds them together.
template <WeightType kType>
JAXSPEC_INLINE void unpack_codes(Fields fields, int n, Words* codes) {
  if constexpr (has_codebook(kType)) {
    Format<kType>::all_codes(fields, n, codes);
  } else {
    JAXSPEC_UNROLL
    for (int i = 0; i < 8; ++i) codes[i] = Format<kType>::codes(fields, n, i);
  }
}

}  // namespace
}  // namespace jaxspec
