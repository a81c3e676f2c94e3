// Gumbel-max sampling of one row.
#pragma once

#include <cstdint>

namespace jaxspec {

// One slot's settings, as models/ops/interface.py lays them out.
struct SamplerSettings {
  float temperature, top_p, min_p, repeat_penalty;
  uint32_t top_k, seed_low, seed_high, choice;
};

struct Sampled {
  int token;
  float margin;  // By how much the token beat the runner-up, in logits.
};

// Picks the token that follows history[0 ... position].
Sampled sample(const float* logits, int size, const SamplerSettings& settings, const int32_t* history, int position);

}  // namespace jaxspec
