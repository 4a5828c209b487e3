// A row or two of int8, which would not repay a panel: each takes the weights straight from their
// lines. Only when those come in order, and straight to the first cache, does one thread get all of
// memory's speed. So a slab is swept from side to side, a few rows at a time.

#pragma once

#include "moe/cpu/byte_tiles.h"

namespace jaxaclnn {

// The steps of a sweep over so many panels, whose lines share the first cache with the next one's.
// FP4's groups are short enough to go in one, which spares their sums the way through memory.
constexpr int64_t SweptSteps(bool is_e2m1, int64_t panels) {
  return is_e2m1 ? kSlabSteps : panels <= 32 ? 2 : 1;
}

// What the sums over these steps start at.
JAXACLNN_INLINE Ints StartOf(const PackedRow& x, Span steps, int zero) {
  Ints sum = {};
  for (int64_t step = steps.start; step < steps.stop; step++)
    sum = DotBytes(Bytes{} + uint8_t(zero), x.fours[step] + Ints{}, sum);
  return kNarrowSums ? (Ints)(-(Shorts)sum) : -sum;
}

template <Form kForm, bool kE2m1 = false>
void SweepSlab(const SlabProduct& slab, Prefetcher& next_slab) {
  constexpr bool kSplits = kForm == Form::kNibbles;
  using Tile = ByteTile<kForm, 1, 4 << kSplits>;
  const int64_t pitch = slab.pitch, panels = slab.panels, most = SweptSteps(kE2m1, panels);
  const Bytes flip = Bytes{} + slab.encoding.flip;
  Prefetcher next_sweep;
  for (int64_t first = 0; first < slab.steps; first += most) {
    const int64_t stop = std::min(first + most, slab.steps);
    const bool is_last = stop == slab.steps;
    Prefetcher& prefetcher = is_last ? next_slab : next_sweep;
    next_sweep.Clear();
    next_sweep.Add({slab.lines + 4 * stop * pitch, pitch, 4 * std::min(most, slab.steps - stop),
                    std::min(panels * kLineBytes, pitch)});
    const int64_t spare = CeilDiv(prefetcher.lines(), panels) - 4 * (stop - first);
    Ints starts[kSweptRows];
    for (int64_t row = 0; row < slab.rows; row++)
      starts[row] = StartOf(slab.x[row], {first, stop}, slab.encoding.zero);
    for (int64_t number = 0; number < panels; number++) {
      int32_t* const sums = slab.sums + number * slab.sums_pitch;
      if (spare > 0) prefetcher.Fetch<Cache::kFirst>(spare);
      Scaling scaling;
      const bool scales = is_last && slab.scaling_of;
      if (scales) slab.scaling_of(number, scaling);
      for (int64_t row = 0; row < slab.rows; row++) {
        for (int64_t part = 0; part < Tile::kInPanel; part++) {
          const char* lines = slab.lines + number * kLineBytes + part * kVectorBytes;
          Tile tile(slab.x + row, starts[row]);
          for (int64_t step = first; step < stop; step++) {
            if (row == 0) prefetcher.Fetch<Cache::kFirst>(4 / Tile::kInPanel);
            Bytes columns[4 << kSplits];
            MakePart<kSplits, kE2m1>(lines + 4 * step * pitch, pitch, flip, columns);
            tile.Add(step, columns);
          }
          tile.Finish(scales ? &scaling : nullptr, row, sums, part, slab.adds || first);
        }
      }
      if (is_last && slab.finished) slab.finished(number, sums);
    }
  }
}

inline void SweepBytes(const SlabProduct& slab, Prefetcher& next_slab) {
  if (slab.encoding.is_e2m1) return SweepSlab<Form::kNibbles, true>(slab, next_slab);
  constexpr Form kWhole = kNarrowSums ? Form::kNibbles : Form::kBytes;
  (slab.encoding.planes == 2 ? SweepSlab<Form::kNibbles> : SweepSlab<kWhole>)(slab, next_slab);
}

}  // namespace jaxaclnn
