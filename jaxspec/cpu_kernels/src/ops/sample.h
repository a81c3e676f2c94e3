// Gumbel-max sampling of one row.
#pragma once

#include <cstdint>
#include <limits>

namespace jaxspec {

constexpr int kMaxBiases = 768, kBreakerWords = 8200;
constexpr float kNoFloor = -std::numeric_limits<float>::infinity();

// One slot's settings, as jaxspec/ops/sampler_settings.py lays them out.
struct SamplerSettings {
  float temperature, top_p, min_p, repeat_penalty;
  uint32_t top_k, seed_low, seed_high, choice;
  float presence_penalty, frequency_penalty;
  int32_t answer_start, bias_count;
  int32_t penalty_window;  // The penalties count so many of the last tokens, or with 0 all.
  uint32_t steps;          // Four bits for each, the first in the lowest.
  float step_top_p, step_min_p, typical_p, xtc_probability, xtc_threshold, dry_multiplier, dry_base;
  int32_t step_top_k, dry_allowed_length, dry_window;
  uint32_t dry_breakers[kBreakerWords];
  int32_t bias_tokens[kMaxBiases];
  float biases[kMaxBiases];
};

struct Sampled {
  int token;
  float margin;  // By how much the token beat the runner-up, in logits.
};

float kth_largest(const float* x, int size, int k);
void run_steps(float* logits, int size, const SamplerSettings& settings, const int32_t* history, int position);

// Picks the token that follows history[0 ... position]. `allowed` has a bit for each token, and may be null.
Sampled sample(const float* logits, int size, const SamplerSettings& settings, const int32_t* history, int position,
               const uint32_t* allowed = nullptr);

}  // namespace jaxspec
