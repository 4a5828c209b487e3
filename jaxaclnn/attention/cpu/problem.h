// An attention call, and the jobs that it is cut into.
//
// A *row* is a query token with one of the heads that share a key head, so that those heads share
// each block of keys too. Rows lie along the lanes of a vector, which makes the softmax
// elementwise. Keys are counted inside their sequence. Nothing that is computed spans two
// sequences.

#pragma once

#include "attention/cpu/pages.h"
#include "ffi/cpu/matrix.h"

namespace jaxaclnn {

// The rows that meet a block at once.
constexpr int kStripVectors = kLanes == 16 ? 4 : 3, kStrip = kStripVectors * kLanes;
constexpr int kMostKeys = 128;  // of a block

struct Sequence {
  int64_t number, first_query, queries, first_key, keys;
  int64_t earlier_pairs;  // of a query and a key, in the sequences before it
};

// Some rows of one sequence and key head.
struct Job {
  const Sequence* sequence;
  int64_t key_head;
  Span rows;
  Span keys;  // those that any of its rows sees
};

struct Problem {
  explicit Problem(const Call& call);

  Span KeysOf(const Sequence& sequence, int64_t position) const {
    auto inside = [&](const Array& edges) {
      int64_t edge = edges.as<int32_t>()[sequence.first_query + position];
      return std::clamp<int64_t>(edge - sequence.first_key, 0, sequence.keys);
    };
    return {inside(start), inside(stop)};
  }

  Span KeysOfRows(const Sequence& sequence, Span rows) const;

  // The place of a key along the first axis of the keys and the values, or -1 on a bad page.
  int64_t Slot(const Sequence& sequence, int64_t key) const {
    return pages ? pages.Slot(sequence.number, key) : sequence.first_key + key;
  }

  // The place of a packed key among all [Tkv, Nkv].
  int64_t KeySlot(const Job& job, int64_t key) const {
    return (job.sequence->first_key + key) * key_heads + job.key_head;
  }

  // The parts of `array`, [Tq, N, size] or [Tkv, Nkv, size], that belong to `job`.
  Region RowsIn(const Array& array, const Job& job) const;
  Region KeysIn(const Array& array, const Job& job, Span keys) const;

  // The longest sequences come first, and in each its last rows, so that threads end together.
  // `threads` heads take turns: few enough for the cache, and enough that neighbours seldom wait.
  std::vector<Job> Jobs(int64_t most_rows, int64_t threads) const;
  double CyclesOf(const Job& job) const;  // in the forward pass

  const Call& call;
  const Array &query, &key, &value, &start, &stop;
  const int64_t tokens, heads, key_heads, group, depth, width;  // the sizes of a key and a value
  const Pool keys, values;
  const PageTable pages;  // if it is there, every `first_key` is 0
  const bool paired;
  std::vector<Sequence> sequences, decoding;  // the latter are for `Decode`
  int64_t live_queries = 0, live_keys = 0;
};

void Forward(const Problem& problem);
void Decode(const Problem& problem);
void Backward(const Problem& problem);

}  // namespace jaxaclnn
