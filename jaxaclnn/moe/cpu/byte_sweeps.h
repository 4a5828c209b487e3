// A row or two of int8, which would not repay a panel: they take the weights straight from their
// lines. Only when those come in order, and straight to the first cache, does one thread get all of
// memory's speed. So a slab is swept from side to side, a few rows at a time.

#pragma once

#include "moe/cpu/byte_tiles.h"

namespace jaxaclnn {

constexpr int kSweptRows = 2;

// The steps of a sweep over so many panels, whose lines share the first cache with those to come.
constexpr int64_t SweptSteps(int64_t panels) { return panels <= 32 ? 2 : 1; }

// By how many steps the fetching is ahead, which must cover memory's latency.
constexpr int64_t LeadSteps(int64_t panels) {
  constexpr int64_t kLines = 128;
  return RoundUp(CeilDiv(kLines, 4 * panels), SweptSteps(panels));
}

// Adds `kSteps` steps, from `first` on, to the sums of all panels. `kStarts` says whether it is 0.
template <bool kSplits, bool kE2m1, int kRows, int kSteps, bool kStarts>
void Sweep(const SlabProduct& slab, int64_t first, Prefetcher& prefetcher, int64_t spare_fetches) {
  constexpr int kVectors = 4 << kSplits;
  const int64_t pitch = slab.pitch, panels = slab.panels, sums_pitch = slab.sums_pitch;
  const Bytes flip = Bytes{} + slab.encoding.flip;
  const bool adds = slab.adds, finishes = first + kSteps == slab.steps && slab.finished;
  Ints fours[kRows][kSteps], starts[kRows];
  JAXACLNN_UNROLL
  for (int r = 0; r < kRows; r++) {
    starts[r] = slab.x[r].wide_start + Ints{};
    JAXACLNN_UNROLL
    for (int step = 0; step < kSteps; step++)
      fours[r][step] = slab.x[r].fours[first + step] + Ints{};
  }
  const char* lines = slab.lines + 4 * first * pitch;
  int32_t* sums = slab.sums;
  for (int64_t number = 0; number < panels; number++, lines += kLineBytes, sums += sums_pitch) {
    if (spare_fetches > 0) prefetcher.Fetch<Cache::kFirst>(spare_fetches);
    prefetcher.Fetch<4 * kSteps, Cache::kFirst>();
    JAXACLNN_UNROLL
    for (int part = 0; part < kLineBytes / kVectorBytes; part++) {
      Bytes quarters[kSteps][4];
      JAXACLNN_UNROLL
      for (int step = 0; step < kSteps; step++)
        Interleave<kE2m1>(lines + 4 * step * pitch + part * kVectorBytes, pitch, flip,
                          quarters[step]);
      JAXACLNN_UNROLL
      for (int v = 0; v < kVectors; v++) {
        Bytes columns[kSteps];
        JAXACLNN_UNROLL
        for (int step = 0; step < kSteps; step++)
          columns[step] = VectorOf<kSplits, kE2m1>(quarters[step], v);
        JAXACLNN_UNROLL
        for (int r = 0; r < kRows; r++) {
          int32_t* place = sums + r * kPanelSums + (kVectors * part + v) * kLanes;
          const Ints earlier = !kStarts ? Load<Ints>(place)
                               : adds   ? Load<Ints>(place) + starts[r]
                                        : starts[r];
          Ints sum = kNarrowSums ? Ints{} : earlier;
          JAXACLNN_UNROLL
          for (int step = 0; step < kSteps; step++)
            sum = DotBytes(columns[step], fours[r][step], sum);
          Store(place, kNarrowSums ? earlier + WidenSums(sum) : sum);
        }
      }
    }
    if (finishes) slab.finished(number, sums);
  }
}

template <bool kSplits, bool kE2m1, int kRows>
void SweepSlab(const SlabProduct& slab, Prefetcher& next_slab) {
  static constexpr decltype(&Sweep<kSplits, kE2m1, kRows, 1, false>) kSweeps[2][2] = {
      {Sweep<kSplits, kE2m1, kRows, 1, false>, Sweep<kSplits, kE2m1, kRows, 1, true>},
      {Sweep<kSplits, kE2m1, kRows, 2, false>, Sweep<kSplits, kE2m1, kRows, 2, true>}};
  const int64_t panels = slab.panels, most = SweptSteps(panels);
  const int64_t lead = std::min(LeadSteps(panels), slab.steps);
  Prefetcher rest;
  rest.Add({slab.lines + 4 * lead * slab.pitch, slab.pitch, 4 * (slab.steps - lead),
            std::min(panels * kLineBytes, slab.pitch)});
  // The last sweeps fetch the start of the next slab, and also its scales and rows of x.
  const int64_t spare = CeilDiv(next_slab.lines() * most, lead * panels) - 4 * most;
  for (int64_t first = 0; first < slab.steps; first += most) {
    const bool is_last = first + lead >= slab.steps;
    kSweeps[std::min(most, slab.steps - first) - 1][first == 0](
        slab, first, is_last ? next_slab : rest, is_last ? spare : 0);
  }
}

template <int kRows>
void SweepRows(const SlabProduct& slab, Prefetcher& next_slab) {
  if (slab.encoding.is_e2m1) return SweepSlab<true, true, kRows>(slab, next_slab);
  (slab.encoding.planes == 2 ? SweepSlab<true, false, kRows>
                             : SweepSlab<kNarrowSums, false, kRows>)(slab, next_slab);
}

inline void SweepBytes(const SlabProduct& slab, Prefetcher& next_slab) {
  (slab.rows == 1 ? SweepRows<1> : SweepRows<kSweptRows>)(slab, next_slab);
}

}  // namespace jaxaclnn
