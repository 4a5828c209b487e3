// AVX-512 for a processor that lacks it: SIMDe's portable intrinsics, and five that it has not.

#pragma once

#include_next <immintrin.h>
// SIMDe includes this file too, and must find the real one read.
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/test.h>

template <class Result, class Half, class Source, class Function>
inline __attribute__((always_inline)) Result InHalves(Source x, Function function) {
  Half parts[2];
  __builtin_memcpy(parts, &x, sizeof x);
  const decltype(function(parts[0])) results[2] = {function(parts[0]), function(parts[1])};
  Result result;
  __builtin_memcpy(&result, results, sizeof result);
  return result;
}

#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps(x) \
  InHalves<__m512, __m128i>(x, [](__m128i h) { return _mm256_cvtph_ps(h); })
#define _mm512_cvtps_ph(x, mode) \
  InHalves<__m256i, __m256>(x, [](__m256 h) { return _mm256_cvtps_ph(h, mode); })
#define _mm512_cvtepu16_epi32(x) \
  InHalves<__m512i, __m128i>(x, [](__m128i h) { return _mm256_cvtepu16_epi32(h); })
#define _mm512_cvtepi8_epi32(x) \
  InHalves<__m512i, long long>(x, [](long long h) { return _mm256_cvtepi8_epi32(__m128i{h}); })

// Ties go to even and subnormals to zero. The second argument fills the low half.
inline __attribute__((always_inline)) __m512i RoundBoth(__m512 high, __m512 low) {
  const __m512 both[2] = {low, high};
  unsigned words[32];
  unsigned short halves[32];
  __builtin_memcpy(words, both, sizeof both);
  for (int i = 0; i < 32; i++) {
    const unsigned bits = words[i] & 0x7F800000 ? words[i] : words[i] & 0x80000000;
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    halves[i] = (is_nan ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  __m512i result;
  __builtin_memcpy(&result, halves, sizeof result);
  return result;
}
#define _mm512_cvtne2ps_pbh RoundBoth

#define __m512bh simde__m512bh
#define _mm512_dpbf16_ps simde_mm512_dpbf16_ps
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_min_ps simde_mm512_min_ps
#define _mm512_permutexvar_ps simde_mm512_permutexvar_ps
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_test_epi32_mask simde_mm512_test_epi32_mask
