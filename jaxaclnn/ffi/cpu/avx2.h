// The primitives with AVX2, FMA and F16C.

#pragma once

#include "ffi/cpu/x86.h"

namespace jaxaclnn {

constexpr int kSums = 12, kTileVectors = 3;

JAXACLNN_INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
JAXACLNN_INLINE Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
JAXACLNN_INLINE Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
JAXACLNN_INLINE bool Any(Ints x) { return !_mm256_testz_si256((__m256i)x, (__m256i)x); }

JAXACLNN_INLINE Floats WidenFloat16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
JAXACLNN_INLINE Halves NarrowFloat16(Floats x) {
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
JAXACLNN_INLINE Words Widen(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }

JAXACLNN_INLINE Halves BytesAsHalves(const void* x) {
  return (Halves)_mm_cvtepi8_epi16(_mm_loadu_si64(x));
}
JAXACLNN_INLINE Ints BytesAsInts(const void* x) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(x));
}
JAXACLNN_INLINE Floats WidenInt4(Words x, Words places) {
  return __builtin_convertvector((Ints)(x << (28 - places)) >> 28, Floats);
}
// The whole code is flipped into the top bits, and the table cancels all of it but the sign.
JAXACLNN_INLINE Floats WidenE2m1(Words x, Words places) {
  const Words codes = x >> places;
  const Words table = (Words)Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6} ^ LaneNumbers() << 28;
  return (Floats)((Words)_mm256_permutevar8x32_epi32((__m256i)table, (__m256i)codes) ^ codes << 28);
}
JAXACLNN_INLINE Bytes LookUpBytes(Bytes table, Bytes x) {
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)x);
}

constexpr bool kNarrowSums = true;
constexpr int kByteZero = 127;

JAXACLNN_INLINE Ints DotBytes(Bytes weights, Ints x, Ints sums) {
  __m256i products = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
  __m256i result = _mm256_add_epi16((__m256i)sums, products);
  asm volatile("" : "+x"(result));  // or the compiler reorders the sums, and runs out of registers
  return (Ints)result;
}

JAXACLNN_INLINE Ints WidenSums(Ints sums) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

}  // namespace jaxaclnn
