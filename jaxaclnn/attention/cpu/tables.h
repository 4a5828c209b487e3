// Dense masks, biases and drop bits, read in the layout they came in, as in formula/tables.py.

#pragma once

#include "attention/cpu/rows.h"

namespace jaxaclnn {

// As in problem.py, and then a matrix in which every sequence starts at the top left.
enum class Layout { kPadded, kPacked, kPerKey, kRagged, kDiagonal, kCorner };

// The forms that a call's tables have with its lengths.
Layout MaskLayout(const Call& call);
Layout BiasLayout(const Call& call);

// One row's entries. A key beyond the table gets the nearest.
struct TableRow {
  int64_t first, shift, length;

  int64_t operator[](int64_t key) const {
    return first + std::clamp<int64_t>(key + shift, 0, length - 1);
  }

  bool Holds(Span keys) const { return keys.start + shift >= 0 && keys.stop + shift <= length; }
};

// A vector for each key of a block, with one row's entry in each lane.
using Entries = Floats[kMostKeys + kLanes];

class Table {
 public:
  enum class Kind { kShows, kHides, kBits, kFloats };

  Table(Array array, Kind kind, Layout layout)
      : array_(std::move(array)), kind_(kind), layout_(layout) {}

  explicit operator bool() const { return bool(array_); }

  TableRow Locate(const Rows& rows, int64_t row) const;

  // The entries for `keys`, from the first of `entries` on. A flag is 1 where the pair counts.
  void Read(const Rows& rows, int64_t vector, Span keys, Entries& entries) const;

  // `keys`, less those at either end that a mask hides from all the rows of `vector`.
  Span Trim(const Rows& rows, int64_t vector, Span keys) const;

 private:
  void ReadFlags(const TableRow& row, Span keys, uint8_t* flags) const;
  void ReadFloats(const TableRow& row, Span keys, float* floats) const;

  Array array_;
  Kind kind_;
  Layout layout_;
};

}  // namespace jaxaclnn
