// Copies blocks of an array to the corner of a matrix, as factors. Pairs of bfloat16 go straight.
//
// The array's own matrix starts at element `first`.

#pragma once

#include "ffi/cpu/matrix.h"

namespace jaxaclnn {

inline Region RegionOf(const Array& array, int64_t first, Span rows, Span columns) {
  if (rows.empty()) return {};
  const int64_t pitch = array.shape.back(), bytes = array.element_bytes();
  return {array.address(first + rows.start * pitch + columns.start), pitch * bytes, rows.size(),
          columns.size() * bytes};
}

// As floats only.
inline void ReadBlock(const Array& array, int64_t first, Span rows, Span columns,
                      const Matrix& target) {
  const int64_t pitch = array.shape.back();
  for (int64_t row = rows.start; row < rows.stop; row++) {
    ReadRow(array, first + row * pitch + columns.start, columns.size(), target[row - rows.start]);
  }
}

// Whether the columns are whole vectors of the pairs that `target` holds.
inline bool GoesStraight(const Array& array, Span columns, const Matrix& target) {
  return target.is_paired() && array.type == Type::kBfloat16 && columns.size() % (2 * kLanes) == 0;
}

// For `Matrix::Along`.
inline void ReadAlong(const Array& array, int64_t first, Span rows, Span columns,
                      const Matrix& target) {
  if (!GoesStraight(array, columns, target)) {
    ReadBlock(array, first, rows, columns, target);
    return target.ReadyAlong({0, rows.size()}, {0, columns.size()});
  }
  const Region source = RegionOf(array, first, rows, columns);
  for (int64_t row = 0; row < source.rows; row++) {
    float* pairs = target.PairsAlong(row, 0);
    for (int64_t i = 0; i < source.bytes; i += kVectorBytes)
      Store(pairs + i / 4, Load(source.first + row * source.pitch + i));
  }
}

// For `Matrix::Down`.
inline void ReadDown(const Array& array, int64_t first, Span rows, Span columns,
                     const Matrix& target) {
  if (!GoesStraight(array, columns, target)) {
    ReadBlock(array, first, rows, columns, target);
    return target.ReadyDown({0, rows.size()}, {0, columns.size()});
  }
  const Region source = RegionOf(array, first, rows, columns);
  for (int64_t row = 0; row < source.rows; row += 2) {
    const char* upper = source.first + row * source.pitch;
    float* pairs = target.PairsDown(row, 0);
    for (int64_t i = 0; i < source.bytes; i += kVectorBytes, pairs += 2 * kLanes) {
      const Shorts above = Load<Shorts>(upper + i);
      const Shorts below =
          row + 1 < source.rows ? Load<Shorts>(upper + source.pitch + i) : Shorts{};
      Store(pairs, Shuffle<Zip<2 * kLanes, 0>>(above, below));
      Store(pairs + kLanes, Shuffle<Zip<2 * kLanes, 1>>(above, below));
    }
  }
}

// For `Matrix::Down`, with the array's rows as its columns. It does nothing, and says so, unless
// the block is whole squares of the words that `target` holds.
inline bool TryToReadTurned(const Array& array, int64_t first, Span rows, Span columns,
                            const Matrix& target) {
  const Region source = RegionOf(array, first, rows, columns);
  const Type type = target.is_paired() ? Type::kBfloat16 : Type::kFloat32;
  if (array.type != type || source.rows % kLanes || source.bytes % kVectorBytes) return false;
  float* words = target.is_paired() ? target.PairsDown(0, 0) : target[0];
  for (int64_t row = 0; row < source.rows; row += kLanes) {
    TransposeRows(source.first + row * source.pitch, source.pitch, source.bytes / 4, words + row,
                  target.pitch());
  }
  return true;
}

}  // namespace jaxaclnn
