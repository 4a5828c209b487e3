// Reads and writes rows of any float type as float32.

#pragma once

#include <type_traits>

#include "ffi/cpu/call.h"
#include "ffi/cpu/primitives.h"

namespace jaxaclnn {

// The nearest bfloat16, ties to even.
JAXACLNN_INLINE Halves RoundToBfloat16(Floats x) {
  if constexpr (kDotsPairs) {
    const Shorts twice = NarrowBfloat16(x, x);
    return Load<Halves>(&twice);
  }
  const Words bits = (Words)x;
  const Words rounded = x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, Halves);
}

// Two rows in bfloat16, as `DotPairs` takes them.
JAXACLNN_INLINE Floats RoundToPairs(Floats above, Floats below) {
  const Shorts both = NarrowBfloat16(above, below);
  return (Floats)Shuffle<Riffle>(both, both);
}

// E4M3's bits, moved down by one, are a float16 of 1/256 the value. The bit that is left over holds
// a copy of the sign, which only NaN's carry turns into a one.
JAXACLNN_INLINE Floats ReadE4m3(const void* source) {
  const Halves bits = BytesAsHalves(source) << 7;
  return WidenFloat16(bits ^ ((bits + 0x80) & 0x4000)) * 256;
}

// It is float16's upper byte.
JAXACLNN_INLINE Floats ReadE5m2(const void* source) {
  return WidenFloat16(BytesAsHalves(source) << 8);
}

// Code 0 is subnormal, and so counts as zero.
JAXACLNN_INLINE Floats ReadE8m0(const void* source) {
  const Ints codes = BytesAsInts(source);
  return (Floats)(codes == -1 ? codes : (codes & 255) << 23);
}

template <Type kType>
struct Format {
  static constexpr int kBytes = kType == Type::kFloat32 ? 4 : 2;

  static JAXACLNN_INLINE Floats Read(const void* source) {
    if constexpr (kType == Type::kFloat16) return WidenFloat16(Load<Halves>(source));
    if constexpr (kType == Type::kBfloat16) return (Floats)(Widen(Load<Halves>(source)) << 16);
    return Load(source);
  }

  static JAXACLNN_INLINE void Write(void* target, Floats x) {
    if constexpr (kType == Type::kFloat16) {
      Store(target, NarrowFloat16(x));
    } else if constexpr (kType == Type::kBfloat16) {
      Store(target, RoundToBfloat16(x));
    } else {
      Store(target, x);
    }
  }
};

// Calls `body` with the `Format` of `type`.
template <class Body>
JAXACLNN_INLINE auto WithFormat(Type type, Body body) {
  if (type == Type::kFloat16) return body(Format<Type::kFloat16>{});
  if (type == Type::kBfloat16) return body(Format<Type::kBfloat16>{});
  return body(Format<Type::kFloat32>{});
}

// Calls `read(entry, address)` for each vector of `count` entries. The last is padded with zeros.
template <int kBits, class Read>
JAXACLNN_INLINE void ForEachVector(const char* source, int64_t count, Read read) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) read(i, source + uint64_t(i) * kBits / 8);
  if (i < count) {
    char rest[kLanes * kBits / 8] = {};
    std::memcpy(rest, source + uint64_t(i) * kBits / 8, CeilDiv((count - i) * kBits, 8));
    read(i, rest);
  }
}

// Stores `read(address)` for each vector of `count` entries. Says if all are finite.
template <int kBits, class Read>
JAXACLNN_INLINE bool ReadVectors(const char* source, int64_t count, float* target, Read read) {
  Ints not_finite = {};
  ForEachVector<kBits>(source, count, [&](int64_t i, const char* place) JAXACLNN_INLINE_LAMBDA {
    const Floats x = read(place);
    Store(target + i, x);
    not_finite |= NotFinite(x);
  });
  return !Any(not_finite);
}

// Reads `count` elements from `first` on, then zeros up to a whole vector. Says if all are finite.
JAXACLNN_INLINE bool ReadRow(const Array& array, int64_t first, int64_t count, float* target) {
  return WithFormat(array.type, [&](auto format) JAXACLNN_INLINE_LAMBDA {
    return ReadVectors<8 * decltype(format)::kBytes>(
        array.as<char>() + first * format.kBytes, count, target,
        [&](const char* place) JAXACLNN_INLINE_LAMBDA { return format.Read(place); });
  });
}

// Writes `count` elements from `first` on. `vector_at(i)` gives those from the i-th.
template <class Source>
JAXACLNN_INLINE void WriteRow(const Array& array, int64_t first, int64_t count, Source vector_at) {
  WithFormat(array.type, [&](auto format) {
    char* target = array.as<char>() + first * format.kBytes;
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) format.Write(target + i * format.kBytes, vector_at(i));
    if (i < count) {
      char rest[kVectorBytes];
      format.Write(rest, vector_at(i));
      std::memcpy(target + i * format.kBytes, rest, (count - i) * format.kBytes);
    }
  });
}

}  // namespace jaxaclnn
