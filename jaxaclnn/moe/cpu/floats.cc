// Products with rows of floats. For many rows, a panel of weights at a time is copied or decoded to
// the first cache.

#include "moe/cpu/float_sources.h"
#include "moe/cpu/jobs.h"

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
    if (slab.start % kFloatRun == 0)
      prefetcher.Add(RegionOf(problem_.x, 0, job.rows, RunOf(slab.start)));
    Span rows = slab, columns = job.columns;
    if (transposed_) std::swap(rows, columns);
    weights_.Fetch(job.expert, rows, columns, prefetcher);
  }

  void Step(const Job& job, Span slab, Products products, Prefetcher& prefetcher) {
    const Span run = RunOf(slab.start);
    const int64_t rows = job.rows.size();
    if (slab.start == run.start) ReadAlong(problem_.x, 0, job.rows, run, x_);
    const int64_t streamed =
        Streams(job, slab.start) ? job.columns.size() / kFloatPanel * kFloatPanel : 0;
    const Products sums = run.start ? Products{run_sums_.data(), products.pitch} : products;
    if (streamed) {
      const Factor x = x_.Along(0, slab.start - run.start);
      weights_.Multiply(job, slab.start, {x, rows, streamed, sums, slab.start > run.start},
                        prefetcher);
    }
    if (slab.stop < run.stop) return;
    for (int64_t row = 0; run.start && row < rows; row++) {
      for (int64_t i = 0; i < streamed; i += kLanes)
        Store(products[row] + i, Load(products[row] + i) + Load(sums[row] + i));
    }
    prefetcher.SpreadOver(StepsOf(rows, job.columns.size(), run.size(), x_.is_paired()));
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
    if (!transposed_) return weights_.ReadFactor(job.expert, depths, columns, panel_);
    if (weights_.TryToTurnFactor(job.expert, columns, depths, panel_)) return;
    for (int64_t left = columns.start; left < columns.stop; left += kLanes) {
      const Span some = {left, std::min(left + kLanes, columns.stop)};
      weights_.Read(job.expert, some, depths, staging_);
      staging_.Zero({some.size(), kLanes});
      TransposeRows(staging_[0], 4 * staging_.pitch(), depths.size(),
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
  const Appetite appetite = {
      kFloatPanel, streamed, problem.columns, 48 * 1024, weights.cycles_a_weight(), 0.5 / kLanes};
  RunJobs<FloatWorker<Source>>(problem, problem.Cut(appetite));
}

}  // namespace

void FloatProduct(const Problem& problem) {
  (problem.call.array("scale") ? RunFloats<DecodingSource> : RunFloats<FloatSource>)(problem);
}

}  // namespace jaxaclnn
