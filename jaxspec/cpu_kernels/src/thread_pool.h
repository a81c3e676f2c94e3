// One process-wide pool of briefly spinning workers.
#pragma once

#include <algorithm>
#include <vector>

#include "read_ahead.h"

namespace jaxspec {

void set_thread_count(int count);
int thread_count();
// The others are not disturbed.
inline int threads_for(int tasks) { return std::min(tasks, thread_count()); }

// The task with which a thread starts. The caller is thread 0.
inline int first_task(int count, int thread, int threads) { return int64_t{count} * thread / threads; }

struct Tasks {
  int count;
  void (*run)(const void* closure, int task);
  const void* closure;

  template <class Task>
  static Tasks of(int count, const Task& task) {
    return {count, [](const void* closure, int i) { (*static_cast<const Task*>(closure))(i); }, &task};
  }
};

// `afterwards`, unless null, has for each thread what it fetches while it waits for later jobs.
void run_tasks(Tasks first, Tasks main, const std::vector<ReadAhead>* afterwards);

// While `seconds` is set, the caller runs every task itself, and appends each one's time. A -1 ends each list of tasks.
void time_tasks(std::vector<float>* seconds);

// Runs task(0) ... task(count - 1) and returns when all are done. The caller takes part.
// Neighbouring tasks mostly run in order on one thread, so that they can stream through memory.
template <class Task>
void parallel_for(int count, const Task& task) {
  run_tasks({}, Tasks::of(count, task), nullptr);
}

// The same, after some first tasks, and with one hand-over to the workers for both.
template <class First, class Task>
void parallel_after(int first_count, const First& first, int count, const Task& task, const std::vector<ReadAhead>* afterwards = nullptr) {
  run_tasks(Tasks::of(first_count, first), Tasks::of(count, task), afterwards);
}

// Handing work over costs about a microsecond, which small jobs do not earn back.
template <class Task>
void parallel_for_if(bool worthwhile, int count, const Task& task) {
  if (worthwhile) return parallel_for(count, task);
  for (int i = 0; i < count; ++i) task(i);
}

}  // namespace jaxspec
