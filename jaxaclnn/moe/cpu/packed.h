// Quantized weights as they are stored, and their elements and scales as floats.

#pragma once

#include "moe/cpu/problem.h"

namespace jaxaclnn {

// Of two riffled rows, one after the other, each column's pair.
struct PairRiffled {
  static constexpr int Source(int lane, int lanes) {
    return lane % 2 * lanes / 2 + lane % (lanes / 2) / 2 * 2 + lane / (lanes / 2);
  }
};

// `Read` gives a vector of elements.
template <bool kNibbles, bool kIntegers>
struct Elements {
  static constexpr int kBits = kNibbles ? 4 : 8;

  static JAXACLNN_INLINE Floats Read(const void* source) {
    if constexpr (!kNibbles && !kIntegers) return ReadE4m3(source);
    if constexpr (!kNibbles) return __builtin_convertvector(BytesAsInts(source), Floats);
    const Words lane = LaneNumbers();
    Words words = Load<std::conditional_t<kLanes == 4, uint16_t, uint32_t>>(source) + Words{};
    if constexpr (kLanes > 8)
      words = lane < 8 ? words : Load<uint32_t>(static_cast<const char*>(source) + 4) + Words{};
    return WidenNibbles(words, lane % 8 * 4);
  }

  static JAXACLNN_INLINE Floats WidenNibbles(Words words, Words places) {
    return kIntegers ? WidenInt4(words, places) : WidenE2m1(words, places);
  }

  static JAXACLNN_INLINE Floats Scaled(Floats elements, Floats scale, Floats offset) {
    return kIntegers ? MultiplyAdd(elements, scale, offset) : elements * scale;
  }

  // The real weights, but for a column's factor.
  static JAXACLNN_INLINE Floats Decode(const void* source, Floats scale, Floats offset) {
    return Scaled(Read(source), scale, offset);
  }

  // Those of a row and the next, as `RoundToPairs` gives them.
  static JAXACLNN_INLINE Floats DecodePair(const char* source, int64_t pitch, Floats scale,
                                           Floats offset) {
    if constexpr (kNibbles && kLanes == 16) {
      // Two words reach the lanes soonest if they take turns, and pairing moves every lane anyway.
      using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));
      auto riffled = [&](const char* words) JAXACLNN_INLINE_LAMBDA {
        return Scaled(WidenNibbles((Words)(Load<uint64_t>(words) + Longs{}), LaneNumbers() / 2 * 4),
                      Shuffle<Riffle>(scale, scale), Shuffle<Riffle>(offset, offset));
      };
      const Shorts both = NarrowBfloat16(riffled(source), riffled(source + pitch));
      return (Floats)Shuffle<PairRiffled>(both, both);
    }
    return RoundToPairs(Decode(source, scale, offset), Decode(source + pitch, scale, offset));
  }
};

struct Packed {
  explicit Packed(const Call& call)
      : elements(call.array("weights")),
        scale(call.array("scale")),
        offset(call.array("offset")),
        factor(call.array("factor")),
        has_nibbles(elements.type == Type::kWord),
        has_integers(call.option("has_integers")),
        scale_is_e4m3(call.option("scale_is_e4m3")),
        group_size(call.option("group_size")),
        pitch(elements.shape[2] * elements.element_bytes()) {}

  // Calls `body` with the `Elements`.
  template <class Body>
  JAXACLNN_INLINE void WithElements(Body body) const {
    if (has_nibbles) {
      has_integers ? body(Elements<true, true>{}) : body(Elements<true, false>{});
    } else {
      has_integers ? body(Elements<false, true>{}) : body(Elements<false, false>{});
    }
  }

  const char* Row(int64_t expert, int64_t row) const {
    return elements.as<char>() + (expert * elements.shape[1] + row) * pitch;
  }

  // The bytes of a row before this column, rounded up.
  int64_t ByteOf(int64_t column) const { return has_nibbles ? (column + 1) / 2 : column; }

  Region RegionOf(int64_t expert, Span rows, Span columns) const {
    const int64_t first = ByteOf(columns.start);
    return {Row(expert, rows.start) + first, pitch, rows.size(), ByteOf(columns.stop) - first};
  }

  // Where a group's scales start, or its offsets.
  int64_t FirstScale(int64_t expert, int64_t group) const {
    return (expert * scale.shape[1] + group) * scale.shape[2];
  }

  void FetchScales(int64_t expert, Span groups, Span columns, Prefetcher& prefetcher) const {
    for (const Array* array : {&scale, &offset}) {
      if (!*array || columns.empty()) continue;
      const int64_t bytes = array->element_bytes();
      prefetcher.Add({array->address(FirstScale(expert, groups.start) + columns.start),
                      scale.shape[2] * bytes, groups.size(), columns.size() * bytes});
    }
  }

  // Calls `body` with what reads a vector of scales, if each is a byte.
  template <class Body>
  JAXACLNN_INLINE void WithScaleCodes(Body body) const {
    if (scale_is_e4m3)
      return body([](const char* codes) JAXACLNN_INLINE_LAMBDA { return ReadE4m3(codes); });
    body([](const char* codes) JAXACLNN_INLINE_LAMBDA { return ReadE8m0(codes); });
  }

  // As `ReadRow`.
  void ReadScales(int64_t first, int64_t count, float* target) const {
    if (scale.type != Type::kByte) return void(ReadRow(scale, first, count, target));
    WithScaleCodes([&](auto read) { ReadVectors<8>(scale.address(first), count, target, read); });
  }

  // On a job's finished sums.
  void ApplyFactors(const Job& job, Products products) const {
    if (!factor) return;
    const float* own = factor.as<float>() + job.expert * factor.shape[2] + job.columns.start;
    for (int64_t row = 0; row < job.rows.size(); row++) {
      float* __restrict sums = products[row];
      for (int64_t i = 0; i < job.columns.size(); i++) sums[i] *= own[i];
    }
  }

  const Array &elements, &scale, &offset, &factor;
  const bool has_nibbles, has_integers, scale_is_e4m3;
  const int64_t group_size;
  const int64_t pitch;  // of the elements, in bytes
};

}  // namespace jaxaclnn
