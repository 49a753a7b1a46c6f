// A few rows of floats by a matrix, where the time is that of reading the matrix once, in order.
#pragma once

#include "matrix.h"
#include "threads.h"

// x w. Each part is the sum over a run of w's rows, so `out` is [parts, x.rows, w.columns].
template <typename Value>
void matvec(ffi::ThreadPool& pool, Matrix<float> x, Matrix<Value> w, Index parts, float* out) {
  constexpr int kRows = 8;  // of w, for each pass over the sums
  Index runs = ceil_div(w.rows, kRows);
  parallel_for(pool, parts, [=](Index part) {
    float* sums = out + part * x.rows * w.columns;
    std::fill_n(sums, x.rows * w.columns, 0);
    for (Index run = runs * part / parts; run < runs * (part + 1) / parts; run++) {
      for (Index r = 0; r < x.rows; r++) {
        __m256 factors = x.read<__m256>(r, run * kRows);
        auto add = [&](Index j, Index count, auto read) {
          Floats sum = load_some(sums + r * w.columns + j, count);
          UNROLL for (int i = 0; i < kRows; i++) sum += factors[i] * read(run * kRows + i, j);
          store_some(sums + r * w.columns + j, sum, count);
        };
        Index j = 0, whole = (run + 1) * kRows <= w.rows ? w.columns : 0;
        for (; j + kLanes <= whole; j += kLanes) {
          if (r == 0) w.prefetch(run * kRows + kRows, j * kRows, kLanes * kRows);
          add(j, kLanes, [=](Index row, Index j) { return w.widen(w.at(row, j)); });
        }
        for (; j < w.columns; j += kLanes) {
          add(j, w.columns - j, [=](Index row, Index j) { return w.read(row, j); });
        }
      }
    }
  });
}

// The same for a table, whose sums run along its rows. `out` is [x.rows, table.rows].
template <typename Value>
void table_matvec(ffi::ThreadPool& pool, Matrix<float> x, Matrix<Value> table, float* out) {
  constexpr int kRows = 4, kInTask = 256;
  parallel_for(pool, ceil_div(table.rows, kInTask), [=](Index task) {
    for (Index row = task * kInTask; row < std::min((task + 1) * kInTask, table.rows);
         row += kRows) {
      for (Index r = 0; r < x.rows; r++) {
        Floats sums[kRows] = {};
        Index k = 0, whole = row + kRows <= table.rows ? table.columns : 0;
        for (; k + kLanes <= whole; k += kLanes) {
          if (r == 0) table.prefetch(row + 2 * kRows, k * kRows, kLanes * kRows);
          UNROLL for (int i = 0; i < kRows; i++) sums[i] +=
              load(x.at(r, k)) * table.widen(table.at(row + i, k));
        }
        for (; k < table.columns; k += kLanes) {
          UNROLL for (int i = 0; i < kRows; i++) sums[i] += x.read(r, k) * table.read(row + i, k);
        }
        UNROLL for (int i = 0; i < kRows; i++) {
          if (row + i < table.rows) out[r * table.rows + row + i] = sum(sums[i]);
        }
      }
    }
  });
}
