// The forward pass for sequences with one query, whose time is that of reading their pages.
//
// A head's features lie along the lanes, since there are too few rows to fill them. A job is a
// chunk of keys for all heads, so that it reads whole pages in order: first the keys, and then the
// values. Chunks start at multiples of their size and are merged in order, whatever the threads.

#include "attention/cpu/decode_tiles.h"
#include "attention/cpu/scores.h"

namespace jaxaclnn {
namespace {

constexpr int64_t kChunkKeys = 256;

struct Token {
  const Sequence* sequence = nullptr;
  Span chunks;  // their numbers in the queue
  std::atomic<int64_t> finished{0};
};

struct Chunk {
  Token* token;
  int64_t number;
  Span keys;
};

// Each chunk's softmax, for each head: [chunk * N + head].
struct Partials {
  Partials(int64_t rows, int64_t width)
      : sums(rows, RoundUp(width, kMixWidth)), row_max(rows), row_sum(rows) {}

  Matrix sums;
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
        weights_(problem.heads, PitchFor(kChunkKeys)) {
    staging_.Zero({0, kLanes});
  }

  void Work(Queue<Chunk>& queue) {
    for (const Chunk *chunk = queue.Take(), *next; chunk; chunk = next ? next : queue.Take()) {
      next = queue.TakeEarly();
      Begin(*chunk);
      int64_t next_slots[kLanes];
      FindSlots(next, next_slots);
      ForEachGroup(problem_.keys, problem_.values, slots_,
                   [&](Type type, const KeyRows& rows, int64_t first, int64_t head) {
                     ForGroup<Dots>(type, problem_.group, rows, {queries_[head], queries_.pitch()},
                                    {weights_[head] + first, weights_.pitch()});
                   });
      for (int64_t head = 0; head < problem_.heads; head++) Softmax(head);
      ForEachGroup(problem_.values, problem_.keys, next_slots,
                   [&](Type type, const KeyRows& rows, int64_t first, int64_t head) {
                     ForGroup<Mix>(type, problem_.group, rows,
                                   {weights_[head] + first, weights_.pitch()},
                                   {partials_.sums[first_row_ + head], partials_.sums.pitch()});
                   });
      if (++chunk->token->finished == chunk->token->chunks.size()) Merge(*chunk->token);
    }
  }

 private:
  // Those of the chunk's first keys, and -1 after its last.
  template <int64_t kCount>
  void FindSlots(const Chunk* chunk, int64_t (&slots)[kCount]) const {
    std::fill_n(slots, kCount, -1);
    for (int64_t i = 0; chunk && i < std::min(chunk->keys.size(), kCount); i++) {
      slots[i] = problem_.Slot(*chunk->token->sequence, chunk->keys.start + i);
    }
  }

  void Begin(const Chunk& chunk) {
    keys_ = chunk.keys;
    token_ = chunk.token->sequence->first_query;
    first_row_ = chunk.number * problem_.heads;
    FindSlots(&chunk, slots_);
    for (int64_t head = 0, depth = problem_.depth; head < problem_.heads; head++) {
      ReadRow(problem_.query, (token_ * problem_.heads + head) * depth, depth, queries_[head]);
      if (IsReadInPairs(problem_.keys)) Reorder<Unzip>(queries_[head], depth);
    }
    partials_.sums.Zero({first_row_, first_row_ + problem_.heads});
  }

  // Calls `body(type, rows, first key, first head)` for `kLanes` rows of `pool` and one key head at
  // a time, in place where they can be read so. Meanwhile the next ones are fetched.
  template <class Body>
  void ForEachGroup(const Pool& pool, const Pool& next_pool, const int64_t* next_slots, Body body) {
    const bool in_place = IsReadInPlace(pool);
    const int64_t bytes = pool.array.element_bytes(), row_bytes = pool.size * bytes;
    KeyRows rows = {
        {}, pool.size, prefetcher_, CeilDiv(kLanes * kLanes * bytes, kLineBytes * problem_.group)};
    for (int64_t first = 0; first < keys_.size(); first += kLanes) {
      prefetcher_.Clear();
      if (first + kLanes < keys_.size()) {
        pool.Fetch(slots_ + first + kLanes, kLanes, prefetcher_);
      } else {
        next_pool.Fetch(next_slots, kLanes, prefetcher_);
      }
      const char* tokens[kLanes];
      for (int lane = 0; lane < kLanes; lane++) tokens[lane] = pool.At(slots_[first + lane]);
      for (int64_t key_head = 0; key_head < problem_.key_heads; key_head++) {
        for (int lane = 0; lane < kLanes; lane++) {
          if (in_place && tokens[lane]) {
            rows.rows[lane] = tokens[lane] + key_head * row_bytes;
          } else {
            pool.Read(slots_[first + lane], key_head, staging_[lane]);
            rows.rows[lane] = reinterpret_cast<const char*>(staging_[lane]);
          }
        }
        body(in_place ? pool.array.type : Type::kFloat32, rows, first, key_head * problem_.group);
      }
    }
  }

  // As `Scoring`, with keys along the lanes.
  void Softmax(int64_t head) {
    float* weights = weights_[head];
    Ints lanes;
    for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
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
    float row_max = -kInfinity;
    for (int lane = 0; lane < kLanes; lane++) row_max = std::max(row_max, top[lane]);
    const Floats shift = ShiftFor(Splat(row_max));
    for (int64_t first = 0; first < keys_.size(); first += kLanes) {
      const Floats terms = Exp(Load(weights + first) - shift);
      sum += terms;
      Store(weights + first, terms);
    }
    partials_.row_max[first_row_ + head] = row_max;
    partials_.row_sum[first_row_ + head] = Fold(sum)[0];
  }

  void Merge(const Token& token) {
    const int64_t heads = problem_.heads, width = problem_.width;
    float* total = staging_[0];
    for (int64_t head = 0; head < heads; head++) {
      const Span rows = {token.chunks.start * heads + head, token.chunks.stop * heads};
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
        if (Any((Ints)(Load(total + i) - Load(total + i))))
          row_sum = kNan;  // a value was not finite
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
  Matrix weights_;  // [head, key]: the products, then the logits, then the weights

  Prefetcher prefetcher_;
  Span keys_;
  int64_t token_ = 0, first_row_ = 0, slots_[kChunkKeys];
};

}  // namespace

void Decode(const Problem& problem) {
  std::vector<Token> tokens(problem.decoding.size());
  std::vector<Chunk> chunks;
  double keys = 0;
  for (size_t i = 0; i < tokens.size(); i++) {
    Token& token = tokens[i];
    token.sequence = &problem.decoding[i];
    token.chunks.start = chunks.size();
    const Span seen = problem.KeysOf(*token.sequence, 0);
    int64_t start = seen.start;
    do {  // a token that sees nothing gets a chunk too, which writes its result
      const int64_t stop = std::max(std::min(RoundUp(start + 1, kChunkKeys), seen.stop), start);
      chunks.push_back({&token, int64_t(chunks.size()), {start, stop}});
      keys += stop - start;
      start = stop;
    } while (start < seen.stop);
    token.chunks.stop = chunks.size();
  }
  if (chunks.empty()) return;
  const Partials partials(chunks.size() * problem.heads, problem.width);
  const double cycles = keys * problem.heads * (problem.depth + problem.width) * 2 / kLanes;
  const int64_t threads = ThreadsFor(problem.call.pool, chunks.size(), cycles);
  Queue<Chunk> queue(std::move(chunks), threads);
  RunTogether(problem.call.pool, threads, [&] { DecodeWorker(problem, partials).Work(queue); });
}

}  // namespace jaxaclnn
