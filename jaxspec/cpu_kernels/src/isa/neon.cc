// The primitives for NEON with dot products, with or without i8mm. isa/portable.cc explains them.
// This file is compiled once for each set, with its flags and with JAXSPEC_ISA as its name.
#include <arm_neon.h>

#define JAXSPEC_LANES 4
#include "../kernels.h"
#include "../vector/types.h"

namespace jaxspec {
namespace {

constexpr int kTiles = 2;
constexpr int kFloatRows = 10;
constexpr int kTileRows = 4;
constexpr bool kSignedBytes = true;
#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int kRowsAtOnce = 2;
#else
constexpr int kRowsAtOnce = 1;
#endif

JAXSPEC_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
JAXSPEC_INLINE Floats max(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
JAXSPEC_INLINE Floats min(Floats a, Floats b) { return vminnmq_f32(a, b); }
JAXSPEC_INLINE bool any_above(Floats a, float b) { return vmaxvq_u32(vcgtq_f32(a, splat(b))); }

JAXSPEC_INLINE Ints load_int8(const void* from) { return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))); }
JAXSPEC_INLINE Words load_uint8(const void* from) { return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))); }
JAXSPEC_INLINE Words load_uint16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
JAXSPEC_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
JAXSPEC_INLINE void store_halves(uint16_t* to, Floats x) { store(to, vcvt_f16_f32(x)); }
JAXSPEC_INLINE void store_int8(int8_t* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(x);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

JAXSPEC_INLINE Words look_up(const uint8_t* table, Words indices) {
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

JAXSPEC_INLINE Words shift_bytes(Words x, int count) { return (Words)((Bytes)x >> count); }

JAXSPEC_INLINE Words byte_of(Words x, int index) {
  return (Words)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)(Words{0x80808000, 0x80808004, 0x80808008, 0x8080800c} + index));
}

// Keeps clang from starting later products early, for which there are no registers.
JAXSPEC_INLINE void in_order(Ints& sums) { asm volatile("" : "+w"(sums) : : "memory"); }

// Four words of each tile, by 16 activations of one row.
JAXSPEC_INLINE void dot_row(const int8x16_t (*words)[4], int8x16_t x, Ints* sums) {
  JAXSPEC_UNROLL
  for (int t = 0; t < kTiles; ++t) {
    sums[t] = vdotq_laneq_s32(sums[t], words[t][0], x, 0);
    sums[t] = vdotq_laneq_s32(sums[t], words[t][1], x, 1);
    sums[t] = vdotq_laneq_s32(sums[t], words[t][2], x, 2);
    sums[t] = vdotq_laneq_s32(sums[t], words[t][3], x, 3);
    in_order(sums[t]);
  }
}

#if defined(__ARM_FEATURE_MATMUL_INT8)
// The weights are zipped. Each two rows share instructions, and an odd one takes plain dot products.
template <int kCount, int kRows, class Weights>
JAXSPEC_INLINE void dot_zipped(const Weights& weights, const ActivationBlock* x, int first, Ints (*sums)[kTiles]) {
  Ints halves[(kRows + 1) / 2][kTiles][2] = {};  // For lanes 0 and 1, and for lanes 2 and 3.
  JAXSPEC_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    JAXSPEC_UNROLL
    for (int r = 0; r < kRows; r += 2) {
      const bool is_odd = r + 1 == kRows;
      const int8x16_t both = vcombine_s8(vld1_s8(x[r].values + first + 4 * i), vld1_s8(x[r + !is_odd].values + first + 4 * i));
      JAXSPEC_UNROLL
      for (int at = 0; at < 2 * kTiles; ++at) {
        Ints& half = halves[r / 2][at / 2][at % 2];
        const int8x16_t words = (int8x16_t)weights(i + at % 2, at / 2);
        half = is_odd ? vdotq_s32(half, words, both) : vmmlaq_s32(half, both, words);
      }
    }
    JAXSPEC_UNROLL
    for (int at = 0; kRows > 1 && at < (kRows + 1) / 2 * 2 * kTiles; ++at) in_order(halves[at / 2 / kTiles][at / 2 % kTiles][at % 2]);
  }
  JAXSPEC_UNROLL
  for (int at = 0; at < kRows * kTiles; ++at) {
    const int r = at / kTiles, t = at % kTiles;
    const Ints low = halves[r / 2][t][0], high = halves[r / 2][t][1];
    sums[r][t] += r % 2            ? (Ints)vzip2q_s64((int64x2_t)low, (int64x2_t)high)
                  : r + 1 == kRows ? (Ints)vpaddq_s32(low, high)
                                   : (Ints)vzip1q_s64((int64x2_t)low, (int64x2_t)high);
  }
}
#endif

template <int kBits, int kCount, int kRows, bool kZipped, class Weights>
JAXSPEC_INLINE void dot(const Weights& weights, const ActivationBlock* x, int first, Ints (*sums)[kTiles]) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  if constexpr (kZipped) return dot_zipped<kCount, kRows>(weights, x, first, sums);
  const auto zipped = [&](int i, int t) JAXSPEC_INLINE_LAMBDA {  // The same for all rows, so the compiler does it once.
    return i % 2 ? vzip2q_u32(weights(i - 1, t), weights(i, t)) : vzip1q_u32(weights(i, t), weights(i + 1, t));
  };
  if constexpr (!kZipped && kRows > 1) return dot_zipped<kCount, kRows>(zipped, x, first, sums);
#endif
  JAXSPEC_UNROLL
  for (int i = 0; i < kCount; i += 4) {
    int8x16_t words[kTiles][4];
    JAXSPEC_UNROLL
    for (int at = 0; at < 4 * kTiles; ++at) words[at / 4][at % 4] = (int8x16_t)weights(i + at % 4, at / 4);
    JAXSPEC_UNROLL
    for (int r = 0; r < kRows; ++r) dot_row(words, vld1q_s8(x[r].values + first + 4 * i), sums[r]);
  }
}

}  // namespace
}  // namespace jaxspec

#include "../vector/table.h"
JAXSPEC_DEFINE_KERNELS(JAXSPEC_ISA)
