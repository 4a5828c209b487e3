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

JAXACLNN_INLINE Halves BytesAsHalves(const void* x) {
  return (Halves)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(Load<uint32_t>(x))));
}
JAXACLNN_INLINE Ints BytesAsInts(const void* x) {
  return (Ints)vmovl_s16((int16x4_t)BytesAsHalves(x));
}
JAXACLNN_INLINE Floats WidenInt4(Words x, Words places) {
  return __builtin_convertvector((Ints)(x << (28 - places)) >> 28, Floats);
}
// Looks up the two upper bytes of each float; a place past the table gives zero.
JAXACLNN_INLINE Floats WidenE2m1(Words x, Words places) {
  const Shorts bfloat16 = {0, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040, 0x4080, 0x40C0};
  const uint8x16x2_t table = {(uint8x16_t)bfloat16, (uint8x16_t)(bfloat16 | 0x8000)};
  return (Floats)vqtbl2q_u8(table, (uint8x16_t)((x >> places & 15) * 0x02020000 + 0x0100FFFF));
}
JAXACLNN_INLINE Bytes LookUpBytes(Bytes table, Bytes x) {
  return (Bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)x);
}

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
