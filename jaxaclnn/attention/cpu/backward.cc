// The backward pass: recomputes each block's weights from the rows' statistics, once for all of
// the gradients. That of the sinks is left to the caller.

#include "attention/cpu/chains.h"
#include "attention/cpu/scores.h"
#include "ffi/cpu/outputs.h"
#include "ffi/cpu/queue.h"

namespace jaxaclnn {
namespace {

constexpr int64_t kBackwardKeys = 64;

// The rows of a job. More of them share each copy of a block, but leave fewer jobs to share out.
// They set the order of sums, so they do not follow the number of threads.
int64_t BackwardRows(const Problem& problem) {
  // With a bias's gradient, a job keeps a number for each pair.
  if (problem.call.array("d_bias")) return RoundUp(48, kStrip);
  return RoundUp(std::clamp<int64_t>(problem.live_queries * problem.heads / 64, 192, 576), kStrip);
}

// The gradient of keys or of values.
struct KeyGradient {
  KeyGradient(const Call& call, const std::string& name)
      : out(call.array("d_" + name)),
        sums(out.type == Type::kFloat32 ? out : call.array(name + "_sums")),
        size(out.shape[2]),
        block(kBackwardKeys, PitchFor(size)) {}

  void Add(int64_t row, int64_t slot, bool is_first, bool is_last) const {
    float* own = block[row];
    const float* earlier = sums.as<float>() + slot * size;
    const int64_t whole = is_first ? 0 : size / kLanes * kLanes;
    for (int64_t i = whole; !is_first && i < size; i++) own[i] += earlier[i];
    WriteRow(is_last ? out : sums, slot * size, size, [=](int64_t i) {
      return i < whole ? Load(own + i) + Load(earlier + i) : Load(own + i);
    });
  }

  // For an `Add` that is soon to come.
  JAXACLNN_INLINE void Touch(int64_t slot, bool is_first, bool is_last) const {
    if (!is_first || !is_last) TouchRow(sums, slot);
    if (is_last) TouchRow(out, slot);
  }

  const Array out, sums;  // the second is float32
  const int64_t size;
  const Matrix block;  // one job's share
};

// One thread's scratch memory, and what it does with it. What is not finite is read as zeros: its
// NaN comes in by the statistics of the rows that saw it, and so reaches only their pairs.
class BackwardWorker {
 public:
  BackwardWorker(const Problem& problem, int64_t most_rows, int64_t most_keys, Progress& progress)
      : problem_(problem),
        out_(problem.call.array("out")),
        row_max_(problem.call.array("row_max")),
        row_sum_(problem.call.array("row_sum")),
        d_out_(problem.call.array("d_out")),
        d_lse_(problem.call.array("d_lse")),
        d_query_(problem.call.array("d_query")),
        d_bias_(problem.call.array("d_bias")),
        d_slopes_(problem.call.array("d_slopes")),
        d_key_(problem.call, "key"),
        d_value_(problem.call, "value"),
        progress_(progress),
        rows_(problem, most_rows),
        scoring_(problem.call, rows_, most_rows),
        stairs_(most_rows),
        block_(problem, kBackwardKeys),
        query_strips_(problem, most_rows, problem.depth),
        cotangent_strips_(problem, most_rows, problem.width),
        queries_(most_rows, PitchFor(problem.depth), problem.paired),
        cotangents_(most_rows, PitchFor(problem.width), problem.paired),
        query_sums_(most_rows, PitchFor(problem.depth)),
        weights_(kBackwardKeys, PitchFor(most_rows), problem.paired),
        d_dots_(kBackwardKeys, PitchFor(most_rows), problem.paired),
        d_logits_(d_bias_ ? most_keys : 0, most_rows),
        out_row_(PitchFor(problem.width)),
        shift_(most_rows),
        normaliser_(most_rows),
        delta_(most_rows),
        slope_sums_(most_rows) {}

  void Work(Queue<Link>::Taker& links) {
    while (const Link* link = links.Take()) {
      Begin(*link);
      const Span blocks = link->blocks;
      for (int64_t number = blocks.start; number + 1 < blocks.stop; number++) {
        FetchSums(number);
        FetchBlock(problem_, link->job, number + 1, kBackwardKeys, prefetcher_);
        Visit(number);
      }
      FetchSums(blocks.stop - 1);
      if (const Link* next = links.TakeEarly()) {
        for (const Array* array : {&problem_.query, &d_out_, &out_}) {
          prefetcher_.Add(problem_.RowsIn(*array, next->job));
        }
        FetchBlock(problem_, next->job, next->blocks.start, kBackwardKeys, prefetcher_);
      }
      if (!blocks.empty()) Visit(blocks.stop - 1);
      Finish();
    }
  }

 private:
  void Begin(const Link& link) {
    link_ = &link;
    rows_.Describe(link.job);
    scoring_.BeginJob();
    query_sums_.Zero({0, rows_.count});
    if (d_bias_) d_logits_.Zero({0, link.blocks.size() * kBackwardKeys});
    for (int64_t vector = 0; vector < rows_.vectors; vector++) {
      const Span rows = {vector * kLanes, (vector + 1) * kLanes};
      for (int64_t row = rows.start; row < rows.stop; row++) ReadTerms(row);
      Store(&shift_[rows.start], ShiftFor(Load(&shift_[rows.start])));
      query_strips_.Put(vector, queries_[rows.start], queries_.pitch());
      cotangent_strips_.Put(vector, cotangents_[rows.start], cotangents_.pitch());
      queries_.ReadyDown(rows, {0, problem_.depth});
      cotangents_.ReadyDown(rows, {0, problem_.width});
    }
  }

  void ReadTerms(int64_t row) {
    shift_[row] = normaliser_[row] = delta_[row] = slope_sums_[row] = 0;
    bool has_query = false, has_cotangent = false;
    if (row < rows_.count) {
      const int64_t slot = rows_.slot[row], depth = problem_.depth, width = problem_.width;
      for (const Array* array : {&problem_.query, &d_out_, &out_}) rows_.TouchAhead(*array, row);
      has_query = ReadRow(problem_.query, slot * depth, depth, queries_[row]);
      has_cotangent = ReadRow(d_out_, slot * width, width, cotangents_[row]);
      ReadRow(out_, slot * width, width, out_row_.data());
      Floats products = {};
      for (int64_t i = 0; i < width; i += kLanes) {
        products = MultiplyAdd(Load(cotangents_[row] + i), Load(&out_row_[i]), products);
      }
      delta_[row] = Fold(products)[0] - d_lse_.as<float>()[slot];
      shift_[row] = row_max_.as<float>()[slot];
      normaliser_[row] = std::isfinite(delta_[row]) ? Reciprocal(row_sum_.as<float>()[slot]) : kNan;
    }
    if (!has_query) queries_.Zero({row, row + 1});
    if (!has_cotangent) cotangents_.Zero({row, row + 1});
  }

  Span KeysOfBlock(int64_t number) const {
    return {number * kBackwardKeys,
            std::min((number + 1) * kBackwardKeys, link_->job.sequence->keys)};
  }

  void FetchSums(int64_t number) {
    prefetcher_.Clear();
    const bool is_first = link_->IsFirstAt(number), is_last = link_->IsLastAt(number);
    for (const KeyGradient* gradient : {&d_key_, &d_value_}) {
      const Array& array = is_first && is_last ? gradient->out : gradient->sums;
      prefetcher_.Add(problem_.KeysIn(array, link_->job, KeysOfBlock(number)));
    }
  }

  void Visit(int64_t number) {
    const Span block = {number * kBackwardKeys, (number + 1) * kBackwardKeys},
               keys = KeysOfBlock(number);
    const bool is_first = link_->IsFirstAt(number), is_last = link_->IsLastAt(number);
    const bool is_seen = stairs_.Find(rows_, scoring_.mask, {0, rows_.vectors}, block);
    const bool adds = is_seen || is_first || is_last;
    if (adds) d_key_.block.Zero({0, keys.size()}), d_value_.block.Zero({0, keys.size()});
    if (is_seen) Differentiate(block);
    progress_.AtBlock(*link_, number, [&] {
      for (int64_t key = keys.start; adds && key < keys.stop; key++) {
        for (const KeyGradient* gradient : {&d_key_, &d_value_}) {
          if (key + kRowsAhead < keys.stop)
            gradient->Touch(problem_.KeySlot(link_->job, key + kRowsAhead), is_first, is_last);
          gradient->Add(key - keys.start, problem_.KeySlot(link_->job, key), is_first, is_last);
        }
      }
    });
  }

  void Differentiate(Span block) {
    const int64_t depth = problem_.depth, width = problem_.width, pitch = weights_.pitch();
    const Span copied = block_.Fill(problem_, link_->job, block, 0);
    block_.keys.ReadyAlong(copied, {0, depth});
    block_.keys.ReadyDown(copied, {0, depth});
    block_.values.ReadyAlong(copied, {0, width});
    for (int64_t first = 0; first < rows_.vectors; first += kStripVectors) {
      const Span strip = rows_.Strip(first);
      stairs_.ForEachStep(strip, [&](Span keys, Span vectors) {
        int64_t top = keys.start - block.start, left = vectors.start * kLanes;
        int64_t count = keys.size(), lanes = vectors.size() * kLanes;
        Multiply({block_.keys.Along(top, 0), query_strips_.From(vectors.start), count, lanes, depth,
                  Mode::kStore, weights_[top] + left, pitch},
                 prefetcher_);
        Multiply({block_.values.Along(top, 0), cotangent_strips_.From(vectors.start), count, lanes,
                  width, Mode::kStore, d_dots_[top] + left, pitch},
                 prefetcher_);
      });
      for (int64_t vector = first; vector < strip.stop; vector++) {
        if (!stairs_[vector].empty()) ThroughSoftmax(vector, block.start);
      }
      stairs_.ForEachStep(strip, [&](Span keys, Span vectors) {
        int64_t top = keys.start - block.start;
        Span rows = rows_.Of(vectors);
        Multiply({d_dots_.Down(top, rows.start), block_.keys.Down(top, 0), rows.size(), depth,
                  keys.size(), Mode::kAdd, query_sums_[rows.start], query_sums_.pitch()},
                 prefetcher_);
      });
    }
    stairs_.ForEachStep({0, rows_.vectors}, [&](Span keys, Span vectors) {
      int64_t top = keys.start - block.start;
      Span rows = rows_.Of(vectors);
      auto sum_over_rows = [&](const Matrix& pairs, const Matrix& by_row, const KeyGradient& into) {
        Multiply({pairs.Along(top, rows.start), by_row.Down(rows.start, 0), keys.size(), into.size,
                  rows.size(), Mode::kStore, into.block[top], into.block.pitch()},
                 prefetcher_);
      };
      sum_over_rows(d_dots_, queries_, d_key_);
      sum_over_rows(weights_, cotangents_, d_value_);
    });
  }

  // Turns the products into the weights that were used, and the weights' gradient into theirs.
  void ThroughSoftmax(int64_t vector, int64_t first_key) {
    const Span keys = stairs_[vector];
    const int64_t left = vector * kLanes, pitch = weights_.pitch();
    const Floats shift = Load(&shift_[left]), normaliser = Load(&normaliser_[left]);
    const Floats delta = Load(&delta_[left]);
    const float scale = scoring_.scale, boost = 1 / scoring_.keep_probability;
    const bool drops = scoring_.drops(), learns = d_bias_ || d_slopes_;
    float *const used = weights_[0] + left, *const d_dots = d_dots_[0] + left;
    Floats d_slope = {};
    scoring_.ForEachKey(
        vector, keys, [&](int64_t key) { return Load(used + (key - first_key) * pitch); },
        [&](int64_t key, const Scored& scored) JAXACLNN_INLINE_LAMBDA {
          const int64_t place = (key - first_key) * pitch;
          Floats weights = Exp(Min(Splat(88), scored.logits - shift)) * normaliser;
          Floats kept_weights = weights, d_weights = Load(d_dots + place);
          if (drops) {
            Ints kept = scoring_.Kept(key);
            kept_weights = ZeroUnless(kept, weights * boost);
            d_weights = ZeroUnless(kept, d_weights * boost);
          }
          Floats d_logits = weights * (d_weights - delta);
          Store(used + place, ZeroUnless(scored.seen, kept_weights));
          Store(d_dots + place, ZeroUnless(scored.seen, d_logits * (scale * scored.cap_slope)));
          if (!learns) return;
          d_logits = ZeroUnless(scored.seen, d_logits);
          d_slope -= d_logits * scored.distance;
          if (d_bias_) Store(d_logits_[key - link_->blocks.start * kBackwardKeys] + left, d_logits);
        });
    Store(&slope_sums_[left], Load(&slope_sums_[left]) + d_slope);
    const Span own_keys = {keys.start - first_key, keys.stop - first_key},
               own = {left, left + kLanes};
    weights_.ReadyAlong(own_keys, own);
    d_dots_.ReadyAlong(own_keys, own);
    d_dots_.ReadyDown(own_keys, own);
  }

  void Finish() {
    for (int64_t row = 0; row < rows_.count; row++) {
      rows_.TouchAhead(d_query_, row);
      WriteRow(d_query_, rows_.slot[row] * problem_.depth, problem_.depth,
               [sums = query_sums_[row]](int64_t i) { return Load(sums + i); });
      if (d_slopes_) d_slopes_.as<float>()[rows_.slot[row]] = slope_sums_[row];
    }
    if (d_bias_) progress_.InTurn(*link_, [this] { AddBiasGradient(); });
  }

  void AddBiasGradient() {
    const int64_t first = link_->blocks.start * kBackwardKeys,
                  end = link_->blocks.stop * kBackwardKeys;
    for (int64_t row = 0; row < rows_.count; row++) {
      const TableRow entries = scoring_.bias.Locate(rows_, row);
      const int64_t stop = std::min<int64_t>(rows_.stop[row], end);
      for (int64_t key = std::max<int64_t>(rows_.start[row], first); key < stop; key++) {
        d_bias_.as<float>()[entries[key]] += scoring_.bias_scale * d_logits_[key - first][row];
      }
    }
  }

  const Problem& problem_;
  const Array out_, row_max_, row_sum_, d_out_, d_lse_, d_query_, d_bias_, d_slopes_;
  const KeyGradient d_key_, d_value_;
  Progress& progress_;
  const Link* link_ = nullptr;
  Rows rows_;
  Scoring scoring_;
  Stairs stairs_;
  Block block_;
  Strips query_strips_, cotangent_strips_;
  Matrix queries_, cotangents_, query_sums_;  // [row, size]
  Matrix weights_, d_dots_;                   // [key of the block, row]
  Matrix d_logits_;                           // [key of the job, row], for a bias's gradient
  Buffer<float> out_row_, shift_, normaliser_, delta_, slope_sums_;
  Prefetcher prefetcher_;
};

}  // namespace

void Backward(const Problem& problem) {
  const Call& call = problem.call;
  for (const char* name : {"d_query", "d_key", "d_value", "d_bias"}) {
    AskForLargePages(call.array(name));
  }
  ZeroFrom(call.pool, call.array("d_query"), problem.live_queries);
  ZeroFrom(call.pool, call.array("d_slopes"), problem.live_queries);
  ZeroFrom(call.pool, call.array("d_key"), problem.live_keys);
  ZeroFrom(call.pool, call.array("d_value"), problem.live_keys);
  ZeroFrom(call.pool, call.array("d_bias"), 0);

  // With a bias the order of the jobs is that of a sum, so it must not follow the threads.
  const bool has_bias = bool(call.array("d_bias"));
  const int64_t most_rows = BackwardRows(problem);
  const std::vector<Job> jobs =
      problem.Jobs(most_rows, has_bias ? problem.key_heads : call.pool.threads);
  std::vector<Link> links = Chains(problem, jobs, kBackwardKeys);
  int64_t most_keys = 0;
  for (const Link& link : links)
    most_keys = std::max(most_keys, link.blocks.size() * kBackwardKeys);
  Queue<Link> queue(call.pool, std::move(links),
                    [&](const Link& link) { return 2.5 * problem.CyclesOf(link.job); });
  Progress progress(queue.size());
  queue.Share(
      [&](auto& taker) { BackwardWorker(problem, most_rows, most_keys, progress).Work(taker); });
}

}  // namespace jaxaclnn
