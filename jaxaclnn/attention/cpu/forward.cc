// The forward pass: an online softmax over the blocks of keys that a job's rows can see.

#include "attention/cpu/blocks.h"
#include "attention/cpu/scores.h"
#include "ffi/cpu/outputs.h"
#include "ffi/cpu/queue.h"

namespace jaxaclnn {
namespace {

// Their queries and sums share the second cache with a block. It is larger with AVX-512.
constexpr int64_t kForwardRows = kLanes == 16 ? 768 : 384;

// One thread's scratch memory, and what it does with it.
class ForwardWorker {
 public:
  ForwardWorker(const Problem& problem, int64_t most_rows)
      : problem_(problem),
        sinks_(problem.call.array("sinks")),
        out_(problem.call.array("out")),
        out_max_(problem.call.array("row_max")),
        out_sum_(problem.call.array("row_sum")),
        rows_(problem, most_rows),
        scoring_(problem.call, rows_, most_rows),
        stairs_(most_rows),
        block_(problem, kMostKeys),
        queries_(problem, most_rows, problem.depth),
        staging_(kLanes, PitchFor(problem.depth)),
        weights_(kMostKeys, kStrip, problem.paired),
        sums_(most_rows, PitchFor(problem.width)),
        row_max_(most_rows),
        row_sum_(most_rows) {}

  void Work(Queue<Job>::Taker& jobs) {
    while (const Job* job = jobs.Take()) {
      Begin(*job);
      const Span blocks = BlocksOf(job->keys, kMostKeys);
      for (int64_t number = blocks.start; number + 1 < blocks.stop; number++) {
        prefetcher_.Clear();
        FetchBlock(problem_, *job, number + 1, kMostKeys, prefetcher_);
        Attend(number);
      }
      prefetcher_.Clear();
      if (const Job* next = jobs.TakeEarly()) {
        prefetcher_.Add(problem_.RowsIn(problem_.query, *next));
        FetchBlock(problem_, *next, next->keys.start / kMostKeys, kMostKeys, prefetcher_);
      }
      if (!blocks.empty()) Attend(blocks.stop - 1);
      Finish();
    }
  }

 private:
  void Begin(const Job& job) {
    rows_.Describe(job);
    scoring_.BeginJob();
    sums_.Zero({0, rows_.count});
    for (int64_t vector = 0; vector < rows_.vectors; vector++) {
      Floats sinks = Splat(-kInfinity);
      for (int64_t lane = 0, row = vector * kLanes; lane < kLanes; lane++, row++) {
        const int64_t depth = problem_.depth;
        const bool exists = row < rows_.count;
        rows_.TouchAhead(problem_.query, row);
        if (!exists || !ReadRow(problem_.query, rows_.slot[row] * depth, depth, staging_[lane])) {
          std::fill_n(staging_[lane], staging_.pitch(), exists ? kNan : 0);
        }
        if (exists && sinks_) sinks[lane] = sinks_.as<float>()[rows_.head[row]];
      }
      queries_.Put(vector, staging_[0], staging_.pitch());
      Store(&row_max_[vector * kLanes], sinks);
      Store(&row_sum_[vector * kLanes], Exp(sinks - ShiftFor(sinks)));
    }
  }

  void Attend(int64_t number) {
    const Span block = {number * kMostKeys, (number + 1) * kMostKeys};
    bool filled = false;
    for (int64_t first = 0; first < rows_.vectors; first += kStripVectors) {
      const Span strip = rows_.Strip(first);
      if (!stairs_.Find(rows_, scoring_.mask, strip, block)) continue;
      if (!std::exchange(filled, true)) {
        Span copied = block_.Fill(problem_, *rows_.job, block, kNan);
        block_.keys.ReadyAlong(copied, {0, problem_.depth});
        block_.values.ReadyDown(copied, {0, problem_.width});
      }
      stairs_.ForEachStep(strip, [&](Span keys, Span vectors) {
        int64_t top = keys.start - block.start, left = (vectors.start - first) * kLanes;
        Multiply(
            {block_.keys.Along(top, 0), queries_.From(vectors.start), keys.size(),
             vectors.size() * kLanes, problem_.depth, Mode::kStore, weights_[top] + left, kStrip},
            prefetcher_);
      });
      for (int64_t vector = first; vector < strip.stop; vector++) {
        if (!stairs_[vector].empty()) Softmax(vector, (vector - first) * kLanes, block.start);
      }
      // One sum for a row and a block: steps would cut it at other rows' edges, and round it so.
      stairs_.ForEachRun(strip, [&](Span keys, Span vectors) {
        int64_t top = keys.start - block.start, left = (vectors.start - first) * kLanes;
        Span rows = rows_.Of(vectors);
        Multiply({weights_.Down(top, left), block_.values.Down(top, 0), rows.size(), problem_.width,
                  keys.size(), Mode::kAdd, sums_[rows.start], sums_.pitch()},
                 prefetcher_);
      });
    }
  }

  // Turns one vector's products into weights, raises `row_max`, and returns their sum.
  Floats Weigh(int64_t vector, int64_t left, int64_t first_key, Floats& row_max) {
    const Span keys = stairs_[vector];
    auto at = [first_key, column = weights_[0] + left](int64_t key) {
      return column + (key - first_key) * kStrip;
    };
    Floats top = row_max, sum = {};
    scoring_.ForEachKey(
        vector, keys, [&](int64_t key) { return Load(at(key)); },
        [&](int64_t key, const Scored& scored) {
          Floats logits = scored.seen ? scored.logits : Splat(-kInfinity);
          top = Max(logits, top);
          Store(at(key), logits);
        });
    const Floats shift = ShiftFor(row_max = top);
    for (int64_t key = keys.start; key < keys.stop; key++) {
      Floats weights = Exp(Load(at(key)) - shift);
      sum += weights;
      Store(at(key), weights);
    }
    for (int64_t key = keys.start; scoring_.drops() && key < keys.stop; key++) {
      Store(at(key), ZeroUnless(scoring_.Kept(key), Load(at(key))));
    }
    weights_.ReadyDown({keys.start - first_key, keys.stop - first_key}, {left, left + kLanes});
    return sum;
  }

  // The same, to the bit, where the logits are just the scaled products. It stores only its result.
  Floats WeighPlainly(int64_t vector, int64_t left, int64_t first_key, Floats& row_max) {
    const Span keys = stairs_[vector];
    const int64_t top = keys.start - first_key;
    float* const first = weights_[top] + left;
    const float* const end = first + keys.size() * kStrip;
    const Floats scale = Splat(scoring_.scale);
    Floats tops[2] = {row_max, row_max}, sum = {};
    for (const float* two = first; two < end; two += 2 * kStrip) {
      tops[0] = Max(Load(two) * scale, tops[0]);
      tops[1] = Max(Load(two + kStrip) * scale, tops[1]);
    }
    const Floats shift = ShiftFor(row_max = Max(tops[0], tops[1]));
    float* pairs = weights_.is_paired() ? weights_.PairsDown(top, left) : nullptr;
    for (float* two = first; two < end; two += 2 * kStrip) {
      const Floats above = Exp(Load(two) * scale - shift),
                   below = Exp(Load(two + kStrip) * scale - shift);
      sum = sum + above + below;
      if (kDotsPairs && pairs) {
        Store(pairs, RoundToPairs(above, below));
        pairs += kStrip;
      } else {
        Store(two, above);
        Store(two + kStrip, below);
      }
    }
    return sum;
  }

  // Weighs one vector's products, and brings its sums to the new maximum.
  void Softmax(int64_t vector, int64_t left, int64_t first_key) {
    const Span rows = rows_.Of({vector, vector + 1});
    const Floats old_max = Load(&row_max_[rows.start]);
    Floats row_max = old_max;
    const Floats sum = scoring_.IsPlain(vector, stairs_[vector])
                           ? WeighPlainly(vector, left, first_key, row_max)
                           : Weigh(vector, left, first_key, row_max);
    const Floats decay = Exp(old_max - ShiftFor(row_max));
    Store(&row_max_[rows.start], row_max);
    Store(&row_sum_[rows.start], Load(&row_sum_[rows.start]) * decay + sum);

    const Ints stale = (decay != 1) & (old_max != -kInfinity);
    if (!Any(stale)) return;
    for (int64_t lane = 0; lane < rows.size(); lane++) {
      float *sums = sums_[rows.start + lane], factor = decay[lane];
      for (int64_t i = 0, width = stale[lane] ? problem_.width : 0; i < width; i += kLanes) {
        Store(sums + i, Load(sums + i) * factor);
      }
    }
  }

  void Finish() {
    for (int64_t row = 0; row < rows_.count; row++) {
      const int64_t slot = rows_.slot[row];
      rows_.TouchAhead(out_, row);
      const float sum = row_sum_[row], factor = Reciprocal(sum) / scoring_.keep_probability;
      WriteRow(out_, slot * problem_.width, problem_.width,
               [factor, sums = sums_[row]](int64_t i) { return Load(sums + i) * factor; });
      out_max_.as<float>()[slot] = std::isnan(sum) ? kNan : row_max_[row];
      out_sum_.as<float>()[slot] = sum;
    }
  }

  const Problem& problem_;
  const Array sinks_, out_, out_max_, out_sum_;
  Rows rows_;
  Scoring scoring_;
  Stairs stairs_;
  Block block_;
  Strips queries_;
  Matrix staging_;  // one vector's queries, on their way to being transposed
  Matrix weights_;  // [key, row of a strip]: the products, then the logits, then the weights
  Matrix sums_;     // [row, width]: the output before it is divided by the row's sum
  Buffer<float> row_max_, row_sum_;
  Prefetcher prefetcher_;
};

}  // namespace

void Forward(const Problem& problem) {
  const Call& call = problem.call;
  AskForLargePages(call.array("out"));
  ZeroFrom(call.pool, call.array("out"), problem.live_queries);
  ZeroFrom(call.pool, call.array("row_sum"), problem.live_queries);
  float* row_max = call.array("row_max").as<float>();
  std::fill(row_max + problem.live_queries * problem.heads,
            row_max + problem.tokens * problem.heads, -kInfinity);

  Decode(problem);
  if (problem.sequences.empty()) return;

  // Strips are the same whatever the size of a job, so this changes no bit.
  int64_t share = CeilDiv(problem.live_queries * problem.heads + 1, 4 * call.pool.threads);
  int64_t most_rows = RoundUp(std::min(share, kForwardRows), kStrip);
  Queue<Job> queue(call.pool, problem.Jobs(most_rows, CeilDiv(call.pool.threads, 2)),
                   [&](const Job& job) { return problem.CyclesOf(job); });
  queue.Share([&](auto& taker) { ForwardWorker(problem, most_rows).Work(taker); });
}

}  // namespace jaxaclnn
