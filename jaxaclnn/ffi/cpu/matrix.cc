// The inner loop of every product of floats: a tile of sums stays in registers.

#include "ffi/cpu/matrix.h"

#include <array>

namespace jaxaclnn {
namespace {

constexpr int kMostRows = 8;  // more would leave no registers for their addresses
constexpr int RowsFor(int vectors) { return std::min(kSums / vectors, kMostRows); }

// `tiles` tiles, one below the other.
template <bool kPaired, int kRows, int kVectors>
void MultiplyTiles(const Product& product, int64_t tiles, Prefetcher& prefetcher) {
  const int64_t stride = product.left.stride, left_step = product.left.depth_stride;
  const int64_t right_step = product.right.depth_stride, pitch = product.target_pitch;
  const int64_t steps = kPaired ? CeilDiv(product.depth, 2) : product.depth;
  constexpr int kStepsATouch = 2, kFractionBits = 32;
  constexpr int64_t kMostLines = 256;
  // Narrower tiles last long enough for a burst to be short, and have no registers to spare.
  const int64_t touches = kLanes == 16 ? steps / kStepsATouch : 0;
  const int64_t per_line = (int64_t(1) << kFractionBits) / std::max<int64_t>(touches, 1);
  for (int64_t tile = 0; tile < tiles; tile++) {
    // Fetches go between the steps, since a burst of them would hold the arithmetic up.
    uintptr_t lines[kMostLines];
    const int64_t count = prefetcher.ListFor(steps, std::min(touches, kMostLines), lines);
    const int64_t spacing = count * per_line;
    const float* left = product.left.data + tile * kRows * stride;
    const float* right = product.right.data;
    Floats sums[kRows][kVectors] = {};
    auto take_step = [&]() JAXACLNN_INLINE_LAMBDA {
      Floats columns[kVectors];
      JAXACLNN_UNROLL
      for (int v = 0; v < kVectors; v++) columns[v] = Load(right + v * kLanes);
      JAXACLNN_UNROLL
      for (int r = 0; r < kRows; r++) AddProducts<kPaired>(left + r * stride, columns, sums[r]);
      left += left_step, right += right_step;
    };
    for (int64_t touch = 0, place = spacing / 2; touch < touches; touch++, place += spacing) {
      Prefetcher::Touch<Cache::kFirst>(lines[place >> kFractionBits]);
      JAXACLNN_UNROLL
      for (int step = 0; step < kStepsATouch; step++) take_step();
    }
#pragma GCC unroll 4
    for (int64_t step = touches * kStepsATouch; step < steps; step++) take_step();
    float* target = product.target + tile * kRows * pitch;
    const bool adds = product.mode == Mode::kAdd;
    JAXACLNN_UNROLL
    for (int r = 0; r < kRows; r++) {
      JAXACLNN_UNROLL
      for (int v = 0; v < kVectors; v++) {
        float* place = target + r * pitch + v * kLanes;
        Store(place, adds ? Load(place) + sums[r][v] : sums[r][v]);
      }
    }
  }
}

using Tiles = void (*)(const Product&, int64_t, Prefetcher&);

// An entry for each number of vectors and of rows, both counted from 1.
template <bool kPaired, size_t... kEntry>
constexpr std::array<Tiles, sizeof...(kEntry)> AllTiles(std::index_sequence<kEntry...>) {
  return {
      MultiplyTiles<kPaired, std::min<int>(kEntry % kMostRows + 1, RowsFor(kEntry / kMostRows + 1)),
                    kEntry / kMostRows + 1>...};
}

Tiles TilesFor(bool paired, int rows, int vectors) {
  constexpr auto kEntries = std::make_index_sequence<kMostRows * kTileVectors>{};
  static constexpr auto kPlain = AllTiles<false>(kEntries), kPairs = AllTiles<kDotsPairs>(kEntries);
  return (paired ? kPairs : kPlain)[(vectors - 1) * kMostRows + rows - 1];
}

}  // namespace

void Multiply(const Product& product, Prefetcher& prefetcher) {
  if (product.rows <= 0) return;
  const int vectors = CeilDiv(product.columns, kLanes);
  // Narrow tiles wait for their own sums, so sizes are kept even in both directions.
  const bool narrower = vectors % kTileVectors && vectors % (kTileVectors - 1) == 0;
  for (int done = 0; done < vectors;) {
    const int width = std::min(kTileVectors - narrower, vectors - done), rows = product.rows;
    const int tiles = (rows + RowsFor(width) - 1) / RowsFor(width);
    const int height = rows / tiles, taller = rows % tiles;
    Product part = product;
    part.right.data += done * kLanes;
    part.target += done * kLanes;
    if (taller) {
      TilesFor(part.left.paired, height + 1, width)(part, taller, prefetcher);
      part.left.data += taller * (height + 1) * part.left.stride;
      part.target += taller * (height + 1) * part.target_pitch;
    }
    TilesFor(part.left.paired, height, width)(part, tiles - taller, prefetcher);
    done += width;
  }
}

}  // namespace jaxaclnn
