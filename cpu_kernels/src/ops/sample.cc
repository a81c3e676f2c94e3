#include "sample.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "../kernels.h"
#include "../noise.h"
#include "../scratch.h"

namespace jaxspec {
namespace {

constexpr float kNoFloor = -std::numeric_limits<float>::infinity();

const float* penalize(const float* logits, int size, float penalty, const int32_t* history, int position) {
  static thread_local Scratch<float> memory;
  float* changed = memory.reserve(size);
  std::copy_n(logits, size, changed);
  for (int i = 0; i <= position; ++i) {
    const int token = history[i];
    if (token >= 0 && token < size) changed[token] = logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty;
  }
  return changed;
}

// Keeps the values that may still be among the k largest, and thins them out whenever they pile up.
float kth_largest(const float* x, int size, int k) {
  constexpr int kRun = 256;
  static thread_local std::vector<float> kept;
  kept.clear();
  float floor = kNoFloor;
  const auto thin = [&] {
    std::nth_element(kept.begin(), kept.begin() + k - 1, kept.end(), std::greater<float>());
    kept.resize(k);
    floor = kept.back();
  };
  for (int at = 0; at < size; at += kRun) {
    const int run = std::min(kRun, size - at);
    if (kernels().maximum(x + at, run) <= floor) continue;
    std::copy_if(x + at, x + at + run, std::back_inserter(kept), [&](float value) { return value > floor; });
    if (static_cast<int>(kept.size()) >= 2 * k) thin();
  }
  if (static_cast<int>(kept.size()) >= k) thin();
  return floor;
}

// A floor is exclusive, and filters keep the values that equal their threshold.
float just_below(float threshold) { return std::min(std::nextafter(threshold, kNoFloor), threshold - 1e-30f); }

}  // namespace

Sampled sample(const float* logits, int size, const SamplerSettings& s, const int32_t* history, int position) {
  const Kernels& k = kernels();
  if (s.repeat_penalty != 1) logits = penalize(logits, size, s.repeat_penalty, history, position);
  const NoiseKey key = noise_key(s.seed_low, s.seed_high, s.choice, position);
  const bool random = s.temperature > 0, nucleus = random && s.top_p < 1;
  float floor = kNoFloor, allowed_mass = 0, peak = 0;
  if (random && s.top_k > 0 && s.top_k < static_cast<uint32_t>(size)) floor = just_below(kth_largest(logits, size, s.top_k));
  if (nucleus || (random && s.min_p > 0)) peak = k.maximum(logits, size);
  if (nucleus) allowed_mass = s.top_p * k.mass_above(logits, size, floor, peak, s.temperature);
  if (random && s.min_p > 0) floor = std::max(floor, just_below(peak + s.temperature * std::log(s.min_p)));

  // Top-p needs no sort: if a winner lies outside the nucleus, so does all below it, and the race is rerun above it.
  for (;;) {
    const Winners winners = k.race(logits, size, floor, s.temperature, key);
    const Sampled result{std::max(winners.best, 0), winners.margin};
    if (!nucleus || winners.second < 0) return result;
    floor = std::min(logits[winners.best], logits[winners.second]);
    if (floor >= peak || k.mass_above(logits, size, floor, peak, s.temperature) < allowed_mass) return result;
  }
}

}  // namespace jaxspec
