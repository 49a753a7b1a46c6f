// A matmul's operands, rounded to 16-bit integers and laid out in the order that they are read.
//
// A *line* is a row or column along which the product sums. Each is cut into blocks of one depth,
// and each block has a scale, so chosen that its sum of products fits an int32. That sum is exact.
#pragma once

#include <cmath>
#include <utility>

#include "matrix.h"
#include "threads.h"

// The lines that are multiplied at once, of the left operand and of the right, and the depth that a
// block is padded to a multiple of.
#ifdef __AMX_INT8__
constexpr int kLeft = 16, kRight = 32, kStep = 64;
#else
constexpr int kLeft = kLanes / 2, kRight = 2 * kLanes, kStep = 8;
#endif
constexpr int kMostDepth = 640;

// The values of a line that each block takes, as in `ops.int16`.
constexpr Index taken_by_block(Index summed) {
  return ceil_div(summed, 8 * ceil_div(summed, kMostDepth)) * 8;
}

// [blocks, strips, depth / 2 + 2, width] words. A strip has the values of `width` lines, and two
// more words for each line, of which one is its scale.
struct Packed {
  uint32_t* words;
  Index blocks, strips, depth, width;

  Index strip_words() const { return (depth / 2 + 2) * width; }
  uint32_t* strip(Index block, Index n) const {
    return words + (block * strips + n) * strip_words();
  }
};

// A piece of the result, and whether a product is added to it or takes its place.
struct Target {
  float* values;
  Index stride, rows, columns;
  bool adds;
};

// A block of kRight lines. The odd size spreads an array of them over the cache's sets.
using Unrounded = float[kMostDepth + 1][kRight];

// The finest at which two values add up in an int16, and any two lines' sum of products fits an
// int32. That is at most the product of their norms, to which rounding adds under 13.
inline Floats scales(Floats top, Floats squares, Index depth) {
  constexpr float kMostValue = 16383, kMostNorm = 46300;
  // Where the squares may have left float32's range, a bound stands in for the norm.
  Floats norm = (top > 1e-15f) & (top < 1e15f) ? sqrt(squares) : top * std::sqrt(float(depth));
  return top < 1e-30f ? Floats{} : max(top / kMostValue, norm / kMostNorm);
}

// The largest size and the sum of squares in each lane, of `count` vectors that are `stride` apart.
inline std::pair<Floats, Floats> magnitudes(const float* from, Index count, Index stride) {
  Ints bits = {};  // as an integer, a NaN is the largest, and so it reaches the result
  Floats squares[4] = {};
  for (Index k = 0; k < count; k += 4) {
    UNROLL for (int i = 0; i < 4; i++) {
      Floats x = load(from + (k + i) * stride);
      bits = max(bits, (Ints)x & INT32_MAX), squares[i] += x * x;
    }
  }
  return {(Floats)bits, (squares[0] + squares[1]) + (squares[2] + squares[3])};
}

inline Floats scales(const Unrounded& from, Index depth, int line) {
  auto [top, squares] = magnitudes(&from[0][line], depth, kRight);
  return scales(top, squares, depth);
}

inline Floats inverse_of(Floats scale) { return scale == 0 ? Floats{} : 1.f / scale; }

// Two vectors' values as integers, side by side in each word.
inline Words rounded_pair(const float* first, const float* second, Floats inverse) {
  Words low = (Words)(load(first) * inverse + kRounder);
  Words high = (Words)(load(second) * inverse + kRounder);
  return (low & 0xffff) | high << 16;
}
