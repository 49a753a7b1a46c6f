// Rounding a matmul's operand to 16-bit integers, laid out in the order that they are multiplied.
//
// A *line* is a row or column along which the product sums. Each is cut into blocks of one depth,
// and each block has a scale, so chosen that its sum of products fits an int32. That sum is exact.
#pragma once

#include <cmath>

#include "matrix.h"
#include "threads.h"

// The lines that are multiplied at once, of the left operand and of the right.
constexpr int kLeft = kLanes / 2, kRight = 2 * kLanes;
constexpr int kMostDepth = 640;

// [blocks, strips, depth / 2 + 2, width] words. A strip has `width` lines side by side: a row for
// each two of their values, then one of their scales, and then one of `winograd_step`'s offsets.
struct Packed {
  uint32_t* words;
  Index blocks, strips, depth, width;

  Index strip_words() const { return (depth / 2 + 2) * width; }
  uint32_t* strip(Index block, Index n) const {
    return words + (block * strips + n) * strip_words();
  }
};

// sum + a0 . b0 + a1 . b1, where each word holds two integers.
inline Words plain_step(Words sum, Words a0, Words a1, Words b0, Words b1) {
  return add_product(add_product(sum, a0, b0), a1, b1);
}

// Winograd's inner product (1968): (a0 + b1) . (a1 + b0) is a0 . b0 + a1 . b1, plus an offset from
// each operand alone. It trades a multiplication for additions, for which a core has other units.
inline Words winograd_step(Words sum, Words a0, Words a1, Words b0, Words b1) {
  return add_product(sum, (Words)((Pairs)a0 + (Pairs)b1), (Words)((Pairs)a1 + (Pairs)b0));
}

// A block of kRight lines. The odd size spreads an array of them over the cache's sets.
using Unrounded = float[kMostDepth + 1][kRight];

// The finest at which two values add up in an int16, and any two lines' sum of products fits an
// int32. That is at most the product of their norms, to which rounding adds under 13.
inline Floats scales(const Unrounded& from, Index depth, int line) {
  constexpr float kMostValue = 16383, kMostNorm = 46300;
  Ints bits = {};  // as an integer, a NaN is the largest, and so it reaches the result
  Floats squares[4] = {};
  for (Index k = 0; k < depth; k += 4) {
    UNROLL for (int i = 0; i < 4; i++) {
      Floats x = load(&from[k + i][line]);
      bits = max(bits, (Ints)x & INT32_MAX), squares[i] += x * x;
    }
  }
  Floats top = (Floats)bits, norm = sqrt((squares[0] + squares[1]) + (squares[2] + squares[3]));
  // Where the squares may have left float32's range, a bound stands in for the norm.
  norm = (top > 1e-15f) & (top < 1e15f) ? norm : top * std::sqrt(float(depth));
  return top < 1e-30f ? Floats{} : max(top / kMostValue, norm / kMostNorm);
}

template <int kWidth>
void round_lines(const Unrounded& from, Index depth, uint32_t* to) {
  auto put = [=](Index row, int line, auto words) {
    constexpr int kPiece = std::min(kWidth, kLanes);
    UNROLL for (int i = 0; i < kLanes; i += kPiece) {
      Index strip = (line + i) / kWidth, place = (strip * (depth / 2 + 2) + row) * kWidth;
      std::memcpy(to + place + (line + i) % kWidth, (const char*)&words + 4 * i, 4 * kPiece);
    }
  };
  UNROLL for (int line = 0; line < kRight; line += kLanes) {
    Floats scale = scales(from, depth, line), inverse = scale == 0 ? Floats{} : 1.f / scale;
    auto pair = [&](Index row) {
      Words low = (Words)(load(&from[2 * row][line]) * inverse + kRounder);
      Words high = (Words)(load(&from[2 * row + 1][line]) * inverse + kRounder);
      return (low & 0xffff) | high << 16;
    };
    Words offset = {};
    for (Index row = 0; row < depth / 2; row += 2) {
      Words first = pair(row), second = pair(row + 1);
      put(row, line, first), put(row + 1, line, second);
      offset = add_product(offset, first, second);
    }
    put(depth / 2, line, scale);
    put(depth / 2 + 1, line, offset);
  }
}

inline void round_lines(const Unrounded& from, Packed out, Index block, Index line) {
  auto round = out.width == kLeft ? round_lines<kLeft> : round_lines<kRight>;
  round(from, out.depth, out.strip(block, line / out.width));
}

template <typename Value>
void pack_rows(ffi::ThreadPool& pool, Matrix<Value> x, Packed out) {
  parallel_for(pool, ceil_div(x.rows, kRight), [=](Index task) {
    alignas(64) Unrounded staged;
    for (Index block = 0; block < out.blocks; block++) {
      for (Index line = 0, row = task * kRight; line < kRight; line += 8, row += 8) {
        for (Index k = 0, column = block * out.depth; k < out.depth; k += 8, column += 8) {
          __m256 square[8];
          UNROLL for (int i = 0; i < 8; i++) square[i] = x.template read<__m256>(row + i, column);
          transpose(square);
          UNROLL for (int i = 0; i < 8; i++) store(&staged[k + i][line], square[i]);
        }
      }
      round_lines(staged, out, block, task * kRight);
    }
  });
}

// A task takes several strips, so that it reads a good stretch of each row.
template <typename Value>
void pack_columns(ffi::ThreadPool& pool, Matrix<Value> x, Packed out) {
  constexpr Index kColumns = 64, kAhead = 16;
  Index across = ceil_div(x.columns, kColumns);
  parallel_for(pool, out.blocks * across, [=](Index task) {
    Index block = task / across, left = task % across * kColumns;
    Index count = ceil_div(std::min(kColumns, x.columns - left), kRight);
    alignas(64) Unrounded staged[kColumns / kRight];
    for (Index k = 0; k < out.depth; k += 8) {
      for (Index n = 0; n < count; n++) {
        UNROLL for (int i = 0; i < 16; i++) {
          Index row = block * out.depth + k + i / 2, column = left + n * kRight + i % 2 * kLanes;
          if (column % 16 == 0) x.prefetch(row + kAhead, column);
          store(&staged[n][k + i / 2][i % 2 * kLanes], x.read(row, column));
        }
      }
    }
    for (Index n = 0; n < count; n++) round_lines(staged[n], out, block, left + n * kRight);
  });
}
