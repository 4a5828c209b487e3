// The primitives with AVX-512 and VNNI, and with BF16 if `JAXACLNN_BF16` is defined.

#pragma once

#include "ffi/cpu/x86.h"

namespace jaxaclnn {

constexpr int kSums = 24, kTileVectors = 4;

JAXACLNN_INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
JAXACLNN_INLINE Floats Max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
JAXACLNN_INLINE Floats Min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
JAXACLNN_INLINE bool Any(Ints x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x); }

JAXACLNN_INLINE Floats WidenFloat16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
JAXACLNN_INLINE Halves NarrowFloat16(Floats x) {
  return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
JAXACLNN_INLINE Words Widen(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }

JAXACLNN_INLINE Halves BytesAsHalves(const void* x) {
  return (Halves)_mm256_cvtepi8_epi16(Load<__m128i>(x));
}
JAXACLNN_INLINE Ints BytesAsInts(const void* x) {
  return (Ints)_mm512_cvtepi8_epi32(Load<__m128i>(x));
}
JAXACLNN_INLINE Floats WidenInt4(Words x, Words places) {
  const Floats values = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  return _mm512_permutexvar_ps((__m512i)(x >> places), values);
}
JAXACLNN_INLINE Floats WidenE2m1(Words x, Words places) {
  const Floats values = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_permutexvar_ps((__m512i)(x >> places), values);
}
JAXACLNN_INLINE Bytes LookUpBytes(Bytes table, Bytes x) {
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)x);
}

#ifdef JAXACLNN_BF16
constexpr bool kDotsPairs = true;
JAXACLNN_INLINE Floats DotPairs(Floats a, Floats b, Floats sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
JAXACLNN_INLINE Shorts NarrowBfloat16(Floats a, Floats b) {
  return (Shorts)_mm512_cvtne2ps_pbh(b, a);
}
#endif

constexpr bool kNarrowSums = false;
constexpr int kByteZero = 127;  // the weights are unsigned

JAXACLNN_INLINE Ints DotBytes(Bytes weights, Ints x, Ints sums) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
}

JAXACLNN_INLINE Ints WidenSums(Ints sums) { return sums; }

}  // namespace jaxaclnn
