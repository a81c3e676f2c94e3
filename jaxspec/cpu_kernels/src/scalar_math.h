// C libraries differ in the last bit of their functions. Rounded from doubles, the floats are the same everywhere,
// short of a tie that comes about once in a billion values.
#pragma once

#include <cmath>

namespace jaxspec::scalar {

inline float exp(double x) { return std::exp(x); }
inline float log(double x) { return std::log(x); }
inline float log1p(double x) { return std::log1p(x); }
inline float cos(double x) { return std::cos(x); }
inline float sin(double x) { return std::sin(x); }
inline float sigmoid(float x) { return 1 / (1 + exp(-x)); }

}  // namespace jaxspec::scalar
