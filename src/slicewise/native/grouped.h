// The experts' products: each run of rows meets its own matrix, in the int16 of `matmul.h`.
//
// A task takes a group, and packs its operands into memory of its own, which stays in the cache.
// Threads that find no group left help with the packing and the tiles of those that have begun.
#pragma once

#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "matmul.h"

// Groups' matrices or rows of floats, one after another.
struct Dense {
  float* values;
  Index rows, columns;

  Matrix<float> matrix(Index group) const {
    return {values + group * rows * columns, rows, columns};
  }
  Matrix<float> run(Index start, Index count) const {
    return {values + start * columns, count, columns};
  }
};

// One side of a product, packed. Its blocks are those of `ops.int16`.
class Operand {
 public:
  Operand(ffi::ThreadPool& pool, Matrix<float> x, bool by_rows, Index width) {
    Index lines = by_rows ? x.rows : x.columns, summed = by_rows ? x.columns : x.rows;
    Index blocks = ceil_div(summed, kMostDepth);
    packed = {nullptr, blocks, ceil_div(lines, kRight) * kRight / width,
              ceil_div(taken_by_block(summed), kStep) * kStep, width};
    size_t words = blocks * packed.strips * packed.strip_words();
    memory_.reset(new Line[ceil_div(words, 16)]);
    packed.words = memory_[0].words;
    by_rows ? pack_rows(pool, x, packed) : pack_columns(pool, x, packed);
  }

  Packed packed;

 private:
  struct alignas(64) Line {
    uint32_t words[16];
  };
  std::unique_ptr<Line[]> memory_;
};

class Groups {
 public:
  // Sizes that add up to more than the rows are cut short.
  Groups(const int32_t* sizes, Index count, Index rows) : starts_(count + 1) {
    for (Index g = 0; g < count; g++) {
      starts_[g + 1] = std::clamp<Index>(starts_[g] + sizes[g], starts_[g], rows);
    }
  }

  Index count() const { return starts_.size() - 1; }
  bool is_empty(Index group) const { return starts_[group] == starts_[group + 1]; }

  // Calls `use(start, rows, is_first)` for equal pieces of a group, each at most one block deep.
  template <typename Use>
  void in_pieces(Index group, Use use) const {
    Index first = starts_[group], end = starts_[group + 1];
    Index size = ceil_div(end - first, ceil_div(end - first, kMostDepth));
    for (Index row = first; row < end; row += size)
      use(row, std::min(size, end - row), row == first);
  }

  void zero_the_rest(Dense out) const {
    Index used = starts_.back();
    std::memset(out.values + used * out.columns, 0, 4 * (out.rows - used) * out.columns);
  }

 private:
  std::vector<Index> starts_;
};

inline Target rows_in(Dense out, Index start, Index count) {
  return {out.values + start * out.columns, out.columns, count, out.columns, false};
}

inline std::vector<Operand> packed_matrices(ffi::ThreadPool& pool, const std::vector<Dense>& stacks,
                                            Index group, bool by_rows) {
  std::vector<Operand> found;
  for (Dense stack : stacks) found.emplace_back(pool, stack.matrix(group), by_rows, kRight);
  return found;
}

// outs[i] = x @ weights[i]
inline void grouped_forward(ffi::ThreadPool& pool, const Groups& groups, Dense x,
                            const std::vector<Dense>& weights, const std::vector<Dense>& outs) {
  parallel_for(pool, groups.count(), [&](Index group) {
    if (groups.is_empty(group)) return;
    auto right = packed_matrices(pool, weights, group, false);
    groups.in_pieces(group, [&](Index start, Index count, bool) {
      Operand left(pool, x.run(start, count), true, kLeft);
      for (size_t i = 0; i < outs.size(); i++) {
        multiply(pool, {{left.packed, right[i].packed}}, rows_in(outs[i], start, count));
      }
    });
  });
  for (Dense out : outs) groups.zero_the_rest(out);
}

// dx = the sum of dys[i] @ weights[i].T
inline void grouped_to_input(ffi::ThreadPool& pool, const Groups& groups,
                             const std::vector<Dense>& dys, const std::vector<Dense>& weights,
                             Dense dx) {
  parallel_for(pool, groups.count(), [&](Index group) {
    if (groups.is_empty(group)) return;
    auto right = packed_matrices(pool, weights, group, true);
    groups.in_pieces(group, [&](Index start, Index count, bool) {
      std::vector<Operand> left;
      std::vector<std::pair<Packed, Packed>> terms;
      for (size_t i = 0; i < dys.size(); i++) {
        left.emplace_back(pool, dys[i].run(start, count), true, kLeft);
        terms.emplace_back(left[i].packed, right[i].packed);
      }
      multiply(pool, terms, rows_in(dx, start, count));
    });
  });
  groups.zero_the_rest(dx);
}

// dws[i] = x.T @ dys[i]
inline void grouped_to_weights(ffi::ThreadPool& pool, const Groups& groups, Dense x,
                               const std::vector<Dense>& dys, const std::vector<Dense>& dws) {
  parallel_for(pool, groups.count(), [&](Index group) {
    auto own = [&](Dense dw) { return dw.values + group * dw.rows * dw.columns; };
    if (groups.is_empty(group)) {
      for (Dense dw : dws) std::memset(own(dw), 0, 4 * dw.rows * dw.columns);
      return;
    }
    groups.in_pieces(group, [&](Index start, Index count, bool is_first) {
      Operand left(pool, x.run(start, count), false, kLeft);
      for (size_t i = 0; i < dws.size(); i++) {
        Operand right(pool, dys[i].run(start, count), false, kRight);
        Target out = {own(dws[i]), dws[i].columns, dws[i].rows, dws[i].columns, !is_first};
        multiply(pool, {{left.packed, right.packed}}, out);
      }
    });
  });
}
