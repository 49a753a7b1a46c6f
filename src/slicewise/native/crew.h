// A parallel loop for decoding, whose kernels are shorter than a thread takes to wake.
//
// XLA's threads that have helped with one loop spin for a moment, in wait for the next. Each starts
// at its own share of the tasks, so that it reads on through memory, and then helps with the
// others.
#pragma once

#include <chrono>

#include "threads.h"

class Crew {
 public:
  // As `parallel_for`, which does the work while the crew is with another caller.
  template <typename Task>
  static void run(ffi::ThreadPool& pool, Index count, const Task& task) {
    Index size = std::min({count, pool.num_threads(), kMost});
    if (size < 2 || crew.is_taken_.exchange(true)) return parallel_for(pool, count, task);
    crew.task_ = &task, crew.size_ = size, crew.arrived_ = 0;
    crew.call_ = [](const void* task, Index i) { (*static_cast<const Task*>(task))(i); };
    for (Index n = 0; n < size; n++) {
      crew.shares_[n].next = count * n / size, crew.shares_[n].end = count * (n + 1) / size;
    }
    crew.round_++;
    for (; crew.helpers_ < size - 1; crew.helpers_++) pool.Schedule([] { crew.help(); });
    crew.work(0);
    crew.round_++;
    for (int spins = 0; crew.working_;) pause(spins);
    crew.is_taken_ = false;
  }

 private:
  static Crew crew;
  static constexpr Index kMost = 64;
  static constexpr std::chrono::microseconds kWait{100};

  // A long wait lets other threads have the core, such as the one that is waited for.
  static void pause(int& spins) { spins++ < 500 ? _mm_pause() : std::this_thread::yield(); }

  void work(Index seat) {
    for (Index n = 0; n < size_; n++) {
      Share& share = shares_[(seat + n) % size_];
      for (Index i; (i = share.next++) < share.end;) call_(task_, i);
    }
  }

  void help() {
    using Clock = std::chrono::steady_clock;
    uint64_t last = 0;
    int spins = 0;
    for (auto since = Clock::now(); Clock::now() < since + kWait; pause(spins)) {
      uint64_t round = round_;
      if (round % 2 == 0 || round == last) continue;
      working_++;
      if (round_ == round) work(++arrived_);  // or the caller has left, and its task is gone
      working_--;
      last = round, spins = 0, since = Clock::now();
    }
    helpers_--;
  }

  struct alignas(64) Share {
    std::atomic<Index> next;
    Index end;
  } shares_[kMost];
  alignas(64) std::atomic<uint64_t> round_;  // odd while tasks may be taken
  void (*call_)(const void*, Index);
  const void* task_;
  Index size_;
  alignas(64) std::atomic<Index> helpers_, arrived_, working_;
  std::atomic<bool> is_taken_;
};

inline Crew Crew::crew;
