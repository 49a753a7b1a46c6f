// The int16 product on AMX, Intel's matrix units.
//
// They multiply bytes, so a value is a signed high byte and an unsigned low one, and four products
// of bytes make the same exact sum.
//
// A strip is one or two *bands* of 16 lines. For each 64 of their values a band has a square of
// high bytes and one of low bytes, and at its end the scales. A word of a square has the values k,
// k + 16, k + 32 and k + 48 of a line. A line is a row of the left operand's squares, and a column
// of the right's.
#pragma once

#include "packed.h"

constexpr int kBand = 16, kSquare = kBand * kLanes;  // lines, and words
using Square = Words[kBand];

// These units soon wait for memory, so tasks are large.
constexpr Index kTaskRows = 256, kTaskColumns = 512, kTasksOfThread = 2;

constexpr Index band_words(Index depth) { return (depth / 2 + 2) * kBand; }

// Each round trades one bit of the row's number with one of the column's.
[[gnu::always_inline]] inline void transpose(Square& x) {
  constexpr Words kFirst = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  UNROLL for (int round = 0; round < 4; round++) {
    Square y;
    UNROLL for (int i = 0; i < kBand; i++) {
      y[i] = (Words)_mm512_permutex2var_epi32((__m512i)x[i / 2], (__m512i)(kFirst + i % 2 * 8),
                                              (__m512i)x[i / 2 + 8]);
    }
    UNROLL for (int i = 0; i < kBand; i++) x[i] = y[i];
  }
}

inline void transpose_square(uint32_t* words) {
  Square x;
  UNROLL for (int i = 0; i < kBand; i++) x[i] = load<Words>(words + i * kLanes);
  transpose(x);
  UNROLL for (int i = 0; i < kBand; i++) store(words + i * kLanes, x[i]);
}

// A row of the high square and of the low one after it, from four vectors that are `stride` apart.
inline void round_row(const float* from, Index stride, Floats inverse, uint32_t* to) {
  constexpr uint32_t kLow = 0x00ff00ff;
  Words even = rounded_pair(from, from + 2 * stride, inverse);
  Words odd = rounded_pair(from + stride, from + 3 * stride, inverse);
  store(to, (even >> 8 & kLow) | (odd & ~kLow));
  store(to + kSquare, (even & kLow) | (odd << 8 & ~kLow));
}

inline uint32_t* band_of(Packed out, Index block, Index line) {
  return out.strip(block, 0) + line / kBand * band_words(out.depth);
}

inline void round_lines(Unrounded& from, Index depth, Packed out, Index block, Index first) {
  std::fill(from[depth], from[out.depth], 0);
  for (int line = 0; line < kRight; line += kBand) {
    Floats scale = scales(from, depth, line), inverse = inverse_of(scale);
    uint32_t* to = band_of(out, block, first + line);
    for (Index k = 0; k < out.depth; k += kStep, to += 2 * kSquare) {
      UNROLL for (int i = 0; i < kBand; i++) {
        round_row(&from[k + i][line], kLanes * kRight, inverse, to + i * kLanes);
      }
      if (out.width == kLeft) transpose_square(to), transpose_square(to + kSquare);
    }
    store(to, scale);
  }
}

template <typename Value>
void pack_band(Matrix<Value> x, Index top, Index block, Packed out) {
  Index depth = taken_by_block(x.columns);
  alignas(64) float staged[kBand][kMostDepth + kLanes];
  Square tops, squares;
  for (int i = 0; i < kBand; i++) {
    for (Index k = 0; k < depth; k += kLanes) {
      x.prefetch(top + i + 2, block * depth + k);
      store(&staged[i][k], x.read(top + i, block * depth + k));
    }
    std::fill(&staged[i][depth], &staged[i][out.depth], 0);
    auto [most, sum] = magnitudes(staged[i], out.depth / kLanes, kLanes);
    tops[i] = (Words)most, squares[i] = (Words)sum;
  }
  transpose(tops), transpose(squares);
  Words most = {};
  Floats sum = {};
  UNROLL for (int i = 0; i < kLanes; i++) most = max(most, tops[i]), sum += (Floats)squares[i];
  Floats scale = scales((Floats)most, sum, depth), inverse = inverse_of(scale);
  uint32_t* to = band_of(out, block, top);
  for (Index k = 0; k < out.depth; k += kStep, to += 2 * kSquare) {
    UNROLL for (int i = 0; i < kBand; i++) {
      round_row(&staged[i][k], kLanes, splat(inverse[i]), to + i * kLanes);
    }
    if (out.width == kRight) transpose_square(to), transpose_square(to + kSquare);
  }
  store(to, scale);
}

template <typename Value>
void pack_rows(ffi::ThreadPool& pool, Matrix<Value> x, Packed out) {
  parallel_for(pool, ceil_div(x.rows, kRight), [=](Index task) {
    for (Index top = task * kRight; top < (task + 1) * kRight; top += kBand) {
      for (Index block = 0; block < out.blocks; block++) pack_band(x, top, block, out);
    }
  });
}

// While it lives, this thread's eight registers are each a square.
struct MatrixUnits {
  MatrixUnits() {
    alignas(64) static constexpr uint8_t kShapes[64] = {
        1,  0,  0,  0,  0,  0,  0,  0,  0,  0, 0,  0, 0,  0, 0,  0,  // the palette
        64, 0,  64, 0,  64, 0,  64, 0,  64, 0, 64, 0, 64, 0, 64, 0,  // the bytes of a row
        0,  0,  0,  0,  0,  0,  0,  0,  0,  0, 0,  0, 0,  0, 0,  0,  //
        16, 16, 16, 16, 16, 16, 16, 16};                             // the rows
    _tile_loadconfig(kShapes);
  }
  ~MatrixUnits() { _tile_release(); }
};

// The product of two bands, on its way from the matrix units to the result.
struct Sums {
  Square high, mixed, low;
  const uint32_t* row_scales;
  Floats scales;
  Target out = {};

  [[gnu::always_inline]] void write_row(Index r) const {
    Words exact = (high[r] << 16) + (mixed[r] << 8) + low[r];
    Floats term = __builtin_convertvector((Ints)exact, Floats) * load<float>(row_scales + r);
    float* place = out.values + r * out.stride;
    Floats before = out.adds ? load_some(place, out.columns) : Floats{};
    store_some(place, add_product(before, term, scales), out.columns);
  }
};

// Strips of the left operand, from `a` on, by one of the right. The one after that is fetched.
// The vector units write each two bands' sums while the matrix units multiply the next.
[[gnu::noinline]] inline void multiply_strip(const uint32_t* a, const uint32_t* b, Index depth,
                                             Target out) {
  MatrixUnits units;
  Sums sums;
  Index written = 0, steps = depth / kStep, end = steps * 2 * kSquare;
  const uint32_t* next = b + 2 * band_words(depth);
  for (Index left = 0; left < std::min<Index>(out.columns, kRight); left += kBand) {
    const uint32_t* own_a = a;
    for (Index top = 0; top < out.rows; top += kBand, own_a += band_words(depth)) {
      float* corner = out.values + top * out.stride + left;
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      // Lines of zeros are skipped, as on vector units.
      Words scales = load<Words>(own_a + end);
      bool any = _mm512_test_epi32_mask((__m512i)scales, (__m512i)scales);
      for (Index at = 0; any && at < end; at += 2 * kSquare) {
        _tile_stream_loadd(4, own_a + at, 64);
        _tile_loadd(6, b + at, 64);
        _tile_dpbssd(0, 4, 6);
        _tile_loadd(7, b + at + kSquare, 64);
        _tile_dpbsud(1, 4, 7);
        _tile_stream_loadd(5, own_a + at + kSquare, 64);
        _tile_dpbusd(1, 5, 6);
        _tile_dpbuud(2, 5, 7);
        UNROLL for (int i = 0; i < 2; i++, next += 16) {
          __builtin_prefetch(next, 0, 2);
          __builtin_prefetch(corner + (at / kSquare + i) % kBand * out.stride, 1, 2);
          if (written < sums.out.rows) sums.write_row(written++);
        }
      }
      while (written < sums.out.rows) sums.write_row(written++);
      asm volatile("" ::: "memory");  // GCC doesn't know what memory a tile's store changes
      _tile_stored(0, sums.high, 64);
      _tile_stored(1, sums.mixed, 64);
      _tile_stored(2, sums.low, 64);
      asm volatile("" ::: "memory");
      sums.row_scales = own_a + end, sums.scales = load(b + end), written = 0;
      sums.out = {corner, out.stride, std::min<Index>(out.rows - top, kBand), out.columns - left,
                  out.adds};
    }
    b += band_words(depth);
  }
  while (written < sums.out.rows) sums.write_row(written++);
}
