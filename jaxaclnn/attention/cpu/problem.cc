#include "attention/cpu/problem.h"

namespace jaxaclnn {

// With more heads to a key head, one token's rows fill the lanes.
constexpr int64_t kMostDecodingGroup = 16;

Problem::Problem(const Call& call)
    : call(call),
      query(call.array("query")),
      key(call.array("key")),
      value(call.array("value")),
      start(call.array("start")),
      stop(call.array("stop")),
      tokens(query.shape[0]),
      heads(query.shape[1]),
      key_heads(key.shape[1]),
      group(heads / key_heads),
      depth(key.shape[2]),
      width(value.shape[2]),
      keys(call, "key"),
      values(call, "value"),
      pages(call),
      paired(PairsFor(query.type) && keys.fits_bfloat16() && values.fits_bfloat16()) {
  const Array &query_offsets = call.array("query_offsets"),
              &key_offsets = call.array("key_offsets");
  const Array& key_counts = call.array("key_counts");
  for (int64_t i = 1, pairs = 0; i < query_offsets.size(); i++) {
    int64_t query_end = std::clamp<int64_t>(query_offsets.as<int32_t>()[i], live_queries, tokens);
    Sequence sequence = {i - 1, live_queries, query_end - live_queries, live_keys, 0, pairs};
    live_queries = query_end;
    if (pages) {
      sequence.keys = std::clamp<int64_t>(key_counts.as<int32_t>()[i - 1], 0, pages.capacity());
      const bool decodes = sequence.queries == 1 && group <= kMostDecodingGroup;
      if (sequence.queries) (decodes ? decoding : sequences).push_back(sequence);
      continue;
    }
    live_keys = std::clamp<int64_t>(key_offsets.as<int32_t>()[i], live_keys, key.shape[0]);
    sequence.keys = live_keys - sequence.first_key;
    if (sequence.queries || sequence.keys) sequences.push_back(sequence);
    pairs += sequence.queries * sequence.keys;
  }
  std::stable_sort(sequences.begin(), sequences.end(), [](const Sequence& a, const Sequence& b) {
    return a.queries * a.keys > b.queries * b.keys;
  });
}

Span Problem::KeysOfRows(const Sequence& sequence, Span rows) const {
  if (rows.empty()) return {};
  // Ranges never move backwards.
  return {KeysOf(sequence, rows.start / group).start,
          KeysOf(sequence, (rows.stop - 1) / group).stop};
}

Region Problem::RowsIn(const Array& array, const Job& job) const {
  int64_t size = array.shape[2], bytes = size * array.element_bytes();
  int64_t first = job.rows.start / group, slot = (job.sequence->first_query + first) * heads;
  return {array.address((slot + job.key_head * group) * size), heads * bytes,
          CeilDiv(job.rows.stop, group) - first, group * bytes};
}

Region Problem::KeysIn(const Array& array, const Job& job, Span keys) const {
  if (keys.empty() || pages) return {};
  int64_t size = array.shape[2], bytes = size * array.element_bytes();
  return {array.address(KeySlot(job, keys.start) * size), key_heads * bytes, keys.size(), bytes};
}

std::vector<Job> Problem::Jobs(int64_t most_rows, int64_t threads) const {
  std::vector<Job> jobs;
  for (const Sequence& sequence : sequences) {
    int64_t total = sequence.queries * group, size = EvenSize(total, most_rows, kStrip);
    for (int64_t first_head = 0; first_head < key_heads; first_head += threads) {
      // A sequence with keys alone gets one job too, since they have a gradient.
      for (int64_t first = std::max<int64_t>(total - 1, 0) / size * size; first >= 0;
           first -= size) {
        const Span rows = {first, std::min(first + size, total)};
        const Span keys = KeysOfRows(sequence, rows);
        for (int64_t head = first_head; head < std::min(first_head + threads, key_heads); head++) {
          jobs.push_back({&sequence, head, rows, keys});
        }
      }
    }
  }
  return jobs;
}

double Problem::CyclesOf(const Job& job) const {
  const double pairs = (job.rows.size() + kLanes) * (job.keys.size() + 1.0);
  return pairs * (depth + width + 16) / (2 * kLanes);
}

void Run(const Call& call) {
  if (call.pass == "write") return WritePages(call);
  (call.pass == "forward" ? Forward : Backward)(Problem(call));
}

}  // namespace jaxaclnn
