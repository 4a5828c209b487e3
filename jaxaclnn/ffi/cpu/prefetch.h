// Fetches memory into the caches before it is needed.

#pragma once

#include <algorithm>

#include "ffi/cpu/call.h"
#include "ffi/cpu/vectors.h"

namespace jaxaclnn {

// Rows of `bytes` each, `pitch` bytes apart.
struct Region {
  const char* first = nullptr;
  int64_t pitch = 0, rows = 0, bytes = 0;
};

// Asks for one row of `array`, along its last axis, to be brought to the first cache.
JAXACLNN_INLINE void TouchRow(const Array& array, int64_t row) {
  const int64_t bytes = array.shape.back() * array.element_bytes();
  const char* first = array.as<char>() + row * bytes;
  for (int64_t i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(first + i);
}

enum class Cache { kSecond = 2, kFirst = 3 };  // as `__builtin_prefetch` numbers them

// Brings what is needed next into the cache, a few lines at a time between pieces of arithmetic.
// The processor does not see such short rows coming, and stalls if it is asked for many at once.
class Prefetcher {
 public:
  void Clear() {
    next_ = stop_ = added_ = begun_ = lines_ = current_.rows = 0;
    pace_ = 0.125;
  }

  // Makes `ListFor` hand out all that was added in so many steps of arithmetic.
  void SpreadOver(int64_t steps) { pace_ = float(lines_) / steps; }

  // Lists the lines that are due in `steps`, for the caller to `Touch`, and returns how many. Those
  // beyond `most` are fetched at once. The list's first entry is always set.
  JAXACLNN_INLINE int64_t ListFor(int64_t steps, int64_t most, uintptr_t* list) {
    const int64_t due = pace_ * steps + 0.99f, wanted = std::min(due, most);
    if (due > most) Fetch(due - most);
    list[0] = reinterpret_cast<uintptr_t>(this);
    int64_t count = 0;
    while (count < wanted && (next_ < stop_ || NextRow())) {
      const uintptr_t stop = std::min<uintptr_t>(stop_, next_ + (wanted - count) * kLineBytes);
      for (uintptr_t line = std::exchange(next_, stop); line < stop; line += kLineBytes)
        list[count++] = line;
    }
    return count;
  }

  // At most how many were added.
  int64_t lines() const { return lines_; }

  void Add(Region region) {
    if (added_ == kMostRegions || region.rows <= 0) return;
    if (region.pitch == region.bytes) region = {region.first, 0, 1, region.rows * region.bytes};
    regions_[added_++] = region;
    lines_ += region.rows * (CeilDiv(region.bytes, kLineBytes) + 1);
  }

  // For a caller that spreads them more finely: it passes `lines` from the result on to `Touch`.
  template <Cache kCache = Cache::kSecond>
  JAXACLNN_INLINE uintptr_t Claim(int64_t lines) {
    if (next_ + lines * kLineBytes <= stop_)
      return std::exchange(next_, next_ + lines * kLineBytes);
    FetchAcrossRows<kCache>(lines);
    return reinterpret_cast<uintptr_t>(this);  // which is in the cache already
  }

  template <Cache kCache = Cache::kSecond>
  static JAXACLNN_INLINE void Touch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, int(kCache));
  }

  template <Cache kCache = Cache::kSecond>
  JAXACLNN_INLINE void Fetch(int64_t lines) {
    if (next_ + lines * kLineBytes > stop_) return FetchAcrossRows<kCache>(lines);
    for (int64_t line = 0; line < lines; line++) Touch<kCache>(next_ + line * kLineBytes);
    next_ += lines * kLineBytes;
  }

  template <int kLines, Cache kCache>
  JAXACLNN_INLINE void Fetch() {
    const uintptr_t first = Claim<kCache>(kLines);
    JAXACLNN_UNROLL
    for (int line = 0; line < kLines; line++) Touch<kCache>(first + line * kLineBytes);
  }

 private:
  template <Cache kCache>
  __attribute__((noinline)) void FetchAcrossRows(int64_t lines) {
    while (lines > 0 && (next_ < stop_ || NextRow())) {
      const int64_t here = std::min<int64_t>(lines, (stop_ - next_) / kLineBytes);
      Fetch<kCache>(here);
      lines -= here;
    }
  }

  bool NextRow() {
    if (current_.rows > 1) {
      current_.rows--;
      current_.first += current_.pitch;
    } else if (begun_ < added_) {
      current_ = regions_[begun_++];
    } else {
      return false;
    }
    const uintptr_t first = reinterpret_cast<uintptr_t>(current_.first);
    next_ = first / kLineBytes * kLineBytes;
    stop_ = RoundUp(first + current_.bytes, kLineBytes);
    return true;
  }

  static constexpr int kMostRegions = 8;
  uintptr_t next_ = 0, stop_ = 0;
  Region current_, regions_[kMostRegions];
  int64_t added_ = 0, begun_ = 0, lines_ = 0;
  float pace_ = 0.125;  // lines a step
};

}  // namespace jaxaclnn
