// Loops that only read or only multiply, to measure what the kernels could reach.
#pragma once

namespace jaxspec {
namespace {

// Reads memory as fast as a core can, which takes several streams.
uint32_t read_all(const uint8_t* data, size_t bytes) {
  constexpr int kStreams = 4;
  const size_t length = bytes / kStreams;
  Words seen{};
  for (size_t at = 0; at < length; at += 64) {
    JAXSPEC_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const uint8_t* line = data + stream * length + at;
      prefetch<64>(line + prefetch_distance() / kStreams);
      JAXSPEC_UNROLL
      for (size_t i = 0; i < 64; i += sizeof(Words)) seen ^= load<Words>(line + i);
    }
  }
  return seen[0] ^ seen[kLanes - 1];
}

// The compiler must then assume that the value is read and changed.
template <class T>
JAXSPEC_INLINE void hide(T& value) {
  asm volatile("" : "+m"(value));
}

// The integer part of a matmul on 4-bit weights, with nothing to unpack or scale. Returns its multiply-adds.
int64_t spin_bytes(int repeats) {
  constexpr int kRows = kTileRows;
  Words tiles[kTiles] = {};
  hide(tiles);
  ActivationBlock x[kRows] = {};
  Ints total{};
  for (int repeat = 0; repeat < repeats; ++repeat) {
    hide(x);
    Ints products[kRows][kTiles] = {};
    dot<4, 8, kRows, kRowsAtOnce == 2>([&](int, int t) JAXSPEC_INLINE_LAMBDA { return tiles[t]; }, x, 0, products);
    Ints all{};
    JAXSPEC_UNROLL
    for (int i = 0; i < kRows * kTiles; ++i) all ^= products[i / kTiles][i % kTiles];
    total ^= all;
  }
  Ints result = total;
  hide(result);
  return int64_t{repeats} * kRows * kTiles * kLanes * kBlock;
}

// Independent chains of float multiply-adds. Returns their number.
int64_t spin_floats(int repeats) {
  constexpr int kChains = 2 * kFloatRows;
  Floats stored[kChains] = {}, sums[kChains];
  hide(stored);
  const Floats factor = stored[0];
  JAXSPEC_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = stored[i];
  for (int repeat = 0; repeat < repeats; ++repeat) {
    JAXSPEC_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = fma(factor, factor, sums[i]);
  }
  JAXSPEC_UNROLL
  for (int i = 0; i < kChains; ++i) stored[i] = sums[i];
  hide(stored);
  return int64_t{repeats} * kChains * kLanes;
}

}  // namespace
}  // namespace jaxspec
