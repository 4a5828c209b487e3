// A few rows of x times a few whole rows of float weights, which are read where they lie.

#pragma once

#include "moe/cpu/results.h"

namespace jaxaclnn {

// Every sum is taken in runs of this depth, each from zero, whichever way a job is computed.
constexpr int64_t kFloatRun = 128;
constexpr int kStreamDepth = 8, kStreamRows = 6, kStreamVectors = 2;

template <class Format>
constexpr int kTileLines = kStreamDepth * kStreamVectors * kLanes * Format::kBytes / kLineBytes;

struct Stream {
  Factor x;  // from a matrix with `PitchFor(kFloatRun)`
  int64_t rows;
  const char* weights;
  int64_t pitch, columns;  // the first in bytes
  Products sums;
  bool continues;  // the sums that are there, with no rounding of its own
  int64_t fetches;
};

template <class Format, bool kPaired, int kRows>
void StreamFloats(const Stream& stream, Prefetcher& prefetcher) {
  constexpr int kSteps = kStreamDepth / (1 + kPaired), kLines = kTileLines<Format>;
  constexpr int64_t kStride = PitchFor(kFloatRun) / (1 + kPaired);
  const Stream s = stream;
  const int64_t spacing = s.fetches * kLineBytes / kLines;
  for (int64_t left = 0; left < s.columns; left += kStreamVectors * kLanes) {
    const uintptr_t ahead = prefetcher.Claim(s.fetches);
    Floats sums[kRows][kStreamVectors] = {};
    if (s.continues) {
      JAXACLNN_UNROLL
      for (int r = 0; r < kRows; r++) {
        JAXACLNN_UNROLL
        for (int v = 0; v < kStreamVectors; v++) sums[r][v] = Load(s.sums[r] + left + v * kLanes);
      }
    }
    const char* weights = s.weights + left * Format::kBytes;
    JAXACLNN_UNROLL
    for (int step = 0; step < kSteps; step++, weights += (1 + kPaired) * s.pitch) {
      JAXACLNN_UNROLL
      for (int i = step * kLines / kSteps; i < (step + 1) * kLines / kSteps; i++)
        Prefetcher::Touch(ahead + i * spacing);
      Floats columns[kStreamVectors];
      JAXACLNN_UNROLL
      for (int v = 0; v < kStreamVectors; v++) {
        const char* place = weights + v * kLanes * Format::kBytes;
        if constexpr (kPaired) {
          columns[v] =
              (Floats)(Widen(Load<Halves>(place)) | Widen(Load<Halves>(place + s.pitch)) << 16);
        } else {
          columns[v] = Format::Read(place);
        }
      }
      JAXACLNN_UNROLL
      for (int r = 0; r < kRows; r++)
        AddProducts<kPaired>(s.x.data + r * kStride + step, columns, sums[r]);
    }
    JAXACLNN_UNROLL
    for (int r = 0; r < kRows; r++) {
      JAXACLNN_UNROLL
      for (int v = 0; v < kStreamVectors; v++) Store(s.sums[r] + left + v * kLanes, sums[r][v]);
    }
  }
}

template <class Format, bool kPaired>
void StreamAs(const Stream& stream, Prefetcher& prefetcher) {
  static constexpr decltype(&StreamFloats<Format, kPaired, 1>) kByHeight[kStreamRows] = {
      StreamFloats<Format, kPaired, 1>, StreamFloats<Format, kPaired, 2>,
      StreamFloats<Format, kPaired, 3>, StreamFloats<Format, kPaired, 4>,
      StreamFloats<Format, kPaired, 5>, StreamFloats<Format, kPaired, 6>};
  Stream part = stream;
  part.fetches = CeilDiv(kTileLines<Format>, CeilDiv(stream.rows, kStreamRows));
  for (int64_t row = 0, height; row < stream.rows; row += height) {
    height = TileHeight(stream.rows - row, kStreamRows);
    part.x.data = stream.x.data + row * stream.x.stride;
    part.sums.data = stream.sums[row];
    kByHeight[height - 1](part, prefetcher);
  }
}

inline void MultiplyStream(Type type, const Stream& stream, Prefetcher& prefetcher) {
  if (stream.x.paired) return StreamAs<Format<Type::kBfloat16>, kDotsPairs>(stream, prefetcher);
  WithFormat(type, [&](auto format) { StreamAs<decltype(format), false>(stream, prefetcher); });
}

}  // namespace jaxaclnn
