// Gathers the vector code into the table of the instruction set that includes this file.
#pragma once

#include "../kernels.h"
#include "math.h"
// The rest builds on math.h.
#include "attention.h"
#include "cache.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "float_matmul.h"
#include "fwht.h"
#include "peaks.h"
#include "quantized_matmul.h"
#include "sampling.h"
#include "ternary_formats.h"
#if defined(JAXSPEC_HAS_SHORT_DOT)
#include "short_attention.h"
#endif

namespace jaxspec {
namespace {

template <WeightType kType>
constexpr MatmulKernels matmul_kernels() {
  if constexpr (is_float(kType)) {
    return {kFloatStripe, 0, nullptr, multiply_floats<kType>, dequantize_float_row<kType>};
  } else {
    using F = Format<kType>;
    constexpr bool kBoundsPairs = bounds_pairs(F::kBits);
    return {kLanes, 4 * kOffsetFactor<F> + 2 * kBoundsPairs + F::kParts, quantize<kOffsetFactor<F>, F::kParts, kBoundsPairs>,
            multiply_quantized<kType>, dequantize_quantized_row<kType>, kIsRearranged<kType> ? rearrange<kType> : nullptr};
  }
}

template <CacheType kType>
constexpr CacheKernels cache_kernels() {
  return {write_token<kType>, attend<kType>, merge_partials};
}

#if defined(JAXSPEC_HAS_SHORT_DOT)
template <>
constexpr CacheKernels cache_kernels<CacheType::kF16>() {
  return {write_short_token, attend_in_shorts, merge_partials, round_queries};
}
#endif

constexpr Kernels make_table(const char* name) {
#define JAXSPEC_MATMUL(type, ...) matmul_kernels<WeightType::type>(),
  return {name,
          {JAXSPEC_WEIGHT_TYPES(JAXSPEC_MATMUL)},
          {cache_kernels<CacheType::kF32>(), cache_kernels<CacheType::kF16>(), cache_kernels<CacheType::kQ8>(),
           cache_kernels<CacheType::kQ4>()},
          normalize, activate, add_scaled, rotate, fwht, convolve, gate, recur, maximum, mass_above, race, to_half,
          read_all, spin_bytes, spin_floats};
#undef JAXSPEC_MATMUL
}

}  // namespace
}  // namespace jaxspec

#define JAXSPEC_DEFINE_NAMED_KERNELS(name) \
  namespace jaxspec {                      \
  extern const Kernels name##_kernels = make_table(#name); \
  }
#define JAXSPEC_DEFINE_KERNELS(name) JAXSPEC_DEFINE_NAMED_KERNELS(name)
