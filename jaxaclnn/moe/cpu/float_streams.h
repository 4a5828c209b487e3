// A few rows of x times a few whole rows of weights, which are read where they lie.

#pragma once

#include "moe/cpu/problem.h"

namespace jaxaclnn {

// Every sum is taken in runs of this depth, each from zero, whichever way a job is computed.
constexpr int64_t kFloatRun = 128;
constexpr int kStreamDepth = 8, kStreamRows = 6;

struct Stream {
  Factor x;  // from a matrix with `PitchFor(kFloatRun)`
  int64_t rows;
  int64_t columns;
  Products sums;
  bool continues;  // the sums that are there, with no rounding of its own
  const char* weights;
  int64_t pitch;                  // in bytes
  const float *scales, *offsets;  // of quantized weights
  int64_t passes;                 // over the weights, which share the fetching of the next
};

// A `Reader` gives a tile's weights as floats, or as pairs with those of the next row.
template <class Reader, bool kPaired, int kRows>
void StreamFloats(const Stream& stream, Prefetcher& prefetcher) {
  constexpr int kSteps = kStreamDepth / (1 + kPaired), kVectors = Reader::VectorsFor(kRows);
  constexpr int kLines =
      CeilDiv(kStreamDepth * kVectors * kLanes * Reader::kFetchedBits, 8 * kLineBytes);
  constexpr int64_t kStride = PitchFor(kFloatRun) / (1 + kPaired);
  const Stream s = stream;
  const int64_t fetches = CeilDiv(kLines, s.passes), spacing = fetches * kLineBytes / kLines;
  for (int64_t left = 0; left < s.columns; left += kVectors * kLanes) {
    const uintptr_t ahead = prefetcher.Claim(fetches);
    Floats sums[kRows][kVectors] = {};
    if (s.continues) {
      JAXACLNN_UNROLL
      for (int r = 0; r < kRows; r++) {
        JAXACLNN_UNROLL
        for (int v = 0; v < kVectors; v++) sums[r][v] = Load(s.sums[r] + left + v * kLanes);
      }
    }
    const Reader reader(s, left);
    const char* weights = s.weights + left / 8 * Reader::kBits;
    JAXACLNN_UNROLL
    for (int step = 0; step < kSteps; step++, weights += (1 + kPaired) * s.pitch) {
      JAXACLNN_UNROLL
      for (int i = step * kLines / kSteps; i < (step + 1) * kLines / kSteps; i++)
        Prefetcher::Touch(ahead + i * spacing);
      Floats columns[kVectors];
      JAXACLNN_UNROLL
      for (int v = 0; v < kVectors; v++) {
        const char* place = weights + v * kLanes * Reader::kBits / 8;
        if constexpr (kPaired) {
          columns[v] = reader.ReadPair(place, s.pitch, v);
        } else {
          columns[v] = reader.Read(place, v);
        }
      }
      JAXACLNN_UNROLL
      for (int r = 0; r < kRows; r++)
        AddProducts<kPaired>(s.x.data + r * kStride + step, columns, sums[r]);
    }
    JAXACLNN_UNROLL
    for (int r = 0; r < kRows; r++) {
      JAXACLNN_UNROLL
      for (int v = 0; v < kVectors; v++) Store(s.sums[r] + left + v * kLanes, sums[r][v]);
    }
  }
}

template <class Reader, bool kPaired>
void StreamAs(const Stream& stream, Prefetcher& prefetcher) {
  static constexpr decltype(&StreamFloats<Reader, kPaired, 1>) kByHeight[kStreamRows] = {
      StreamFloats<Reader, kPaired, 1>, StreamFloats<Reader, kPaired, 2>,
      StreamFloats<Reader, kPaired, 3>, StreamFloats<Reader, kPaired, 4>,
      StreamFloats<Reader, kPaired, 5>, StreamFloats<Reader, kPaired, 6>};
  Stream part = stream;
  part.passes = CeilDiv(stream.rows, kStreamRows);
  for (int64_t row = 0, height; row < stream.rows; row += height) {
    height = TileHeight(stream.rows - row, kStreamRows);
    part.x.data = stream.x.data + row * stream.x.stride;
    part.sums.data = stream.sums[row];
    kByHeight[height - 1](part, prefetcher);
  }
}

}  // namespace jaxaclnn
