// All that differs by processor. Each of the three files defines these, the pairs only with BF16:
//
//   kSums, kTileVectors   how many vectors of sums a tile keeps in registers, and its most columns
//   MultiplyAdd           a * b + c, rounded once
//   Max, Min              b if it is NaN
//   Any                   whether a bit is set
//   WidenFloat16, NarrowFloat16, and Widen, which pads 16 bits with zeros
//   BytesAsHalves, BytesAsInts   read a signed byte for each lane
//   WidenInt4, WidenE2m1  the number in the four bits of each lane that start at `places`
//   LookUpBytes           for bytes below 16, those of a table that is repeated every 16
//   kDotsPairs, DotPairs  adds the products of two bfloat16 in each lane, if one instruction does
//   NarrowBfloat16        rounds the lanes of a and then those of b, if `kDotsPairs`
//   DotBytes              adds the products of four weights and four signed bytes in each lane
//   kNarrowSums           whether a lane's sum is two of 16 bits, which `WidenSums` joins. Weights
//                         are then 0 to 15; otherwise any byte, with `kByteZero - w` standing for w
//   FloatMode, SetFloatMode, kFlushToZero, Pause

#pragma once

#if JAXACLNN_VECTOR_BYTES == 64
#include "ffi/cpu/avx512.h"
#elif JAXACLNN_VECTOR_BYTES == 32
#include "ffi/cpu/avx2.h"
#else
#include "ffi/cpu/neon.h"
#endif

#ifndef JAXACLNN_BF16
namespace jaxaclnn {

// Declared only, for the branches that `kDotsPairs` discards.
constexpr bool kDotsPairs = false;
Floats DotPairs(Floats a, Floats b, Floats sums);
Shorts NarrowBfloat16(Floats a, Floats b);

}  // namespace jaxaclnn
#endif
