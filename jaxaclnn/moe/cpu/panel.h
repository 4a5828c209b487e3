// Integer weights in the form that byte products take, made from their stored layout on the way.
//
// A panel is one cache line of each of a slab's rows. A *step* is four of those rows, interleaved
// so that a lane holds four weights of one column. A line of nibbles gives two *planes*, the low
// ones and the high ones. Interleaving stays within 16 bytes, so columns come out of order; they
// are put back only when a job's sums are complete.
//
// Each weight w becomes `zero - w`, which flipping bits gives and is never negative where the
// processor wants that. A sum that starts at `-zero` times the sum of x thus ends as minus the
// true one. With 32 nibbles to a sum that is at least -32768, and so just fits 16 bits. An E2M1
// weight counts as the integer that is twice its value, and is looked up; its sums are shorter.

#pragma once

#include "ffi/cpu/matrix.h"

namespace jaxaclnn {

constexpr int kSlabSteps = 32, kSlabDepth = 4 * kSlabSteps;
constexpr int kPlaneVectors = kLineBytes / kLanes;  // of a step

struct Encoding {
  // With narrow sums a byte is taken as two nibbles, of which the low one is unsigned.
  Encoding(bool nibbles, bool integers)
      : is_e2m1(!integers),
        planes(nibbles || kNarrowSums ? 2 : 1),
        columns(nibbles ? 2 * kLineBytes : kLineBytes),
        zero(is_e2m1       ? 12
             : planes == 2 ? 7
                           : kByteZero),
        flip(is_e2m1   ? 0
             : nibbles ? 0x77
                       : uint8_t(kByteZero)) {}

  bool splits_bytes() const { return planes == 2 && columns == kLineBytes; }

  bool is_e2m1;
  int planes, columns;  // of a panel
  int zero;
  uint8_t flip;
};

// A vector's width of a step's four rows, as four vectors with a quarter of every 16 columns each.
template <bool kE2m1>
JAXACLNN_INLINE void Interleave(const char* lines, int64_t pitch, Bytes flip,
                                Bytes (&quarters)[4]) {
  Bytes rows[4];
  JAXACLNN_UNROLL
  for (int i = 0; i < 4; i++) rows[i] = Load<Bytes>(lines + i * pitch) ^ (kE2m1 ? Bytes{} : flip);
  const Shorts pairs[2][2] = {{(Shorts)Shuffle<Zip<16, 0>>(rows[0], rows[1]),
                               (Shorts)Shuffle<Zip<16, 0>>(rows[2], rows[3])},
                              {(Shorts)Shuffle<Zip<16, 1>>(rows[0], rows[1]),
                               (Shorts)Shuffle<Zip<16, 1>>(rows[2], rows[3])}};
  JAXACLNN_UNROLL
  for (int half = 0; half < 2; half++) {
    quarters[2 * half] = (Bytes)Shuffle<Zip<8, 0>>(pairs[half][0], pairs[half][1]);
    quarters[2 * half + 1] = (Bytes)Shuffle<Zip<8, 1>>(pairs[half][0], pairs[half][1]);
  }
}

JAXACLNN_INLINE void SplitNibbles(Bytes both, Bytes* planes) {
  planes[0] = both & 15;
  planes[1] = (Bytes)((Shorts)both >> 4) & 15;
}

// 12 less twice the value of each code.
JAXACLNN_INLINE Bytes EncodeE2m1(Bytes codes) {
  constexpr Words kFours = LaneNumbers() % 4;
  const Words table = kFours == 0   ? 0x090A0B0C + Words{}
                      : kFours == 1 ? 0x00040608 + Words{}
                      : kFours == 2 ? 0x0F0E0D0C + Words{}
                                    : 0x18141210 + Words{};
  return LookUpBytes((Bytes)table, codes);
}

// Asks for the lines of a step to be brought to the first cache.
JAXACLNN_INLINE void TouchStep(uintptr_t lines, int64_t pitch) {
  JAXACLNN_UNROLL
  for (int i = 0; i < 4; i++) __builtin_prefetch(reinterpret_cast<const void*>(lines + i * pitch));
}

// The `v`-th of the vectors that `quarters` give. If `kSplits`, each gives its two planes in turn.
template <bool kSplits, bool kE2m1>
JAXACLNN_INLINE Bytes VectorOf(const Bytes (&quarters)[4], int v) {
  if constexpr (!kSplits) return quarters[v];
  Bytes planes[2];
  SplitNibbles(quarters[v / 2], planes);
  return kE2m1 ? EncodeE2m1(planes[v % 2]) : planes[v % 2];
}

template <bool kSplits, bool kE2m1 = false>
JAXACLNN_INLINE void MakeStep(const char* lines, int64_t pitch, Bytes flip, Bytes* step) {
  constexpr int kVectors = 4 << kSplits;
  JAXACLNN_UNROLL
  for (int part = 0; part < kLineBytes / kVectorBytes; part++) {
    Bytes quarters[4];
    Interleave<kE2m1>(lines + part * kVectorBytes, pitch, flip, quarters);
    JAXACLNN_UNROLL
    for (int v = 0; v < kVectors; v++)
      step[kVectors * part + v] = VectorOf<kSplits, kE2m1>(quarters, v);
  }
}

using FourFloats = float __attribute__((vector_size(16)));

// Calls `body(place in a panel's sums, first column)` for each four bytes of its line.
template <int kPlanes, class Body>
JAXACLNN_INLINE void ForEachFourBytes(Body body) {
  JAXACLNN_UNROLL
  for (int byte = 0; byte < kLineBytes; byte += 4) {
    const int quarter = byte / kVectorBytes * 4 + byte % 16 / 4;
    body(quarter * kPlanes * kLanes + byte % kVectorBytes / 16 * 4, byte * kPlanes);
  }
}

// Within each eight lanes, the even ones and then the odd ones.
struct ByPlane {
  static constexpr int Source(int lane, int) { return lane / 8 * 8 + lane % 4 * 2 + lane % 8 / 4; }
};

// Half of the lanes of two vectors, sorted by their place in each eight.
template <int kHalf>
struct ByVector {
  static constexpr int Source(int lane, int lanes) {
    return lane % (lanes / 4) * 8 + kHalf * 4 + lane / (lanes / 4);
  }
};

// Puts a number for each of a panel's `columns` into the order of its sums.
inline void ToPanelOrder(int columns, const float* source, float* target) {
  if (columns == kLineBytes) {
    ForEachFourBytes<1>(
        [&](int place, int column) { Store(target + place, Load<FourFloats>(source + column)); });
    return;
  }
  ForEachFourBytes<2>([&](int place, int column) {
    auto first = Load<FourFloats>(source + column), second = Load<FourFloats>(source + column + 4);
    Store(target + place, Shuffle<Unzip<0>>(first, second));
    Store(target + place + kLanes, Shuffle<Unzip<1>>(first, second));
  });
}

// Likewise for a byte for each column of nibbles, in two moves that every processor has.
JAXACLNN_INLINE void ToPanelOrder(const char* source, char* target) {
  JAXACLNN_UNROLL
  for (int i = 0; i < 2 * kLineBytes; i += 2 * kVectorBytes) {
    const Bytes first = Load<Bytes>(source + i), second = Load<Bytes>(source + i + kVectorBytes);
    const Words fours[2] = {(Words)Shuffle<ByPlane>(first, first),
                            (Words)Shuffle<ByPlane>(second, second)};
    Store(target + i, Shuffle<ByVector<0>>(fours[0], fours[1]));
    Store(target + i + kVectorBytes, Shuffle<ByVector<1>>(fours[0], fours[1]));
  }
}

// Puts a panel's sums back into the order of their columns, in place.
inline void ToColumnOrder(int columns, float* values) {
  alignas(kLineBytes) float source[2 * kLineBytes];
  if (columns == kLineBytes) {
    std::copy_n(values, kLineBytes, source);
    ForEachFourBytes<1>(
        [&](int place, int column) { Store(values + column, Load<FourFloats>(source + place)); });
    return;
  }
  std::copy_n(values, 2 * kLineBytes, source);
  ForEachFourBytes<2>([&](int place, int column) {
    auto even = Load<FourFloats>(source + place), odd = Load<FourFloats>(source + place + kLanes);
    Store(values + column, Shuffle<Zip<4, 0>>(even, odd));
    Store(values + column + 4, Shuffle<Zip<4, 1>>(even, odd));
  });
}

}  // namespace jaxaclnn
