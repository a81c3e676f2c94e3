// What an instruction set provides. The code in vector/ is compiled once for each file in isa/,
// and the ops call it through this table.
#pragma once

#include <cstddef>
#include <cstdint>

#include "weight_types.h"

namespace jaxspec {

constexpr int kPanel = 32;        // Outputs that one matmul call computes. Weights are padded to whole panels.
constexpr int kBlock = 32;        // Values that share a scale, in activations and in the cache.
constexpr int kPageTokens = 32;   // Positions in a page of the cache.
constexpr int kChunkTokens = 256; // Attention splits at multiples of this position, whatever the rows are.
constexpr int kMaxHeadSize = 576;  // Latent attention's: 512 features and 64 that turn.

// Rows of floats lie an odd number of cache lines apart, so that they do not compete for cache sets.
constexpr int float_pitch(int columns) { return ((columns + 15) / 16 | 1) * 16; }
constexpr float kNoScore = -1e30f;  // The largest score of a query that sees nothing in a chunk.

// 32 activations as 8-bit integers.
struct ActivationBlock {
  int8_t values[kBlock];
  float scale;
  float offsets[2];  // What the weights' zero point takes away: for the block, or for each half.
  int32_t own_term;  // What the integer sums start from, where they are not plain products of unsigned codes.
};

struct MatmulKernels {
  int stripe;  // Weight rows that are interleaved in memory, so that each vector lane is one output.
  int activation_kind;  // Types of one kind can share quantised activations; 0 takes floats.
  // Writes block b to blocks[b * stride].
  void (*quantize)(const float* x, int columns, ActivationBlock* blocks, int stride);
  // sums[rows][kPanel] = one panel times `activations`: ActivationBlock[blocks][rows], or float[rows][pitch].
  void (*multiply)(const uint8_t* panel, int columns, const void* activations, int rows, float* sums);
  void (*dequantize_row)(const uint8_t* weights, int columns, int row, float* out);
  // Turns a stripe's interleaved block, which it may overwrite, into its packed form. Null where the two are the same.
  void (*rearrange)(uint8_t* interleaved, uint8_t* packed) = nullptr;
};

enum class Activation : int { kNone, kGelu, kSwiglu, kClampedSwiglu, kGeglu, kTanh };
enum class CacheType : int { kF32, kF16, kQ8, kQ4 };
constexpr int kCacheTypes = 4;

// The bytes that 32 features of a page's tokens take.
constexpr int square_bytes(CacheType type) {
  constexpr int kBlockBytes[kCacheTypes] = {128, 64, 34, 18};
  return kPageTokens * kBlockBytes[static_cast<int>(type)];
}

// Attention keeps a batch's queries, scores and outputs as slabs of [count][kBlock] floats, this far apart: one slab
// for each 32 features, or for each page.
constexpr int slab_pitch(int count) { return float_pitch(count * kBlock); }

// What some queries have found in one chunk or in several.
struct Partial {
  float* outputs;  // Slabs of the values, weighted by exp(score - largest).
  float* maxima;   // [count, padded to whole blocks] The largest score,
  float* totals;   // and the sum of the weights.
};

// Pages of one head's keys or values.
struct PageList {
  const uint8_t* pool;
  const int32_t* numbers;
  int count;
};

// Some queries against one chunk of one head's cache.
struct ChunkQuery {
  const float* queries;  // Slabs, already scaled.
  const int* first;      // [count] The range of positions that each query sees, relative to the first page.
  const int* last;
  int count, head_size;
  PageList keys, values;  // The chunk's pages that any of the queries sees.
  PageList next_keys;     // What this thread will probably read next.
  float* scores;          // Working memory: a slab for each page,
  float* peaks;           // and one more.
  Partial result;
};

struct CacheKernels {
  void (*write)(const float* key, const float* value, int head_size, int token, uint8_t* key_page, uint8_t* value_page);
  void (*attend)(const ChunkQuery& query);
  // Adds the next chunk's result to that of the chunks before it.
  void (*merge)(const Partial& next, int count, int head_size, const Partial& sum);
  // Puts slabs of queries into the form that `attend` takes. Null where that is floats.
  void (*prepare)(float* queries, int count, int head_size) = nullptr;
};

// Some tokens' updates of one strip of a DeltaNet head's state: [key_size][kBlock] of its values.
struct DeltaRun {
  const float* from;
  float* to;               // May be `from`.
  const float* queries;    // [count][key_size]
  const float* keys;
  const float* strengths;  // [count]
  const float* decays;
  float* values;           // [count][value_pitch], replaced by the outputs.
  int count, key_size, value_pitch;
};

struct NoiseKey {
  uint32_t first, second;
};

struct Winners {
  int best, second;  // -1 where there is none.
  float margin;
};

struct Kernels {
  const char* name;
  MatmulKernels matmul[kWeightTypes];
  CacheKernels cache[kCacheTypes];

  // out = (x - mean) / deviation * scale + bias. The mean is 0 unless `centered`; `bias` may be null.
  void (*normalize)(const float* x, int size, const float* scale, const float* bias, float epsilon, bool centered,
                    float* out);
  // In place on `count` values, a multiple of kPanel. Gated activations also multiply by `up`.
  void (*activate)(Activation activation, float* x, const float* up, int count);
  void (*add_scaled)(const float* x, float scale, int size, float* sum);
  // Turns pairs (i, i + pairs) by `turn`, which holds the cosines and then the sines.
  void (*rotate)(const float* turn, int pairs, float* x);
  void (*fwht)(const float* x, int size, float* out);

  // out = silu(the sum over taps of inputs[tap] * weights[tap * pitch ...])
  void (*convolve)(const float* const* inputs, const float* weights, int taps, int pitch, int size, float* out);
  // out = x * sigmoid(logits)
  void (*gate)(const float* x, const float* logits, int size, float* out);
  void (*recur)(const DeltaRun& run);

  float (*maximum)(const float* x, int size);
  // The sum of exp((x - peak) / temperature) over the values that exceed `floor`.
  float (*mass_above)(const float* x, int size, float floor, float peak, float temperature);
  // The two largest of x + temperature * noise, among the values that exceed `floor`.
  Winners (*race)(const float* x, int size, float floor, float temperature, NoiseKey key);

  uint16_t (*to_half)(float x);
  uint32_t (*read_all)(const uint8_t* data, size_t bytes);
  // Both multiply as fast as a core can, and return the number of their multiply-adds.
  int64_t (*spin_bytes)(int repeats);
  int64_t (*spin_floats)(int repeats);
};

#if defined(__x86_64__)
// A Zen core asks further ahead than others. One without AVX-512 has few loads in flight for its first-level cache
// and many for its second, so it asks for the second.
extern const bool prefetches_far __attribute__((visibility("hidden")));
extern const bool prefetches_to_second_level __attribute__((visibility("hidden")));
// A Zen core adds 512-bit vectors in two pipes while it multiplies them in two others. Intel's have two for both.
extern const bool adds_beside_multiplying __attribute__((visibility("hidden")));
// Whether the processor has AVX-512 VBMI, which halves the work of searching a codebook.
extern const bool permutes_bytes __attribute__((visibility("hidden")));
#else
constexpr bool prefetches_far = false, prefetches_to_second_level = false;
#endif

// The best set that this processor has, unless `select_kernels` chose another.
const Kernels& kernels();
// The sets that this processor can run, best first; null past the last.
const Kernels* supported_kernels(int index);
// Weights that were packed before a change are no longer valid.
void select_kernels(const Kernels& chosen);

}  // namespace jaxspec
