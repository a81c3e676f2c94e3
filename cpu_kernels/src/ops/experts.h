// A mixture of gated MLPs. `Ops.experts` in models/ops/interface.py defines it.
#pragma once

#include "linear.h"

namespace jaxspec {

// One matrix of every expert, one below the other.
struct ExpertStack {
  const uint8_t* weights;
  size_t expert_bytes;
  WeightType type;
};

struct ExpertsCall {
  Rows rows;
  const float* x;       // [rows][width]
  const float* logits;  // [rows][experts], and one more for the shared expert's gate.
  const float* shared;  // [rows][width], or null.
  float* output;
  Norm norm;
  int width, inner, experts, chosen;
  bool sigmoid, renormalize;
  Activation activation;
  ExpertStack gate, up, down;
  const float* up_bias;      // [experts][gate, up][inner]. Each bias may be null.
  const float* down_bias;    // [experts][width]
  const float* choice_bias;  // [experts]
};

void experts(const ExpertsCall& call);

}  // namespace jaxspec
