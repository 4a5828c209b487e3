// Scratch memory, filling outputs, and fetching ahead.

#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>

#include "ffi/cpu/threads.h"

namespace jaxaclnn {

// A thread's own room for small buffers, which the heap would take microseconds to find. It starts
// over when all have been given back.
class Arena {
 public:
  static Arena& OfThisThread() {
    static thread_local Arena arena;
    return arena;
  }

  // Null if they do not fit.
  void* Take(int64_t bytes) {
    if (used_ + bytes >= kBytes) return nullptr;
    if (!memory_) memory_.reset(new Line[kBytes / kLineBytes]);
    taken_++;
    return &memory_[std::exchange(used_, RoundUp(used_ + bytes, kLineBytes)) / kLineBytes];
  }

  void GiveOneBack() {
    if (--taken_ == 0) used_ = 0;
  }

 private:
#ifdef __SANITIZE_ADDRESS__  // which sees only the heap's bounds
  static constexpr int64_t kBytes = 0;
#else
  static constexpr int64_t kBytes = 512 * 1024;
#endif
  struct alignas(kLineBytes) Line {
    char bytes[kLineBytes];
  };

  std::unique_ptr<Line[]> memory_;
  int64_t used_ = 0, taken_ = 0;
};

// Starts on a cache line, and holds anything at first. The thread that makes it must also end it.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t size) {
    Arena& arena = Arena::OfThisThread();
    void* own = arena.Take(size * sizeof(T));
    data_ = {static_cast<T*>(own ? own : operator new(size * sizeof(T), kAlign)),
             {own ? &arena : nullptr}};
  }

  T* data() const { return data_.get(); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  static constexpr std::align_val_t kAlign{kLineBytes};
  struct Free {
    void operator()(T* data) const { arena ? arena->GiveOneBack() : operator delete(data, kAlign); }

    Arena* arena;
  };
  std::unique_ptr<T, Free> data_{nullptr, Free{}};
};

// A pitch for rows of `count` floats: an odd number of lines, so that they spread over the cache.
constexpr int64_t PitchFor(int64_t count) {
  constexpr int64_t kLine = kLineBytes / 4;
  return (CeilDiv(count, kLine) | 1) * kLine;
}

// A large output is fresh from the system, and touching it 4 KiB at a time can take as long as
// computing it.
inline void AskForLargePages([[maybe_unused]] const Array& output) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 2 << 20;
  int64_t skipped = -reinterpret_cast<uintptr_t>(output.data) % kPage;
  int64_t bytes = output ? (output.size() * output.element_bytes() - skipped) / kPage * kPage : 0;
  if (bytes > 0) madvise(output.as<char>() + skipped, bytes, MADV_HUGEPAGE);
#endif
}

// Zeroes `array`, if it is there, from `first_row` on along its first axis.
inline void ZeroFrom(const ThreadPool& pool, const Array& array, int64_t first_row) {
  if (!array || first_row >= array.shape[0]) return;
  constexpr int64_t kPiece = 2 << 20;
  int64_t first = array.size() / array.shape[0] * first_row;
  int64_t bytes = (array.size() - first) * array.element_bytes();
  std::atomic<int64_t> taken{0};
  RunTogether(pool, ThreadsFor(pool, CeilDiv(bytes, kPiece), bytes / 8.0), [&] {
    for (int64_t start; (start = taken.fetch_add(kPiece)) < bytes;) {
      std::memset(array.address(first) + start, 0, std::min(kPiece, bytes - start));
    }
  });
}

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
