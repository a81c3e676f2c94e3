// The primitives for AVX2 and AVX-512, each with or without VNNI. isa/portable.cc explains them.
// This file is compiled once for each set, with its flags and with JAXSPEC_ISA as its name.
#include <immintrin.h>

#if defined(__AVX512BW__)
#define JAXSPEC_LANES 16
#define WIDE(name) _mm512_##name
#else
#define JAXSPEC_LANES 8
#define WIDE(name) _mm256_##name
#endif
#include "../kernels.h"
#include "../vector/types.h"

namespace jaxspec {
namespace {

constexpr int kTiles = 2;
constexpr int kRowsAtOnce = 1;
constexpr bool kSignedBytes = false;
#if defined(__AVX512BW__) || defined(__AVXVNNI__)
constexpr int kTileRows = 6;
#else
constexpr int kTileRows = 5;
#endif

#if defined(__AVX512BW__)
using Register = __m512i;
using HalfRegister = __m256i;
constexpr int kFloatRows = 12;

JAXSPEC_INLINE __m128i load_bytes(const void* from) { return load<__m128i>(from); }
JAXSPEC_INLINE Register repeat_table(const uint8_t* table) { return _mm512_broadcast_i32x4(load<__m128i>(table)); }
JAXSPEC_INLINE bool any_above(Floats a, float b) { return _mm512_cmp_ps_mask(a, splat(b), _CMP_GT_OQ); }
JAXSPEC_INLINE void store_int8(int8_t* to, Ints x) { store(to, _mm512_cvtepi32_epi8((Register)x)); }
#else
using Register = __m256i;
using HalfRegister = __m128i;
constexpr int kFloatRows = 6;

JAXSPEC_INLINE __m128i load_bytes(const void* from) { return _mm_cvtsi64_si128(load<int64_t>(from)); }
JAXSPEC_INLINE Register repeat_table(const uint8_t* table) { return _mm256_broadcastsi128_si256(load<__m128i>(table)); }
JAXSPEC_INLINE bool any_above(Floats a, float b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, splat(b), _CMP_GT_OQ)); }
JAXSPEC_INLINE void store_int8(int8_t* to, Ints x) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((Register)x), _mm256_extracti128_si256((Register)x, 1));
  store<int64_t>(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}
#endif

JAXSPEC_INLINE Floats fma(Floats a, Floats b, Floats c) { return WIDE(fmadd_ps)(a, b, c); }
JAXSPEC_INLINE Floats max(Floats a, Floats b) { return WIDE(max_ps)(a, b); }
JAXSPEC_INLINE Floats min(Floats a, Floats b) { return WIDE(min_ps)(a, b); }
JAXSPEC_INLINE Ints load_int8(const void* from) { return (Ints)WIDE(cvtepi8_epi32)(load_bytes(from)); }
JAXSPEC_INLINE Words load_uint8(const void* from) { return (Words)WIDE(cvtepu8_epi32)(load_bytes(from)); }
JAXSPEC_INLINE Words load_uint16(const void* from) { return (Words)WIDE(cvtepu16_epi32)(load<HalfRegister>(from)); }
JAXSPEC_INLINE Floats load_halves(const void* from) { return WIDE(cvtph_ps)(load<HalfRegister>(from)); }
JAXSPEC_INLINE void store_halves(uint16_t* to, Floats x) { store(to, WIDE(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT)); }

JAXSPEC_INLINE Words look_up(const uint8_t* table, Words indices) {
  return (Words)WIDE(shuffle_epi8)(repeat_table(table), (Register)indices);
}

JAXSPEC_INLINE Words shift_bytes(Words x, int count) { return x >> count; }

JAXSPEC_INLINE Words byte_of(Words x, int index) {
  if (index % 3 == 0) return x >> (8 * index) & 255;
  static constexpr uint32_t kLowestBytes[4] = {0x80808000, 0x80808004, 0x80808008, 0x8080800c};
  return (Words)WIDE(shuffle_epi8)((Register)x, (Register)((Words)repeat_table((const uint8_t*)kLowestBytes) + index));
}

JAXSPEC_INLINE Register four_activations(const int8_t* from) { return WIDE(set1_epi32)(load<int32_t>(from)); }

// Stops the compiler from reordering a chain of sums into a tree, which needs more registers than there are.
JAXSPEC_INLINE Register pinned(Register x) {
  asm("" : "+v"(x));
  return x;
}

// The same, and the compiler keeps these in their order too. It would otherwise finish one row before the next.
JAXSPEC_INLINE Register in_order(Register x) {
  asm volatile("" : "+v"(x));
  return x;
}

#define JAXSPEC_HAS_SHORT_DOT
// Adds to each lane's sum the products of its two signed 16-bit numbers.
JAXSPEC_INLINE Ints add_short_dot(Ints sums, Words a, Words b) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  return (Ints)pinned(WIDE(dpwssd_epi32)((Register)sums, (Register)a, (Register)b));
#else
  return (Ints)pinned(WIDE(add_epi32)((Register)sums, WIDE(madd_epi16)((Register)a, (Register)b)));
#endif
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
// Adds to each lane's sum its four unsigned bytes times its four signed ones.
JAXSPEC_INLINE Ints add_dot(Ints sums, Words unsigned_bytes, Words signed_bytes) {
  return (Ints)WIDE(dpbusd_epi32)((Register)sums, (Register)unsigned_bytes, (Register)signed_bytes);
}
#endif

template <int kBits, int kCount, int kRows, bool kZipped, int kWidth, class Weights>
JAXSPEC_INLINE void dot(const Weights& weights, const ActivationBlock* x, int first, Ints (*sums)[kWidth]) {
  [[maybe_unused]] Register pairs[kRows][kWidth];
  JAXSPEC_UNROLL
  for (int i = 0; i < kCount; ++i) {
    Register words[kWidth];
    JAXSPEC_UNROLL
    for (int t = 0; t < kWidth; ++t) words[t] = kRows > 1 ? pinned((Register)weights(i, t)) : (Register)weights(i, t);
    JAXSPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Register four = four_activations(x[r].values + first + 4 * i);
      JAXSPEC_UNROLL
      for (int t = 0; t < kWidth; ++t) {
        Ints& sum = sums[r][t];
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
        sum = add_dot(sum, (Words)words[t], (Words)four);
        if (kRows > 1) sum = (Ints)in_order((Register)sum);
#else
        // So many pairs of products fit a 16-bit lane: see `bounds_pairs`.
        constexpr int kRun = kCount < (256 >> kBits) ? kCount : 256 >> kBits;
        const Register products = WIDE(maddubs_epi16)(words[t], four);
        Register& pair = pairs[r][t];
        pair = i % kRun ? WIDE(add_epi16)(pair, products) : products;
        pair = kRows > 1 ? in_order(pair) : pinned(pair);
        if ((i + 1) % kRun == 0) sum = (Ints)pinned((Register)(sum + (Ints)WIDE(madd_epi16)(pair, WIDE(set1_epi16)(1))));
#endif
      }
    }
  }
}

}  // namespace
}  // namespace jaxspec

#include "../vector/table.h"
JAXSPEC_DEFINE_KERNELS(JAXSPEC_ISA)
