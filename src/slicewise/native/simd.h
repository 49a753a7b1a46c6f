// Vectors as wide as the instructions that the library is compiled for, and functions of them.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#ifdef __AVX512VNNI__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif

using Index = int64_t;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));  // whose sums may wrap around
using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));  // two integers in each word

// An array of vectors stays in registers only if every loop over it is unrolled.
#define UNROLL _Pragma("GCC unroll 16")

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <typename Vector = Floats>
Vector load(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <typename Vector>
void store(void* to, Vector x) {
  std::memcpy(to, &x, sizeof x);
}

inline Floats splat(float x) { return x - Floats{}; }

// sum + a b. It is spelled out, so that no compiler rounds it one way here and another there.
// A word of integers holds two, and both products are added.
#ifdef __AVX512VNNI__
inline Floats add_product(Floats sum, Floats a, Floats b) { return _mm512_fmadd_ps(a, b, sum); }
inline Words add_product(Words sum, Words a, Words b) {
  return (Words)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
#else
inline Floats add_product(Floats sum, Floats a, Floats b) { return _mm256_fmadd_ps(a, b, sum); }
inline Words add_product(Words sum, Words a, Words b) {
  return sum + (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
#endif
inline Ints add_product(Ints sum, Ints a, Ints b) {
  return (Ints)add_product((Words)sum, (Words)a, (Words)b);
}

// For the end of a row. Only the first `count` lanes are in memory, and the rest are `fill`.
inline Floats load_some(const float* from, Index count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; i++) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

inline void store_some(float* to, Floats x, Index count) {
  if (count >= kLanes) return store(to, x);
  if (count > 0) std::memcpy(to, &x, count * sizeof(float));
}

template <typename Vector>
Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

inline Floats sqrt(Floats x) {
  for (int i = 0; i < kLanes; i++) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

inline float sum(Floats x) {
  float total = 0;
  for (int i = 0; i < kLanes; i++) total += x[i];
  return total;
}

inline void transpose(__m256 (&x)[8]) {
  __m256 y[8];
  UNROLL for (int i = 0; i < 4; i++) {
    y[i] = _mm256_permute2f128_ps(x[i], x[i + 4], 0x20);
    y[i + 4] = _mm256_permute2f128_ps(x[i], x[i + 4], 0x31);
  }
  UNROLL for (int i = 0; i < 8; i += 4) {
    __m256 a = _mm256_unpacklo_ps(y[i], y[i + 2]), b = _mm256_unpacklo_ps(y[i + 1], y[i + 3]);
    __m256 c = _mm256_unpackhi_ps(y[i], y[i + 2]), d = _mm256_unpackhi_ps(y[i + 1], y[i + 3]);
    x[i] = _mm256_unpacklo_ps(a, b), x[i + 1] = _mm256_unpackhi_ps(a, b);
    x[i + 2] = _mm256_unpacklo_ps(c, d), x[i + 3] = _mm256_unpackhi_ps(c, d);
  }
}

// to[j][i] = from[i][j], for i below `rows` and j below `columns`.
inline void transpose(const float* from, Index from_stride, Index rows, Index columns, float* to,
                      Index to_stride) {
  Index whole_rows = rows / 8 * 8, whole_columns = columns / 8 * 8;
  for (Index i = 0; i < whole_rows; i += 8) {
    for (Index j = 0; j < whole_columns; j += 8) {
      __m256 square[8];
      UNROLL for (int n = 0; n < 8; n++) square[n] = load<__m256>(from + (i + n) * from_stride + j);
      transpose(square);
      UNROLL for (int n = 0; n < 8; n++) store(to + (j + n) * to_stride + i, square[n]);
    }
  }
  for (Index i = 0; i < rows; i++) {
    for (Index j = i < whole_rows ? whole_columns : 0; j < columns; j++) {
      to[j * to_stride + i] = from[i * from_stride + j];
    }
  }
}

// Adding this rounds a small float to an integer, which is then in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// Within 2e-7 of e^x for x up to 88, and 0 below -87. e^x = 2^n e^r, where |r| <= ln(2) / 2.
inline Floats exp(Floats x) {
  Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first exact
  Floats series = ((((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r;
  Floats power = (Floats)(((Words)rounded + 127) << 23);
  return x < -87.f ? Floats{} : ((series + 1.f) * r + 1.f) * power;
}

// Near 0, where the quotient would cancel, this is Taylor's series.
inline Floats tanh(Floats x) {
  Floats size = max(x, -x), e = exp(-2.f * size), square = x * x;
  Floats far = (1.f - e) / (1.f + e);
  Floats near = (((square * (62.f / 2835) - 17.f / 315) * square + 2.f / 15) * square - 1.f / 3);
  return size < 0.25f ? x + x * square * near : x < 0.f ? -far : far;
}

inline Floats capped(Floats x, float cap) { return cap * tanh(x * (1 / cap)); }

// From the capped value. One that has been masked since has a slope of 0.
inline Floats slope_of_cap(Floats y, float cap) {
  Floats share = max(y * (1 / cap), splat(-1));
  return 1.f - share * share;
}
