// The int16 product on vector units.
//
// A strip has its lines side by side: a row of words for each two of their values, then one of
// their scales, and then one of `winograd_step`'s offsets.
//
// A tile of kLeft x kRight sums stays in registers, the right operand's strip in the first cache,
// and a task's strips of the left one in the second.
#pragma once

#include "packed.h"

constexpr Index kTaskRows = 128, kTaskColumns = 256, kTasksOfThread = 8;

// sum + a0 . b0 + a1 . b1, where each word holds two integers.
inline Words plain_step(Words sum, Words a0, Words a1, Words b0, Words b1) {
  return add_product(add_product(sum, a0, b0), a1, b1);
}

// Winograd's inner product (1968): (a0 + b1) . (a1 + b0) is a0 . b0 + a1 . b1, plus an offset from
// each operand alone. It trades a multiplication for additions, for which a core has other units.
inline Words winograd_step(Words sum, Words a0, Words a1, Words b0, Words b1) {
  return add_product(sum, (Words)((Pairs)a0 + (Pairs)b1), (Words)((Pairs)a1 + (Pairs)b0));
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
    Floats scale = scales(from, depth, line), inverse = inverse_of(scale);
    auto pair = [&](Index row) {
      return rounded_pair(&from[2 * row][line], &from[2 * row + 1][line], inverse);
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

inline void round_lines(const Unrounded& from, Index depth, Packed out, Index block, Index line) {
  auto round = out.width == kLeft ? round_lines<kLeft> : round_lines<kRight>;
  round(from, depth, out.strip(block, line / out.width));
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
      round_lines(staged, out.depth, out, block, task * kRight);
    }
  });
}

// Whether a tile's row takes Winograd's steps. The sums are exact either way, so no bit depends on
// it. Without VNNI, a plain step has as many additions. With it, AMD's cores have units that only
// add, and are busiest with three rows in four. Intel's add and multiply on the same two.
template <bool kHasAdders>
constexpr bool takes_winograd(int row) {
  return kLanes == 8 || (kHasAdders && row % 4 != 3);
}

template <bool kHasAdders, bool kWhole>
inline void multiply_tile(const uint32_t* a, const uint32_t* b, Index depth, Target out) {
  const uint32_t *a_scales = a + depth / 2 * kLeft, *b_scales = b + depth / 2 * kRight;
  uint32_t any = 0;
  UNROLL for (int r = 0; r < kLeft; r++) any |= a_scales[r];
  Words sums[kLeft][2] = {};
  // Lines of zeros are skipped. They are the gradients of padding, and of all that is not trained.
  for (; any && a < a_scales; a += 2 * kLeft, b += 2 * kRight) {
    Words b0[2] = {load<Words>(b), load<Words>(b + kLanes)};
    Words b1[2] = {load<Words>(b + kRight), load<Words>(b + kRight + kLanes)};
    UNROLL for (int r = 0; r < kLeft; r++) {
      Words a0 = a[r] + Words{}, a1 = a[kLeft + r] + Words{};
      UNROLL for (int c = 0; c < 2; c++) {
        sums[r][c] = takes_winograd<kHasAdders>(r) ? winograd_step(sums[r][c], a0, a1, b0[c], b1[c])
                                                   : plain_step(sums[r][c], a0, a1, b0[c], b1[c]);
      }
    }
  }
  UNROLL for (int r = 0; r < kLeft; r++) {
    UNROLL for (int c = 0; c < 2; c++) {
      Index count = kWhole ? kLanes : r < out.rows ? out.columns - c * kLanes : 0;
      Words offsets = a_scales[kLeft + r] + load<Words>(b_scales + kRight + c * kLanes);
      Words exact = takes_winograd<kHasAdders>(r) ? sums[r][c] - offsets : sums[r][c];
      Floats term = __builtin_convertvector((Ints)exact, Floats) * load<float>(a_scales + r);
      float* place = out.values + r * out.stride + c * kLanes;
      Floats before = out.adds ? load_some(place, count) : Floats{};
      store_some(place, add_product(before, term, load(b_scales + c * kLanes)), count);
    }
  }
}

// Strips of the left operand, from `a` on, by one of the right. The one after that is fetched.
template <bool kHasAdders>
[[gnu::noinline]] void multiply_tiles(const uint32_t* a, const uint32_t* b, Index depth,
                                      Target out) {
  const uint32_t* next = b + (depth / 2 + 2) * kRight;
  for (; out.rows > 0; out.rows -= kLeft, out.values += kLeft * out.stride) {
    UNROLL for (int r = 0; r < kLeft; r++) __builtin_prefetch(out.values + r * out.stride, 1);
    // A share of its cache lines, such that a task's rows fetch them all.
    for (Index i = 0; i < depth; i += 4096 / (kLeft * kRight), next += 16)
      __builtin_prefetch(next, 0, 2);
    if (out.rows >= kLeft && out.columns >= kRight) {
      multiply_tile<kHasAdders, true>(a, b, depth, out);
    } else {
      multiply_tile<kHasAdders, false>(a, b, depth, out);
    }
    a += (depth / 2 + 2) * kLeft;
  }
}

inline void multiply_strip(const uint32_t* a, const uint32_t* b, Index depth, Target out) {
  bool has_adders = kLanes == 8 || __builtin_cpu_is("amd");
  (has_adders ? multiply_tiles<true> : multiply_tiles<false>)(a, b, depth, out);
}
