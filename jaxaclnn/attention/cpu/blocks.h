// A block of keys: which of them each vector of rows needs, and their copies in scratch memory.

#pragma once

#include "attention/cpu/tables.h"

namespace jaxaclnn {

// Blocks start at multiples of their size, whatever the job, so that sums have one order. An empty
// run of keys may get a block too: like the keys, neither edge may move backwards.
inline Span BlocksOf(Span keys, int64_t size) {
  return {keys.start / size, CeilDiv(keys.stop, size)};
}

// Widens `keys` to multiples of 8, which suit the tiles. The last key of all gets only a partner.
inline Span Aligned(Span keys, const Sequence& sequence) {
  return {keys.start / 8 * 8, std::min(RoundUp(keys.stop, 8), RoundUp(sequence.keys, 2))};
}

// The keys of a block that are computed for each vector of rows. Neither edge moves backwards, so
// the pairs form a staircase, and few beyond a causal mask's diagonal are computed.
class Stairs {
 public:
  explicit Stairs(int64_t most_rows) : keys_(most_rows / kLanes) {}

  Span operator[](int64_t vector) const { return keys_[vector]; }

  // Returns whether any of `vectors` sees a key.
  bool Find(const Rows& rows, const Table& mask, Span vectors, Span block) {
    int64_t stop = block.start;
    for (int64_t v = vectors.start; v < vectors.stop; v++) {
      Span own = rows.Of({v, v + 1});
      Span keys = {std::max<int64_t>(rows.start[own.start], block.start),
                   std::min<int64_t>(rows.stop[own.stop - 1], block.stop)};
      if (mask && !keys.empty()) keys = mask.Trim(rows, v, keys);
      keys = keys.empty() ? Span{block.stop, block.start} : Aligned(keys, *rows.job->sequence);
      stop = std::max(stop, keys.stop);
      keys_[v] = {keys.start, stop};
    }
    for (int64_t v = vectors.stop - 1; v > vectors.start; v--) {
      keys_[v - 1].start = std::min(keys_[v - 1].start, keys_[v].start);
    }
    return stop > block.start;
  }

  // Calls `body(keys, the vectors that have them)` for each step, in the order of the keys.
  template <class Body>
  void ForEachStep(Span vectors, Body body) const {
    Span active = {vectors.start, vectors.start};
    for (int64_t key = keys_[vectors.start].start;;) {
      while (active.stop < vectors.stop && keys_[active.stop].start <= key) active.stop++;
      while (active.start < active.stop && keys_[active.start].stop <= key) active.start++;
      if (active.start == vectors.stop) return;
      int64_t next = active.stop < vectors.stop ? keys_[active.stop].start : INT64_MAX;
      if (!active.empty()) {
        next = std::min(next, keys_[active.start].stop);
        body(Span{key, next}, active);
      }
      key = next;
    }
  }

  // Calls `body(keys, vectors)` for each run of vectors that have the same keys, with all of those.
  template <class Body>
  void ForEachRun(Span vectors, Body body) const {
    for (int64_t first = vectors.start, v = first; first < vectors.stop; first = v) {
      const Span keys = keys_[first];
      while (v < vectors.stop && keys_[v].start == keys.start && keys_[v].stop == keys.stop) v++;
      if (!keys.empty()) body(keys, Span{first, v});
    }
  }

 private:
  Buffer<Span> keys_;
};

// A head's rows lie a multiple of 4 KiB apart in most inputs, which would defeat the cache.
struct Block {
  Block(const Problem& problem, int64_t size)
      : keys(size, PitchFor(problem.depth), problem.paired),
        values(size, PitchFor(problem.width), problem.paired) {}

  // Copies what `job` needs of `block`, and returns those rows of the copies. Since 0 x NaN is NaN,
  // a key or value that is not finite leaves a value of zeros and a key filled with `if_bad`.
  Span Fill(const Problem& problem, const Job& job, Span block, float if_bad) {
    Span needed = Aligned(job.keys, *job.sequence);
    needed = {std::max(needed.start, block.start), std::min(needed.stop, block.stop)};
    for (int64_t key = needed.start; key < needed.stop; key++) {
      const bool exists = key < job.sequence->keys;
      if (key + kRowsAhead < job.keys.stop) Touch(problem, job, key + kRowsAhead);
      const int64_t row = key - block.start, slot = exists ? problem.Slot(*job.sequence, key) : -1;
      if (!exists || !problem.keys.Read(slot, job.key_head, keys[row]) ||
          !problem.values.Read(slot, job.key_head, values[row])) {
        std::fill_n(keys[row], keys.pitch(), exists ? if_bad : 0);
        values.Zero({row, row + 1});
      }
    }
    return {needed.start - block.start, needed.stop - block.start};
  }

  static JAXACLNN_INLINE void Touch(const Problem& problem, const Job& job, int64_t key) {
    const int64_t slot = problem.Slot(*job.sequence, key);
    if (slot < 0) return;
    TouchRow(problem.key, slot * problem.key_heads + job.key_head);
    TouchRow(problem.value, slot * problem.key_heads + job.key_head);
  }

  Matrix keys, values;
};

// Queues the keys and values that `job` needs of the `number`-th block.
inline void FetchBlock(const Problem& problem, const Job& job, int64_t number, int64_t size,
                       Prefetcher& prefetcher) {
  Span keys = {std::max(job.keys.start, number * size),
               std::min(job.keys.stop, (number + 1) * size)};
  prefetcher.Add(problem.KeysIn(problem.key, job, keys));
  prefetcher.Add(problem.KeysIn(problem.value, job, keys));
}

}  // namespace jaxaclnn
