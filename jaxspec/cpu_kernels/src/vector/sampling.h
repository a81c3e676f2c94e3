// The sampler's passes over a row of logits.
#pragma once

#include "../noise.h"

namespace jaxspec {
namespace {

float maximum(const float* x, int size) {
  Floats peak = splat(-kInfinity);
  for (int at = 0; at < size; at += kLanes) peak = max(load_within(x, at, size, -kInfinity), peak);
  return max_lanes(peak)[0];
}

float mass_above(const float* x, int size, float floor, float peak, float temperature) {
  const float inverse = 1.f / temperature;
  return Total::of(size, [&](Floats& sum, int at) {
    const Floats value = load_within(x, at, size, -kInfinity);
    if (any_above(value, floor)) sum += value > floor ? exp((value - peak) * inverse) : Floats{};
  });
}

constexpr float kLargestNoise = 22.2f;  // -log(2^-32), rounded up.

JAXSPEC_INLINE Floats uniform(Words bits) { return min((to_floats(bits) + 0.5f) * 0x1p-31f, splat(1.f - 0x1p-24f)); }

// The noise -log(-log(1 - u)) is below -log(u), and a float's bits are below its logarithm.
JAXSPEC_INLINE Floats noise_bound(Floats u) { return fma(to_floats((Ints)u), splat(-0.693147181f * 0x1p-23f), splat(88.04f)); }

// Exact noise is computed only for tokens that could take first or second place with it.
Winners race(const float* x, int size, float floor, float temperature, NoiseKey key) {
  Winners winners{-1, -1, 0};
  float best = -kInfinity, second = -kInfinity;
  const float reach = temperature * kLargestNoise;
  for (int at = 0; at < size; at += kLanes) {
    const Floats value = load_within(x, at, size, -kInfinity);
    if (!any_above(value + reach, second) || !any_above(value, floor)) continue;
    const Floats u = uniform(noise_bits(key, (Words)(kLaneNumbers + at)));
    const Floats bound = fma(noise_bound(u), splat(temperature), value);
    if (!any_above(bound, second)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(bound[lane] > second && value[lane] > floor)) continue;
      const float noise = temperature > 0 ? -__builtin_log(-__builtin_log1p(-u[lane])) : 0;
      const float score = value[lane] + temperature * noise;
      if (score > best) second = best, winners.second = winners.best, best = score, winners.best = at + lane;
      else if (score > second) second = score, winners.second = at + lane;
    }
  }
  winners.margin = winners.best < 0 ? 0 : best - second;
  return winners;
}

}  // namespace
}  // namespace jaxspec
