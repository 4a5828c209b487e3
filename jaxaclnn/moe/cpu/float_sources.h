// Where the float loops get their weights: from floats, or by decoding quantized ones.
//
// Rows and columns are those of the stored matrix, whichever way round it is multiplied.

#pragma once

#include "ffi/cpu/factors.h"
#include "moe/cpu/float_streams.h"
#include "moe/cpu/packed.h"

namespace jaxaclnn {

class FloatSource {
 public:
  explicit FloatSource(const Problem& problem) : weights_(problem.call.array("weights")) {}

  bool takes_pairs() const { return PairsFor(weights_.type); }
  int64_t most_streamed_rows() const { return 4 * kStreamRows; }
  double cycles_a_weight() const { return weights_.element_bytes() / 4.0; }

  void Fetch(int64_t expert, Span rows, Span columns, Prefetcher& prefetcher) const {
    prefetcher.Add(RegionOf(weights_, First(expert), rows, columns));
  }

  void Read(int64_t expert, Span rows, Span columns, const Matrix& target) const {
    ReadBlock(weights_, First(expert), rows, columns, target);
  }

  void ReadFactor(int64_t expert, Span rows, Span columns, const Matrix& target) const {
    ReadDown(weights_, First(expert), rows, columns, target);
  }

  bool TryToTurnFactor(int64_t expert, Span rows, Span columns, const Matrix& target) const {
    return TryToReadTurned(weights_, First(expert), rows, columns, target);
  }

  void Multiply(const Job& job, int64_t row, Stream stream, Prefetcher& prefetcher) const {
    const Region lines = RegionOf(weights_, First(job.expert), {row, row + 1}, job.columns);
    stream.weights = lines.first;
    stream.pitch = lines.pitch;
    if (stream.x.paired)
      return StreamAs<Reader<Format<Type::kBfloat16>>, kDotsPairs>(stream, prefetcher);
    WithFormat(weights_.type,
               [&](auto format) { StreamAs<Reader<decltype(format)>, false>(stream, prefetcher); });
  }

  void Finish(const Job&, Products) const {}

 private:
  template <class Format>
  struct Reader {
    static constexpr int kBits = 8 * Format::kBytes, kFetchedBits = kBits;
    static constexpr int VectorsFor(int) { return 2; }

    JAXACLNN_INLINE Reader(const Stream&, int64_t) {}
    JAXACLNN_INLINE Floats Read(const char* place, int) const { return Format::Read(place); }
    JAXACLNN_INLINE Floats ReadPair(const char* place, int64_t pitch, int) const {
      return (Floats)(Widen(Load<Halves>(place)) | Widen(Load<Halves>(place + pitch)) << 16);
    }
  };

  int64_t First(int64_t expert) const { return expert * weights_.shape[1] * weights_.shape[2]; }

  const Array& weights_;
};

class DecodingSource {
 public:
  explicit DecodingSource(const Problem& problem)
      : weights_(problem.call), scales_(2, PitchFor(weights_.scale.shape[2])) {
    scales_.Zero({1, 2});
  }

  bool takes_pairs() const { return true; }
  int64_t most_streamed_rows() const {
    const bool slabs_fit = weights_.scale.shape[1] == 1 || weights_.group_size % kStreamDepth == 0;
    return slabs_fit ? 2 * kStreamRows : 0;
  }
  double cycles_a_weight() const { return 1.5 / kLanes; }

  void Fetch(int64_t expert, Span rows, Span columns, Prefetcher& prefetcher) const {
    const int64_t size = weights_.group_size, group = rows.start / size;
    if (rows.size() > kStreamDepth || rows.start == 0)
      weights_.FetchScales(expert, {group, CeilDiv(rows.stop, size)}, columns, prefetcher);
    if (rows.size() <= kStreamDepth && group + 1 < weights_.scale.shape[1]) {
      // The slabs of a group share the fetching of the next one's scales.
      auto column_at = [&](int64_t row) {
        return columns.start + columns.size() * std::min(row - group * size, size) / size;
      };
      weights_.FetchScales(expert, {group + 1, group + 2},
                           {column_at(rows.start), column_at(rows.stop)}, prefetcher);
    }
    prefetcher.Add(weights_.RegionOf(expert, rows, columns));
  }

  void Read(int64_t expert, Span rows, Span columns, const Matrix& target) {
    weights_.WithElements([&](auto elements) {
      const float *scales = scales_[0], *offsets = scales_[1];
      for (int64_t row = rows.start; row < rows.stop;) {
        const int64_t group = row / weights_.group_size;
        Hold(expert, group, columns);
        for (; row < std::min((group + 1) * weights_.group_size, rows.stop); row++) {
          float* own = target[row - rows.start];
          ForEachVector<decltype(elements)::kBits>(
              weights_.Row(expert, row) + weights_.ByteOf(columns.start), columns.size(),
              [&](int64_t i, const char* place) JAXACLNN_INLINE_LAMBDA {
                Store(own + i, elements.Decode(place, Load(scales + i), Load(offsets + i)));
              });
        }
      }
    });
  }

  void ReadFactor(int64_t expert, Span rows, Span columns, const Matrix& target) {
    Read(expert, rows, columns, target);
    target.ReadyDown({0, rows.size()}, {0, columns.size()});
  }

  bool TryToTurnFactor(int64_t, Span, Span, const Matrix&) const { return false; }

  void Multiply(const Job& job, int64_t row, Stream stream, Prefetcher& prefetcher) {
    Hold(job.expert, row / weights_.group_size, job.columns);
    stream.weights = weights_.Row(job.expert, row) + weights_.ByteOf(job.columns.start);
    stream.pitch = weights_.pitch;
    stream.scales = scales_[0];
    stream.offsets = scales_[1];
    weights_.WithElements([&](auto elements) {
      using Own = Reader<decltype(elements)>;
      (stream.x.paired ? StreamAs<Own, kDotsPairs> : StreamAs<Own, false>)(stream, prefetcher);
    });
  }

  void Finish(const Job& job, Products products) const { weights_.ApplyFactors(job, products); }

 private:
  template <class Elements>
  struct Reader {
    static constexpr int kBits = Elements::kBits, kFetchedBits = kBits + 2;  // for the scales
    static constexpr int VectorsFor(int rows) { return 4 * (rows + 1) <= kSums + 4 ? 4 : 2; }

    JAXACLNN_INLINE Reader(const Stream& stream, int64_t left)
        : scales(stream.scales + left), offsets(stream.offsets + left) {}

    JAXACLNN_INLINE Floats Read(const char* place, int v) const {
      return Elements::Decode(place, Load(scales + v * kLanes), Load(offsets + v * kLanes));
    }
    JAXACLNN_INLINE Floats ReadPair(const char* place, int64_t pitch, int v) const {
      return Elements::DecodePair(place, pitch, Load(scales + v * kLanes),
                                  Load(offsets + v * kLanes));
    }

    const float *scales, *offsets;
  };

  // Makes `scales_` those of these columns, unless they are.
  void Hold(int64_t expert, int64_t group, Span columns) {
    const int64_t first = weights_.FirstScale(expert, group) + columns.start;
    if (first == held_.start && columns.size() == held_.size()) return;
    held_ = {first, first + columns.size()};
    weights_.ReadScales(first, columns.size(), scales_[0]);
    if (weights_.offset) ReadRow(weights_.offset, first, columns.size(), scales_[1]);
  }

  const Packed weights_;
  Matrix scales_;  // a row of them, and one of offsets
  Span held_;
};

}  // namespace jaxaclnn
