// Lane shuffles, reductions and elementary functions, built on an instruction set's primitives.
#pragma once

#include <utility>

namespace jaxspec {
namespace {

constexpr float kInfinity = __builtin_inff();

template <int... kLane>
constexpr Ints number_lanes(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
constexpr Ints kLaneNumbers = number_lanes(std::make_integer_sequence<int, kLanes>{});

template <int kStride, class Vector, int... kLane>
JAXSPEC_INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, x, (kLane ^ kStride)...);
#else
  return __builtin_shuffle(x, Ints{(kLane ^ kStride)...});
#endif
}

// Lane i takes the value of lane i ^ kStride.
template <int kStride, class Vector>
JAXSPEC_INLINE Vector swap_lanes(Vector x) {
  return swap_lanes<kStride>(x, std::make_integer_sequence<int, kLanes>{});
}

// Both leave their result in every lane.
template <int kStride = kLanes / 2>
JAXSPEC_INLINE Floats sum_lanes(Floats x) {
  if constexpr (kStride == 0) return x;
  else return sum_lanes<kStride / 2>(x + swap_lanes<kStride>(x));
}

template <int kStride = kLanes / 2>
JAXSPEC_INLINE Floats max_lanes(Floats x) {
  if constexpr (kStride == 0) return x;
  else return max_lanes<kStride / 2>(max(x, swap_lanes<kStride>(x)));
}

// A sum that is rounded in the same order at every width of vector: as if in 16 lanes.
class Total {
 public:
  static constexpr int kStep = 16;

  // The lanes that take the values from `at` on. They stay in registers if the compiler knows `at` modulo kStep.
  JAXSPEC_INLINE Floats& lanes(int at) { return parts_[at / kLanes % kParts]; }

  JAXSPEC_INLINE float sum() const {
    if constexpr (kParts == 1) return sum_lanes(parts_[0])[0];
    else if constexpr (kParts == 2) return sum_lanes(parts_[0] + parts_[1])[0];
    else return sum_lanes((parts_[0] + parts_[2]) + (parts_[1] + parts_[3]))[0];
  }

  // Calls add(lanes, at) for each vector of `size` values.
  template <class Add>
  static JAXSPEC_INLINE float of(int size, const Add& add) {
    Total total;
    for (int at = 0; at < size; at += kStep) {
      JAXSPEC_UNROLL
      for (int i = 0; i < kStep; i += kLanes) add(total.lanes(i), at + i);
    }
    return total.sum();
  }

 private:
  static constexpr int kParts = kStep / kLanes;
  Floats parts_[kParts] = {};
};

JAXSPEC_INLINE Floats add(Floats a, Floats b) { return a + b; }

// Lane i of the result combines all lanes of vectors[i]. That takes half the steps of reducing each on its own.
template <Floats (*kCombine)(Floats, Floats), int kCount = kLanes>
JAXSPEC_INLINE Floats reduce_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const Floats low = reduce_each<kCombine, kHalf>(vectors), high = reduce_each<kCombine, kHalf>(vectors + kHalf);
    const Ints is_high = (kLaneNumbers & kHalf) != 0;
    return kCombine(is_high ? high : low, swap_lanes<kHalf>(is_high ? low : high));
  }
}

JAXSPEC_INLINE Floats abs(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
JAXSPEC_INLINE Floats clamp(Floats x, float low, float high) { return min(max(x, splat(low)), splat(high)); }

// To the nearest integer, ties to even, for magnitudes below 2^22.
JAXSPEC_INLINE Floats round(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
JAXSPEC_INLINE Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }

// The vector at x + at, with `filler` in the lanes at and past `size`.
JAXSPEC_INLINE Floats load_within(const float* x, int at, int size, float filler) {
  if (at + kLanes <= size) return load<Floats>(x + at);
  Floats tail = splat(filler);
  for (int i = 0; at + i < size; ++i) tail[i] = x[at + i];
  return tail;
}

JAXSPEC_INLINE void store_within(float* x, int at, int size, Floats values) {
  if (at + kLanes <= size) return store(x + at, values);
  for (int i = 0; at + i < size; ++i) x[at + i] = values[i];
}

// Relative error below 3e-7; exactly 0 from -88 down.
JAXSPEC_INLINE Floats exp(Floats x) {
  x = clamp(x, -88.f, 88.f);
  const Floats power = round(x * 1.44269504f);
  const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
  Floats series = splat(1.f / 720);
  series = fma(series, rest, splat(1.f / 120));
  series = fma(series, rest, splat(1.f / 24));
  series = fma(series, rest, splat(1.f / 6));
  series = fma(series, rest, splat(0.5f));
  series = fma(series, rest, splat(1.f));
  series = fma(series, rest, splat(1.f));
  return series * (Floats)((to_ints(power) + 127) << 23);
}

// x * sigmoid(gate)
JAXSPEC_INLINE Floats gated(Floats x, Floats gate) { return x / (1.f + exp(-gate)); }

// How far ahead of itself a stream asks for memory. The hardware's own prefetcher stops at each page.
JAXSPEC_INLINE size_t prefetch_distance() { return prefetches_far ? 8192 : 3072; }

template <int kBytes>
JAXSPEC_INLINE void prefetch(const uint8_t* from) {
  if (kLanes == 8 && prefetches_to_second_level) {
    JAXSPEC_UNROLL
    for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(from + line, 0, 2);
  } else {
    JAXSPEC_UNROLL
    for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(from + line);
  }
}

template <int kBytes>
JAXSPEC_INLINE void prefetch_ahead(const uint8_t* now) {
  prefetch<kBytes>(now + prefetch_distance());
}

}  // namespace
}  // namespace jaxspec
