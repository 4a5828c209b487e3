// Memory that a kernel works in.

#pragma once

#include <memory>
#include <new>

#include "ffi/cpu/vectors.h"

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

}  // namespace jaxaclnn
