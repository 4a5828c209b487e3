// Vectors of the processor's width, and what can be done with them in one way on all processors.

#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define JAXACLNN_INLINE inline __attribute__((always_inline))
#define JAXACLNN_INLINE_LAMBDA __attribute__((always_inline))
#define JAXACLNN_UNROLL _Pragma("GCC unroll 16")

namespace jaxaclnn {

constexpr int kVectorBytes = JAXACLNN_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;
constexpr int kLineBytes = 64;  // of the cache

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));  // one for each lane

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// The multiple of `step` that cuts `total` into the fewest pieces of about `most`, nearly equal.
constexpr int64_t EvenSize(int64_t total, int64_t most, int64_t step) {
  return total <= 0 ? step : RoundUp(CeilDiv(total, CeilDiv(total, most)), step);
}

template <class Vector = Floats>
JAXACLNN_INLINE Vector Load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
JAXACLNN_INLINE void Store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

JAXACLNN_INLINE Floats Splat(float value) { return value - Floats{}; }

template <class Vector, size_t... kLane>
constexpr Vector Count(std::index_sequence<kLane...>) {
  return Vector{kLane...};
}

constexpr Words LaneNumbers() { return Count<Words>(std::make_index_sequence<kLanes>{}); }

// Zero in just the lanes that are finite.
JAXACLNN_INLINE Ints NotFinite(Floats x) { return (Ints)(x - x); }

// A comparison gives such a `mask`.
JAXACLNN_INLINE Floats ZeroUnless(Ints mask, Floats x) { return (Floats)((Ints)x & mask); }

template <class Pattern, class Vector, size_t... kLane>
JAXACLNN_INLINE Vector Shuffle(Vector a, Vector b, std::index_sequence<kLane...>) {
  constexpr int kCount = sizeof...(kLane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::Source(kLane, kCount)...);
#else
  using Indices = decltype(a < b);
  return __builtin_shuffle(a, b, Indices{Pattern::Source(kLane, kCount)...});
#endif
}

// Takes each lane from where `Pattern::Source` says, counting through `a` and on through `b`.
template <class Pattern, class Vector>
JAXACLNN_INLINE Vector Shuffle(Vector a, Vector b) {
  return Shuffle<Pattern>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>{});
}

// Alternates the lanes of the first or the second halves of two vectors, within each span of lanes.
// Every processor does that in one instruction for spans of 16 bytes.
template <int kSpan, int kHalf>
struct Zip {
  static constexpr int Source(int lane, int lanes) {
    return lane / kSpan * kSpan + kHalf * kSpan / 2 + lane % kSpan / 2 + lane % 2 * lanes;
  }
};

// Alternates the lanes of one vector's two halves.
struct Riffle {
  static constexpr int Source(int lane, int lanes) { return lane / 2 + lane % 2 * lanes / 2; }
};

// The even or the odd lanes of two vectors.
template <int kParity>
struct Unzip {
  static constexpr int Source(int lane, int) { return 2 * lane + kParity; }
};

template <int kBit>
struct Mirror {
  static constexpr int Source(int lane, int) { return lane ^ kBit; }
};

// Makes one bit of a lane's number change places with the choice between two vectors.
template <int kBit, int kSecond>
struct Exchange {
  static constexpr int Source(int lane, int lanes) {
    return (lane & ~kBit) + kSecond * kBit + (lane & kBit ? lanes : 0);
  }
};

// Gives each lane the sum of those that lie a multiple of `kBit` from it, or another `join`.
template <int kBit = 1, class Vector, class Join = std::plus<>>
JAXACLNN_INLINE Vector Fold(Vector x, Join join = {}) {
  x = join(Shuffle<Mirror<kBit>>(x, x), x);
  if constexpr (2 * kBit < sizeof x / sizeof x[0]) return Fold<2 * kBit>(x, join);
  return x;
}

template <int kBit = 1>
JAXACLNN_INLINE void Transpose(Floats (&square)[kLanes]) {
  JAXACLNN_UNROLL
  for (int i = 0; i < kLanes; i++) {
    if (i & kBit) continue;
    Floats a = square[i], b = square[i | kBit];
    square[i] = Shuffle<Exchange<kBit, 0>>(a, b);
    square[i | kBit] = Shuffle<Exchange<kBit, 1>>(a, b);
  }
  if constexpr (2 * kBit < kLanes) Transpose<2 * kBit>(square);
}

// Turns `kLanes` rows of `count` floats, rounded up to whole vectors, into as many rows of
// `kLanes`. Those of the source lie `source_bytes` apart.
inline void TransposeRows(const void* source, int64_t source_bytes, int64_t count, float* target,
                          int64_t target_pitch) {
  for (int64_t column = 0; column < count; column += kLanes) {
    Floats square[kLanes];
    JAXACLNN_UNROLL
    for (int i = 0; i < kLanes; i++)
      square[i] = Load(static_cast<const char*>(source) + i * source_bytes + 4 * column);
    Transpose(square);
    JAXACLNN_UNROLL
    for (int i = 0; i < kLanes; i++) Store(target + (column + i) * target_pitch, square[i]);
  }
}

}  // namespace jaxaclnn
