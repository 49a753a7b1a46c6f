// Included first, this builds the AVX-512 kernels for a CPU with only AVX2. The compiler splits
// their vectors, and the instructions that they name are written out from Intel's definitions.
#include <immintrin.h>

#include <cstdint>

using Halves = int16_t __attribute__((vector_size(64)));
using Wholes = uint32_t __attribute__((vector_size(64)));
using Sixteen = uint16_t __attribute__((vector_size(32)));

inline __m512i emulated_dpwssd(__m512i onto, __m512i a, __m512i b) {
  Wholes sums = (Wholes)onto;
  for (int i = 0; i < 32; i++) sums[i / 2] += ((Halves)a)[i] * ((Halves)b)[i];
  return (__m512i)sums;
}

inline __m512 emulated_fmadd(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

inline __m512i emulated_permute(__m512i a, __m512i places, __m512i b) {
  return (__m512i)__builtin_shuffle((Wholes)a, (Wholes)b, (Wholes)places);
}

inline int emulated_test(__m512i a, __m512i b) {
  int mask = 0;
  for (int i = 0; i < 16; i++) mask |= bool(((Wholes)a)[i] & ((Wholes)b)[i]) << i;
  return mask;
}

#define __AVX512VNNI__ 1
#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_dpwssd_epi32 emulated_dpwssd
#define _mm512_permutex2var_epi32 emulated_permute
#define _mm512_test_epi32_mask emulated_test
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((Sixteen)(x), Wholes)
#define _mm512_slli_epi32(x, bits) ((x) << (bits))
