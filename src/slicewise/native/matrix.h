// A matrix that a kernel reads: row-major, of floats or of bf16's bits.
#pragma once

#include "simd.h"

template <typename Value>
struct Matrix {
  const Value* values;
  Index rows, columns;

  // Floats from a row, with zeros outside the matrix.
  template <typename Vector = Floats>
  Vector read(Index row, Index column) const {
    constexpr int kCount = sizeof(Vector) / 4;
    if (row < rows && column + kCount <= columns) return widen<Vector>(at(row, column));
    return read_edge<Vector>(row, column);
  }

  const Value* at(Index row, Index column) const { return values + row * columns + column; }

  // That many values, which may run on into later rows.
  void prefetch(Index row, Index column, int count = 1) const {
    UNROLL for (int i = 0; i < count; i += 64 / sizeof(Value))
        __builtin_prefetch(at(row, column + i), 0, 2);
  }

  template <typename Vector = Floats>
  static Vector widen(const float* from) {
    return load<Vector>(from);
  }

  template <typename Vector = Floats>
  static Vector widen(const uint16_t* from) {
    if constexpr (sizeof(Vector) == 32) {
      return (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(from)), 16);
    } else {
      return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(load<__m256i>(from)), 16);
    }
  }

 private:
  template <typename Vector>
  [[gnu::noinline, gnu::cold]] Vector read_edge(Index row, Index column) const {
    Value some[sizeof(Vector) / 4] = {};
    for (Index i = column; row < rows && i < columns; i++) some[i - column] = *at(row, i);
    return widen<Vector>(some);
  }
};
