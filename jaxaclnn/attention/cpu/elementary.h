// exp, tanh and the square root on vectors. NaN gives NaN.

#pragma once

#include "ffi/cpu/primitives.h"

namespace jaxaclnn {

constexpr float kLog2E = 1.44269504f;

// 2^x as `whole * (1 + excess)`, for x from -126 to 128.
struct PowerOfTwo {
  JAXACLNN_INLINE explicit PowerOfTwo(Floats x) {
    // The sum's last bits are then those of the exponent of 2^round(x).
    constexpr float kRounder = 0x1.8p23f + 127;
    Floats rounded = x + kRounder, fraction = x - (rounded - kRounder);
    whole = (Floats)((Words)rounded << 23);
    // A minimax fit to (2^f - 1) / f, whose relative error is 1e-8 for f from -0.5 to 0.5.
    Floats sum = Splat(1.54035122e-4f);
    JAXACLNN_UNROLL
    for (float term :
         {1.33907353e-3f, 9.61823761e-3f, 5.55035733e-2f, 0.240226492f, 0.693147182f}) {
      sum = MultiplyAdd(sum, fraction, Splat(term));
    }
    excess = sum * fraction;
  }

  Floats whole, excess;
};

// For x up to 88. What would be subnormal is 0.
JAXACLNN_INLINE Floats Exp(Floats x) {
  PowerOfTwo power(Max(Splat(-127), x * kLog2E));
  return MultiplyAdd(power.whole, power.excess, power.whole);
}

JAXACLNN_INLINE Floats Abs(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

// From e^2x - 1, which keeps its precision near 0.
JAXACLNN_INLINE Floats Tanh(Floats x) {
  PowerOfTwo power(Min(Splat(64), Abs(x) * (2 * kLog2E)));
  Floats less_one = MultiplyAdd(power.whole, power.excess, power.whole - 1);
  return (Floats)((Words)(less_one / (less_one + 2)) | ((Words)x & 0x80000000));
}

JAXACLNN_INLINE Floats Sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

}  // namespace jaxaclnn
