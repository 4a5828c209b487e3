// Prepares the arrays that a call writes.

#pragma once

#include <sys/mman.h>

#include "ffi/cpu/threads.h"

namespace jaxaclnn {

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

}  // namespace jaxaclnn
