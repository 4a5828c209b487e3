// Products with rows of floats. For many rows, a panel of weights at a time is copied or decoded to
// the first cache.

#include "moe/cpu/float_sources.h"
#include "moe/cpu/results.h"

namespace jaxaclnn {
namespace {

constexpr int64_t kFloatPanel = std::max(4 * kLanes, 32);  // columns: a line of bfloat16 or more

template <class Source>
class FloatWorker {
 public:
  FloatWorker(const Problem& problem, const Plan& plan)
      : problem_(problem),
        weights_(problem),
        transposed_(problem.call.option("transposed")),
        paired_(weights_.takes_pairs() && PairsFor(problem.x.type)),
        x_(plan.most_rows, PitchFor(kFloatRun), paired_),
        panel_(kFloatRun, kFloatPanel, paired_),
        staging_(kLanes, PitchFor(kFloatRun)),
        run_sums_(plan.most_sums) {}

  Span SlabFrom(const Job& job, int64_t top) const {
    return {top, Streams(job, top) ? top + kStreamDepth : RunOf(top).stop};
  }

  void Fetch(const Job& job, Span slab, Prefetcher& prefetcher) const {
    Span rows = slab, columns = job.columns;
    if (transposed_) std::swap(rows, columns);
    weights_.Fetch(job.expert, rows, columns, prefetcher);
  }

  void Step(const Job& job, Span slab, Products products, Prefetcher& prefetcher) {
    const Span run = RunOf(slab.start);
    const int64_t rows = job.rows.size();
    if (slab.start == run.start) {
      ReadBlock(problem_.x, 0, job.rows, run, x_);
      x_.ReadyAlong({0, rows}, {0, run.size()});
    }
    const int64_t streamed =
        Streams(job, slab.start) ? job.columns.size() / kFloatPanel * kFloatPanel : 0;
    const Products sums = run.start ? Products{run_sums_.data(), products.pitch} : products;
    if (streamed) {
      const Factor x = x_.Along(0, slab.start - run.start);
      weights_.Multiply(job, slab.start, {x, rows, streamed, sums, slab.start > run.start},
                        prefetcher);
    }
    if (job.streams && !streamed)
      prefetcher.Fetch(prefetcher.lines());  // too few tiles to spread it
    if (slab.stop < run.stop) return;
    for (int64_t row = 0; run.start && row < rows; row++) {
      for (int64_t i = 0; i < streamed; i += kLanes)
        Store(products[row] + i, Load(products[row] + i) + Load(sums[row] + i));
    }
    for (int64_t left = job.columns.start + streamed; left < job.columns.stop;
         left += kFloatPanel) {
      const Span columns = {left, std::min(left + kFloatPanel, job.columns.stop)};
      FillPanel(job, run, columns);
      Multiply({x_.Along(0, 0), panel_.Down(0, 0), rows, columns.size(), run.size(),
                run.start ? Mode::kAdd : Mode::kStore, products[0] + (left - job.columns.start),
                products.pitch},
               prefetcher);
    }
    if (slab.stop == problem_.depth) weights_.Finish(job, products);
  }

 private:
  Span RunOf(int64_t depth) const {
    const int64_t start = depth / kFloatRun * kFloatRun;
    return {start, std::min(start + kFloatRun, problem_.depth)};
  }

  bool Streams(const Job& job, int64_t depth) const {
    return job.streams && job.columns.size() >= kFloatPanel && depth < problem_.depth &&
           RunOf(depth).size() % kStreamDepth == 0;
  }

  void FillPanel(const Job& job, Span depths, Span columns) {
    if (!transposed_) weights_.Read(job.expert, depths, columns, panel_);
    for (int64_t left = columns.start; transposed_ && left < columns.stop; left += kLanes) {
      const Span some = {left, std::min(left + kLanes, columns.stop)};
      weights_.Read(job.expert, some, depths, staging_);
      staging_.Zero({some.size(), kLanes});
      TransposeRows(staging_[0], staging_.pitch(), depths.size(),
                    panel_[0] + (left - columns.start), kFloatPanel);
    }
    panel_.ReadyDown({0, depths.size()}, {0, columns.size()});
  }

  const Problem& problem_;
  Source weights_;
  const bool transposed_, paired_;
  Matrix x_, panel_, staging_;
  Buffer<float> run_sums_;  // of a streamed run but the first
};

template <class Source>
void RunFloats(const Problem& problem) {
  const Source weights(problem);
  const int64_t streamed = problem.call.option("transposed") ? 0 : weights.most_streamed_rows();
  const Appetite appetite = {kFloatPanel, streamed, problem.columns, weights.cycles_a_weight(),
                             0.5 / kLanes};
  RunJobs<FloatWorker<Source>>(problem, problem.Cut(appetite));
}

}  // namespace

void FloatProduct(const Problem& problem) {
  (problem.call.array("scale") ? RunFloats<DecodingSource> : RunFloats<FloatSource>)(problem);
}

// A job is a block of one expert's gradient, here with `rows` along the depth of the weights.
void WeightGradient(const Problem& problem) {
  constexpr int64_t kHeight = 96, kWidth = 256;
  const Array d_rows = problem.call.array("d_rows");
  const int64_t depth = problem.depth, columns = problem.columns;
  std::vector<Job> jobs;
  for (int64_t expert = 0; expert < int64_t(problem.experts.size()); expert++) {
    for (int64_t top = 0; top < depth; top += kHeight) {
      for (int64_t left = 0; left < columns; left += kWidth) {
        jobs.push_back({expert,
                        {top, std::min(top + kHeight, depth)},
                        {left, std::min(left + kWidth, columns)},
                        0,
                        false,
                        0});
      }
    }
  }
  Queue<Job> queue(problem.call.pool, std::move(jobs), [&](const Job& job) {
    return (1 + 0.5 * problem.experts[job.expert].size() / kLanes) * job.rows.size() *
           job.columns.size();
  });
  RunTogether(problem.call.pool, queue.threads(), [&] {
    const bool paired = PairsFor(d_rows.type) && PairsFor(problem.x.type);
    Matrix left(kFloatRun, PitchFor(kHeight), paired), right(kFloatRun, PitchFor(kWidth), paired);
    Matrix sums(kHeight, PitchFor(kWidth));
    Prefetcher prefetcher;
    while (const Job* job = queue.Take()) {
      const Span own = problem.experts[job->expert];
      auto slab_from = [&](int64_t top) { return Span{top, std::min(top + kFloatRun, own.stop)}; };
      auto fetch = [&](const Array& array, Span rows, Span part) {
        const int64_t pitch = array.shape[1], bytes = array.element_bytes();
        if (rows.empty()) return;
        prefetcher.Add({array.address(rows.start * pitch + part.start), pitch * bytes, rows.size(),
                        part.size() * bytes});
      };
      sums.Zero({0, job->rows.size()});
      for (Span rows = slab_from(own.start); !rows.empty(); rows = slab_from(rows.stop)) {
        ReadBlock(problem.x, 0, rows, job->rows, left);
        ReadBlock(d_rows, 0, rows, job->columns, right);
        left.ReadyDown({0, rows.size()}, {0, job->rows.size()});
        right.ReadyDown({0, rows.size()}, {0, job->columns.size()});
        prefetcher.Clear();
        fetch(problem.x, slab_from(rows.stop), job->rows);
        fetch(d_rows, slab_from(rows.stop), job->columns);
        Multiply({left.Down(0, 0), right.Down(0, 0), job->rows.size(), job->columns.size(),
                  rows.size(), Mode::kAdd, sums[0], sums.pitch()},
                 prefetcher);
      }
      for (int64_t row = job->rows.start; row < job->rows.stop; row++) {
        WriteRow(problem.out, (job->expert * depth + row) * columns + job->columns.start,
                 job->columns.size(),
                 [from = sums[row - job->rows.start]](int64_t i) { return Load(from + i); });
      }
    }
  });
}

}  // namespace jaxaclnn
