// The inner loops of every product of integers: a tile of sums stays in registers.

#pragma once

#include "moe/cpu/panel.h"

namespace jaxaclnn {

constexpr int kByteTileRows = 6;
// After a run a tile's sums leave their registers, which narrow ones must before they overflow.
constexpr int kRunSteps = kNarrowSums ? 16 : kSlabSteps, kRunDepth = 4 * kRunSteps;
constexpr int kPanelSums = 2 * kLineBytes;  // room for those of one row

// One row's share of a slab, as the tiles take it.
struct PackedRow {
  // Returns the sum of the `depth` bytes.
  int32_t Pack(const int8_t* bytes, int64_t depth, int zero) {
    if (depth == kSlabDepth) {
      std::memcpy(fours, bytes, kSlabDepth);
    } else {
      std::memset(fours, 0, kSlabDepth);
      std::memcpy(fours, bytes, depth);
    }
    int32_t total = 0;
    for (int run = 0; run * kRunDepth < depth; run++) {
      Ints lanes = {};
      for (int i = 0; i < kRunSteps; i += kLanes) {
        lanes = DotBytes(Bytes{} + 1, Load<Ints>(&fours[run * kRunSteps + i]), lanes);
      }
      if constexpr (kNarrowSums) {
        const Shorts halves = Fold<2>((Shorts)lanes);
        total += int16_t(halves[0]) + int16_t(halves[1]);
        starts[run] = ((Ints)(halves * uint16_t(-zero)))[0];
      } else {
        const int32_t sum = Fold(lanes)[0];
        total += sum;
        starts[run] = sum * -zero;
      }
    }
    wide_start = total * -zero;
    return total;
  }

  int32_t fours[kSlabSteps];               // four bytes for each step
  int32_t starts[kSlabSteps / kRunSteps];  // of each run's sums
  int32_t wide_start;                      // of the slab's, if they are kept in 32 bits
};

// How a panel is kept.
enum class Form {
  kBytes,    // whole bytes
  kNibbles,  // each plane apart
  kPaired,   // two planes in a vector, which the tile splits: few rows would not repay more
};

constexpr int StepVectors(Form form) { return (form == Form::kNibbles ? 2 : 1) * kPlaneVectors; }

// Where a panel's finished sums go, times its scales.
struct Scaling {
  alignas(kLineBytes) float scales[kPanelSums];
  float* products;
  int64_t pitch;
  bool is_first;  // of the scale groups, so the products hold nothing yet
};

template <Form kForm, int kRows>
struct ByteTile {
  static constexpr int kVectors = kSums / kByteTileRows;
  static constexpr int kInPanel = (kForm == Form::kBytes ? 1 : 2) * kPlaneVectors / kVectors;
  static constexpr int kStride = StepVectors(kForm);

  JAXACLNN_INLINE ByteTile(const PackedRow* rows, int64_t run, const Bytes* panel, int64_t number)
      : x(rows),
        weights(panel + run * kRunSteps * kStride + number * (kStride / kInPanel)),
        first(run * kRunSteps) {
    // Otherwise the compiler loads all of x once for all tiles, only to spill it.
    asm volatile("" : "+r"(x));
    JAXACLNN_UNROLL
    for (int r = 0; r < kRows; r++) {
      JAXACLNN_UNROLL
      for (Ints& sum : sums[r]) sum = x[r].starts[run] + Ints{};
    }
  }

  JAXACLNN_INLINE void Multiply(int64_t step) {
    Bytes columns[kVectors];
    JAXACLNN_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      if constexpr (kForm == Form::kPaired) {
        SplitNibbles(weights[step * kStride + v / 2], columns + v);
      } else {
        columns[v] = weights[step * kStride + v];
        columns[v + 1] = weights[step * kStride + v + 1];
      }
    }
    JAXACLNN_UNROLL
    for (int r = 0; r < kRows; r++) {
      const Ints four = x[r].fours[first + step] + Ints{};
      JAXACLNN_UNROLL
      for (int v = 0; v < kVectors; v++) sums[r][v] = DotBytes(columns[v], four, sums[r][v]);
    }
  }

  JAXACLNN_INLINE void Write(int32_t* panel_sums, int64_t number, bool adds) const {
    int32_t* target = panel_sums + number * kVectors * kLanes;
    adds ? WriteTo<true>(target) : WriteTo<false>(target);
  }

  template <bool kAdds>
  JAXACLNN_INLINE void WriteTo(int32_t* target) const {
    JAXACLNN_UNROLL
    for (int r = 0; r < kRows; r++) {
      JAXACLNN_UNROLL
      for (int v = 0; v < kVectors; v++) {
        int32_t* place = target + r * kPanelSums + v * kLanes;
        Store(place, kAdds ? Load<Ints>(place) + WidenSums(sums[r][v]) : WidenSums(sums[r][v]));
      }
    }
  }

  // In place of `Write`, for a group's last slab: scales the sums on their way to the products.
  template <bool kAdds>
  JAXACLNN_INLINE void ScaleInto(const Scaling& scaling, int64_t row, const int32_t* panel_sums,
                                 int64_t number) const {
    const int64_t left = number * kVectors * kLanes, pitch = scaling.pitch;
    float* target = scaling.products + row * pitch + left;
    const bool is_first = scaling.is_first;
    Floats scales[kVectors];
    JAXACLNN_UNROLL
    for (int v = 0; v < kVectors; v++) scales[v] = -Load(scaling.scales + left + v * kLanes);
    JAXACLNN_UNROLL
    for (int r = 0; r < kRows; r++, target += pitch) {
      JAXACLNN_UNROLL
      for (int v = 0; v < kVectors; v++) {
        Ints exact = WidenSums(sums[r][v]);
        if constexpr (kAdds) exact += Load<Ints>(panel_sums + r * kPanelSums + left + v * kLanes);
        const Floats earlier = is_first ? Floats{} : Load(target + v * kLanes);
        Store(target + v * kLanes,
              MultiplyAdd(__builtin_convertvector(exact, Floats), scales[v], earlier));
      }
    }
  }

  // One or the other, for a tile that starts at `row`.
  JAXACLNN_INLINE void Finish(const Scaling* scaling, int64_t row, int32_t* panel_sums,
                              int64_t number, bool adds) const {
    int32_t* own = panel_sums + row * kPanelSums;
    if (!scaling) {
      Write(own, number, adds);
    } else if (adds) {
      ScaleInto<true>(*scaling, row, own, number);
    } else {
      ScaleInto<false>(*scaling, row, own, number);
    }
  }

  const PackedRow* x;
  const Bytes* weights;
  const int64_t first;
  Ints sums[kRows][kVectors];
};

// Rows of x times panels that lie side by side.
struct SlabProduct {
  const PackedRow* x;
  int64_t rows, steps;
  const char* lines;
  int64_t pitch, panels;
  Encoding encoding;
  Bytes* scratch;  // room for a panel of `kNibbles`
  int32_t* sums;   // [row, kPanelSums] for each panel
  int64_t sums_pitch;
  bool adds;
  std::function<void(int64_t, int32_t*)> finished;  // if set, gets each panel's number and sums
  // If set, tiles scale their sums as this says, and `finished` gets none.
  std::function<void(int64_t, Scaling&)> scaling_of;
};

template <bool kSplits, bool kE2m1 = false>
void MakePanel(const SlabProduct& slab, int64_t number) {
  const char* lines = slab.lines + number * kLineBytes;
  const int64_t steps = slab.steps, pitch = slab.pitch;
  const Bytes flip = Bytes{} + slab.encoding.flip;
  Bytes* target = slab.scratch;
  for (int64_t step = 0; step < steps;
       step++, lines += 4 * pitch, target += (1 + kSplits) * kPlaneVectors) {
    MakeStep<kSplits, kE2m1>(lines, pitch, flip, target);
  }
}

template <Form kForm, int kRows>
void MultiplyRows(const SlabProduct& slab, int64_t row, int32_t* sums, const Scaling* scaling,
                  Prefetcher& prefetcher, int64_t fetches) {
  using Tile = ByteTile<kForm, kRows>;
  for (int64_t run = 0, runs = CeilDiv(slab.steps, kRunSteps); run < runs; run++) {
    const int64_t steps = slab.steps - run * kRunSteps;
    const bool adds = slab.adds || run > 0;
    const PackedRow* x = slab.x + row;
    const Bytes* panel = slab.scratch;
    for (int64_t number = 0; number < Tile::kInPanel; number++) {
      prefetcher.Fetch(fetches);
      Tile tile(x, run, panel, number);
      if (steps >= kRunSteps) {
        JAXACLNN_UNROLL
        for (int step = 0; step < kRunSteps; step++) tile.Multiply(step);
      } else {
        for (int step = 0; step < steps; step++) tile.Multiply(step);
      }
      tile.Finish(run + 1 < runs ? nullptr : scaling, row, sums, number, adds);
    }
  }
}

// For any sizes: makes a panel, and then multiplies all rows by it.
template <Form kForm>
void MultiplySlab(const SlabProduct& slab, Prefetcher& prefetcher) {
  static constexpr decltype(&MultiplyRows<kForm, 1>) kByHeight[kByteTileRows] = {
      MultiplyRows<kForm, 1>, MultiplyRows<kForm, 2>, MultiplyRows<kForm, 3>,
      MultiplyRows<kForm, 4>, MultiplyRows<kForm, 5>, MultiplyRows<kForm, 6>};
  // A panel fetches as many lines as it reads, and some for the scales and for x.
  const int64_t tiles = ByteTile<kForm, 1>::kInPanel * CeilDiv(slab.steps, kRunSteps) *
                        CeilDiv(slab.rows, kByteTileRows);
  const int64_t fetches = CeilDiv(4 * slab.steps + 8 + 3 * slab.rows / (slab.panels + 1), tiles);
  const auto make_panel =
      slab.encoding.is_e2m1 ? MakePanel<true, true> : MakePanel<kForm == Form::kNibbles>;
  for (int64_t number = 0; number < slab.panels; number++) {
    make_panel(slab, number);
    int32_t* sums = slab.sums + number * slab.sums_pitch;
    Scaling scaling;
    if (slab.scaling_of) slab.scaling_of(number, scaling);
    for (int64_t row = 0, height; row < slab.rows; row += height) {
      height = TileHeight(slab.rows - row, kByteTileRows);
      kByHeight[height - 1](slab, row, sums, slab.scaling_of ? &scaling : nullptr, prefetcher,
                            fetches);
    }
    if (slab.finished) slab.finished(number, sums);
  }
}

inline void MultiplyBytes(const SlabProduct& slab, Prefetcher& prefetcher) {
  constexpr Form kWhole = kNarrowSums ? Form::kNibbles : Form::kBytes;
  if (slab.encoding.planes == 2) return MultiplySlab<Form::kNibbles>(slab, prefetcher);
  MultiplySlab<kWhole>(slab, prefetcher);
}

}  // namespace jaxaclnn
