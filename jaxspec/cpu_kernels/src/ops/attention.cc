#include "attention.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "../scalar_math.h"
#include "../scratch.h"
#include "../thread_pool.h"

namespace jaxspec {
namespace {

constexpr int kBatchQueries = 48;  // Queries that share one reading of a chunk.
constexpr int kTasksPerThread = 8;

// Neighbouring queries of one span and one key head. They are numbered by row, and within a row by head.
struct Batch {
  int span, kv_head, first, count;
  int first_chunk, chunks;
  size_t partials_at;
};

struct Task {
  int batch, chunk, chunks;
};

// Counts of a batch's chunks.
struct alignas(64) Progress {
  std::atomic<int> merged{0}, done{0};
};

// What a thread keeps from one task to the next.
struct Workspace {
  uint64_t batch_id = 0;  // Whose queries these are.
  float* queries;
  Scratch<float> query_memory, score_memory, partial_memory;
  Scratch<int> range_memory;
};

std::atomic<uint64_t> next_batch_id{1};

void hadamard(float* x, int size, int block) {
  for (int at = 0; block && at < size; at += block) kernels().fwht(x + at, block, x + at);
}

void scale_block(const float* __restrict x, float scale, float* __restrict out) {
  for (int i = 0; i < kBlock; ++i) out[i] = x[i] * scale;
}

// Each chunk of positions gives a partial result, and a row's partials are merged in order. The
// arithmetic is the same whether one thread computes them all or each has its own.
class Attention {
 public:
  void run(const AttentionCall& call) {
    c_ = call;
    cache_ = &kernels().cache[static_cast<int>(c_.cache_type)];
    group_ = c_.heads / c_.kv_heads;
    squares_ = ceil_div(c_.head_size, kBlock);
    page_bytes_ = static_cast<size_t>(squares_) * square_bytes(c_.cache_type);
    const int new_heads = c_.borrows ? 0 : c_.keys_as_values ? c_.kv_heads : 2 * c_.kv_heads;
    qkv_pitch_ = (c_.heads + new_heads) * c_.head_size;
    written_pages_ = 0;
    for (const Span* span = c_.rows.spans; span < c_.rows.spans + c_.rows.span_count; ++span)
      written_pages_ = std::max(written_pages_, ceil_div(span->start % kPageTokens + span->count, kPageTokens));
    if (!c_.heads) return parallel_for(writing_tasks(), [this](int task) { write_page(task); });
    plan_batches();
    plan_tasks();
    // With one batch for each key head, a chunk has one reader, who can write its new positions.
    readers_write_ = !c_.borrows && static_cast<int>(batches_.size()) == c_.kv_heads;
    parallel_after(c_.borrows || readers_write_ ? 0 : writing_tasks(), [this](int task) { write_page(task); }, tasks_.size(),
                   [this](int task) { run_task(task); });
  }

 private:
  const Span& span_of(const Batch& batch) const { return c_.rows.spans[batch.span]; }
  uint8_t* pages_of(int kv_head, bool values) const {
    return c_.cache + (values * c_.kv_heads + kv_head) * page_bytes_ * c_.pages;
  }
  const int32_t* table_of(const Span& span) const { return c_.page_table + static_cast<size_t>(span.slot) * c_.pages_per_slot; }
  const float* qkv_of(size_t row) const { return c_.qkv + row * qkv_pitch_; }
  size_t row_of(const Batch& batch, int i) const { return batch.span * c_.rows.width + (batch.first + i) / group_; }
  int head_of(const Batch& batch, int i) const { return batch.kv_head * group_ + (batch.first + i) % group_; }
  int first_seen(const Span& span, int query) const {
    return c_.window ? std::max(0, span.start + (c_.window_from_start ? 0 : query / group_ + 1) - c_.window) : 0;
  }
  int last_seen(const Span& span, int query) const { return span.start + (c_.sees_span ? span.count - 1 : query / group_); }

  size_t partial_size(int count) const { return squares_ * slab_pitch(count) + 2 * ceil_div(count, kBlock) * kBlock; }
  Partial partial_at(float* memory, int count) const {
    float* maxima = memory + squares_ * slab_pitch(count);
    return {memory, maxima, maxima + ceil_div(count, kBlock) * kBlock};
  }
  // Chunk 0's also takes the merged result.
  Partial stored_partial(const Batch& batch, int chunk) const {
    return partial_at(partials_ + batch.partials_at + chunk * partial_size(batch.count), batch.count);
  }

  // In a short text, the queries are divided further, until each thread has some.
  void plan_batches() {
    batches_.clear();
    const auto chunks_of = [this](const Span& span, int first, int end) {
      return last_seen(span, end - 1) / kChunkTokens + 1 - first_seen(span, first) / kChunkTokens;
    };
    int chunks = 0;
    for (const Span* span = c_.rows.spans; span < c_.rows.spans + c_.rows.span_count; ++span)
      if (span->count) chunks += c_.kv_heads * chunks_of(*span, 0, span->count * group_);
    const int least_parts = ceil_div(thread_count(), std::max(chunks, 1));
    for (int s = 0; s < c_.rows.span_count; ++s) {
      const Span& span = c_.rows.spans[s];
      const int queries = span.count * group_, parts = std::clamp(least_parts, ceil_div(queries, kBatchQueries), queries);
      for (int kv_head = 0; kv_head < c_.kv_heads; ++kv_head) {
        for (int part = 0; part < parts; ++part) {
          const int first = queries * part / parts, end = queries * (part + 1) / parts;
          batches_.push_back({s, kv_head, first, end - first, first_seen(span, first) / kChunkTokens, chunks_of(span, first, end), 0});
        }
      }
    }
    first_batch_id_ = next_batch_id.fetch_add(batches_.size(), std::memory_order_relaxed);
  }

  // A task is a whole batch if there are enough of those, and otherwise one chunk.
  void plan_tasks() {
    const int batches = batches_.size();
    const bool whole = batches >= kTasksPerThread * thread_count();
    tasks_.clear();
    progress_ = progress_memory_.reserve(batches);
    size_t floats = 0;
    for (int b = 0; b < batches; ++b) {
      Batch& batch = batches_[b];
      const int step = whole ? batch.chunks : 1;
      batch.partials_at = floats;
      for (int chunk = 0; chunk < batch.chunks; chunk += step) {
        tasks_.push_back({b, chunk, step});
        floats += partial_size(batch.count);
      }
      new (progress_ + b) Progress;
    }
    partials_ = partial_memory_.reserve(floats);
  }

  // Pads the head to whole blocks. `norm` may be null.
  void copy_head(const float* head, const float* norm, float* out) const {
    if (norm) kernels().normalize(head, c_.head_size, norm, nullptr, c_.epsilon, false, out);
    else std::memcpy(out, head, c_.head_size * sizeof(float));
    std::fill(out + c_.head_size, out + squares_ * kBlock, 0.f);
  }

  // Copies one head out of `all`, with its norm, RoPE and rotation applied.
  void load_head(const float* all, int heads, int head, const float* norm, size_t row, float* out) const {
    const int size = c_.head_size;
    if (norm && c_.norm_across_heads) {
      static thread_local Scratch<float> memory;
      float* normed = memory.reserve(heads * size);
      kernels().normalize(all, heads * size, norm, nullptr, c_.epsilon, false, normed);
      all = normed, norm = nullptr;
    }
    copy_head(all + head * size, norm, out);
    if (c_.rope_table) kernels().rotate(c_.rope_table + row * 2 * c_.pairs, c_.pairs, out);
    hadamard(out, size, c_.key_rotation);
  }

  // Writes one key head's new keys and values at the positions [from, to).
  void write(int s, int kv_head, int from, int to) const {
    const Span& span = c_.rows.spans[s];
    const int size = c_.head_size;
    alignas(64) float key[kMaxHeadSize], value[kMaxHeadSize];
    for (int position = std::max(from, span.start); position < std::min(to, span.start + span.count); ++position) {
      const size_t row = s * c_.rows.width + position - span.start;
      const float *k = qkv_of(row) + c_.heads * size, *v = c_.keys_as_values ? k : k + c_.kv_heads * size;
      load_head(k, c_.kv_heads, kv_head, c_.key_norm, row, key);
      copy_head(v + kv_head * size, c_.value_norm, value);
      hadamard(value, size, c_.value_rotation);
      const size_t page = table_of(span)[position / kPageTokens] * page_bytes_;
      cache_->write(key, value, size, position % kPageTokens, pages_of(kv_head, false) + page, pages_of(kv_head, true) + page);
    }
  }

  // A task writes one page, since the tokens of a page share cache lines.
  int writing_tasks() const { return c_.rows.span_count * c_.kv_heads * written_pages_; }
  void write_page(int task) const {
    const int s = task / written_pages_ / c_.kv_heads, from = (c_.rows.spans[s].start / kPageTokens + task % written_pages_) * kPageTokens;
    write(s, task / written_pages_ % c_.kv_heads, from, from + kPageTokens);
  }

  void gather_queries(const Batch& batch, Workspace& own) const {
    const int count = batch.count, pitch = slab_pitch(count);
    float* const queries = own.queries = own.query_memory.reserve(squares_ * pitch);
    alignas(64) float query[kMaxHeadSize];
    for (int i = 0; i < count; ++i) {
      const size_t row = row_of(batch, i);
      load_head(qkv_of(row), c_.heads, head_of(batch, i), c_.query_norm, row, query);
      for (int slab = 0; slab < squares_; ++slab)
        scale_block(query + slab * kBlock, c_.scale, queries + slab * pitch + i * kBlock);
    }
    if (cache_->prepare) cache_->prepare(queries, count, c_.head_size);
  }

  // The pages of a chunk that any of the batch's rows sees.
  PageList keys_of(const Batch& batch, int chunk) const {
    const Span& span = span_of(batch);
    const int origin = (batch.first_chunk + chunk) * kChunkTokens;
    const int first = std::max(origin, first_seen(span, batch.first)) / kPageTokens;
    const int last = std::min(origin + kChunkTokens - 1, last_seen(span, batch.first + batch.count - 1)) / kPageTokens;
    return {pages_of(batch.kv_head, false), table_of(span) + first, last + 1 - first};
  }

  PageList keys_after(int b, int chunk) const {
    if (chunk + 1 < batches_[b].chunks) return keys_of(batches_[b], chunk + 1);
    return b + 1 < static_cast<int>(batches_.size()) ? keys_of(batches_[b + 1], 0) : PageList{};
  }

  void attend(int b, int chunk, Workspace& own, const Partial& result) const {
    const Batch& batch = batches_[b];
    const Span& span = span_of(batch);
    const PageList keys = keys_of(batch, chunk), values{pages_of(batch.kv_head, true), keys.numbers, keys.count};
    const int count = batch.count, origin = (keys.numbers - table_of(span)) * kPageTokens;
    if (readers_write_) write(batch.span, batch.kv_head, origin, origin + keys.count * kPageTokens);
    int *first = own.range_memory.reserve(2 * count), *last = first + count;
    for (int i = 0; i < count; ++i) first[i] = first_seen(span, batch.first + i) - origin, last[i] = last_seen(span, batch.first + i) - origin;
    float* scores = own.score_memory.reserve((keys.count + 1) * slab_pitch(count));
    float* peaks = scores + keys.count * slab_pitch(count);
    cache_->attend({own.queries, first, last, count, c_.head_size, keys, values, keys_after(b, chunk), scores, peaks, result});
  }

  // A chunk whose turn has come is merged at once. The others are stored, and whoever ends the batch merges them.
  void run_task(int index) const {
    static thread_local Workspace workspace;
    Workspace& own = workspace;
    const Task& task = tasks_[index];
    const Batch& batch = batches_[task.batch];
    Progress& progress = progress_[task.batch];
    if (own.batch_id != first_batch_id_ + task.batch) gather_queries(batch, own);
    own.batch_id = first_batch_id_ + task.batch;
    const int count = batch.count, end = task.chunk + task.chunks;
    const Partial sum = stored_partial(batch, 0), latest = partial_at(own.partial_memory.reserve(partial_size(count)), count);
    if (progress.merged.load(std::memory_order_acquire) == task.chunk) {
      for (int chunk = task.chunk; chunk < end; ++chunk) {
        attend(task.batch, chunk, own, chunk ? latest : sum);
        if (chunk) cache_->merge(latest, count, c_.head_size, sum);
      }
      progress.merged.store(end, std::memory_order_release);
    } else {
      attend(task.batch, task.chunk, own, stored_partial(batch, task.chunk));
    }
    if (progress.done.fetch_add(task.chunks, std::memory_order_acq_rel) + task.chunks < batch.chunks) return;
    for (int chunk = progress.merged.load(std::memory_order_relaxed); chunk < batch.chunks; ++chunk)
      cache_->merge(stored_partial(batch, chunk), count, c_.head_size, sum);
    finish(batch, sum);
  }

  void finish(const Batch& batch, const Partial& sum) const {
    const int count = batch.count, size = c_.head_size, pitch = slab_pitch(count);
    alignas(64) float out[kMaxHeadSize];
    for (int i = 0; i < count; ++i) {
      const int head = head_of(batch, i);
      const float sink = c_.sinks ? scalar::exp(c_.sinks[head] - sum.maxima[i]) : 0;
      const float inverse = 1 / (sum.totals[i] + sink);
      for (int slab = 0; slab < squares_; ++slab)
        scale_block(sum.outputs + slab * pitch + i * kBlock, inverse, out + slab * kBlock);
      hadamard(out, size, c_.value_rotation);
      std::memcpy(c_.output + (row_of(batch, i) * c_.heads + head) * size, out, size * sizeof(float));
    }
  }

  AttentionCall c_;
  const CacheKernels* cache_;
  int group_, squares_;
  int written_pages_;  // The most of any span.
  size_t page_bytes_, qkv_pitch_;
  bool readers_write_;
  uint64_t first_batch_id_;
  std::vector<Batch> batches_;
  std::vector<Task> tasks_;
  float* partials_;
  Progress* progress_;
  Scratch<float> partial_memory_;
  Scratch<Progress> progress_memory_;
};

}  // namespace

void attention(const AttentionCall& call) {
  static thread_local Attention op;
  op.run(call);
}

}  // namespace jaxspec
