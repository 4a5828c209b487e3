// Matrices of floats in scratch memory, and their products.

#pragma once

#include "ffi/cpu/floats.h"
#include "ffi/cpu/prefetch.h"
#include "ffi/cpu/scratch.h"

namespace jaxaclnn {

// One side of a product. The depth is the axis that is summed over.
struct Factor {
  const float* data;
  int64_t stride, depth_stride;
  bool paired;  // each word holds two bfloat16 that are neighbours along the depth
};

struct Span {
  int64_t start = 0, stop = 0;

  int64_t size() const { return stop - start; }
  bool empty() const { return stop <= start; }
};

// Whether products of this type are best taken in pairs.
inline bool PairsFor(Type type) { return kDotsPairs && type == Type::kBfloat16; }

// If it is `paired`, a part must be made ready each time that it has changed, and then serves as a
// factor rounded to bfloat16. The depth then starts at an even place, and is padded with a zero.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t pitch, bool paired = false)
      : pitch_(pitch), paired_(kDotsPairs && paired), values_(rows * pitch) {
    if (paired_) {
      pairs_along_ = Buffer<float>(rows * pitch / 2);
      pairs_down_ = Buffer<float>(CeilDiv(rows, 2) * pitch);
    }
  }

  int64_t pitch() const { return pitch_; }
  bool is_paired() const { return kDotsPairs && paired_; }
  float* operator[](int64_t row) const { return values_.data() + row * pitch_; }
  void Zero(Span rows) const { std::fill((*this)[rows.start], (*this)[rows.stop], 0.0f); }

  // As a left factor whose depth runs along the rows, from this corner on.
  Factor Along(int64_t row, int64_t column) const {
    if (!is_paired()) return {(*this)[row] + column, pitch_, 1, false};
    return {PairsAlong(row, column), pitch_ / 2, 1, true};
  }

  // As either factor, with the depth running down the columns.
  Factor Down(int64_t row, int64_t column) const {
    if (!is_paired()) return {(*this)[row] + column, 1, pitch_, false};
    return {PairsDown(row, column), 1, pitch_, true};
  }

  void ReadyAlong(Span rows, Span columns) const {
    if (!is_paired()) return;
    const int64_t pitch = pitch_, count = columns.size();
    const float* source = (*this)[rows.start] + columns.start;
    float* target = PairsAlong(rows.start, columns.start);
    for (int64_t row = rows.start; row < rows.stop; row++, source += pitch, target += pitch / 2) {
      for (int64_t i = 0; i < count; i += kLanes) {
        Store(target + i / 2, RoundToBfloat16(Load(source + i)));
      }
    }
  }

  void ReadyDown(Span rows, Span columns) const {
    if (!is_paired()) return;
    const int64_t pitch = pitch_, count = columns.size();
    const float* source = (*this)[rows.start] + columns.start;
    float* target = PairsDown(rows.start, columns.start);
    for (int64_t row = rows.start; row < rows.stop;
         row += 2, source += 2 * pitch, target += pitch) {
      for (int64_t i = 0; i < count; i += kLanes) {
        const Floats below = row + 1 < rows.stop ? Load(source + pitch + i) : Floats{};
        Store(target + i, RoundToPairs(Load(source + i), below));
      }
    }
  }

  // Where a paired one keeps an entry. Filling those needs no making ready.
  float* PairsAlong(int64_t row, int64_t column) const {
    return &pairs_along_[(row * pitch_ + column) / 2];
  }
  float* PairsDown(int64_t row, int64_t column) const {
    return &pairs_down_[row / 2 * pitch_ + column];
  }

 private:
  int64_t pitch_;
  bool paired_;
  Buffer<float> values_, pairs_along_, pairs_down_;
};

// Adds each lane's product: of two floats, or of two pairs of bfloat16.
template <bool kPaired>
JAXACLNN_INLINE Floats AddProduct(Floats a, Floats b, Floats sums) {
  if constexpr (kPaired) return DotPairs(a, b, sums);
  return MultiplyAdd(a, b, sums);
}

// Adds the word at `left`, in every lane, times each of `columns`.
template <bool kPaired, int kVectors>
JAXACLNN_INLINE void AddProducts(const float* left, const Floats (&columns)[kVectors],
                                 Floats (&sums)[kVectors]) {
  const Floats row = (Floats)(Load<uint32_t>(left) + Words{});  // a pair's bits are no float
  JAXACLNN_UNROLL
  for (int v = 0; v < kVectors; v++) sums[v] = AddProduct<kPaired>(row, columns[v], sums[v]);
}

// The height of the next tile when `left` rows remain. The last two share evenly.
constexpr int64_t TileHeight(int64_t left, int64_t most) {
  return left <= most ? left : std::min((left + 1) / 2, most);
}

enum class Mode { kStore, kAdd };

struct Product {
  Factor left, right;
  int64_t rows, columns, depth;  // the columns are rounded up to whole vectors
  Mode mode;
  float* target;
  int64_t target_pitch;
};

// About how many steps `Multiply` takes, over all its tiles.
inline int64_t StepsOf(int64_t rows, int64_t columns, int64_t depth, bool paired) {
  return CeilDiv(rows * CeilDiv(columns, kLanes), kSums) * (paired ? CeilDiv(depth, 2) : depth);
}

// Each entry is summed from zero in the order of the depth, so its bits do not depend on the sizes
// of the other two axes. `prefetcher` advances meanwhile.
void Multiply(const Product& product, Prefetcher& prefetcher);

}  // namespace jaxaclnn
