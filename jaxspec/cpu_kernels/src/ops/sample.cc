#include "sample.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "../kernels.h"
#include "../noise.h"
#include "../scalar_math.h"
#include "../scratch.h"

namespace jaxspec {
namespace {

int window_start(const SamplerSettings& s, int position) { return s.penalty_window ? std::max(0, position + 1 - s.penalty_window) : 0; }

void penalize_repeats(const float* logits, int size, const SamplerSettings& s, const int32_t* history, int position, float* changed) {
  const float penalty = s.repeat_penalty;
  for (int i = window_start(s, position); i <= position; ++i) {
    const int token = history[i];
    if (token >= 0 && token < size) changed[token] = logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty;
  }
}

void penalize_answer(int size, const SamplerSettings& s, const int32_t* history, int position, float* changed) {
  static thread_local std::vector<int> counts;  // All zero between calls.
  if (static_cast<int>(counts.size()) < size) counts.resize(size);
  const auto each_token = [&](const auto& visit) {
    for (int i = std::max(s.answer_start, window_start(s, position)); i <= position; ++i)
      if (history[i] >= 0 && history[i] < size) visit(history[i]);
  };
  each_token([&](int token) { ++counts[token]; });
  each_token([&](int token) {
    if (counts[token]) changed[token] -= s.frequency_penalty * counts[token] + s.presence_penalty;
    counts[token] = 0;
  });
}

// The logits themselves where nothing changes them.
const float* adjust(const float* logits, int size, const SamplerSettings& s, const int32_t* history, int position,
                    const uint32_t* allowed) {
  const bool counts_answer = s.presence_penalty != 0 || s.frequency_penalty != 0;
  if (s.repeat_penalty == 1 && !counts_answer && !s.bias_count && !allowed && !s.steps) return logits;
  static thread_local Scratch<float> memory;
  float* changed = memory.reserve(size);
  std::copy_n(logits, size, changed);
  if (s.repeat_penalty != 1) penalize_repeats(logits, size, s, history, position, changed);
  if (counts_answer) penalize_answer(size, s, history, position, changed);
  for (int i = 0; i < s.bias_count; ++i)
    if (s.bias_tokens[i] < size) changed[s.bias_tokens[i]] += s.biases[i];
  for (int token = 0; allowed && token < size; ++token)
    if (!(allowed[token / 32] >> token % 32 & 1)) changed[token] = kNoFloor;
  run_steps(changed, size, s, history, position);
  return changed;
}

// A floor is exclusive, and filters keep the values that equal their threshold.
float just_below(float threshold) { return std::min(std::nextafter(threshold, kNoFloor), threshold - 1e-30f); }

}  // namespace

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

Sampled sample(const float* logits, int size, const SamplerSettings& s, const int32_t* history, int position,
               const uint32_t* allowed) {
  const Kernels& k = kernels();
  logits = adjust(logits, size, s, history, position, allowed);
  const NoiseKey key = noise_key(s.seed_low, s.seed_high, s.choice, position);
  const bool random = s.temperature > 0, nucleus = random && s.top_p < 1;
  float floor = kNoFloor, allowed_mass = 0, peak = 0;
  if (random && s.top_k > 0 && s.top_k < static_cast<uint32_t>(size)) floor = just_below(kth_largest(logits, size, s.top_k));
  if (nucleus || (random && s.min_p > 0)) peak = k.maximum(logits, size);
  if (nucleus) allowed_mass = s.top_p * k.mass_above(logits, size, floor, peak, s.temperature);
  if (random && s.min_p > 0) floor = std::max(floor, just_below(peak + s.temperature * scalar::log(s.min_p)));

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
