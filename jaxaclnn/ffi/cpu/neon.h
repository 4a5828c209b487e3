// The primitives with NEON and its dot products.

#pragma once

#include <arm_neon.h>

#include "ffi/cpu/vectors.h"

namespace jaxaclnn {

constexpr int kSums = 24, kTileVectors = 4;

JAXACLNN_INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
JAXACLNN_INLINE Floats Max(Floats a, Floats b) { return vmaxq_f32(a, b); }
JAXACLNN_INLINE Floats Min(Floats a, Floats b) { return vminq_f32(a, b); }
JAXACLNN_INLINE bool Any(Ints x) { return vmaxvq_u32((uint32x4_t)x); }

JAXACLNN_INLINE Floats WidenFloat16(Halves x) { return vcvt_f32_f16((float16x4_t)x); }
JAXACLNN_INLINE Halves NarrowFloat16(Floats x) { return (Halves)vcvt_f16_f32(x); }
JAXACLNN_INLINE Words Widen(Halves x) { return (Words)vmovl_u16((uint16x4_t)x); }

constexpr bool kDotsPairs = false;
Floats DotPairs(Floats a, Floats b, Floats sums);
Shorts NarrowBfloat16(Floats a, Floats b);

constexpr bool kNarrowSums = false;
constexpr int kByteZero = -1;  // the weights are signed

JAXACLNN_INLINE Ints DotBytes(Bytes weights, Ints x, Ints sums) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
}

JAXACLNN_INLINE Ints WidenSums(Ints sums) { return sums; }

constexpr uint64_t kFlushToZero = 1 << 24;

inline uint64_t FloatMode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

inline void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
inline void Pause() { asm volatile("yield"); }

}  // namespace jaxaclnn
