#include "delta_rule.h"

#include <algorithm>
#include <cmath>

#include "../kernels.h"
#include "../scalar_math.h"
#include "../scratch.h"
#include "../thread_pool.h"

namespace jaxspec {
namespace {

constexpr float kUnitEpsilon = 1e-6f;
constexpr int kValuesWorthSharing = 8192;

// Some columns of a position's inputs: where they lie in a row of the pass, and in one of the journal.
struct Columns {
  int input, journal, size;
};

// One span. Each task reads its own columns of the journal before it overwrites them.
class DeltaRule {
 public:
  DeltaRule(const DeltaCall& call, int span)
      : c_(call),
        span_(call.rows.spans[span]),
        advance_(call.advances[span]),
        first_row_(span * call.rows.width),
        end_(span_.start + span_.count),
        tokens_(end_ - advance_.before),
        values_(call.value_heads * call.value_size),
        channels_(2 * call.key_heads * call.key_size + values_),
        padded_(ceil_div(call.value_size, kBlock) * kBlock) {}

  void run() {
    static thread_local Scratch<float> memory;
    const int heads = 2 * c_.key_heads;
    directions_ = memory.reserve(static_cast<size_t>(heads) * tokens_ * c_.key_size);
    parallel_for_if(heads * tokens_ * c_.key_size > kValuesWorthSharing, heads, [this](int head) { direct(head); });
    parallel_for(c_.value_heads, [this](int head) { update(head); });
  }

 private:
  const float* input_row(int position) const {
    return c_.inputs + static_cast<size_t>(first_row_ + position - span_.start) * (channels_ + values_ + 2 * c_.value_heads);
  }
  float* journal_row(int position) const {
    const size_t row = static_cast<size_t>(span_.slot) * c_.journal_rows + position % c_.journal_rows;
    return c_.journal + row * (channels_ + 2 * c_.value_heads);
  }
  float* directions_of(int head) const { return directions_ + static_cast<size_t>(head) * tokens_ * c_.key_size; }

  const float* read(Columns columns, int position) const {
    static constexpr float kBeforeText[kMaxHeadSize] = {};
    if (position < 0) return kBeforeText;
    return position < span_.start ? journal_row(position) + columns.journal : input_row(position) + columns.input;
  }

  void record(Columns columns) const {
    for (int position = std::max(span_.start, end_ - c_.journal_rows); position < end_; ++position)
      std::copy_n(input_row(position) + columns.input, columns.size, journal_row(position) + columns.journal);
  }

  void convolve(int channel, int size, float* out, int pitch) const {
    const Columns columns{channel, channel, size};
    const float* window[kMaxTaps];
    for (int tap = 1; tap < c_.taps; ++tap) window[tap] = read(columns, advance_.before - c_.taps + tap);
    for (int t = 0; t < tokens_; ++t) {
      for (int tap = 1; tap < c_.taps; ++tap) window[tap - 1] = window[tap];
      window[c_.taps - 1] = read(columns, advance_.before + t);
      kernels().convolve(window, c_.convolution + channel, c_.taps, channels_, size, out + t * pitch);
    }
    record(columns);
  }

  // A key head at length 1, or a query head at length key_size ** -0.5.
  void direct(int head) const {
    const int size = c_.key_size;
    float scale[kMaxHeadSize];
    std::fill_n(scale, size, head < c_.key_heads ? 1.f / size : 1 / std::sqrt(static_cast<float>(size)));
    float* x = directions_of(head);
    convolve(head * size, size, x, size);
    for (int t = 0; t < tokens_; ++t, x += size) kernels().normalize(x, size, scale, nullptr, kUnitEpsilon / size, false, x);
  }

  void weigh(int head, float* strengths, float* decays) const {
    const Columns strength{channels_ + values_ + head, channels_ + head, 1};
    const Columns decay{strength.input + c_.value_heads, strength.journal + c_.value_heads, 1};
    for (int t = 0; t < tokens_; ++t) {
      strengths[t] = scalar::sigmoid(*read(strength, advance_.before + t));
      const float x = *read(decay, advance_.before + t) + c_.decay[c_.value_heads + head];
      decays[t] = scalar::exp(c_.decay[head] * (std::max(x, 0.f) + scalar::log1p(scalar::exp(-std::fabs(x)))));
    }
    record(strength), record(decay);
  }

  void update(int head) const {
    static thread_local Scratch<float> memory;
    const int strip_size = c_.key_size * kBlock;
    float* tentative = memory.reserve(strip_size + static_cast<size_t>(tokens_) * (padded_ + 2));
    float *values = tentative + strip_size, *strengths = values + tokens_ * padded_, *decays = strengths + tokens_;
    if (padded_ > c_.value_size) std::fill_n(values, tokens_ * padded_, 0.f);
    convolve(channels_ - values_ + head * c_.value_size, c_.value_size, values, padded_);
    weigh(head, strengths, decays);

    const int key_head = c_.tiled ? head % c_.key_heads : head / (c_.value_heads / c_.key_heads);
    const float *queries = directions_of(key_head), *keys = directions_of(c_.key_heads + key_head);
    float* strip = c_.state + (static_cast<size_t>(span_.slot) * c_.value_heads + head) * c_.key_size * padded_;
    for (int at = 0; at < padded_; at += kBlock, strip += strip_size) {
      const auto pass = [&](int first, int stop, float* to) {
        if (first == stop) return;
        kernels().recur({strip, to, queries + first * c_.key_size, keys + first * c_.key_size, strengths + first,
                         decays + first, values + first * padded_ + at, stop - first, c_.key_size, padded_});
      };
      if (advance_.before == 0) std::fill_n(strip, strip_size, 0.f);
      pass(0, advance_.after - advance_.before, strip);
      pass(advance_.after - advance_.before, tokens_, tentative);
    }
    for (int i = 0; i < span_.count; ++i) emit(head, i, values + (span_.start - advance_.before + i) * padded_);
  }

  void emit(int head, int row, float* x) const {
    const int size = c_.value_size;
    const float* logits = input_row(span_.start + row) + channels_ + head * size;
    kernels().normalize(x, size, c_.norm, nullptr, c_.epsilon, false, x);
    for (int i = 0; i < size; ++i) x[i] *= logits[i];
    kernels().gate(x, logits, size, c_.output + static_cast<size_t>(first_row_ + row) * values_ + head * size);
  }

  const DeltaCall& c_;
  const Span span_;
  const Advance advance_;
  const int first_row_, end_, tokens_, values_, channels_, padded_;
  float* directions_;  // [query heads, key heads][tokens][key_size]
};

}  // namespace

void delta_rule(const DeltaCall& call) {
  for (int span = 0; span < call.rows.span_count; ++span)
    if (call.rows.spans[span].count > 0) DeltaRule(call, span).run();
}

}  // namespace jaxspec
