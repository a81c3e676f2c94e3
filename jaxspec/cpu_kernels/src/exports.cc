// What Python calls directly, outside any XLA program.
#include <atomic>

#include "codebooks.h"
#include "kernels.h"
#include "ops/experts.h"
#include "packing.h"
#include "profile.h"
#include "thread_pool.h"
#include "work.h"

using namespace jaxspec;

#pragma GCC visibility push(default)
extern "C" {

const char* jaxspec_weight_type(int index) { return index < kWeightTypes ? kLayouts[index].name : nullptr; }
const char* jaxspec_instruction_set(int index) { return supported_kernels(index) ? supported_kernels(index)->name : nullptr; }
void jaxspec_select_instruction_set(int index) { select_kernels(*supported_kernels(index)); }
void jaxspec_set_threads(int count) { set_thread_count(count); }
void jaxspec_set_expert_fetcher(FetchExperts fetch) { set_expert_fetcher(fetch); }

int64_t jaxspec_packed_row_bytes(int type, int columns) { return row_bytes(static_cast<WeightType>(type), columns); }

void jaxspec_set_codebook(int type, const uint8_t* levels, int entries, int entry_size) {
  set_codebook(static_cast<WeightType>(type), levels, entries, entry_size);
}

void jaxspec_repack(int type, const uint8_t* stored, int rows, int columns, uint8_t* packed) {
  repack(static_cast<WeightType>(type), stored, rows, columns, packed);
}

void jaxspec_quantize(int type, const float* values, int64_t blocks, uint8_t* stored) {
  quantize_weights(static_cast<WeightType>(type), values, blocks, stored);
}

uint32_t jaxspec_read_all(const uint8_t* data, int64_t bytes) {
  constexpr int64_t kTaskBytes = 1 << 20;
  std::atomic<uint32_t> seen{0};
  parallel_for(bytes / kTaskBytes, [&](int task) { seen ^= kernels().read_all(data + task * kTaskBytes, kTaskBytes); });
  return seen;
}

int64_t jaxspec_spin(bool floats, int tasks, int repeats) {
  const auto spin = floats ? kernels().spin_floats : kernels().spin_bytes;
  std::atomic<int64_t> products{0};
  parallel_for(tasks * thread_count(), [&](int) { products += spin(repeats); });
  return products;
}

void jaxspec_work_done(int64_t* counts) {
  counts[0] = work_done.bytes, counts[1] = work_done.int8_products, counts[2] = work_done.float_products;
}

// The first call starts timing. The second ends it, and gives the times.
int64_t jaxspec_time_tasks(const float** times) {
  static std::vector<float> seconds;
  if (times) *times = seconds.data();
  else seconds.clear();
  time_tasks(times ? nullptr : &seconds);
  return seconds.size();
}

void jaxspec_start_profile() { start_profile(); }

const char* jaxspec_stop_profile() {
  static thread_local std::string lines;
  lines = stop_profile();
  return lines.c_str();
}

}  // extern "C"
#pragma GCC visibility pop
