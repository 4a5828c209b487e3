// Products with float weights. For many rows, a panel of them at a time is copied to the first
// cache.

#include "moe/cpu/float_streams.h"

namespace jaxaclnn {
namespace {

constexpr int64_t kFloatPanel = std::max(4 * kLanes, 32);  // columns: a line of bfloat16 or more

// Copies a block of `array`, whose matrix starts at element `first`, to the corner of `target`.
void ReadBlock(const Array& array, int64_t first, Span rows, Span columns, const Matrix& target) {
  const int64_t pitch = array.shape.back();
  for (int64_t row = rows.start; row < rows.stop; row++) {
    ReadRow(array, first + row * pitch + columns.start, columns.size(), target[row - rows.start]);
  }
}

class FloatWorker {
 public:
  FloatWorker(const Problem& problem, const Plan& plan)
      : problem_(problem),
        weights_(problem.call.array("weights")),
        transposed_(problem.call.option("transposed")),
        paired_(PairsFor(weights_.type) && PairsFor(problem.x.type)),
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
    const int64_t pitch = weights_.shape[2], bytes = weights_.element_bytes();
    prefetcher.Add({weights_.address(First(job) + rows.start * pitch + columns.start),
                    pitch * bytes, rows.size(), columns.size() * bytes});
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
      const int64_t first = First(job) + slab.start * problem_.columns + job.columns.start;
      MultiplyStream(
          weights_.type,
          {x_.Along(0, slab.start - run.start), rows, weights_.address(first),
           problem_.columns * weights_.element_bytes(), streamed, sums, slab.start > run.start, 0},
          prefetcher);
    }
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
  }

 private:
  int64_t First(const Job& job) const { return job.expert * problem_.depth * problem_.columns; }

  Span RunOf(int64_t depth) const {
    const int64_t start = depth / kFloatRun * kFloatRun;
    return {start, std::min(start + kFloatRun, problem_.depth)};
  }

  bool Streams(const Job& job, int64_t depth) const {
    return job.streams && depth < problem_.depth && RunOf(depth).size() % kStreamDepth == 0;
  }

  void FillPanel(const Job& job, Span depths, Span columns) {
    if (!transposed_) ReadBlock(weights_, First(job), depths, columns, panel_);
    for (int64_t left = columns.start; transposed_ && left < columns.stop; left += kLanes) {
      const Span some = {left, std::min(left + kLanes, columns.stop)};
      ReadBlock(weights_, First(job), some, depths, staging_);
      staging_.Zero({some.size(), kLanes});
      TransposeRows(staging_[0], staging_.pitch(), depths.size(),
                    panel_[0] + (left - columns.start), kFloatPanel);
    }
    panel_.ReadyDown({0, depths.size()}, {0, columns.size()});
  }

  const Problem& problem_;
  const Array& weights_;
  const bool transposed_, paired_;
  Matrix x_, panel_, staging_;
  Buffer<float> run_sums_;  // of a streamed run but the first
};

}  // namespace

void FloatProduct(const Problem& problem) {
  const int64_t bytes = problem.call.array("weights").element_bytes();
  const Appetite appetite = {kFloatPanel, problem.call.option("transposed") ? 0 : 24,
                             problem.columns, bytes / 4.0, 0.5 / kLanes};
  RunJobs<FloatWorker>(problem, problem.Cut(appetite));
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
                        false});
      }
    }
  }
  const double cycles =
      (problem.experts.size() + 0.5 * problem.live_rows / kLanes) * depth * columns;
  const int64_t threads = ThreadsFor(problem.call.pool, jobs.size(), cycles);
  Queue<Job> queue(std::move(jobs), threads);
  RunTogether(problem.call.pool, threads, [&] {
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
