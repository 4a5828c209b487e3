#include "attention/cpu/tables.h"

namespace jaxaclnn {

static bool IsSet(const Array& flag) { return flag && *flag.as<uint8_t>(); }

Layout MaskLayout(const Call& call) {
  return IsSet(call.array("mask_at_corner")) ? Layout::kCorner : Layout(call.option("mask_layout"));
}

Layout BiasLayout(const Call& call) {
  return IsSet(call.array("bias_per_key")) ? Layout::kPerKey : Layout(call.option("bias_layout"));
}

TableRow Table::Locate(const Rows& rows, int64_t row) const {
  const Sequence& sequence = *rows.job->sequence;
  const int64_t heads = rows.problem.heads, head = rows.head[row], i = rows.position[row];
  const Shape& shape = array_.shape;
  const int64_t length = shape.back() * (kind_ == Kind::kBits ? 8 : 1);
  auto along = [&](int axis, int64_t at) { return std::clamp<int64_t>(at, 0, shape[axis] - 1); };
  if (layout_ == Layout::kCorner) return {along(0, i) * length, 0, length};
  if (layout_ == Layout::kPacked) {
    return {along(0, sequence.first_query + i) * length, sequence.first_key, length};
  }
  if (layout_ == Layout::kPerKey) {
    return {0, heads * sequence.first_key + head * sequence.keys, length};
  }
  if (layout_ == Layout::kRagged) {
    return {0, heads * sequence.earlier_pairs + (head * sequence.queries + i) * sequence.keys,
            length};
  }
  int64_t own = layout_ == Layout::kDiagonal ? i - (length - shape[2]) : i;
  int64_t square = along(0, sequence.number) * shape[1] + along(1, head);
  return {(square * shape[2] + along(2, own)) * length, -std::min<int64_t>(own, 0), length};
}

void Table::Read(const Rows& rows, int64_t vector, Span keys, Entries& entries) const {
  alignas(kLineBytes) float by_row[kLanes][kMostKeys];
  const int64_t count = keys.size(), padded = RoundUp(count, kLanes);
  for (int64_t lane = 0, row = vector * kLanes; lane < kLanes; lane++, row++) {
    int64_t read = row < rows.count ? count : 0;
    if (read && kind_ == Kind::kFloats) {
      ReadFloats(Locate(rows, row), keys, by_row[lane]);
    } else if (read) {
      uint8_t flags[kMostKeys];
      ReadFlags(Locate(rows, row), keys, flags);
      std::copy_n(flags, count, by_row[lane]);
    }
    std::fill(by_row[lane] + read, by_row[lane] + padded, 0.0f);
  }
  TransposeRows(by_row[0], sizeof by_row[0], count, reinterpret_cast<float*>(entries), kLanes);
}

Span Table::Trim(const Rows& rows, int64_t vector, Span keys) const {
  uint8_t flags[kMostKeys], shown[kMostKeys] = {};
  const Span own = rows.Of({vector, vector + 1});
  Span kept = {0, keys.size()};
  for (int64_t row = own.start; row < own.stop; row++) {
    ReadFlags(Locate(rows, row), keys, flags);
    for (int64_t i = 0; i < kept.stop; i++) shown[i] |= flags[i];
  }
  while (!kept.empty() && !shown[kept.stop - 1]) kept.stop--;
  while (!kept.empty() && !shown[kept.start]) kept.start++;
  return {keys.start + kept.start, keys.start + kept.stop};
}

void Table::ReadFlags(const TableRow& row, Span keys, uint8_t* __restrict flags) const {
  const uint8_t* bytes = array_.as<uint8_t>();
  const uint8_t hides = kind_ == Kind::kHides;
  const int64_t count = keys.size();
  if (kind_ == Kind::kBits) {
    for (int64_t i = 0; i < count; i++) {
      int64_t bit = row[keys.start + i];
      flags[i] = bytes[bit >> 3] >> (bit & 7) & 1;
    }
  } else if (row.Holds(keys)) {
    bytes += row[keys.start];
    for (int64_t i = 0; i < count; i++) flags[i] = (bytes[i] != 0) ^ hides;
  } else {
    for (int64_t i = 0; i < count; i++) flags[i] = (bytes[row[keys.start + i]] != 0) ^ hides;
  }
}

void Table::ReadFloats(const TableRow& row, Span keys, float* floats) const {
  if (row.Holds(keys)) {
    ReadRow(array_, row[keys.start], keys.size(), floats);
    return;
  }
  alignas(float) char gathered[kMostKeys * sizeof(float)];
  const int64_t bytes = array_.element_bytes();
  for (int64_t i = 0; i < keys.size(); i++) {
    std::memcpy(gathered + i * bytes, array_.address(row[keys.start + i]), bytes);
  }
  ReadRow({array_.type, gathered, {}}, 0, keys.size(), floats);
}

}  // namespace jaxaclnn
