#include "packing.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels.h"
#include "thread_pool.h"

namespace jaxspec {
namespace {

template <int kBytes>
void interleave(const uint8_t* field, size_t pitch, int stripe, uint8_t* to) {
  for (int row = 0; row < stripe; ++row) std::memcpy(to + row * kBytes, field + row * pitch, kBytes);
}

// Moves bit 4i + j to bit i of byte j, where one shift brings it beside its four low bits.
void regroup_fifth_bits(uint8_t* words, int count) {
  for (int row = 0; row < count; ++row, words += 4) {
    uint32_t bits;
    std::memcpy(&bits, words, 4);
    for (int j = 0; j < 4; ++j) {
      uint32_t spread = bits >> j & 0x11111111;
      spread = (spread | spread >> 3) & 0x03030303;
      spread = (spread | spread >> 6) & 0x000f000f;
      words[j] = static_cast<uint8_t>(spread | spread >> 12);
    }
  }
}

void interleave_block(const BlockLayout& layout, const uint8_t* block, size_t pitch, int stripe, uint8_t* to) {
  const int shorts_end = layout.shorts_at + layout.short_count * layout.short_bytes;
  for (int at = 0, bytes; at < layout.stored_bytes; at += bytes) {
    bytes = at >= layout.shorts_at && at < shorts_end ? layout.short_bytes : 4;
    (bytes == 4 ? interleave<4> : bytes == 2 ? interleave<2> : interleave<1>)(block + at, pitch, stripe, to + at * stripe);
    if (at == layout.fifth_bits_at) regroup_fifth_bits(to + at * stripe, stripe);
  }
}

// The first value of the largest magnitude.
float extreme_of(const float* x) {
  using Floats = float __attribute__((vector_size(16)));  // A compiler may not reorder a search of floats by itself.
  Floats highs{}, lows{};
  for (int i = 0; i < kBlock; i += 4) {
    Floats four;
    std::memcpy(&four, x + i, sizeof four);
    highs = four > highs ? four : highs;
    lows = four < lows ? four : lows;
  }
  const float high = std::max({highs[0], highs[1], highs[2], highs[3]}), low = std::min({lows[0], lows[1], lows[2], lows[3]});
  if (high == -low && high != 0) return *std::find_if(x, x + kBlock, [&](float each) { return std::fabs(each) == high; });
  return high >= -low ? high : low;
}

template <WeightType kType>
void quantize_block(const float* x, uint8_t* block) {
  constexpr int kZero = kType == WeightType::Q5_0 ? 16 : 8;
  const float scale = kType == WeightType::Q8_0 ? std::fabs(extreme_of(x)) / 127 : extreme_of(x) / -kZero;
  const float inverse = scale == 0 ? 0 : 1 / scale;
  const uint16_t half = kernels().to_half(scale);
  std::memcpy(block, &half, 2);
  uint8_t codes[kBlock];
  if constexpr (kType == WeightType::Q8_0) {
    // Adding the float just below a half and truncating rounds ties away from zero.
    for (int i = 0; i < kBlock; ++i) codes[i] = static_cast<int>(x[i] * inverse + std::copysign(0.49999997f, x[i]));
    std::memcpy(block + 2, codes, kBlock);
    return;
  }
  for (int i = 0; i < kBlock; ++i) codes[i] = std::min<uint8_t>(2 * kZero - 1, static_cast<int>(x[i] * inverse + (kZero + 0.5f)));
  for (int i = 0; kType == WeightType::Q5_0 && i < kBlock / 8; ++i) {
    uint64_t eight;
    std::memcpy(&eight, codes + 8 * i, 8);
    block[2 + i] = (eight >> 4 & 0x0101010101010101) * 0x0102040810204080 >> 56;  // Gathers a bit from each byte.
  }
  uint8_t* nibbles = block + layout_of(kType).bytes - kBlock / 2;
  for (int i = 0; i < kBlock / 2; ++i) nibbles[i] = (codes[i] & 15) | codes[i + kBlock / 2] << 4;
}

}  // namespace

void repack(WeightType type, const uint8_t* stored, int rows, int columns, uint8_t* packed) {
  const BlockLayout& layout = layout_of(type);
  const MatmulKernels& matmul = kernels().matmul[static_cast<int>(type)];
  const size_t stripe = matmul.stripe, blocks = columns / layout.values, pitch = blocks * layout.stored_bytes;
  parallel_for(rows / stripe, [&](int s) {
    alignas(64) uint8_t interleaved[kPanel * layout_of(WeightType::Q6_K).stored_bytes];  // The largest block.
    for (size_t b = 0; b < blocks; ++b) {
      uint8_t* to = packed + (s * blocks + b) * stripe * layout.bytes;
      const uint8_t* from = stored + s * stripe * pitch + b * layout.stored_bytes;
      interleave_block(layout, from, pitch, stripe, matmul.rearrange ? interleaved : to);
      if (matmul.rearrange) matmul.rearrange(interleaved, to);
    }
  });
}

void quantize_weights(WeightType type, const float* values, int64_t blocks, uint8_t* stored) {
  constexpr int64_t kTaskBlocks = 1024;
  const auto quantize = type == WeightType::Q8_0   ? quantize_block<WeightType::Q8_0>
                        : type == WeightType::Q5_0 ? quantize_block<WeightType::Q5_0>
                                                   : quantize_block<WeightType::Q4_0>;
  parallel_for((blocks + kTaskBlocks - 1) / kTaskBlocks, [&](int task) {
    for (int64_t b = task * kTaskBlocks; b < std::min(blocks, (task + 1) * kTaskBlocks); ++b)
      quantize(values + b * kBlock, stored + b * layout_of(type).bytes);
  });
}

}  // namespace jaxspec
