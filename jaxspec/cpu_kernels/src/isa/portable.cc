// Plain C++, for any processor. It also shows what each primitive of an instruction set must do.
#define JAXSPEC_LANES 4
#include "../kernels.h"
#include "../vector/types.h"

namespace jaxspec {
namespace {

constexpr int kTiles = 1;             // Vectors of outputs that share each load of an activation.
constexpr int kFloatRows = 4;         // Rows whose float sums, two vectors each, fit in registers.
constexpr int kTileRows = 1;          // The same for their integer sums.
constexpr int kRowsAtOnce = 1;        // Rows that one instruction of `dot` multiplies: 1 or 2.
constexpr bool kSignedBytes = false;  // Whether `dot` reads the weights' bytes as signed.

JAXSPEC_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
JAXSPEC_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
JAXSPEC_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
JAXSPEC_INLINE bool any_above(Floats a, float b) { return a[0] > b || a[1] > b || a[2] > b || a[3] > b; }

template <class Narrow>
JAXSPEC_INLINE Ints widen(const void* from) {
  Ints wide;
  for (int i = 0; i < kLanes; ++i) wide[i] = load<Narrow>(static_cast<const char*>(from) + i * sizeof(Narrow));
  return wide;
}
JAXSPEC_INLINE Ints load_int8(const void* from) { return widen<int8_t>(from); }
JAXSPEC_INLINE Words load_uint8(const void* from) { return (Words)widen<uint8_t>(from); }
JAXSPEC_INLINE Words load_uint16(const void* from) { return (Words)widen<uint16_t>(from); }
JAXSPEC_INLINE void store_int8(int8_t* to, Ints x) {
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<int8_t>(x[i]);
}

JAXSPEC_INLINE Floats load_halves(const void* from) {
  const Words bits = load_uint16(from), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + (112u << 23), subnormal = (Words)(to_floats(magnitude) * 0x1p-24f);
  return (Floats)((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Rounds to nearest even. The values are finite and within the range of float16.
JAXSPEC_INLINE void store_halves(uint16_t* to, Floats x) {
  const Words magnitude = (Words)x & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
  const Words bits = (magnitude < (113u << 23) ? subnormal : normal) | ((Words)x >> 16 & 0x8000);
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<uint16_t>(bits[i]);
}

// Shifts each byte right. The bits that come in may be any, but the same each time.
JAXSPEC_INLINE Words shift_bytes(Words x, int count) { return x >> count; }
JAXSPEC_INLINE Words byte_of(Words x, int index) { return x >> (8 * index) & 255; }

// Replaces each byte, which is below 16, by that entry of the table.
JAXSPEC_INLINE Words look_up(const uint8_t* table, Words indices) {
  Words found{};
  for (int i = 0; i < kLanes; ++i)
    for (int shift = 0; shift < 32; shift += 8) found[i] |= uint32_t{table[indices[i] >> shift & 15]} << shift;
  return found;
}

// Adds, for each row, tile and lane: the bytes of weights(0, tile) to weights(kCount - 1, tile), which are below
// 2^kBits, times the row's activations from `first` on. vector/rearranging.h explains kZipped.
template <int kBits, int kCount, int kRows, bool kZipped, class Weights>
JAXSPEC_INLINE void dot(const Weights& weights, const ActivationBlock* x, int first, Ints (*sums)[kTiles]) {
  for (int r = 0; r < kRows; ++r) {
    for (int t = 0; t < kTiles; ++t) {
      Floats sum{};  // Exact, and every vector unit multiplies floats.
      for (int i = 0; i < kCount; ++i)
        for (int byte = 0; byte < 4; ++byte)
          sum += to_floats(weights(i, t) >> (8 * byte) & 255) * float(x[r].values[first + 4 * i + byte]);
      sums[r][t] += __builtin_convertvector(sum, Ints);
    }
  }
}

}  // namespace
}  // namespace jaxspec

#include "../vector/table.h"
JAXSPEC_DEFINE_KERNELS(portable)
