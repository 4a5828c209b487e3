// The forward pass for sequences with one query, whose time is that of reading their pages.
//
// A head's features lie along the lanes, since there are too few rows to fill them. A job is a
// chunk of keys for all heads, so that it reads whole pages in order: first the keys, and then the
// values. Only where that leaves too few jobs does it take some heads. A token's chunks follow from
// the keys that it sees and are merged in order, whatever the threads.

#include "attention/cpu/decode_tiles.h"
#include "attention/cpu/scores.h"
#include "ffi/cpu/queue.h"

namespace jaxaclnn {
namespace {

constexpr int64_t kMostChunkKeys = 256;

// Short chunks are shared out more evenly, and long ones leave less to merge.
int64_t ChunkKeys(int64_t seen) { return seen <= 1024 ? 64 : seen <= 2048 ? 128 : kMostChunkKeys; }

// Appends the chunks of the keys that a token has `seen`, and returns their numbers. A token that
// sees nothing gets one too, which writes its result.
Span CutIntoChunks(Span seen, std::vector<Span>& keys) {
  const int64_t size = ChunkKeys(seen.size()), first = keys.size();
  int64_t start = seen.start;
  do {
    keys.push_back({start, std::max(std::min(RoundUp(start + 1, size), seen.stop), start)});
    start = keys.back().stop;
  } while (start < seen.stop);
  return {first, int64_t(keys.size())};
}

// Some key heads of one token.
struct Target {
  const Sequence* sequence = nullptr;
  Span key_heads, chunks;  // the latter are counted over all tokens
  std::atomic<int64_t> finished{0};
};

struct Chunk {
  Target* target;
  int64_t number;
  Span keys;
};

// Each chunk's softmax, for each head: [chunk * N + head].
struct Partials {
  Partials(const Problem& problem, int64_t rows)
      : sums(rows, RoundUp(problem.width, kMixWidth)),
        zeros(1, problem.key_heads * std::max(problem.depth, problem.width)),
        row_max(rows),
        row_sum(rows) {
    zeros.Zero({0, 1});
  }

  Matrix sums;
  Matrix zeros;  // stand for a token that is not there
  Buffer<float> row_max, row_sum;
};

bool IsReadInPlace(const Pool& pool) { return pool.is_plain() && pool.size % kMixWidth == 0; }

bool IsReadInPairs(const Pool& pool) {
  return IsReadInPlace(pool) && pool.array.type == Type::kBfloat16;
}

class DecodeWorker {
 public:
  DecodeWorker(const Problem& problem, const Partials& partials)
      : problem_(problem),
        partials_(partials),
        scale_(problem.call.option("scale")),
        cap_(problem.call.option("softcap")),
        slopes_(problem.call.array("slope")),
        diagonal_(problem.call.array("diagonal")),
        sinks_(problem.call.array("sinks")),
        out_(problem.call.array("out")),
        out_max_(problem.call.array("row_max")),
        out_sum_(problem.call.array("row_sum")),
        queries_(problem.heads, PitchFor(problem.depth)),
        staging_(kLanes, PitchFor(RoundUp(std::max(problem.depth, problem.width), kMixWidth))),
        weights_(problem.heads, PitchFor(kMostChunkKeys)),
        takes_pairs_(PairsFor(problem.query.type) && IsReadInPairs(problem.keys)) {
    staging_.Zero({0, kLanes});
  }

  void Work(Queue<Chunk>::Taker& chunks) {
    while (const Chunk* chunk = chunks.Take()) {
      Begin(*chunk, chunks.was_early());
      MultiplyKeys();
      for (int64_t head = heads().start; head < heads().stop; head++) Softmax(head);
      MixValues(chunks);
      if (++chunk->target->finished == chunk->target->chunks.size()) Merge(*chunk->target);
    }
  }

 private:
  Span heads() const {
    return {key_heads_.start * problem_.group, key_heads_.stop * problem_.group};
  }

  // Those of `count` keys from the chunk's first on, and -1 after its last.
  void FindSlots(const Chunk& chunk, int64_t count, int64_t* slots) const {
    const Span keys = {chunk.keys.start, std::min(chunk.keys.start + count, chunk.keys.stop)};
    problem_.pages.FindSlots(chunk.target->sequence->number, keys, slots);
    std::fill(slots + keys.size(), slots + count, -1);
  }

  void FetchStart(const Chunk& chunk) {
    int64_t slots[kLanes];
    FindSlots(chunk, kLanes, slots);
    problem_.keys.Fetch(slots, kLanes, chunk.target->key_heads, prefetcher_);
  }

  void Begin(const Chunk& chunk, bool was_fetched) {
    if (!was_fetched) {
      prefetcher_.Clear();
      FetchStart(chunk);
      prefetcher_.Fetch(prefetcher_.lines());
    }
    keys_ = chunk.keys;
    key_heads_ = chunk.target->key_heads;
    token_ = chunk.target->sequence->first_query;
    first_row_ = chunk.number * problem_.heads;
    FindSlots(chunk, RoundUp(keys_.size(), kLanes), slots_);
    partials_.sums.Zero({first_row_ + heads().start, first_row_ + heads().stop});
    if (std::exchange(target_, chunk.target) == chunk.target) return;
    for (int64_t head = heads().start, depth = problem_.depth; head < heads().stop; head++) {
      const int64_t first = (token_ * problem_.heads + head) * depth;
      if (takes_pairs_) {
        std::memcpy(queries_[head], problem_.query.address(first), 2 * depth);
      } else {
        ReadRow(problem_.query, first, depth, queries_[head]);
        if (IsReadInPairs(problem_.keys)) Reorder<Unzip>(queries_[head], depth);
      }
    }
  }

  void MultiplyKeys() {
    auto fetch_values = [&] { problem_.values.Fetch(slots_, kLanes, key_heads_, prefetcher_); };
    auto multiply = [&](auto format, const KeyRows& rows, int64_t first,
                        int64_t head) JAXACLNN_INLINE_LAMBDA {
      const HeadRows from = {queries_[head], queries_.pitch()};
      const HeadRows to = {weights_[head] + first, weights_.pitch()};
      if constexpr (kDotsPairs && std::is_same_v<decltype(format), Format<Type::kBfloat16>>) {
        if (takes_pairs_) return ForGroup<Dots<kDotsPairs>>(format, problem_.group, rows, from, to);
      }
      ForGroup<Dots<false>>(format, problem_.group, rows, from, to);
    };
    ForEachGroup(problem_.keys, fetch_values, multiply);
  }

  void MixValues(Queue<Chunk>::Taker& chunks) {
    auto fetch_next = [&] {
      if (const Chunk* next = chunks.TakeEarly()) FetchStart(*next);
    };
    auto mix = [&](auto format, const KeyRows& rows, int64_t first,
                   int64_t head) JAXACLNN_INLINE_LAMBDA {
      ForGroup<Mix>(format, problem_.group, rows, {weights_[head] + first, weights_.pitch()},
                    {partials_.sums[first_row_ + head], partials_.sums.pitch()});
    };
    ForEachGroup(problem_.values, fetch_next, mix);
  }

  // Calls `body(format, rows, first key, first head)` for `kLanes` rows of `pool` and one key head
  // at a time, in place where they can be read so. Meanwhile the next ones are fetched, and after
  // the last those that `fetch_sequel` queues.
  template <class Sequel, class Body>
  void ForEachGroup(const Pool& pool, Sequel fetch_sequel, Body body) {
    const bool in_place = IsReadInPlace(pool);
    const int64_t bytes = pool.array.element_bytes(), row_bytes = pool.size * bytes;
    const int64_t lines = CeilDiv(kLanes * row_bytes, kLineBytes);
    const int64_t spacing =
        CeilDiv(kLineBytes * bytes, (in_place ? bytes : 4) * PassesFor(problem_.group));
    const char *tokens[kLanes], *staged[kLanes];
    for (int lane = 0; lane < kLanes; lane++)
      staged[lane] = reinterpret_cast<const char*>(staging_[lane]);
    for (int64_t first = 0; first < keys_.size(); first += kLanes) {
      prefetcher_.Clear();
      if (first + kLanes < keys_.size()) {
        pool.Fetch(slots_ + first + kLanes, kLanes, key_heads_, prefetcher_);
      } else {
        fetch_sequel();
      }
      if (first + 2 * kLanes < keys_.size())
        pool.TouchMemoryPages(slots_ + first + 2 * kLanes, kLanes, key_heads_);
      for (int lane = 0; lane < kLanes; lane++) {
        const char* token = pool.At(slots_[first + lane]);
        tokens[lane] = token ? token : reinterpret_cast<const char*>(partials_.zeros[0]);
      }
      WithFormat(in_place ? pool.array.type : Type::kFloat32, [&](auto format) {
        for (int64_t key_head = key_heads_.start; key_head < key_heads_.stop; key_head++) {
          for (int lane = 0; !in_place && lane < kLanes; lane++)
            pool.Read(slots_[first + lane], key_head, staging_[lane]);
          const KeyRows rows = {in_place ? tokens : staged, in_place ? key_head * row_bytes : 0,
                                pool.size, prefetcher_.Claim<Cache::kFirst>(lines), spacing};
          body(format, rows, first, key_head * problem_.group);
        }
      });
    }
  }

  // As `Scoring`, with keys along the lanes.
  void Softmax(int64_t head) {
    float* weights = weights_[head];
    const Ints lanes = (Ints)LaneNumbers();
    Floats top = Splat(-kInfinity), sum = {};
    for (int32_t first = 0, count = keys_.size(); first < count; first += kLanes) {
      Floats dots = Load(weights + first);
      dots += dots - dots;  // NaN if the query or the key was not finite
      Floats logits = cap_ ? Tanh(dots * (scale_ / cap_)) * cap_ : dots * scale_;
      if (slopes_) {
        const uint32_t before = diagonal_.as<uint32_t>()[token_] - keys_.start - first;
        const Floats steps = __builtin_convertvector((Ints)(before - (Words)lanes), Floats);
        logits -= slopes_.as<float>()[head * problem_.tokens + token_] * Abs(steps);
      }
      logits = lanes + first < count ? logits : Splat(-kInfinity);
      top = Max(logits, top);
      Store(weights + first, logits);
    }
    const float row_max = Fold(top, [](Floats a, Floats b) { return Max(a, b); })[0];
    const Floats shift = ShiftFor(Splat(row_max));
    for (int64_t first = 0; first < keys_.size(); first += kLanes) {
      const Floats terms = Exp(Load(weights + first) - shift);
      sum += terms;
      Store(weights + first, terms);
    }
    partials_.row_max[first_row_ + head] = row_max;
    partials_.row_sum[first_row_ + head] = Fold(sum)[0];
  }

  void Merge(const Target& target) {
    const int64_t heads = problem_.heads, width = problem_.width;
    float* total = staging_[0];
    for (int64_t head = this->heads().start; head < this->heads().stop; head++) {
      const Span rows = {target.chunks.start * heads + head, target.chunks.stop * heads};
      const float sink = sinks_ ? sinks_.as<float>()[head] : -kInfinity;
      float row_max = sink;
      for (int64_t row = rows.start; row < rows.stop; row += heads) {
        row_max = std::max(row_max, partials_.row_max[row]);
      }
      const Floats shift = ShiftFor(Splat(row_max));
      float row_sum = Exp(sink - shift)[0];
      staging_.Zero({0, 1});
      for (int64_t row = rows.start; row < rows.stop; row += heads) {
        const Floats share = Exp(partials_.row_max[row] - shift);
        row_sum += share[0] * partials_.row_sum[row];
        for (int64_t i = 0; i < width; i += kLanes) {
          Store(total + i, MultiplyAdd(share, Load(partials_.sums[row] + i), Load(total + i)));
        }
      }
      for (int64_t i = 0; i < width; i += kLanes) {
        if (Any(NotFinite(Load(total + i)))) row_sum = kNan;  // a value was not finite
      }
      if (IsReadInPairs(problem_.values)) Reorder<ZipAll>(total, width);
      const int64_t slot = token_ * heads + head;
      const float factor = Reciprocal(row_sum);
      WriteRow(out_, slot * width, width, [&](int64_t i) { return Load(total + i) * factor; });
      out_max_.as<float>()[slot] = std::isnan(row_sum) ? kNan : row_max;
      out_sum_.as<float>()[slot] = row_sum;
    }
  }

  const Problem& problem_;
  const Partials& partials_;
  const float scale_, cap_;  // the latter is 0 without a cap
  const Array &slopes_, &diagonal_, &sinks_, &out_, &out_max_, &out_sum_;
  Matrix queries_, staging_;
  Matrix weights_;          // [head, key]: the products, then the logits, then the weights
  const bool takes_pairs_;  // of the query and the keys

  Prefetcher prefetcher_;
  const Target* target_ = nullptr;
  Span keys_, key_heads_;
  int64_t token_ = 0, first_row_ = 0, slots_[kMostChunkKeys];
};

}  // namespace

void Decode(const Problem& problem) {
  if (problem.decoding.empty()) return;
  std::vector<Span> keys, chunks_of_tokens;
  keys.reserve(16 * problem.decoding.size());
  for (const Sequence& sequence : problem.decoding)
    chunks_of_tokens.push_back(CutIntoChunks(problem.KeysOf(sequence, 0), keys));

  const ThreadPool& pool = problem.call.pool;
  const int64_t key_heads = problem.key_heads;
  const int64_t parts = std::min(CeilDiv(4 * (pool.threads - 1) + 1, keys.size()), key_heads);
  std::vector<Target> targets(problem.decoding.size() * parts);
  std::vector<Chunk> chunks;
  chunks.reserve(keys.size() * parts);
  for (int64_t i = 0; i < int64_t(targets.size()); i++) {
    Target& target = targets[i];
    target.sequence = &problem.decoding[i / parts];
    target.key_heads = {i % parts * key_heads / parts, (i % parts + 1) * key_heads / parts};
    target.chunks = chunks_of_tokens[i / parts];
    for (int64_t number = target.chunks.start; number < target.chunks.stop; number++)
      chunks.push_back({&target, number, keys[number]});
  }
  const double a_feature =
      kCyclesALine * problem.key.element_bytes() / kLineBytes + 1.0 * problem.group / kLanes;
  Queue<Chunk> queue(pool, std::move(chunks), [&](const Chunk& chunk) {
    return a_feature * chunk.keys.size() * chunk.target->key_heads.size() *
           (problem.depth + problem.width);
  });
  const Partials partials(problem, keys.size() * problem.heads);
  queue.Share([&](auto& taker) { DecodeWorker(problem, partials).Work(taker); });
}

}  // namespace jaxaclnn
