// Vector types, for the width that the including instruction set has defined as JAXSPEC_LANES.
// Everything in vector/ has internal linkage: the linker must never merge two sets' code.
#pragma once

#include <cstdint>
#include <cstring>

#define JAXSPEC_INLINE inline __attribute__((always_inline))
#define JAXSPEC_INLINE_LAMBDA __attribute__((always_inline))
#define JAXSPEC_UNROLL _Pragma("GCC unroll 32")
#define JAXSPEC_ROLLED _Pragma("GCC unroll 1")

namespace jaxspec {
namespace {

constexpr int kLanes = JAXSPEC_LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint64_t Longs __attribute__((vector_size(4 * kLanes)));

template <class T>
JAXSPEC_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
JAXSPEC_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

JAXSPEC_INLINE Floats splat(float x) { return x - Floats{}; }
JAXSPEC_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
JAXSPEC_INLINE Floats to_floats(Words x) { return to_floats((Ints)x); }

}  // namespace
}  // namespace jaxspec
