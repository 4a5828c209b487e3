// Adds lhs.T @ rhs to the accumulator, a slab of rows at a time. Both operands' slabs are decoded
// first, into panels that the tiles read in order. That is exact for ordinary blocks, in bfloat16
// too; extremes.py sees to the others.

#include "ffi/cpu/factors.h"
#include "ffi/cpu/outputs.h"
#include "ffi/cpu/queue.h"

namespace jaxaclnn {
namespace {

constexpr int64_t kBlock = 32;                  // rows that share a scale
constexpr int64_t kRowsAStep = 1 + kDotsPairs;  // of a panel
constexpr int64_t kLeftPanel = kLanes == 16 ? 48 : 16,
                  kRightPanel = kLanes == 16 ? 64 : 24;  // columns

template <int64_t kPanel>
class Operand {
 public:
  Operand(const Call& call, const std::string& name, int64_t most_rows)
      : elements_(call.array(name)),
        scales_(call.array(name + "_scales")),
        is_e5m2_(call.option(name + "_is_e5m2")),
        width_(elements_.shape[1]),
        panel_size_(PitchFor(most_rows / kRowsAStep * kPanel)),
        panels_(CeilDiv(width_, kPanel) * panel_size_) {}

  // `rows` lie in one block of the slab that starts at `top`. `scratch` has two rows of floats.
  void Decode(int64_t top, Span rows, const Matrix& scratch) const {
    is_e5m2_ ? DecodeWith<ReadE5m2>(top, rows, scratch) : DecodeWith<ReadE4m3>(top, rows, scratch);
  }

  Factor PanelAt(int64_t column) const { return {Corner(column), 1, kPanel, kDotsPairs}; }

  // One of so many equal parts of a panel.
  Region PartAt(int64_t column, int64_t part, int64_t parts) const {
    const int64_t size = panel_size_ / parts;
    return {reinterpret_cast<const char*>(Corner(column) + part * size), 0, 1, 4 * size};
  }

 private:
  float* Corner(uint64_t column) const {
    return &panels_[column / kPanel * panel_size_ + column % kPanel];
  }

  template <Floats (*kRead)(const void*)>
  void DecodeWith(int64_t top, Span rows, const Matrix& scratch) const {
    float *const factors = scratch[0], *const above = scratch[1];
    ReadVectors<8>(scales_.address(rows.start / kBlock * width_), width_, factors,
                   [](const char* codes) { return ReadE8m0(codes); });
    for (int64_t row = rows.start; row < rows.stop; row++) {
      const int64_t step = (row - top) / kRowsAStep * kPanel;
      auto decode = [&](auto put) JAXACLNN_INLINE_LAMBDA {
        ForEachVector<8>(elements_.address(row * width_), width_,
                         [=](int64_t i, const char* bytes)
                             JAXACLNN_INLINE_LAMBDA { put(i, kRead(bytes) * Load(factors + i)); });
      };
      if constexpr (!kDotsPairs) {
        decode([&](int64_t i, Floats x) { Store(Corner(i) + step, x); });
      } else if (row % 2) {
        decode([&](int64_t i, Floats x) {
          Store(Corner(i) + step, RoundToPairs(Load(above + i), x));
        });
      } else if (row + 1 < rows.stop) {
        decode([&](int64_t i, Floats x) { Store(above + i, x); });
      } else {
        decode([&](int64_t i, Floats x) { Store(Corner(i) + step, RoundToPairs(x, Floats{})); });
      }
    }
  }

  const Array &elements_, &scales_;
  const bool is_e5m2_;
  const int64_t width_, panel_size_;
  const Buffer<float> panels_;
};

class SlabProduct {
 public:
  SlabProduct(const Call& call, int64_t most_rows)
      : pool_(call.pool),
        total_(call.array("total")),
        m_(total_.shape[0]),
        n_(total_.shape[1]),
        lhs_(call, "lhs", most_rows),
        rhs_(call, "rhs", most_rows) {}

  void Decode(Span slab) const {
    constexpr int64_t kHeight = 8;
    std::vector<Span> pieces;
    for (int64_t top = slab.start; top < slab.stop; top += kHeight)
      pieces.push_back({top, std::min(top + kHeight, slab.stop)});
    Queue<Span> queue(pool_, std::move(pieces),
                      [&](Span rows) { return 6.0 * rows.size() * (m_ + n_) / kLanes; });
    queue.Share([&](auto& taker) {
      const Matrix scratch(2, PitchFor(std::max(m_, n_)));
      while (const Span* rows = taker.Take()) {
        lhs_.Decode(slab.start, *rows, scratch);
        rhs_.Decode(slab.start, *rows, scratch);
      }
    });
  }

  // Of the slab that was decoded last.
  void MultiplyInto(int64_t depth, Mode mode) const {
    Queue<Job> queue(pool_, Jobs(), [&](const Job& job) {
      return 0.5 * depth * job.rows.size() * job.columns.size() / kLanes;
    });
    queue.Share([&](auto& taker) {
      const Matrix sums(kLeftPanel, kRightPanel);
      Prefetcher prefetcher;
      while (const Job* job = taker.Take()) MultiplyJob(*job, depth, mode, sums, prefetcher);
    });
  }

 private:
  struct Job {
    Span rows, columns;
  };

  // A job's panels of rhs stay in the second cache, and those of lhs pass by them.
  std::vector<Job> Jobs() const {
    constexpr int64_t kWidth = (kLanes == 16 ? 4 : 8) * kRightPanel;
    const int64_t pieces = CeilDiv(8 * pool_.threads, CeilDiv(n_, kWidth));
    const int64_t height = RoundUp(CeilDiv(m_, pieces), kLeftPanel);
    std::vector<Job> jobs;
    for (int64_t top = 0; top < m_; top += height) {
      for (int64_t left = 0; left < n_; left += kWidth)
        jobs.push_back({{top, std::min(top + height, m_)}, {left, std::min(left + kWidth, n_)}});
    }
    return jobs;
  }

  void MultiplyJob(const Job& job, int64_t depth, Mode mode, const Matrix& sums,
                   Prefetcher& prefetcher) const {
    for (int64_t top = job.rows.start; top < job.rows.stop; top += kLeftPanel) {
      const Span rows = {top, std::min(top + kLeftPanel, m_)};
      for (int64_t left = job.columns.start; left < job.columns.stop; left += kRightPanel) {
        const Span columns = {left, std::min(left + kRightPanel, n_)};
        FetchDuring(job, rows, columns, prefetcher);
        prefetcher.SpreadOver(StepsOf(rows.size(), columns.size(), depth, kDotsPairs));
        Multiply({lhs_.PanelAt(top), rhs_.PanelAt(left), rows.size(), columns.size(), depth,
                  Mode::kStore, sums[0], sums.pitch()},
                 prefetcher);
        Write(rows, columns, sums, mode);
      }
    }
  }

  // For the product of two panels: its part of the total, a share of the next panel of lhs, and
  // the next of rhs unless the job has read that already.
  void FetchDuring(const Job& job, Span rows, Span columns, Prefetcher& prefetcher) const {
    const int64_t number = (columns.start - job.columns.start) / kRightPanel;
    const int64_t panels = CeilDiv(job.columns.size(), kRightPanel);
    prefetcher.Clear();
    prefetcher.Add(RegionOf(total_, 0, rows, columns));
    if (rows.stop < job.rows.stop) prefetcher.Add(lhs_.PartAt(rows.stop, number, panels));
    if (rows.start == job.rows.start && columns.stop < job.columns.stop)
      prefetcher.Add(rhs_.PartAt(columns.stop, 0, 1));
  }

  // Inlined, its loop would find no register for its bound.
  __attribute__((noinline)) void Write(Span rows, Span columns, const Matrix& sums,
                                       Mode mode) const {
    for (int64_t row = rows.start, count = columns.size(); row < rows.stop; row++) {
      const float* __restrict own = sums[row - rows.start];
      float* __restrict target = total_.as<float>() + row * n_ + columns.start;
      if (mode == Mode::kStore) {
        std::copy_n(own, count, target);
      } else {
        for (int64_t i = 0; i < count; i++) target[i] += own[i];
      }
    }
  }

  const ThreadPool& pool_;
  const Array& total_;
  const int64_t m_, n_;
  const Operand<kLeftPanel> lhs_;
  const Operand<kRightPanel> rhs_;
};

}  // namespace

void Run(const Call& call) {
  constexpr int64_t kMostSteps = 512;
  const int64_t depth = call.array("lhs").shape[0];
  const int64_t height = EvenSize(depth, kMostSteps * kRowsAStep, kBlock);
  const SlabProduct product(call, height);
  AskForLargePages(call.array("total"));
  for (int64_t top = 0; top < depth; top += height) {
    const Span slab = {top, std::min(top + height, depth)};
    product.Decode(slab);
    product.MultiplyInto(slab.size(), top || call.option("adds") ? Mode::kAdd : Mode::kStore);
  }
}

}  // namespace jaxaclnn
