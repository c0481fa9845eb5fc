// A pool whose workers stay awake between kernels. A small model's matmul takes less time than waking a thread.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace forest {

class ThreadPool {
 public:
  // The first call may name another library's pool, to use that one.
  static ThreadPool& Get(ThreadPool* shared = nullptr) {
    static ThreadPool* pool = shared ? shared : new ThreadPool();  // never destroyed: its workers outlive static destructors
    return *pool;
  }

  int size() const { return size_; }

  // Runs task(0) to task(count - 1). The caller works too, and never waits for a worker that took no task.
  void Run(int count, const std::function<void(int)>& task) {
    std::unique_lock<std::mutex> owner(owner_, std::try_to_lock);
    if (count < 2 || !owner) {
      for (int i = 0; i < count; ++i) task(i);
      return;
    }
    task_ = &task;
    count_ = count;
    std::fegetenv(&rounding_);
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Drain();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  static constexpr std::chrono::microseconds kStayAwake{2000};

  ThreadPool() : size_(ThreadCount()) {
    for (int i = 1; i < size_; ++i) std::thread([this] { Work(); }).detach();
  }

  static int ThreadCount() {
    if (const char* wanted = std::getenv("FOREST_JAX_THREADS")) return std::max(1, std::atoi(wanted));
    int cpus = std::thread::hardware_concurrency();
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cpus = CPU_COUNT(&allowed);
    // Workers that stay awake would spend a container's quota on waiting.
    int64_t quota, period;
    if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) cpus = std::min<int64_t>(cpus, quota / period);
#endif
    return std::max(1, cpus);
  }

  void Drain() {
    for (int left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      std::fesetenv(&rounding_);  // XLA flushes subnormals, and a result must not depend on the thread
      (*task_)(count_ - left);
      --unfinished_;
    }
  }

  void Work() {
    for (;;) {
      const auto deadline = std::chrono::steady_clock::now() + kStayAwake;
      // Yielding hands the core to XLA's own threads whenever they have work.
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      if (unclaimed_ == 0) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, [this] { return unclaimed_ > 0; });
        --sleepers_;
      }
      Drain();
    }
  }

  const int size_;
  std::mutex owner_, sleep_;
  std::condition_variable wake_;
  const std::function<void(int)>* task_ = nullptr;
  int count_ = 0;
  std::fenv_t rounding_;
  std::atomic<int> unclaimed_{0}, unfinished_{0}, sleepers_{0};
};

// Calls body(row) for each row, on all threads if the rows are worth sharing out.
template <typename Body>
void ForEachRow(int64_t rows, int64_t width, const Body& body) {
  ThreadPool& pool = ThreadPool::Get();
  const int parts = rows * width > (1 << 15) ? pool.size() : 1;
  pool.Run(parts, [&](int part) {
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) body(row);
  });
}

// Aligned memory that a thread keeps from call to call.
class Scratch {
 public:
  template <typename T>
  T* Reserve(int64_t count) {
    const size_t lines = CeilDiv(count * sizeof(T), kCacheLine);
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

}  // namespace forest
