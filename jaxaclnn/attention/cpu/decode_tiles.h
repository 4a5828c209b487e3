// The two products of decoding, for `kLanes` keys of one key head and some heads that share it.

#pragma once

#include "ffi/cpu/matrix.h"

namespace jaxaclnn {

constexpr int kMixVectors = kLanes == 8 ? 2 : 4, kMixWidth = kMixVectors * kLanes;

// Rows of keys or values, of which `size` features may be read.
struct KeyRows {
  JAXACLNN_INLINE const char* operator[](int key) const { return tokens[key] + offset; }

  // Fetches as many lines as `kCount` vectors have, or a share of them.
  template <int kCount>
  JAXACLNN_INLINE void FetchFor() {
    constexpr int kLines = CeilDiv(kCount * kVectorBytes, kLineBytes);
    JAXACLNN_UNROLL
    for (int i = 0; i < kLines; i++, ahead += spacing) Prefetcher::Touch<Cache::kFirst>(ahead);
  }

  const char* const* tokens;
  int64_t offset, size;  // of the head in a token's bytes, and in features
  uintptr_t ahead;       // what a prefetcher was asked for
  int64_t spacing;       // a line, over the number of passes that share the fetching
};

// The `vector`-th from `source`. A pair of bfloat16 vectors holds its even features and then its
// odd ones, which takes no shuffle.
template <class Format>
JAXACLNN_INLINE Floats ReadFeatures(const char* source, int vector) {
  if constexpr (std::is_same_v<Format, jaxaclnn::Format<Type::kBfloat16>>) {
    const Words pairs = Load<Words>(source + vector / 2 * kVectorBytes);
    return (Floats)(vector % 2 ? pairs & 0xFFFF0000 : pairs << 16);
  }
  return Format::Read(source + vector * kLanes * Format::kBytes);
}

template <int kHalf>
using ZipAll = Zip<kLanes, kHalf>;

// To that order with `Unzip`, and back with `ZipAll`.
template <template <int> class Order>
void Reorder(float* row, int64_t size) {
  for (int64_t i = 0; i < size; i += 2 * kLanes) {
    const Floats first = Load(row + i), second = Load(row + i + kLanes);
    Store(row + i, Shuffle<Order<0>>(first, second));
    Store(row + i + kLanes, Shuffle<Order<1>>(first, second));
  }
}

// Gives lane i the sum of the lanes of `vectors[i]`.
template <int kBit = 1>
JAXACLNN_INLINE Floats SumEach(Floats (&vectors)[kLanes]) {
  JAXACLNN_UNROLL
  for (int i = 0; i < kLanes; i += 2 * kBit) {
    const Floats a = vectors[i], b = vectors[i + kBit];
    vectors[i] = Shuffle<Exchange<kBit, 0>>(a, b) + Shuffle<Exchange<kBit, 1>>(a, b);
  }
  if constexpr (2 * kBit < kLanes) return SumEach<2 * kBit>(vectors);
  return vectors[0];
}

// Rows of floats, one for each head.
struct HeadRows {
  float* operator[](int head) const { return first + head * pitch; }

  float* first;
  int64_t pitch;
};

// dots[head][key] = queries[head] . keys[key]. If `kPaired`, both are bfloat16 as stored.
template <bool kPaired>
struct Dots {
  template <class Format, int kHeads>
  static JAXACLNN_INLINE void Run(KeyRows& keys, HeadRows queries, HeadRows dots) {
    constexpr int kKeys = kLanes / kHeads, kVectors = kPaired ? 1 : 4 / Format::kBytes;
    for (int first = 0; first < kLanes; first += kKeys) {
      Floats sums[kLanes] = {};
      for (int64_t byte = 0; byte < keys.size * Format::kBytes; byte += kVectorBytes) {
        keys.FetchFor<kKeys>();
        JAXACLNN_UNROLL
        for (int k = 0; k < kKeys; k++) {
          const char* source = keys[first + k] + byte;
          JAXACLNN_UNROLL
          for (int v = 0; v < kVectors; v++) {
            const Floats key = kPaired ? Load(source) : ReadFeatures<Format>(source, v);
            JAXACLNN_UNROLL
            for (int h = 0; h < kHeads; h++) {
              const Floats query = Load(queries[h] + byte / 4 * kVectors + v * kLanes);
              Floats& sum = sums[h * kKeys + k];
              sum = AddProduct<kPaired>(query, key, sum);
            }
          }
        }
      }
      float totals[kLanes];
      Store(totals, SumEach(sums));
      JAXACLNN_UNROLL
      for (int h = 0; h < kHeads; h++) std::memcpy(dots[h] + first, totals + h * kKeys, 4 * kKeys);
    }
  }
};

// sums[head] += weights[head][key] * values[key]
struct Mix {
  template <class Format, int kHeads>
  static JAXACLNN_INLINE void Run(KeyRows& values, HeadRows weights, HeadRows sums) {
    for (int64_t i = 0; i < values.size; i += kMixWidth) {
      Floats tile[kHeads * kMixVectors];
      auto place = [&](int n) { return sums[n / kMixVectors] + i + n % kMixVectors * kLanes; };
      JAXACLNN_UNROLL
      for (int n = 0; n < kHeads * kMixVectors; n++) tile[n] = Load(place(n));
      JAXACLNN_UNROLL
      for (int first = 0; first < kLanes; first += 2) {
        values.FetchFor<2 * kMixVectors * Format::kBytes / 4>();
        JAXACLNN_UNROLL
        for (int k = first; k < first + 2; k++) {
          JAXACLNN_UNROLL
          for (int v = 0; v < kMixVectors; v++) {
            const Floats value = ReadFeatures<Format>(values[k] + i * Format::kBytes, v);
            JAXACLNN_UNROLL
            for (int h = 0; h < kHeads; h++) {
              Floats& sum = tile[h * kMixVectors + v];
              sum = MultiplyAdd(Splat(weights[h][k]), value, sum);
            }
          }
        }
      }
      JAXACLNN_UNROLL
      for (int n = 0; n < kHeads * kMixVectors; n++) Store(place(n), tile[n]);
    }
  }
};

// How many passes `ForGroup` makes.
constexpr int64_t PassesFor(int64_t group) { return group / 4 + group % 4 / 2 + group % 2; }

// Runs `Product` for a `group` of heads.
template <class Product, class Format>
JAXACLNN_INLINE void ForGroup(Format, int64_t group, KeyRows rows, HeadRows from, HeadRows to) {
  for (int head = 0, count; head < group; head += count) {
    count = group - head >= 4 ? 4 : group - head >= 2 ? 2 : 1;
    const HeadRows own_from = {from[head], from.pitch}, own_to = {to[head], to.pitch};
    count == 4   ? Product::template Run<Format, 4>(rows, own_from, own_to)
    : count == 2 ? Product::template Run<Format, 2>(rows, own_from, own_to)
                 : Product::template Run<Format, 1>(rows, own_from, own_to);
  }
}

}  // namespace jaxaclnn
