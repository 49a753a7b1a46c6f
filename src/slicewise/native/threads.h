// A parallel loop on XLA's own threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// Calls `task(i)` for each i below `count`. A kernel orders each sum by its shapes alone, and
// no two tasks write to one place, so the number of threads changes no bit of the result.
//
// The caller takes tasks too, and waits only for those that have begun. So it ends even when all
// other threads are held up, as they are in a collective.
template <typename Task>
void parallel_for(ffi::ThreadPool& pool, Index count, const Task& task) {
  struct Progress {
    std::atomic<Index> begun{0}, ended{0};
  };
  auto progress = std::make_shared<Progress>();  // a thread may come after the caller has left
  auto work = [progress, count, task = &task] {
    for (Index i; (i = progress->begun++) < count; progress->ended++) (*task)(i);
  };
  for (Index n = std::min(count, pool.num_threads()); n > 1; n--) pool.Schedule([work] { work(); });
  work();
  while (progress->ended < count) std::this_thread::yield();
}
