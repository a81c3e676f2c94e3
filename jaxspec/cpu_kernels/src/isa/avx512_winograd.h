// Winograd's inner product of 4-bit weights w and activations x, which trades a multiplication for two additions:
//   w0 x0 + w1 x1 = (w0 + 120 + x1) (w1 - 8 + x0) - (w0 + 120) (w1 - 8) - (x0 x1 + 120 x0 - 8 x1)
// The second term is the same for all rows, and the third for all outputs. With activations within 120, the first
// factor is an unsigned byte and the second a signed one. The sums are integers, so they equal those of `dot`.
//
// Columns pair with those 16 further on, in the first kPairedWords of a half block's four words. The last word is
// multiplied plainly, which evens out the work of the pipes that add and of those that multiply.
#pragma once

namespace jaxspec {
namespace {

class Winograd {
 public:
  static constexpr int kLargest = 120, kShift = 8, kPairedWords = 3;

  // From a block's rounded activations, what sums to minus the third term.
  static JAXSPEC_INLINE Floats own_terms(const Floats* x) {
    const Floats term = x[1] * float{kShift} - x[0] * (x[1] + float{kLargest});
    return kLaneNumbers < 4 * kPairedWords ? term : Floats{};
  }

  JAXSPEC_INLINE explicit Winograd(const Words (*codes)[8]) {
    JAXSPEC_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      JAXSPEC_UNROLL
      for (int i = 0; i < 4; ++i) {
        first_[i][t] = codes[t][i], second_[i][t] = codes[t][4 + i];
        if (i >= kPairedWords) continue;
        first_[i][t] = (Words)pinned((Register)((Bytes)first_[i][t] + kLargest));
        second_[i][t] = (Words)pinned((Register)((Bytes)second_[i][t] - kShift));
        own_terms_[t] = add_dot(own_terms_[t], first_[i][t], second_[i][t]);
      }
    }
  }

  template <int kRows>
  JAXSPEC_INLINE void dot(const ActivationBlock* x, Ints (*sums)[kTiles]) const {
    JAXSPEC_UNROLL
    for (int i = 3; i >= 0; --i) {
      JAXSPEC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words x0 = load<uint32_t>(x[r].values + 4 * i) + Words{}, x1 = load<uint32_t>(x[r].values + 16 + 4 * i) + Words{};
        JAXSPEC_UNROLL
        for (int t = 0; t < kTiles; ++t) {
          const Ints sum = i == 3 ? x[r].own_term - own_terms_[t] : sums[r][t];
          const Words w0 = first_[i][t], w1 = second_[i][t];
          sums[r][t] = i < kPairedWords ? add_dot(sum, (Words)((Bytes)w0 + (Bytes)x1), (Words)((Bytes)w1 + (Bytes)x0))
                                          : add_dot(add_dot(sum, w0, x0), w1, x1);
        }
      }
    }
  }

 private:
  Words first_[4][kTiles], second_[4][kTiles];
  Ints own_terms_[kTiles] = {};
};

}  // namespace
}  // namespace jaxspec
