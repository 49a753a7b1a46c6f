// The product of two packed operands, summed exactly in each block and in float32 across them.
//
// A tile of kLeft x kRight sums stays in registers, the right operand's strip in the first cache,
// and a task's strips of the left one in the second.
#pragma once

#include <utility>
#include <vector>

#include "pack.h"

// A piece of the result, and whether a product is added to it or takes its place.
struct Target {
  float* values;
  Index stride, rows, columns;
  bool adds;
};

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
[[gnu::noinline]] void multiply_strip(const uint32_t* a, const uint32_t* b, Index depth,
                                      Target out) {
  const uint32_t* next = b + (depth / 2 + 2) * kRight;
  for (; out.rows > 0; out.rows -= kLeft, out.values += kLeft * out.stride) {
    UNROLL for (int r = 0; r < kLeft; r++) __builtin_prefetch(out.values + r * out.stride, 1);
    // A share of its cache lines, such that 128 rows fetch them all.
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

// The sum of several products.
inline void multiply(ffi::ThreadPool& pool, const std::vector<std::pair<Packed, Packed>>& terms,
                     Target out) {
  // Smaller pieces read their operands more often, but share out better. They change no sum.
  Index height = 128, width = 256;
  auto tasks = [&] { return ceil_div(out.rows, height) * ceil_div(out.columns, width); };
  while (tasks() < 8 * pool.num_threads() && height > 32) (width > 64 ? width : height) /= 2;
  Index across = ceil_div(out.columns, width);
  auto strip =
      kLanes == 8 || __builtin_cpu_is("amd") ? multiply_strip<true> : multiply_strip<false>;
  parallel_for(pool, tasks(), [&](Index task) {
    Index top = task / across * height, rows = std::min(height, out.rows - top);
    Index left = task % across * width, right = std::min(left + width, out.columns);
    bool adds = out.adds;
    for (auto [a, b] : terms) {
      for (Index block = 0; block < a.blocks; block++, adds = true) {
        for (Index j = left; j < right; j += kRight) {
          strip(a.strip(block, top / kLeft), b.strip(block, j / kRight), a.depth,
                {out.values + top * out.stride + j, out.stride, rows, right - j, adds});
        }
      }
    }
  });
}
