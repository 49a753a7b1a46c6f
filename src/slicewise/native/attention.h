// Attention in float32, with no more than a tile of scores at a time (arXiv 2205.14135).
//
// A block of queries lies across the lanes of vectors, so the softmax never sums within one. The
// block meets only the keys from its first document's start, or its window's, to its last query.
#pragma once

#include <cmath>
#include <unordered_map>
#include <vector>

#include "threads.h"

constexpr Index kQueries = 32, kKeys = 64;  // of a tile
constexpr int kTileRows = kLanes / 2, kTileColumns = 2 * kLanes;
constexpr float kMasked = -1e30f;

struct Attention {
  const float *q, *k, *v;   // [batch, seq, heads, dim], and [batch, keys, kv_heads, dim] twice
  const int32_t* segments;  // [batch, keys]
  Index batch, seq, keys, heads, kv_heads, dim;
  Index window;  // or 0
  float cap;     // or 0

  Index padded_dim() const { return ceil_div(dim, kTileColumns) * kTileColumns; }
};

// Zeros that start at a cache line. Their rows and columns are padded to whole tiles.
class Array {
 public:
  Array(Index rows, Index columns) : columns(columns), lines_(rows * columns / 16) {}
  float* operator[](Index row) { return reinterpret_cast<float*>(lines_.data()) + row * columns; }
  const Index columns;

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

// c[rows, columns] = a[rows, depth] b[depth, columns], added to `c` or not. `a` has any strides.
template <bool kAdds>
[[gnu::noinline]] void product(float* c, Index rows, Index columns, Index depth, const float* a,
                               Index row_stride, Index depth_stride, const float* b) {
  for (Index j = 0; j < columns; j += kTileColumns) {
    for (Index i = 0; i < rows; i += kTileRows) {
      Floats sums[kTileRows][2] = {};
      const float *from_a = a + i * row_stride, *from_b = b + j;
      for (Index k = 0; k < depth; k++, from_a += depth_stride, from_b += columns) {
        Floats b0 = load(from_b), b1 = load(from_b + kLanes);
        UNROLL for (int r = 0; r < kTileRows; r++) {
          sums[r][0] += from_a[r * row_stride] * b0, sums[r][1] += from_a[r * row_stride] * b1;
        }
      }
      UNROLL for (int r = 0; r < kTileRows; r++) {
        UNROLL for (int half = 0; half < 2; half++) {
          float* place = c + (i + r) * columns + j + half * kLanes;
          store(place, kAdds ? load(place) + sums[r][half] : sums[r][half]);
        }
      }
    }
  }
}

// Copies `count` rows of `size` floats, times a factor. Rows are too far apart to be fetched
// unasked.
inline void copy_rows(const float* from, Index from_stride, Index count, Index size, float* to,
                      Index to_stride, float factor = 1) {
  for (Index i = 0; i < count; i++, from += from_stride, to += to_stride) {
    for (Index d = 0; d < size; d += kLanes) {
      __builtin_prefetch(from + 8 * from_stride + d);
      store_some(to + d, load_some(from + d, size - d) * factor, size - d);
    }
  }
}

// One head of one row, for the queries from `begin` to `end`, a block at a time.
class Head {
 public:
  Head(const Attention& a, Index row, Index head, Index begin, Index end)
      : a(a),
        row(row),
        head(head),
        earliest(first_keys(end * stride)),
        low(first_key(begin, end)),
        k(end * stride - low + kTileRows, dim),
        v(end * stride - low + kTileRows, dim) {
    Index start = ((row * a.keys + low) * a.kv_heads + head / (a.heads / a.kv_heads)) * a.dim;
    copy_rows(a.k + start, a.kv_heads * a.dim, end * stride - low, a.dim, k[0], dim);
    copy_rows(a.v + start, a.kv_heads * a.dim, end * stride - low, a.dim, v[0], dim);
  }

  void forward(Index begin, float* out, float* log_sums) {
    start_block(begin);
    Floats top[kVectors], total[kVectors] = {};
    std::fill_n(top, kVectors, splat(kMasked));
    for (Index key = first; key < last; key += kKeys) {
      Index keys = score(key);
      for (int n = 0, lane = 0; n < kVectors; n++, lane += kLanes) {
        Floats highest = top[n], more = {};
        for (Index j = 0; j < keys; j++) highest = max(highest, load(scores[j] + lane));
        for (Index j = 0; j < keys; j++) {
          Floats weight = exp(load(scores[j] + lane) - highest);
          store(scores[j] + lane, weight), more += weight;
        }
        Floats fading = exp(top[n] - highest);
        scale_sums(lane, fading);
        top[n] = highest, total[n] = total[n] * fading + more;
      }
      product<true>(sums[0], dim, kQueries, keys, v[key - low], 1, dim, scores[0]);
    }
    for (int n = 0; n < kVectors; n++) scale_sums(n * kLanes, 1.f / total[n]);
    transpose(sums[0], kQueries, a.dim, count, out + at(begin), width);
    for (Index i = 0; i < count; i++) {
      log_sums[begin + i] = top[i / kLanes][i % kLanes] + std::log(total[i / kLanes][i % kLanes]);
    }
  }

  // Writes this block's `dq`, and adds to `dk` and `dv`. The weights are made again.
  void backward(Index begin, const float* out, const float* log_sums, const float* d_out, float* dq,
                Array& dk, Array& dv) {
    float log_sum[kQueries] = {}, expected[kQueries] = {};
    start_block(begin);
    copy_rows(d_out + at(begin), width, count, a.dim, d_rows[0], dim);
    transpose(d_rows[0], dim, kQueries, dim, d_columns[0], kQueries);
    for (Index i = 0; i < count; i++) {
      const float* own = out + at(begin + i);
      Floats terms = {};
      for (Index d = 0; d < a.dim; d += kLanes)
        terms += load(d_rows[i] + d) * load_some(own + d, a.dim - d);
      log_sum[i] = log_sums[begin + i], expected[i] = sum(terms);
    }
    for (Index key = first; key < last; key += kKeys) {
      Index keys = score(key);
      product<false>(d_scores[0], keys, kQueries, a.dim, v[key - low], dim, 1, d_columns[0]);
      for (Index j = 0; j < keys; j++) {
        for (Index lane = 0; lane < kQueries; lane += kLanes) {
          Floats score = load(scores[j] + lane), weight = exp(score - load(log_sum + lane));
          Floats d_score = weight * (load(d_scores[j] + lane) - load(expected + lane));
          if (a.cap) d_score *= slope_of_cap(score, a.cap);
          store(scores[j] + lane, weight), store(d_scores[j] + lane, d_score);
        }
      }
      product<true>(dv[key], keys, dim, kQueries, scores[0], kQueries, 1, d_rows[0]);
      product<true>(dk[key], keys, dim, kQueries, d_scores[0], kQueries, 1, q_rows[0]);
      product<true>(sums[0], dim, kQueries, keys, k[key - low], 1, dim, d_scores[0]);
    }
    for (Index lane = 0; lane < kQueries; lane += kLanes) scale_sums(lane, splat(scale));
    transpose(sums[0], kQueries, a.dim, count, dq + at(begin), width);
  }

 private:
  static constexpr int kVectors = kQueries / kLanes;

  Index at(Index query) const { return (row * a.seq + query) * width + head * a.dim; }
  Index place(Index query) const { return (query + 1) * stride - 1; }

  void scale_sums(Index lane, Floats factor) {
    for (Index d = 0, end = dim; d < end; d++) store(sums[d] + lane, load(sums[d] + lane) * factor);
  }

  // For each place, the first key that it sees. An id may come back after another.
  std::vector<Index> first_keys(Index keys) const {
    std::unordered_map<int32_t, Index> starts;
    std::vector<Index> found(keys);
    for (Index key = 0, start = 0; key < keys; key++) {
      if (key == 0 || segments[key] != segments[key - 1]) {
        start = starts.try_emplace(segments[key], key).first->second;
      }
      found[key] = a.window ? std::max(start, key - a.window + 1) : start;
    }
    return found;
  }

  Index first_key(Index begin, Index end) const {
    Index found = a.keys;
    for (Index query = begin; query < end; query++) found = std::min(found, earliest[place(query)]);
    return found;
  }

  void start_block(Index begin) {
    count = std::min(kQueries, a.seq - begin);
    first = first_key(begin, begin + count), last = place(begin + count - 1) + 1;
    is_one_document = count == kQueries;
    for (Index i = 0; i < kQueries; i++) {
      Index query = begin + std::min(i, count - 1);
      ids[i] = segments[place(query)], from[i] = earliest[place(query)];
      to[i] = i < count ? place(query) : -1;
      is_one_document &= ids[i] == ids[0];
    }
    copy_rows(a.q + at(begin), width, count, a.dim, q_rows[0], dim, scale);
    transpose(q_rows[0], dim, kQueries, dim, q_columns[0], kQueries);
    std::fill_n(sums[0], dim * kQueries, 0);
  }

  // Fills `scores` with a tile's, from that key on, and returns the number of its keys.
  Index score(Index key) {
    Index keys = std::min(kKeys, ceil_div(last - key, kTileRows) * kTileRows);
    product<false>(scores[0], keys, kQueries, a.dim, k[key - low], dim, 1, q_columns[0]);
    for (Index j = 0; j < keys; j++) {
      int32_t here = key + j, id = segments[std::min(key + j, last - 1)];
      bool all_see = is_one_document && id == ids[0] && from[kQueries - 1] <= here && here <= to[0];
      if (all_see && !a.cap) continue;
      for (Index lane = 0; lane < kQueries; lane += kLanes) {
        Floats score = load(scores[j] + lane);
        Ints sees = (load<Ints>(ids + lane) == id) & (load<Ints>(from + lane) <= here) &
                    (here <= load<Ints>(to + lane));
        store(scores[j] + lane, sees ? (a.cap ? capped(score, a.cap) : score) : splat(kMasked));
      }
    }
    return keys;
  }

  const Attention a;
  const Index row, head, dim = a.padded_dim(), width = a.heads * a.dim;
  const Index stride =
      a.keys / a.seq;  // there is a query for every N keys, at the last one's place
  const int32_t* const segments = a.segments + row * a.keys;
  const float scale = 1 / std::sqrt(float(a.dim));
  const std::vector<Index> earliest;
  const Index low;  // the first key in `k` and `v`
  Array k, v, scores{kKeys, kQueries}, d_scores{kKeys, kQueries}, sums{dim, kQueries};
  // The block's scaled queries and its output's gradient, each as it is and transposed.
  Array q_rows{kQueries, dim}, q_columns{dim, kQueries}, d_rows{kQueries, dim},
      d_columns{dim, kQueries};
  // Of the present block: its queries, its keys, and each query's segment and range of keys.
  Index count, first, last;
  int32_t ids[kQueries], from[kQueries], to[kQueries];
  bool is_one_document;
};

// `log_sums` is [batch, heads, seq].
inline void attend(ffi::ThreadPool& pool, const Attention& a, float* out, float* log_sums) {
  constexpr Index kPart = 16 * kQueries;  // enough to pay for copying the keys
  Index heads = a.batch * a.heads, parts = ceil_div(a.seq, kPart);
  parallel_for(pool, heads * parts, [&](Index task) {
    Index n = task % heads, begin = (parts - 1 - task / heads) * kPart;  // the longest first
    Index end = std::min(begin + kPart, a.seq);
    Head head(a, n / a.heads, n % a.heads, begin, end);
    for (; begin < end; begin += kQueries) head.forward(begin, out, log_sums + n * a.seq);
  });
}

// `dk` and `dv` are [batch, keys, heads, dim]: each head of the queries has a share of its own.
inline void attend_backward(ffi::ThreadPool& pool, const Attention& a, const float* out,
                            const float* log_sums, const float* d_out, float* dq, float* dk,
                            float* dv) {
  parallel_for(pool, a.batch * a.heads, [&](Index n) {
    Index row = n / a.heads, dim = a.padded_dim(), width = a.heads * a.dim;
    Head head(a, row, n % a.heads, 0, a.seq);
    Array own_dk(a.keys + kTileRows, dim), own_dv(a.keys + kTileRows, dim);
    for (Index begin = 0; begin < a.seq; begin += kQueries) {
      head.backward(begin, out, log_sums + n * a.seq, d_out, dq, own_dk, own_dv);
    }
    Index start = row * a.keys * width + n % a.heads * a.dim;
    copy_rows(own_dk[0], dim, a.keys, a.dim, dk + start, width);
    copy_rows(own_dv[0], dim, a.keys, a.dim, dv + start, width);
  });
}
