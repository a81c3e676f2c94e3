// Runs the ops on seeded data with each instruction set that this processor has. Every set must agree with the
// portable one, and give each row the same bits however many rows or threads run with it. Prints a digest of each result.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "codebooks.h"
#include "kernels.h"
#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/sample.h"
#include "packing.h"
#include "thread_pool.h"

using namespace jaxspec;

namespace {

using Floats = std::vector<float>;

struct Outcome {
  Floats values;
  double tolerance;  // Of the distance from the portable set's values, relative to their length.
};

std::map<std::string, Outcome> outcomes;
int failures = 0;

void require(bool holds, const std::string& what) {
  if (!holds) ++failures, std::printf("FAILED on %s: %s\n", kernels().name, what.c_str());
}

bool same_bits(const Floats& a, const Floats& b) { return !std::memcmp(a.data(), b.data(), a.size() * sizeof(float)); }

Floats normal(size_t count, int seed, float deviation = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> distribution(0, deviation);
  Floats values(count);
  for (float& value : values) value = distribution(random);
  return values;
}

// Bytes on a cache line's boundary, as XLA hands them over.
struct Buffer {
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::vector<Line> lines;

  explicit Buffer(size_t size) : lines(size / 64 + 1) {}
  uint8_t* data() { return lines.data()->bytes; }
};

// Random codes under factors of a usual size.
std::vector<uint8_t> stored_weights(WeightType type, int rows, int columns) {
  const BlockLayout& layout = layout_of(type);
  std::vector<uint8_t> stored(rows * (columns / layout.values) * layout.stored_bytes);
  std::generate(stored.begin(), stored.end(), std::mt19937(1));
  const Floats factors = normal(stored.size() / layout.stored_bytes * 2, 2, 0.02f);
  const float* factor = factors.data();
  for (uint8_t* block = stored.data(); block < stored.data() + stored.size(); block += layout.stored_bytes) {
    if (type == WeightType::F32) std::memcpy(block, factor++, 4);
    else if (type == WeightType::BF16) std::memcpy(block, reinterpret_cast<const uint8_t*>(factor++) + 2, 2);
    else if (type == WeightType::MXFP4) block[0] = 120 + block[0] % 4;
    else if (type == WeightType::IQ1_M) block[55] = 0x20 | (block[55] & 0x8f);  // Its factor's exponent.
    else
      for (int i = 0; i < layout.short_count; ++i) {
        const uint16_t half = kernels().to_half(*factor++);
        std::memcpy(block + layout.shorts_at + 2 * i, &half, 2);
      }
  }
  return stored;
}

// Any entries will do, so long as every set finds the same ones.
void invent_codebook(WeightType type) {
  const bool is_iq3 = type == WeightType::IQ3_XXS || type == WeightType::IQ3_S;
  const int entries = type == WeightType::IQ2_XXS || type == WeightType::IQ3_XXS ? 256 : kMostEntries;
  std::vector<uint8_t> levels(entries * 8);
  std::mt19937 random(15);
  for (uint8_t& level : levels) level = random() % (is_iq3 ? 8 : 3);
  set_codebook(type, levels.data(), entries, is_iq3 ? 4 : 8);
}

void check_linear(WeightType type) {
  constexpr int kRows = 67, kOutputs = 77, kPadded = 3 * kPanel;
  const int columns = is_float(type) ? 333 : layout_of(type).values == kBlock ? 11 * kBlock : 512;
  const std::string name = layout_of(type).name;
  const std::vector<uint8_t> stored = stored_weights(type, kPadded, columns);
  if (has_codebook(type)) invent_codebook(type);
  Buffer packed(kPadded * row_bytes(type, columns));
  repack(type, stored.data(), kPadded, columns, packed.data());
  const Floats x = normal(kRows * columns, 3);
  const Floats bias = normal(kOutputs, 4), residual = normal(kRows * kOutputs, 5);
  const Floats scale = normal(columns, 6);
  const Segment segments[] = {{packed.data(), bias.data(), type, kOutputs}, {packed.data(), nullptr, type, kOutputs}};

  const auto run = [&](int width, bool fused) {
    Floats y(kRows * kOutputs);
    for (int first = 0; first < kRows; first += width) {
      std::vector<RowPointers> rows;
      for (int row = first; row < std::min(kRows, first + width); ++row)
        rows.push_back({&x[row * columns], fused ? &residual[row * kOutputs] : nullptr, &y[row * kOutputs]});
      const Product product{segments, fused ? 2 : 1, rows.data(), static_cast<int>(rows.size())};
      linear(&product, 1, columns, Norm{fused ? scale.data() : nullptr, nullptr, 1e-5f, false},
             fused ? Activation::kSwiglu : Activation::kNone);
    }
    return y;
  };
  const Floats plain = run(1, false), fused = run(1, true);
  outcomes["linear " + name] = {plain, 1e-5};
  outcomes["linear with norm, gate and residual " + name] = {fused, is_float(type) ? 1e-5 : 1e-3};
  for (int width = 2; width <= 16; ++width)
    require(same_bits(run(width, false), plain), "linear " + name + " at width " + std::to_string(width));
  require(same_bits(run(kRows, true), fused), "fused linear " + name + " in one pass");

  Floats table(kOutputs * columns);
  for (int row = 0; row < kOutputs; ++row)
    kernels().matmul[static_cast<int>(type)].dequantize_row(packed.data(), columns, row, &table[row * columns]);
  outcomes["embedding " + name] = {table, 1e-6};
}

void check_attention(CacheType type, int head_size, int window) {
  constexpr int kTokens = kChunkTokens + 45, kHeads = 6, kKvHeads = 2, kPages = kTokens / kPageTokens + 1;
  const int features = (kHeads + 2 * kKvHeads) * head_size, pairs = head_size / 2;
  const bool quantized = type == CacheType::kQ8 || type == CacheType::kQ4;
  const Floats qkv = normal(kTokens * features, 7), rope_table = normal(kTokens * 2 * pairs, 8, 0.7f);
  std::vector<int32_t> table(kPages);
  std::iota(table.rbegin(), table.rend(), 0);

  const auto run = [&](int width) {
    Floats output(kTokens * kHeads * head_size);
    Buffer cache(2 * kKvHeads * kPages * ((head_size + kBlock - 1) / kBlock) * square_bytes(type));
    AttentionCall call{};
    call.heads = kHeads, call.kv_heads = kKvHeads, call.head_size = head_size, call.pairs = pairs;
    call.window = window, call.scale = 1 / std::sqrt(head_size);
    call.cache = cache.data(), call.cache_type = type, call.pages = call.pages_per_slot = kPages;
    call.page_table = table.data();
    call.key_rotation = call.value_rotation = quantized ? kBlock : 0;
    for (int start = 0; start < kTokens; start += width) {
      const Span span{0, start, std::min(width, kTokens - start)};
      call.rows = {&span, 1, width};
      call.qkv = &qkv[start * features], call.rope_table = &rope_table[start * 2 * pairs];
      call.output = &output[start * kHeads * head_size];
      attention(call);
    }
    return output;
  };
  const std::string name = "attention, cache type " + std::to_string(static_cast<int>(type)) + ", head size " +
                           std::to_string(head_size) + ", window " + std::to_string(window);
  const Floats alone = run(1);
  outcomes[name] = {alone, type == CacheType::kF32 ? 1e-5 : 1e-3};
  for (int width : {2, 5, 16, kTokens}) require(same_bits(run(width), alone), name + ", width " + std::to_string(width));
}

void check_sample() {
  constexpr int kSize = 5003;
  const Floats logits = normal(kSize, 9, 3);
  const SamplerSettings settings[] = {{0, 1, 0, 1.5f, 0, 1, 2, 0},    {0.9f, 1, 0, 1, 0, 1, 2, 0},
                                      {1.5f, 1, 0, 1.2f, 40, 3, 0, 0}, {1.5f, 0.8f, 0, 1, 0, 4, 0, 1},
                                      {1.5f, 0.9f, 0.02f, 1, 500, 5, 6, 0}};
  Floats tokens, margins;
  for (const SamplerSettings& setting : settings) {
    std::vector<int32_t> history{0};
    for (int position = 0; position < 50; ++position) {
      const Sampled sampled = sample(logits.data(), kSize, setting, history.data(), position);
      history.push_back(sampled.token), tokens.push_back(sampled.token), margins.push_back(std::min(sampled.margin, 99.f));
    }
  }
  outcomes["sampled tokens"] = {tokens, 0}, outcomes["margins"] = {margins, 1e-4};
  outcomes["mass"] = {{kernels().mass_above(logits.data(), kSize, -1, 9, 1.5f)}, 1e-5};
}

void check_rowwise() {
  for (int size = 1; size <= 4096; size *= 2) {
    Floats y(size);
    kernels().fwht(normal(size, size).data(), size, y.data());
    outcomes["fwht " + std::to_string(size)] = {y, 1e-6};
  }
  for (int size : {3, 31, 64, 577})
    for (bool centered : {false, true}) {
      Floats y(size);
      kernels().normalize(normal(size, 10).data(), size, normal(size, 11).data(),
                          centered ? normal(size, 12).data() : nullptr, 1e-5f, centered, y.data());
      outcomes[(centered ? "layer norm " : "RMS norm ") + std::to_string(size)] = {y, 1e-5};
    }
  for (Activation activation : {Activation::kGelu, Activation::kSwiglu, Activation::kClampedSwiglu}) {
    Floats x = normal(4 * kPanel, 13, 5);
    kernels().activate(activation, x.data(), normal(x.size(), 14, 5).data(), x.size());
    outcomes["activation " + std::to_string(static_cast<int>(activation))] = {x, 1e-5};
  }
}

void check_recurrence() {
  constexpr int kTokens = 5, kKeySize = 48;
  Floats state = normal(kKeySize * kBlock, 16), values = normal(kTokens * kBlock, 17), y(77);
  const Floats directions = normal(2 * kTokens * kKeySize, 18, 0.1f), rates = normal(2 * kTokens, 19, 0.5f);
  kernels().recur({state.data(), state.data(), &directions[0], &directions[kTokens * kKeySize], &rates[0], &rates[kTokens],
                   values.data(), kTokens, kKeySize, kBlock});
  const float* taps[] = {&state[0], &state[100], &state[200]};
  kernels().convolve(taps, directions.data(), 3, y.size(), y.size(), y.data());
  outcomes["recurrence"] = {values, 1e-5}, outcomes["convolution"] = {y, 1e-5};
}

void run_everything(const Kernels& set) {
  select_kernels(set);
  for (int type = 0; type < kWeightTypes; ++type) check_linear(static_cast<WeightType>(type));
  for (int type = 0; type < kCacheTypes; ++type) {
    check_attention(static_cast<CacheType>(type), 64, 0);
    check_attention(static_cast<CacheType>(type), type <= static_cast<int>(CacheType::kF16) ? 20 : 96, 40);
  }
  check_sample();
  check_rowwise();
  check_recurrence();
}

}  // namespace

// With arguments, it runs only the best set, on each of those numbers of threads.
int main(int count, char** threads) {
  set_thread_count(2);
  if (count > 1) {
    run_everything(kernels());
    const auto first = outcomes;
    for (int i = 1; i < count; ++i) {
      set_thread_count(std::stoi(threads[i]));
      run_everything(kernels());
      for (const auto& [name, outcome] : first) require(same_bits(outcome.values, outcomes[name].values), name + " on " + threads[i]);
    }
    return failures != 0;
  }
  int sets = 0;
  while (supported_kernels(sets)) ++sets;
  run_everything(*supported_kernels(sets - 1));
  const auto portable = outcomes;
  for (int i = 0; i < sets - 1; ++i) {
    run_everything(*supported_kernels(i));
    for (const auto& [name, expected] : portable) {
      double distance = 0, length = 0;
      for (size_t at = 0; at < expected.values.size(); ++at) {
        distance += std::pow(outcomes[name].values[at] - expected.values[at], 2);
        length += std::pow(expected.values[at], 2);
      }
      const double error = std::sqrt(distance / length);  // Not a number if either side holds one, or all is zero.
      require(error <= expected.tolerance, name + " is off by " + std::to_string(error));
    }
    for (const auto& [name, outcome] : outcomes) {
      uint64_t digest = 0;
      for (size_t at = 0; at < outcome.values.size() * sizeof(float); ++at)
        digest = digest * 0x100000001b3 + reinterpret_cast<const uint8_t*>(outcome.values.data())[at];
      std::printf("%s\t%s\t%016llx\n", kernels().name, name.c_str(), static_cast<unsigned long long>(digest));
    }
  }
  return failures != 0;
}
