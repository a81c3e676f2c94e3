// Norms, activations and rotations of one row.
#pragma once

namespace jaxspec {
namespace {

void normalize(const float* x, int size, const float* scale, const float* bias, float epsilon, bool centered, float* out) {
  const float mean = Total::of(centered ? size : 0, [&](Floats& sum, int at) { sum += load_within(x, at, size, 0); }) / size;
  const float squares = Total::of(size, [&](Floats& sum, int at) {
    const Floats deviation = load_within(x, at, size, mean) - mean;
    sum = fma(deviation, deviation, sum);
  });
  const float inverse = 1.f / __builtin_sqrtf(squares / size + epsilon);
  for (int at = 0; at < size; at += kLanes) {
    const Floats scaled = (load_within(x, at, size, 0) - mean) * inverse * load_within(scale, at, size, 0);
    store_within(out, at, size, bias ? scaled + load_within(bias, at, size, 0) : scaled);
  }
}

// The tanh form, written with a sigmoid.
JAXSPEC_INLINE Floats gelu(Floats x) { return gated(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f))); }

void activate(Activation activation, float* x, const float* up, int count) {
  for (int at = 0; at < count; at += kLanes) {
    Floats value = load<Floats>(x + at);
    if (activation == Activation::kSwiglu) {
      value = gated(value, value) * load<Floats>(up + at);
    } else if (activation == Activation::kGelu) {
      value = gelu(value);
    } else if (activation == Activation::kGeglu) {
      value = gelu(value) * load<Floats>(up + at);
    } else if (activation == Activation::kTanh) {
      value = gated(splat(2.f), value + value) - 1.f + (value - value);  // A cap must not hide a NaN.
    } else if (activation == Activation::kClampedSwiglu) {
      value = min(value, splat(7.f));
      value = gated(value, value * 1.702f) * (clamp(load<Floats>(up + at), -7.f, 7.f) + 1.f);
    }
    store(x + at, value);
  }
}

void add_scaled(const float* x, float scale, int size, float* sum) {
  for (int at = 0; at < size; at += kLanes)
    store_within(sum, at, size, fma(load_within(x, at, size, 0), splat(scale), load_within(sum, at, size, 0)));
}

void rotate(const float* turn, int pairs, float* x) {
  for (int at = 0; at < pairs; at += kLanes) {
    const Floats cos = load_within(turn, at, pairs, 0), sin = load_within(turn + pairs, at, pairs, 0);
    const Floats first = load_within(x, at, pairs, 0), second = load_within(x + pairs, at, pairs, 0);
    store_within(x, at, pairs, first * cos - second * sin);
    store_within(x + pairs, at, pairs, second * cos + first * sin);
  }
}

uint16_t to_half(float x) {
  uint16_t halves[kLanes];
  store_halves(halves, clamp(splat(x), -65504.f, 65504.f));
  return halves[0];
}

}  // namespace
}  // namespace jaxspec
