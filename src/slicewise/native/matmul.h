// The product of two packed operands, summed exactly in each block and in float32 across them.
#pragma once

#include <utility>
#include <vector>

// Each has `pack_rows`, `round_lines`, `multiply_strip` and the size of a task.
#ifdef __AMX_INT8__
#include "amx_product.h"
#else
#include "vector_product.h"
#endif

// A task takes several strips, so that it reads a good stretch of each row.
template <typename Value>
void pack_columns(ffi::ThreadPool& pool, Matrix<Value> x, Packed out) {
  constexpr Index kColumns = 64, kAhead = 16;
  Index across = ceil_div(x.columns, kColumns), depth = taken_by_block(x.rows);
  parallel_for(pool, out.blocks * across, [=](Index task) {
    Index block = task / across, left = task % across * kColumns;
    Index count = ceil_div(std::min(kColumns, x.columns - left), kRight);
    alignas(64) Unrounded staged[kColumns / kRight];
    for (Index k = 0; k < depth; k += 8) {
      for (Index n = 0; n < count; n++) {
        UNROLL for (int i = 0; i < 16; i++) {
          Index row = block * depth + k + i / 2, column = left + n * kRight + i % 2 * kLanes;
          if (column % 16 == 0) x.prefetch(row + kAhead, column);
          store(&staged[n][k + i / 2][i % 2 * kLanes], x.read(row, column));
        }
      }
    }
    for (Index n = 0; n < count; n++) round_lines(staged[n], depth, out, block, left + n * kRight);
  });
}

// The sum of several products.
inline void multiply(ffi::ThreadPool& pool, const std::vector<std::pair<Packed, Packed>>& terms,
                     Target out) {
  // Smaller pieces read their operands more often, but share out better. They change no sum.
  Index height = kTaskRows, width = kTaskColumns;
  auto tasks = [&] { return ceil_div(out.rows, height) * ceil_div(out.columns, width); };
  while (tasks() < kTasksOfThread * pool.num_threads() && height > 32) {
    (width > 64 && width >= height ? width : height) /= 2;
  }
  Index across = ceil_div(out.columns, width);
  parallel_for(pool, tasks(), [&](Index task) {
    Index top = task / across * height, rows = std::min(height, out.rows - top);
    Index left = task % across * width, right = std::min(left + width, out.columns);
    bool adds = out.adds;
    for (auto [a, b] : terms) {
      for (Index block = 0; block < a.blocks; block++, adds = true) {
        for (Index j = left; j < right; j += kRight) {
          multiply_strip(a.strip(block, top / kLeft), b.strip(block, j / kRight), a.depth,
                         {out.values + top * out.stride + j, out.stride, rows, right - j, adds});
        }
      }
    }
  });
}
