// What AVX2 and AVX-512 share.

#pragma once

#include <immintrin.h>

#include "ffi/cpu/vectors.h"

namespace jaxaclnn {

constexpr uint64_t kFlushToZero = 0x8040;  // results and operands
inline uint64_t FloatMode() { return _mm_getcsr(); }
inline void SetFloatMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
inline void Pause() { _mm_pause(); }

}  // namespace jaxaclnn
