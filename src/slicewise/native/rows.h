// Operations on each row alone, in one pass where XLA takes several: RMSNorm and rotary positions.
#pragma once

#include <cmath>

#include "threads.h"

struct Rows {
  Index count, size;

  // Calls `each(row, part)`. A part is a run of rows, which one thread takes in order.
  template <typename Each>
  void for_each(ffi::ThreadPool& pool, Index parts, const Each& each) const {
    parallel_for(pool, parts, [&](Index part) {
      for (Index row = count * part / parts; row < count * (part + 1) / parts; row++)
        each(row, part);
    });
  }
  Index parts() const { return ceil_div(count * size, 1 << 15); }
};

inline float inverse_rms(const float* x, Index size, float eps) {
  Floats squares = {};
  for (Index i = 0; i < size; i += kLanes) {
    squares += load_some(x + i, size - i) * load_some(x + i, size - i);
  }
  return 1 / std::sqrt(sum(squares) / size + eps);
}

inline void norm(ffi::ThreadPool& pool, Rows rows, const float* x, const float* scale, float eps,
                 float* y) {
  rows.for_each(pool, rows.parts(), [=, size = rows.size](Index row, Index) {
    float inverse = inverse_rms(x + row * size, size, eps);
    for (Index i = 0, at = row * size; i < size; i += kLanes, at += kLanes) {
      store_some(y + at, load_some(x + at, size - i) * inverse * load_some(scale + i, size - i),
                 size - i);
    }
  });
}

// With u = x / rms and g = dy * scale, dx = (g - u mean(g u)) / rms. `d_scale` is [parts, size].
inline void norm_backward(ffi::ThreadPool& pool, Rows rows, const float* x, const float* scale,
                          float eps, const float* dy, float* dx, float* d_scale, Index parts) {
  std::fill_n(d_scale, parts * rows.size, 0);
  rows.for_each(pool, parts, [=, size = rows.size](Index row, Index part) {
    float inverse = inverse_rms(x + row * size, size, eps), *d_own = d_scale + part * size;
    auto u = [=](Index i) { return load_some(x + row * size + i, size - i) * inverse; };
    auto d = [=](Index i) { return load_some(dy + row * size + i, size - i); };
    auto g = [=](Index i) { return d(i) * load_some(scale + i, size - i); };
    Floats products = {};
    for (Index i = 0; i < size; i += kLanes) products += g(i) * u(i);
    float mean = sum(products) / size;
    for (Index i = 0; i < size; i += kLanes) {
      store_some(d_own + i, load_some(d_own + i, size - i) + d(i) * u(i), size - i);
      store_some(dx + row * size + i, (g(i) - u(i) * mean) * inverse, size - i);
    }
  });
}

// A row is a token's heads. Each pairs its feature i with i + half, and turns by the angle i.
inline void rotate(ffi::ThreadPool& pool, Rows rows, Index half, const float* x, const float* cos,
                   const float* sin, float* y) {
  rows.for_each(pool, rows.parts(), [=, size = rows.size](Index row, Index) {
    for (Index head = row * size; head < (row + 1) * size; head += 2 * half) {
      for (Index i = 0, left = half; left > 0; i += kLanes, left -= kLanes) {
        Floats a = load_some(x + head + i, left), b = load_some(x + head + half + i, left);
        Floats c = load_some(cos + row * half + i, left), s = load_some(sin + row * half + i, left);
        store_some(y + head + i, a * c - b * s, left);
        store_some(y + head + half + i, b * c + a * s, left);
      }
    }
  });
}
