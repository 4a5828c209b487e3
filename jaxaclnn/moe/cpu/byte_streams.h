// Up to two tiles' rows of int8, where memory should set the pace. Everything is spread evenly
// among the products: making the next panel, and fetching from the second cache and from memory.

#pragma once

#include "moe/cpu/byte_tiles.h"

namespace jaxaclnn {

constexpr int kStreamedSteps = 16, kStreamedDepth = 4 * kStreamedSteps;  // of a slab
constexpr int kStreamedRows = 2 * kByteTileRows;

// One tile's rows times a panel. With two tiles, each does its `share` of all else.
template <Form kForm, int kRows, int kTiles>
void StreamPanel(const SlabProduct& slab, int64_t number, int64_t share, int64_t row,
                 const Bytes* panel, Bytes* next, Prefetcher& prefetcher) {
  using Tile = ByteTile<kForm, kRows>;
  constexpr int kTurns = kTiles * Tile::kInPanel, kMade = kStreamedSteps / kTurns;
  constexpr int kLines = 4 * kMade, kFetches = kLines + CeilDiv(kLines, 8);
  const int64_t pitch = slab.pitch;
  const Bytes flip = Bytes{} + slab.encoding.flip;
  const bool is_last = number + 1 == slab.panels;
  // What follows the last panel is the first of the next slab, which is only fetched.
  const uintptr_t first_line = reinterpret_cast<uintptr_t>(slab.lines) +
                               (is_last ? kStreamedDepth * pitch : (number + 1) * kLineBytes);
  for (int64_t part = 0; part < Tile::kInPanel; part++) {
    const int64_t turn = share * Tile::kInPanel + part;
    uintptr_t lines = first_line + turn * kLines * pitch;
    uintptr_t later = turn + 1 == kTurns ? first_line + kLineBytes : lines + kLines * pitch;
    if (is_last) later = lines;
    Bytes* made = next + turn * kMade * Tile::kStride;
    const uintptr_t ahead = prefetcher.Claim(kFetches);
    Tile tile(slab.x + row, 0, panel, part);
    JAXACLNN_UNROLL
    for (int step = 0; step < kStreamedSteps; step++) {
      if (step % kTurns == 0) {
        if (!is_last) MakeStep<false>(reinterpret_cast<const char*>(lines), pitch, flip, made);
        TouchStep(later, pitch);
        lines += 4 * pitch, later += 4 * pitch, made += Tile::kStride;
      }
      JAXACLNN_UNROLL
      for (int i = step * kFetches / kStreamedSteps; i < (step + 1) * kFetches / kStreamedSteps;
           i++)
        Prefetcher::Touch(ahead + i * kLineBytes);
      tile.Multiply(step);
    }
    tile.Write(slab.sums + number * slab.sums_pitch + row * kPanelSums, part, slab.adds);
  }
}

template <Form kForm>
void StreamSlab(const SlabProduct& slab, Prefetcher& prefetcher) {
  static constexpr decltype(&StreamPanel<kForm, 3, 1>) kByHeight[2][4] = {
      {StreamPanel<kForm, 3, 1>, StreamPanel<kForm, 4, 1>, StreamPanel<kForm, 5, 1>,
       StreamPanel<kForm, 6, 1>},
      {StreamPanel<kForm, 3, 2>, StreamPanel<kForm, 4, 2>, StreamPanel<kForm, 5, 2>,
       StreamPanel<kForm, 6, 2>}};
  const int64_t upper = TileHeight(slab.rows, kByteTileRows), lower = slab.rows - upper;
  Bytes *panel = slab.scratch, *next = panel + kStreamedSteps * StepVectors(kForm);
  MakePanel<false>(slab, 0);
  for (int64_t number = 0; number < slab.panels; number++, std::swap(panel, next)) {
    kByHeight[lower > 0][upper - 3](slab, number, 0, 0, panel, next, prefetcher);
    if (lower) kByHeight[1][lower - 3](slab, number, 1, upper, panel, next, prefetcher);
    if (slab.finished) slab.finished(number, slab.sums + number * slab.sums_pitch);
  }
}

// For a slab of `kStreamedSteps`, with 3 to `kStreamedRows` rows.
inline void StreamBytes(const SlabProduct& slab, Prefetcher& prefetcher) {
  constexpr Form kWhole = kNarrowSums ? Form::kPaired : Form::kBytes;
  (slab.encoding.planes == 2 ? StreamSlab<Form::kPaired> : StreamSlab<kWhole>)(slab, prefetcher);
}

}  // namespace jaxaclnn
