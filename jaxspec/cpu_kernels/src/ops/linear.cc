#include "linear.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "../scratch.h"
#include "../thread_pool.h"
#include "../work.h"

namespace jaxspec {
namespace {

constexpr int kGroupRows = 128;  // Rows that share one unpacking of the weights.
constexpr int kLeastPartRows = 32;
// Taking a task interrupts the stream of weights. With several groups, they stay in the second-level cache meanwhile.
constexpr size_t kTaskBytes = 256 << 10;
constexpr int kTasksPerThread = 16;
constexpr int kValuesWorthSharing = 8192;
constexpr size_t kReadAheadBytes = 1 << 20;

// Rows of one product that pass the weights together.
struct Group {
  const RowPointers* rows;
  int count;
  size_t first;  // Its place among all rows of the call.
};

// Some panels of one segment, for some groups of one product.
struct Task {
  const Segment* segments;
  int segment, first_panel, end_panel, first_output;
  int first_group, end_group;
};

const MatmulKernels& kernels_for(const Segment& segment) { return kernels().matmul[static_cast<int>(segment.type)]; }

bool is_gated(Activation activation) {
  return activation == Activation::kSwiglu || activation == Activation::kClampedSwiglu || activation == Activation::kGeglu;
}

// The rows lie far apart, so this waits for memory. Inlined with a fixed width, several rows wait at once.
inline void write_outputs(float* __restrict sums, const float* residual, int width, float* out) {
  if (residual)
    for (int i = 0; i < width; ++i) sums[i] += residual[i];
  std::memcpy(out, sums, width * sizeof(float));
}

class Linear {
 public:
  void run(const Product* products, int count, int columns, const Norm& norm, Activation activation, float scale) {
    columns_ = columns, norm_ = norm, activation_ = activation, scale_ = scale;
    groups_.clear(), tasks_.clear(), row_count_ = 0;
    for (int i = 0; i < count; ++i) plan(products[i], ceil_div(kTasksPerThread * thread_count(), count));
    if (groups_.empty()) return;
    count_work(products, count);
    place_inputs(products[0]);
    const auto prepare = [&](int i) { prepare_row(products->segments, *places_[i].first, places_[i].second); };
    const int shared_rows = row_count_ * columns_ > kValuesWorthSharing && row_count_ > 1 ? row_count_ : 0;
    for (size_t i = shared_rows; i < row_count_; ++i) prepare(i);
    parallel_after(shared_rows, prepare, tasks_.size(), [this](int task) { multiply(tasks_[task]); }, &next_starts(products, count));
  }

 private:
  void plan(const Product& product, int wanted_tasks) {
    if (product.row_count == 0) return;
    const int first_group = groups_.size();
    // With too few panels for the threads, a prompt's rows are divided too.
    const int all_panels = ceil_div(product.segments->outputs, kPanel);
    const int row_parts = std::clamp(product.row_count / kLeastPartRows, 1, ceil_div(wanted_tasks, all_panels));
    for (int done = 0, left = std::max(row_parts, ceil_div(product.row_count, kGroupRows)); left > 0; --left) {
      const int count = (product.row_count - done) / left;
      groups_.push_back({product.rows + done, count, row_count_});
      done += count, row_count_ += count;
    }
    const int end_group = groups_.size(), fused = is_gated(activation_) ? 2 : 1;
    for (int s = 0, first_output = 0; s < product.segment_count; first_output += product.segments[s].outputs, s += fused) {
      const Segment& segment = product.segments[s];
      const int panels = ceil_div(segment.outputs, kPanel);
      const int fitting = kTaskBytes / (fused * kPanel * row_bytes(segment.type, columns_));
      const int step = std::max(1, std::min(fitting, panels / wanted_tasks));
      const int group_step = row_parts > 1 ? 1 : end_group - first_group;
      for (int panel = 0; panel < panels; panel += step)
        for (int group = first_group; group < end_group; group += group_step)
          tasks_.push_back({product.segments, s, panel, std::min(panels, panel + step), first_output, group, group + group_step});
    }
  }

  const std::vector<ReadAhead>& next_starts(const Product* products, int count) {
    // Several products are a mixture's experts, which differ from one pass to the next.
    if (count > 1) return order_.pass_over();
    starts_.clear();
    for (int thread = 0, threads = threads_for(tasks_.size()); thread < threads; ++thread)
      starts_.push_back(start_of(tasks_[first_task(tasks_.size(), thread, threads)]));
    return order_.arrive(products->segments->weights, starts_);
  }

  ReadAhead start_of(const Task& task) const {
    const int fused = is_gated(activation_) ? 2 : 1;
    ReadAhead start{{}, kReadAheadBytes / fused};
    for (int i = 0; i < fused; ++i) {
      const Segment& segment = task.segments[task.segment + i];
      const size_t pitch = row_bytes(segment.type, columns_), first = task.first_panel * kPanel;
      start.streams[i] = segment.weights + first * pitch;
      start.bytes = std::min(start.bytes, (segment.outputs - first) * pitch);
    }
    return start;
  }

  void count_work(const Product* products, int count) const {
    const int used = std::count_if(products, products + count, [](const Product& each) { return each.row_count > 0; });
    for (int s = 0; s < products->segment_count; ++s) {
      const Segment& segment = products->segments[s];
      work_done.bytes += row_bytes(segment.type, columns_) * segment.outputs * used;
      (is_float(segment.type) ? work_done.float_products : work_done.int8_products) += row_count_ * columns_ * segment.outputs;
    }
  }

  size_t input_bytes(const Segment& segment) const {
    return is_float(segment.type) ? float_pitch(columns_) * sizeof(float) : columns_ / kBlock * sizeof(ActivationBlock);
  }

  // Each row is normalised and quantised once for every kind of activation that a segment takes.
  void place_inputs(const Product& shape) {
    offsets_.clear(), distinct_.clear(), places_.clear();
    size_t bytes = 0;
    for (int s = 0; s < shape.segment_count; ++s) {
      const int kind = kernels_for(shape.segments[s]).activation_kind;
      const auto same = std::find_if(distinct_.begin(), distinct_.end(),
                                     [&](int other) { return kernels_for(shape.segments[other]).activation_kind == kind; });
      offsets_.push_back(same == distinct_.end() ? bytes : offsets_[*same]);
      if (same != distinct_.end()) continue;
      distinct_.push_back(s);
      bytes += (row_count_ * input_bytes(shape.segments[s]) + 63) / 64 * 64;
    }
    inputs_ = input_memory_.reserve(bytes);
    for (const Group& group : groups_)
      for (int r = 0; r < group.count; ++r) places_.push_back({&group, r});
  }

  void prepare_row(const Segment* segments, const Group& group, int row) const {
    const float* x = group.rows[row].input;
    if (norm_.scale) {
      static thread_local Scratch<float> memory;
      float* normed = memory.reserve(columns_);
      kernels().normalize(x, columns_, norm_.scale, norm_.bias, norm_.epsilon, norm_.centered, normed);
      x = normed;
    }
    for (int s : distinct_) {
      uint8_t* to = input_of(segments, s, group);
      if (is_float(segments[s].type)) std::memcpy(to + row * input_bytes(segments[s]), x, columns_ * sizeof(float));
      else kernels_for(segments[s]).quantize(x, columns_, reinterpret_cast<ActivationBlock*>(to) + row, group.count);
    }
  }

  uint8_t* input_of(const Segment* segments, int s, const Group& group) const {
    return inputs_ + offsets_[s] + group.first * input_bytes(segments[s]);
  }

  void multiply_panel(const Segment* segments, int s, int panel, const Group& group, float* sums) const {
    const Segment& segment = segments[s];
    const uint8_t* weights = segment.weights + panel * kPanel * row_bytes(segment.type, columns_);
    kernels_for(segment).multiply(weights, columns_, input_of(segments, s, group), group.count, sums);
    if (!segment.bias) return;
    const int width = std::min(kPanel, segment.outputs - panel * kPanel);
    for (int r = 0; r < group.count; ++r) kernels().add_scaled(segment.bias + panel * kPanel, 1, width, sums + r * kPanel);
  }

  void multiply(const Task& task) const {
    alignas(64) float sums[kGroupRows * kPanel], up[kGroupRows * kPanel];
    for (int g = task.first_group; g < task.end_group; ++g) {
      const Group& group = groups_[g];
      for (int panel = task.first_panel; panel < task.end_panel; ++panel) {
        multiply_panel(task.segments, task.segment, panel, group, sums);
        if (is_gated(activation_)) multiply_panel(task.segments, task.segment + 1, panel, group, up);
        if (activation_ != Activation::kNone) kernels().activate(activation_, sums, up, group.count * kPanel);
        if (scale_ != 1)
          for (int i = 0; i < group.count * kPanel; ++i) sums[i] *= scale_;
        const int width = std::min(kPanel, task.segments[task.segment].outputs - panel * kPanel);
        const int at = task.first_output + panel * kPanel;
        for (int r = 0; r < group.count; ++r) {
          const float* residual = group.rows[r].residual ? group.rows[r].residual + at : nullptr;
          if (width == kPanel) write_outputs(sums + r * kPanel, residual, kPanel, group.rows[r].output + at);
          else write_outputs(sums + r * kPanel, residual, width, group.rows[r].output + at);
        }
      }
    }
  }

  int columns_;
  Norm norm_;
  Activation activation_;
  float scale_;
  size_t row_count_;
  std::vector<Group> groups_;
  std::vector<Task> tasks_;
  std::vector<std::pair<const Group*, int>> places_;  // Each row's group, and its index there.
  std::vector<size_t> offsets_;                       // Where each segment's prepared inputs start.
  std::vector<int> distinct_;                         // The first segment of each kind.
  Scratch<uint8_t> input_memory_;
  uint8_t* inputs_;
  std::vector<ReadAhead> starts_;
  MatmulOrder order_;
};

}  // namespace

void linear(const Product* products, int count, int columns, const Norm& norm, Activation activation, float scale) {
  static thread_local Linear call;
  call.run(products, count, columns, norm, activation, scale);
}

}  // namespace jaxspec
