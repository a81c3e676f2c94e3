#include "thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jaxspec {
namespace {

constexpr int kMaxThreads = 256;
// Longer than the host's work between two rounds, so that workers sleep only when decoding has ended.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsPerYield = 512;

// XLA flushes denormals on its own threads. Workers copy the caller's mode, or a result would
// depend on which thread computed it.
#if defined(__x86_64__)
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("isb"); }  // On most cores, `yield` takes no time.
#else
#error "The native kernels need x86-64 or AArch64."
#endif

template <class Condition>
void spin_until(const Condition& holds) {
  for (int spins = 1; !holds(); ++spins) spins % kSpinsPerYield ? relax() : std::this_thread::yield();
}

class Pool {
 public:
  int threads() const { return threads_; }

  void resize(int count) {
    std::lock_guard<std::mutex> turn(callers_);
    threads_ = std::clamp(count, 1, kMaxThreads);
  }

  void run(Tasks first, Tasks main, const std::vector<ReadAhead>* afterwards) {
    std::lock_guard<std::mutex> turn(callers_);
    const int threads = threads_for(std::max(first.count, main.count));
    for (; started_ < threads; ++started_) std::thread(&Pool::serve, this, started_).detach();
    job_ = {first, main, afterwards, float_mode(), threads};
    if (first.count) first_taken_.store(0, std::memory_order_relaxed), first_done_.store(0, std::memory_order_relaxed);
    for (int i = 0; i < threads; ++i)
      workers_[i].share.store({first_task(main.count, i, threads), first_task(main.count, i + 1, threads)}, std::memory_order_relaxed);
    for (int i = 1; i < threads; ++i) workers_[i].state.store(kInvited, std::memory_order_release);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (int i = 1; i < threads; ++i) workers_[i].wake();
    work(0);
    // Only workers that joined are waited for: one that the system has paused delays nobody.
    for (int i = 1; i < threads; ++i) {
      std::atomic<State>& state = workers_[i].state;
      State seen = kInvited;
      if (state != kInvited || !state.compare_exchange_strong(seen, kIdle)) spin_until([&] { return state == kIdle; });
    }
  }

 private:
  struct Job {
    Tasks first, main;
    const std::vector<ReadAhead>* afterwards;
    uint64_t float_mode;
    int threads;
  };
  struct alignas(8) Range {
    int first, end;
  };
  enum State { kIdle, kInvited, kWorking };

  // Each has cache lines and a bell of its own, so a job touches only the workers that it uses.
  struct Worker {
    alignas(128) std::atomic<Range> share;
    alignas(128) std::atomic<State> state{kIdle};
    alignas(128) std::atomic<bool> is_asleep{false};
    std::mutex lock;
    std::condition_variable bell;

    bool accept() {
      State seen = kInvited;
      return state == kInvited && state.compare_exchange_strong(seen, kWorking);
    }

    void wake() {
      if (!is_asleep) return;
      std::lock_guard<std::mutex> guard(lock);
      is_asleep = false;
      bell.notify_one();
    }

    // Any invitation wakes the worker for good: that job may be over, but the next is near.
    void sleep() {
      std::unique_lock<std::mutex> guard(lock);
      is_asleep = true;
      bell.wait(guard, [&] { return !is_asleep || state == kInvited; });
      is_asleep = false;
    }
  };

  // A thread finishes its own share, then takes over part of another's.
  void work(int self) {
    if (job_.first.count) work_on_first();
    std::atomic<Range>& own = workers_[self].share;
    do {
      for (Range left = own; left.first < left.end;) {
        if (!own.compare_exchange_weak(left, {left.first + 1, left.end})) continue;
        job_.main.run(job_.main.closure, left.first);
        left = own;
      }
    } while (steal(self));
  }

  // In runs, since neighbouring tasks write to the same cache lines.
  void work_on_first() {
    const int count = job_.first.count, run = (count + job_.threads - 1) / job_.threads;
    for (int from; first_taken_ < count && (from = first_taken_.fetch_add(run)) < count;) {
      const int to = std::min(count, from + run);
      for (int i = from; i < to; ++i) job_.first.run(job_.first.closure, i);
      first_done_ += to - from;
    }
    spin_until([&] { return first_done_ == count; });
  }

  // Takes the later half, so that both threads go on reading memory in order.
  bool steal(int self) {
    for (int step = 1; step < job_.threads; ++step) {
      std::atomic<Range>& other = workers_[(self + step) % job_.threads].share;
      for (Range left = other; left.first < left.end;) {
        const int middle = left.first + (left.end - left.first) / 2;
        if (!other.compare_exchange_weak(left, {left.first, middle})) continue;
        workers_[self].share = Range{middle, left.end};
        return true;
      }
    }
    return false;
  }

  static void await_job(Worker& worker, ReadAhead& ahead) {
    while (ahead.step())
      if (worker.accept()) return;
    for (;; worker.sleep()) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      do {
        for (int spins = 0; spins < kSpinsPerYield; ++spins, relax())
          if (worker.accept()) return;
        std::this_thread::yield();
      } while (std::chrono::steady_clock::now() < deadline);
    }
  }

  void serve(int self) {
    for (ReadAhead ahead;;) {
      await_job(workers_[self], ahead);
      if (float_mode() != job_.float_mode) set_float_mode(job_.float_mode);
      work(self);
      if (job_.afterwards) ahead = self < static_cast<int>(job_.afterwards->size()) ? (*job_.afterwards)[self] : ReadAhead{};
      workers_[self].state.store(kIdle, std::memory_order_release);
    }
  }

  alignas(128) Job job_{};
  alignas(128) std::atomic<int> first_taken_{0}, first_done_{0};
  alignas(128) std::atomic<int> threads_{1};
  alignas(128) std::mutex callers_;
  int started_ = 1;
  Worker workers_[kMaxThreads];
};

std::vector<float>* task_seconds = nullptr;

void run_alone(Tasks tasks) {
  auto start = task_seconds ? std::chrono::steady_clock::now() : std::chrono::steady_clock::time_point{};
  for (int i = 0; i < tasks.count; ++i) {
    tasks.run(tasks.closure, i);
    if (!task_seconds) continue;
    const auto end = std::chrono::steady_clock::now();
    task_seconds->push_back(std::chrono::duration<float>(end - std::exchange(start, end)).count());
  }
  if (task_seconds && tasks.count) task_seconds->push_back(-1);
}

// Never destroyed: its workers outlive static destructors.
Pool& pool() {
  static Pool* const instance = new Pool;
  return *instance;
}

}  // namespace

void set_thread_count(int count) { pool().resize(count); }
int thread_count() { return pool().threads(); }

void time_tasks(std::vector<float>* seconds) { task_seconds = seconds; }

void run_tasks(Tasks first, Tasks main, const std::vector<ReadAhead>* afterwards) {
  if (threads_for(std::max(first.count, main.count)) > 1 && !task_seconds) return pool().run(first, main, afterwards);
  run_alone(first), run_alone(main);
}

}  // namespace jaxspec
