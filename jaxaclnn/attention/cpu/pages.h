// A pool of keys or values, and the table that says where a sequence's lie in it.

#pragma once

#include "ffi/cpu/matrix.h"

namespace jaxaclnn {

// Keys or values [slots, Nkv, size]: packed sequences, or a pool of pages, which may be FP8.
class Pool {
 public:
  Pool(const Call& call, const std::string& name)
      : array(call.array(name)),
        size(array.shape[2]),
        slot_bytes_(array.shape[1] * size * array.element_bytes()),
        scales_(call.array(name + "_scale")),
        mantissa_bits_(array.type == Type::kByte ? call.option(name + "_mantissa_bits") : 0) {}

  // Whether bfloat16 holds each real value.
  bool fits_bfloat16() const {
    return !scales_ && (array.type == Type::kBfloat16 || mantissa_bits_);
  }

  // As `ReadRow`, times the head's scale. A slot of -1 holds zeros.
  JAXACLNN_INLINE bool Read(int64_t slot, int64_t head, float* target) const {
    if (slot < 0) return std::fill_n(target, RoundUp(size, kLanes), 0.0f), true;
    const int64_t first = (slot * array.shape[1] + head) * size;
    const bool finite =
        mantissa_bits_ ? ReadFloat8(first, target) : ReadRow(array, first, size, target);
    return scales_ ? Scale(scales_.as<float>()[head], target) : finite;
  }

  // Whether `Format` reads the real values.
  bool is_plain() const { return !scales_ && !mantissa_bits_; }

  // Null for a slot of -1.
  const char* At(int64_t slot) const {
    return slot < 0 ? nullptr : array.as<char>() + slot * slot_bytes_;
  }

  // Queues some heads of `count` slots.
  void Fetch(const int64_t* slots, int64_t count, Span heads, Prefetcher& prefetcher) const {
    const int64_t bytes = size * array.element_bytes();
    for (int64_t start = 0, stop = 1; start < count; start = stop++) {
      if (slots[start] < 0) continue;
      while (stop < count && slots[stop] == slots[stop - 1] + 1) stop++;
      prefetcher.Add({At(slots[start]) + heads.start * bytes, slot_bytes_, stop - start,
                      heads.size() * bytes});
    }
  }

  // One line in every 4 KiB, so that their addresses are translated before `Fetch` comes to them.
  void TouchMemoryPages(const int64_t* slots, int64_t count, Span heads) const {
    const int64_t skipped = heads.start * size * array.element_bytes();
    const int64_t step = std::max<int64_t>(4096 / std::max<int64_t>(slot_bytes_, 1), 1);
    for (int64_t i = 0; i < count; i += step)
      Prefetcher::Touch(reinterpret_cast<uintptr_t>(At(slots[i])) + skipped);
  }

  const Array& array;
  const int64_t size;

 private:
  bool ReadFloat8(int64_t first, float* target) const {
    return ReadVectors<8>(array.address(first), size, target, [&](const char* bytes) {
      return mantissa_bits_ == 3 ? ReadE4m3(bytes) : ReadE5m2(bytes);
    });
  }

  bool Scale(float scale, float* row) const {
    Ints not_finite = {};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats x = Load(row + i) * scale;
      Store(row + i, x);
      not_finite |= NotFinite(x);
    }
    return !Any(not_finite);
  }

  const int64_t slot_bytes_;
  const Array& scales_;
  const int mantissa_bits_;  // 0 unless it is FP8
};

class PageTable {
 public:
  explicit PageTable(const Call& call)
      : table_(call.array("page_table")),
        size_(table_ ? call.option("page_size") : 1),
        pages_(call.array("key").shape[0] / size_) {}

  explicit operator bool() const { return bool(table_); }
  int64_t capacity() const { return table_.shape[1] * size_; }

  // For a key within the capacity; -1 if its page does not exist.
  int64_t Slot(int64_t sequence, uint32_t key) const {
    const int64_t page = table_.as<int32_t>()[sequence * table_.shape[1] + key / size_];
    return page < 0 || page >= pages_ ? -1 : page * size_ + key % size_;
  }

  // Those of a run of keys.
  void FindSlots(int64_t sequence, Span keys, int64_t* slots) const {
    for (uint32_t key = keys.start; key < keys.stop;) {
      const int64_t first = Slot(sequence, key);
      const int64_t count = std::min<int64_t>(size_ - key % size_, keys.stop - key);
      for (int64_t i = 0; i < count; i++) *slots++ = first < 0 ? -1 : first + i;
      key += count;
    }
  }

 private:
  const Array& table_;
  const uint32_t size_;
  const int64_t pages_;
};

// Copies each of "rows" to its entry of "slots" in "pages".
inline void WritePages(const Call& call) {
  const Array &pool = call.array("pages"), &rows = call.array("rows"), &slots = call.array("slots");
  const int64_t size = rows.shape[1] * rows.shape[2],
                room = pool.size() / std::max<int64_t>(size, 1);
  for (int64_t row = 0; row < rows.shape[0]; row++) {
    const int64_t slot = slots.as<int32_t>()[row];
    if (slot < 0 || slot >= room) continue;
    std::memcpy(pool.address(slot * size), rows.address(row * size), size * pool.element_bytes());
  }
}

}  // namespace jaxaclnn
