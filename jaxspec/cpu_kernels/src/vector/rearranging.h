// What repacking does to a block after it has interleaved the rows.
#pragma once

#include "codebook_packing.h"

namespace jaxspec {
namespace {

// An instruction that multiplies two rows takes eight columns of two outputs. So neighbouring words of codes are
// zipped: the first then holds the lower half of the lanes of both, and the second the upper half.
template <class F>
constexpr bool kIsZipped = kRowsAtOnce == 2 && F::kCodesEnd > 0;

inline void zip(uint8_t* pair) {
  const Words words[2] = {load<Words>(pair), load<Words>(pair + sizeof(Words))};
  for (int i = 0; i < 2 * kLanes; ++i) store<uint32_t>(pair + 4 * i, words[i % 2][i / 2]);
}

inline void unzip(Words* pair) {
  const Words words[2] = {pair[0], pair[1]};
  for (int i = 0; i < 2 * kLanes; ++i) pair[i % 2][i / 2] = words[i / kLanes][i % kLanes];
}

template <WeightType kType>
void rearrange(uint8_t* interleaved, uint8_t* packed) {
  using F = Format<kType>;
  if constexpr (kIsZipped<F>)
    for (int at = F::kCodesAt; at < F::kCodesEnd; at += 8) zip(interleaved + at * kLanes);
  if constexpr (has_codebook(kType)) rearrange_codebook_block<kType>({interleaved}, packed);
  else if constexpr (kType == WeightType::Q6_K) F::rearrange({interleaved}, packed);
  else std::memcpy(packed, interleaved, layout_of(kType).bytes * kLanes);
}

template <WeightType kType>
constexpr bool kIsRearranged = has_codebook(kType) || kType == WeightType::Q6_K || kIsZipped<Format<kType>>;

}  // namespace
}  // namespace jaxspec
