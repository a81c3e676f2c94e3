// The samplers that run before the draw: DRY, typical sampling, XTC, and the filters in an order of the user's.
#include <algorithm>
#include <cmath>
#include <vector>

#include "../kernels.h"
#include "../noise.h"
#include "../scalar_math.h"
#include "sample.h"

namespace jaxspec {
namespace {

enum Step { kDry = 1, kTopK, kTypical, kTopP, kMinP, kXtc, kTemperature };

constexpr int kLongestDryMatch = 256;
constexpr float kNegligible = 25;  // A token so far below the peak adds nothing to a sum of probabilities.
constexpr uint32_t kCoinToken = 0x7fffffff;

bool is_breaker(const SamplerSettings& s, int token) {
  return token < 0 || (token < 32 * kBreakerWords && s.dry_breakers[token / 32] >> token % 32 & 1);
}

// Lowers each token that would lengthen a repetition, by the longest one that it would.
void penalize_sequences(float* logits, int size, const SamplerSettings& s, const int32_t* history, int position, float scale) {
  const int first = s.dry_window ? std::max(0, position + 1 - s.dry_window) : 0;
  int limit = 0;
  while (limit < kLongestDryMatch && position - limit >= first && !is_breaker(s, history[position - limit])) ++limit;
  if (limit < s.dry_allowed_length) return;
  std::vector<std::pair<int, int>> repeats;  // A token, and minus the length.
  for (int end = first; end < position; ++end) {
    int length = 0;
    while (length < limit && end - length >= first && history[end - length] == history[position - length]) ++length;
    const int next = history[end + 1];
    if (length >= s.dry_allowed_length && next < size && !is_breaker(s, next)) repeats.emplace_back(next, -length);
  }
  std::sort(repeats.begin(), repeats.end());
  for (size_t i = 0; i < repeats.size(); ++i) {
    if (i && repeats[i].first == repeats[i - 1].first) continue;
    const float exponent = (-repeats[i].second - s.dry_allowed_length) * scalar::log(s.dry_base);
    logits[repeats[i].first] -= scale * s.dry_multiplier * scalar::exp(std::min(exponent, 60.f));
  }
}

struct Candidate {
  int token;
  float probability, rank;  // The lowest rank is kept first.
};

std::vector<Candidate> likely_tokens(const float* logits, int size, float scale) {
  const float peak = kernels().maximum(logits, size);
  const float log_total = scalar::log(kernels().mass_above(logits, size, kNoFloor, peak, scale));
  std::vector<Candidate> likely;
  for (int token = 0; token < size; ++token) {
    if (logits[token] <= peak - kNegligible * scale) continue;
    const float surprise = (peak - logits[token]) / scale + log_total;
    likely.push_back({token, scalar::exp(-surprise), surprise});
  }
  return likely;
}

void keep_mass(float* logits, int size, float scale, float mass, bool by_typicality) {
  std::vector<Candidate> likely = likely_tokens(logits, size, scale);
  if (by_typicality) {
    double entropy = 0;
    for (const Candidate& each : likely) entropy += each.probability * each.rank;
    for (Candidate& each : likely) each.rank = std::abs(each.rank - entropy);
  }
  std::sort(likely.begin(), likely.end(), [](const Candidate& a, const Candidate& b) { return a.rank < b.rank; });
  std::vector<float> kept;
  double sum = 0;
  for (size_t i = 0; i < likely.size() && (!i || sum < mass || likely[i].rank == likely[i - 1].rank); ++i) {
    sum += likely[i].probability;
    kept.push_back(logits[likely[i].token]);
  }
  if (kept.empty()) return;
  std::fill_n(logits, size, kNoFloor);
  for (size_t i = 0; i < kept.size(); ++i) logits[likely[i].token] = kept[i];
}

void keep_from(float* logits, int size, float floor) {
  std::replace_if(logits, logits + size, [&](float logit) { return logit < floor; }, kNoFloor);
}

// Of the tokens above the threshold, only the least likely stays.
void exclude_top_choices(float* logits, int size, float scale, float threshold) {
  float ceiling = -kNoFloor;
  for (const Candidate& each : likely_tokens(logits, size, scale))
    if (each.probability >= threshold) ceiling = std::min(ceiling, logits[each.token]);
  std::replace_if(logits, logits + size, [&](float logit) { return logit > ceiling; }, kNoFloor);
}

}  // namespace

void run_steps(float* logits, int size, const SamplerSettings& s, const int32_t* history, int position) {
  float scale = 1;  // The draw divides by the temperature, so the logits stay as they are.
  for (uint32_t steps = s.steps; steps; steps >>= 4) {
    const uint32_t step = steps & 15;
    if (step == kTemperature) scale = s.temperature;
    if (step == kDry) penalize_sequences(logits, size, s, history, position, scale);
    if (step == kTopK && s.step_top_k < size) keep_from(logits, size, kth_largest(logits, size, s.step_top_k));
    if (step == kTypical) keep_mass(logits, size, scale, s.typical_p, true);
    if (step == kTopP) keep_mass(logits, size, scale, s.step_top_p, false);
    if (step == kMinP) keep_from(logits, size, kernels().maximum(logits, size) + scale * scalar::log(s.step_min_p));
    if (step == kXtc) {
      const uint32_t coin = noise_bits(noise_key(s.seed_low, s.seed_high, s.choice, position), kCoinToken);
      if (coin * 0x1p-31f <= s.xtc_probability) exclude_top_choices(logits, size, scale, s.xtc_threshold);
    }
  }
}

}  // namespace jaxspec
