#include "experts.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "../scalar_math.h"
#include "../scratch.h"
#include "../thread_pool.h"

namespace jaxspec {
namespace {

constexpr int kValuesWorthSharing = 16384;

FetchExperts fetch_experts = nullptr;

struct Choice {
  int expert;
  float weight;
  int place;  // Among all choices of the call, sorted by expert.
};

// Rows are grouped by expert, so each chosen expert is read once. A row sums its own in order of rank.
class Experts {
 public:
  bool run(const ExpertsCall& call) {
    c_ = call;
    first_ = c_.first ? *c_.first : 0, end_ = c_.first ? first_ + c_.held : c_.experts;
    live_.clear();
    c_.rows.each_live([this](int row, int, int) { live_.push_back(row); });
    const int rows = live_.size(), inner_pitch = float_pitch(c_.inner);
    pitch_ = float_pitch(c_.width);
    choices_.resize(rows * c_.chosen);
    normed_ = memory_.reserve(static_cast<size_t>(rows) * pitch_ + choices_.size() * (pitch_ + inner_pitch));
    results_ = normed_ + static_cast<size_t>(rows) * pitch_;
    float* hidden = results_ + choices_.size() * pitch_;
    const bool worth_sharing = rows * c_.width > kValuesWorthSharing;
    parallel_for_if(worth_sharing, rows, [this](int i) { route(i); });
    group();
    if (!locate()) return false;

    pointers_.resize(choices_.size());
    for (size_t i = 0; i < choices_.size(); ++i) {
      const size_t place = choices_[i].place;
      pointers_[place] = {normed_ + i / c_.chosen * pitch_, nullptr, hidden + place * inner_pitch};
    }
    multiply(0, {c_.gate.type, c_.up.type}, c_.up_bias, c_.inner, c_.width, c_.activation);
    for (size_t place = 0; place < choices_.size(); ++place)
      pointers_[place] = {hidden + place * inner_pitch, nullptr, results_ + place * pitch_};
    multiply(2, {c_.down.type}, c_.down_bias, c_.width, c_.inner, Activation::kNone);
    parallel_for_if(worth_sharing, rows, [this](int i) { combine(i); });
    return true;
  }

 private:
  const float* logits_of(int row) const { return c_.logits + static_cast<size_t>(row) * (c_.experts + !!c_.shared); }

  void route(int i) {
    const float* x = c_.x + static_cast<size_t>(live_[i]) * c_.width;
    const Norm& norm = c_.norm;
    kernels().normalize(x, c_.width, norm.scale, norm.bias, norm.epsilon, norm.centered, normed_ + static_cast<size_t>(i) * pitch_);

    // An insertion sort of the best so far. Ties go to the lower index, and NaN still gives distinct experts.
    const float* logits = logits_of(live_[i]);
    Choice* best = &choices_[i * c_.chosen];
    for (int expert = 0; expert < c_.experts; ++expert) {
      const float score = (c_.sigmoid ? scalar::sigmoid(logits[expert]) : logits[expert]) + (c_.choice_bias ? c_.choice_bias[expert] : 0);
      int rank = std::min(expert, c_.chosen);
      for (; rank > 0 && score > best[rank - 1].weight; --rank)
        if (rank < c_.chosen) best[rank] = best[rank - 1];
      if (rank < c_.chosen) best[rank] = {expert, score, 0};
    }

    const float peak = *std::max_element(logits, logits + c_.experts);
    const auto mass = [&](int expert) { return c_.sigmoid ? scalar::sigmoid(logits[expert]) : scalar::exp(logits[expert] - peak); };
    float total = 0;
    if (c_.renormalize) for (int rank = 0; rank < c_.chosen; ++rank) total += mass(best[rank].expert);
    else if (c_.sigmoid) total = 1;
    else for (int expert = 0; expert < c_.experts; ++expert) total += mass(expert);
    for (int rank = 0; rank < c_.chosen; ++rank) {
      best[rank].weight = mass(best[rank].expert) / total * c_.scale;
      if (c_.output_scale) best[rank].weight *= c_.output_scale[best[rank].expert];
    }
  }

  // A counting sort. Afterwards expert e has the places from starts_[e] to starts_[e + 1].
  void group() {
    starts_.assign(c_.experts + 2, 0);
    for (const Choice& choice : choices_) ++starts_[choice.expert + 2];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (Choice& choice : choices_) choice.place = starts_[choice.expert + 1]++;
  }

  bool holds(int expert) const { return expert >= first_ && expert < end_; }

  // Lists the experts to run, and finds their matrices.
  bool locate() {
    needed_.clear(), matrices_.clear();
    for (int expert = 0; expert < c_.experts; ++expert)
      if (holds(expert) && starts_[expert + 1] > starts_[expert]) needed_.push_back(expert);
    if (c_.key) {
      matrices_.resize(3 * needed_.size());
      return needed_.empty() ||
             fetch_experts(*c_.key, needed_.data(), needed_.size(), normed_, live_.size(), pitch_, matrices_.data());
    }
    for (int expert : needed_)
      for (const ExpertStack& stack : {c_.gate, c_.up, c_.down})
        matrices_.push_back(stack.weights + (expert - first_) * stack.expert_bytes);
    return true;
  }

  // By each expert's matrices from the one numbered `matrix` on.
  void multiply(int matrix, std::initializer_list<WeightType> types, const float* bias, int outputs, int inputs,
                Activation activation) {
    const int count = types.size();
    segments_.resize(needed_.size() * count), products_.clear();
    for (size_t i = 0; i < needed_.size(); ++i) {
      const int expert = needed_[i];
      products_.push_back({&segments_[i * count], count, &pointers_[starts_[expert]], starts_[expert + 1] - starts_[expert]});
      for (int s = 0; s < count; ++s) {
        const float* own_bias = bias ? bias + static_cast<size_t>((expert - first_) * count + s) * outputs : nullptr;
        segments_[i * count + s] = {matrices_[3 * i + matrix + s], own_bias, types.begin()[s], outputs};
      }
    }
    linear(products_.data(), products_.size(), inputs, Norm{}, activation);
  }

  void combine(int i) const {
    const size_t at = static_cast<size_t>(live_[i]) * c_.width;
    if (c_.residual) std::copy_n(c_.residual + at, c_.width, c_.output + at);
    else std::fill_n(c_.output + at, c_.width, 0.f);
    for (int rank = 0; rank < c_.chosen; ++rank) {
      const Choice& choice = choices_[i * c_.chosen + rank];
      if (holds(choice.expert))
        kernels().add_scaled(results_ + static_cast<size_t>(choice.place) * pitch_, choice.weight, c_.width, c_.output + at);
    }
    if (c_.shared) kernels().add_scaled(c_.shared + at, scalar::sigmoid(logits_of(live_[i])[c_.experts]), c_.width, c_.output + at);
  }

  ExpertsCall c_;
  int pitch_, first_, end_;
  float *normed_, *results_;
  Scratch<float> memory_;
  std::vector<int> live_, starts_, needed_;
  std::vector<const uint8_t*> matrices_;  // [needed][gate, up, down]
  std::vector<Choice> choices_;  // [live rows][chosen]
  std::vector<RowPointers> pointers_;
  std::vector<Segment> segments_;
  std::vector<Product> products_;
};

}  // namespace

void set_expert_fetcher(FetchExperts fetch) { fetch_experts = fetch; }

bool experts(const ExpertsCall& call) {
  static thread_local Experts op;
  return op.run(call);
}

}  // namespace jaxspec
