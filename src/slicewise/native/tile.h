// What decoding's kernels share: a tile of sums in registers, room to work in, and reading ahead.
#pragma once

#include <array>
#include <type_traits>
#include <vector>

#include "simd.h"

constexpr int kHeight = kLanes == 8 ? 6 : 8, kSpan = 2 * kLanes;  // a tile's rows and columns

// sums[r] += a[r][k] b(k) for each k in turn, where b(k) is the two vectors of a strip's row.
template <int kRows, typename Vector, typename Word, typename Read>
[[gnu::always_inline]] inline void add_steps(Vector (&sums)[kRows][2], const Word* a, Index stride,
                                             Index steps, Read b) {
  _Pragma("GCC unroll 4") for (Index k = 0; k < steps; k++) {
    auto [left, right] = b(k);
    UNROLL for (int r = 0; r < kRows; r++) {
      Vector factor = a[r * stride + k] - Vector{};
      sums[r][0] = add_product(sums[r][0], factor, left);
      sums[r][1] = add_product(sums[r][1], factor, right);
    }
  }
}

// Calls `use` with a count from 1 to kMost as a constant.
template <int kMost, typename Use>
[[gnu::always_inline]] inline void with_constant(Index count, Use use) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, use);
  }
  use(std::integral_constant<int, kMost>());
}

// Rows in tiles of nearly one height, since a low tile can't keep a core's multipliers busy.
template <int kMost>
struct Tiles {
  explicit Tiles(Index rows)
      : count(ceil_div(rows, kMost)), low(rows / count), high(rows % count) {}

  // Calls `use(first row, height)`, with the height as a constant.
  template <typename Use>
  [[gnu::always_inline]] void for_each(Use use) const {
    for (Index n = 0, row = 0; n < count; row += low + (n++ < high)) {
      with_constant<kMost>(low + (n < high), [&](auto height) { use(row, height); });
    }
  }

  const Index count, low, high;  // the first `high` tiles have a row more than `low`
};

// Memory that starts at a cache line, and is kept from call to call.
class Room {
 public:
  template <typename Value>
  Value* take(Index count) {
    size_t lines = ceil_div(count * sizeof(Value), 64);
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<Value*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

// Goes through the cache lines of a piece of a matrix, a few at a time, between other work.
class Prefetcher {
 public:
  template <typename Value>
  Prefetcher(const Value* start, Index columns, Index stride)
      : row_(reinterpret_cast<uintptr_t>(start)),
        width_(columns == stride ? INT64_MAX : (row_ % 64) + columns * sizeof(Value)),
        stride_(stride * sizeof(Value)) {
    row_ -= row_ % 64;
  }

  [[gnu::always_inline]] void fetch(Index lines) {
    for (Index n = 0; n < lines; n++) {
      __builtin_prefetch(reinterpret_cast<const void*>(row_ + place_), 0, 2);
      if ((place_ += 64) >= width_) row_ += stride_, place_ = 0;
    }
  }

  Index lines_in_row() const { return ceil_div(std::min(width_, stride_), 64); }

 private:
  uintptr_t row_;
  Index width_, stride_, place_ = 0;
};
