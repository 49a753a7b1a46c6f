// The cross-entropy of each row of logits, which are replaced by their gradient while in the cache.
//
// The target's own entry is returned apart, and is 0 in the row. It is thousands of times the size
// of the others, which beside it would be rounded to 0.
#pragma once

#include <cmath>
#include <utility>

#include "threads.h"

struct CrossEntropy {
  const int32_t* targets;
  const float* weights;  // of each token's loss
  Index tokens, vocab;
  float cap, z_loss;
};

struct Token {
  float log_z, logit, d_logit;  // the last two are its target's
};

inline Token to_gradient(float* row, const CrossEntropy& loss, Index token) {
  Index vocab = loss.vocab, target = std::clamp<Index>(loss.targets[token], 0, vocab - 1);
  float weight = loss.weights[token], cap = loss.cap;
  auto logits = [=](Index i) { return load_some(row + i, vocab - i, -INFINITY); };
  for (Index i = 0; cap && i < vocab; i += kLanes)
    store_some(row + i, capped(logits(i), cap), vocab - i);

  Floats tops = splat(-INFINITY), totals = {};
  for (Index i = 0; i < vocab; i += kLanes) tops = max(tops, logits(i));
  float top = tops[0], picked = row[target];
  for (int lane = 1; lane < kLanes; lane++) top = max(top, tops[lane]);
  for (Index i = 0; i < vocab; i += kLanes) {
    Floats exps = exp(logits(i) - top);
    totals += exps;
    if (!cap) store_some(row + i, exps, vocab - i);
  }

  float total = sum(totals), log_z = top + std::log(total);
  float share = weight * (1 + 2 * loss.z_loss * log_z) / total;
  for (Index i = 0; i < vocab; i += kLanes) {
    Floats spread = cap ? exp(logits(i) - top) * slope_of_cap(logits(i), cap) : logits(i);
    store_some(row + i, spread * share, vocab - i);
  }
  float pull = weight * (cap ? slope_of_cap(splat(picked), cap)[0] : 1);
  return {log_z, picked, std::exchange(row[target], 0) - pull};
}

inline void cross_entropy(ffi::ThreadPool& pool, const CrossEntropy& loss, float* logits,
                          Token* found) {
  constexpr Index kTokens = 8;  // of a task
  parallel_for(pool, ceil_div(loss.tokens, kTokens), [&](Index task) {
    for (Index i = task * kTokens; i < std::min((task + 1) * kTokens, loss.tokens); i++) {
      float* row = logits + i * loss.vocab;
      found[i] = loss.weights[i] ? to_gradient(row, loss, i) : Token{};
      if (!loss.weights[i]) std::fill_n(row, loss.vocab, 0);
    }
  });
}
