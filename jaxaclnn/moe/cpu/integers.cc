// Products with rows of int8: exact sums for each scale group, scaled in the groups' order.

#include "moe/cpu/byte_streams.h"
#include "moe/cpu/byte_sweeps.h"
#include "moe/cpu/jobs.h"
#include "moe/cpu/packed.h"

namespace jaxaclnn {
namespace {

class IntegerWorker {
 public:
  IntegerWorker(const Problem& problem, const Plan& plan)
      : problem_(problem),
        weights_(problem.call),
        bias_(problem.call.array("bias")),
        encoding_(weights_.has_nibbles, weights_.has_integers),
        pitch_(weights_.pitch),
        group_size_(weights_.group_size),
        x_(plan.most_rows + 1),
        x_sums_(plan.most_rows + 1),
        sums_(plan.most_sums * kPanelSums / encoding_.columns),
        panels_(kSlabSteps * StepVectors(Form::kNibbles)) {}

  // No slab spans two groups.
  Span SlabFrom(const Job& job, int64_t top) const {
    const int64_t end = std::min(RoundUp(top + 1, group_size_), problem_.depth);
    const int64_t depth = job.streams && !Sweeps(job) ? kStreamedDepth : kSlabDepth;
    return {top, std::min(top + depth, end)};
  }

  void Fetch(const Job& job, Span slab, Prefetcher& prefetcher) const {
    prefetcher.Add({problem_.x.address(job.rows.start * problem_.depth + slab.start),
                    problem_.depth, job.rows.size(), slab.size()});
    const int64_t group = slab.start / group_size_;
    if (slab.stop % group_size_ == 0)
      weights_.FetchScales(job.expert, {group, group + 1}, job.columns, prefetcher);
    if (Sweeps(job))  // which fetch one another
      slab.stop = std::min(slab.start + 4 * LeadSteps(Panels(job)), slab.stop);
    prefetcher.Add(weights_.RegionOf(job.expert, slab, job.columns));
  }

  void Step(const Job& job, Span slab, Products products, Prefetcher& prefetcher) {
    const bool starts_group = slab.start % group_size_ == 0,
               ends_group = slab.stop % group_size_ == 0;
    const int64_t rows = PackRows(job, slab, starts_group),
                  first = weights_.ByteOf(job.columns.start);
    const int64_t panels = Panels(job);
    // Sums outlive their panel only if a group has several slabs, or sweeps.
    const int64_t sums_pitch = starts_group && ends_group && !Sweeps(job) ? 0 : rows * kPanelSums;
    const bool streams = job.streams && CeilDiv(slab.size(), 4) == kStreamedSteps;
    const auto loop = Sweeps(job) ? SweepBytes : streams ? StreamBytes : MultiplyBytes;
    auto multiply = [&](Span some, const char* lines, int64_t pitch) {
      SlabProduct product = {x_.data(),  rows,           CeilDiv(slab.size(), 4),
                             lines,      pitch,          some.size(),
                             encoding_,  panels_.data(), &sums_[some.start * sums_pitch],
                             sums_pitch, !starts_group,  nullptr,
                             nullptr};
      auto add_group = [&](int64_t number, int32_t* sums) {
        AddGroup(job, slab, (some.start + number) * encoding_.columns, sums, products);
      };
      auto scaling_of = [&](int64_t number, Scaling& scaling) {
        const int64_t left = (some.start + number) * encoding_.columns;
        ReadByColumn(weights_.scale, FirstScale(job, slab), job.columns.start + left,
                     scaling.scales);
        scaling.products = products.data + left;
        scaling.pitch = products.pitch;
        scaling.is_first = slab.start < group_size_;
      };
      auto add_offsets = [&](int64_t number, int32_t*) {
        AddOffsets(job, slab, (some.start + number) * encoding_.columns, products);
      };
      if (ends_group && (encoding_.splits_bytes() || bias_ || loop != MultiplyBytes)) {
        product.finished = std::ref(add_group);
      } else if (ends_group) {
        product.scaling_of = std::ref(scaling_of);
        if (weights_.offset) product.finished = std::ref(add_offsets);
      }
      loop(product, prefetcher);
    };
    // What a line holds past the last column does no harm, as long as it is in the array.
    const int64_t room = weights_.Row(weights_.elements.shape[0], 0) -
                         weights_.Row(job.expert, slab.stop - 1) - first;
    const int64_t whole = slab.size() % 4 ? 0 : std::min(panels, room / kLineBytes);
    if (whole) multiply({0, whole}, weights_.Row(job.expert, slab.start) + first, pitch_);
    for (int64_t number = whole; number < panels; number++) {  // these would read past an edge
      alignas(kLineBytes) char padded[kSlabDepth * kLineBytes];
      const int64_t byte = first + number * kLineBytes,
                    bytes = std::min<int64_t>(pitch_ - byte, kLineBytes);
      std::memset(padded, 0, RoundUp(slab.size(), 4) * kLineBytes);
      for (int64_t i = 0; i < slab.size(); i++) {
        std::memcpy(padded + i * kLineBytes, weights_.Row(job.expert, slab.start + i) + byte,
                    bytes);
      }
      multiply({number, number + 1}, padded, kLineBytes);
    }
    if (slab.stop == problem_.depth) Finish(job, products);
  }

 private:
  bool Sweeps(const Job& job) const { return job.rows.size() + bool(bias_) <= kSweptRows; }
  int64_t Panels(const Job& job) const { return CeilDiv(job.columns.size(), encoding_.columns); }

  int64_t FirstScale(const Job& job, Span slab) const {
    return weights_.FirstScale(job.expert, slab.start / group_size_);
  }

  // Returns how many rows there are. With CANN's bias the product is that of x - 8, which no byte
  // holds. A row of eights follows the others instead, and its sums are subtracted from theirs.
  int64_t PackRows(const Job& job, Span slab, bool starts_group) {
    int8_t eights[kSlabDepth];
    std::fill_n(eights, kSlabDepth, 8);
    const int8_t* x = problem_.x.as<int8_t>() + job.rows.start * problem_.depth + slab.start;
    const int64_t rows = job.rows.size() + bool(bias_);
    for (int64_t row = 0; row < rows; row++) {
      const int8_t* bytes = row < job.rows.size() ? x + row * problem_.depth : eights;
      x_sums_[row] =
          (starts_group ? 0 : x_sums_[row]) + x_[row].Pack(bytes, slab.size(), encoding_.zero);
    }
    return rows;
  }

  // The share of one row of scales or offsets for the panel that starts at `column`, in the order
  // of its sums.
  void ReadByColumn(const Array& array, int64_t first, int64_t column, float* target) const {
    const int64_t count = std::min<int64_t>(encoding_.columns, problem_.columns - column);
    const char* source = array.address(first + column);
    float padded[kPanelSums];
    if (count < encoding_.columns) {
      std::memset(padded, 0, sizeof padded);
      source = static_cast<char*>(std::memcpy(padded, source, count * array.element_bytes()));
    }
    if (!encoding_.is_e2m1)
      return ToPanelOrder(encoding_.columns, reinterpret_cast<const float*>(source), target);
    alignas(kLineBytes) char codes[kPanelSums];
    ToPanelOrder(source, codes);
    weights_.WithScaleCodes([&](auto read) JAXACLNN_INLINE_LAMBDA {
      JAXACLNN_UNROLL
      for (int i = 0; i < kPanelSums; i += kLanes) Store(target + i, read(codes + i) * 0.5f);
    });
  }

  // Scales a panel's finished `sums`, which are negated, and adds them to the products.
  void AddGroup(const Job& job, Span slab, int64_t left, int32_t* sums, Products products) const {
    const int64_t rows = job.rows.size(), columns = encoding_.columns;
    for (int64_t row = 0; encoding_.splits_bytes() && row < rows + bool(bias_); row++) {
      int32_t* own = sums + row * kPanelSums;
      const uint32_t eight_x = 8 * x_sums_[row];
      for (int64_t i = 0; i < columns; i += kLanes) {
        Words low = Load<Words>(own + 2 * i), high = Load<Words>(own + 2 * i + kLanes);
        Store(own + i, 16 * high + low - eight_x);
      }
    }
    for (int64_t row = 0; bias_ && row < rows; row++) {
      int32_t *own = sums + row * kPanelSums, *eights = sums + rows * kPanelSums;
      for (int64_t i = 0; i < columns; i += kLanes)
        Store(own + i, Load<Words>(own + i) - Load<Words>(eights + i));
    }
    const bool is_first = slab.start < group_size_;
    alignas(kLineBytes) float factors[kPanelSums];
    ReadByColumn(weights_.scale, FirstScale(job, slab), job.columns.start + left, factors);
    constexpr int kAtOnce = std::min(8, kPlaneVectors);  // scales that stay in registers
    for (int64_t first = 0; first < columns; first += kAtOnce * kLanes) {
      Floats scales[kAtOnce];
      JAXACLNN_UNROLL
      for (int v = 0; v < kAtOnce; v++) scales[v] = -Load(factors + first + v * kLanes);
      for (int64_t row = 0; row < rows; row++) {
        const int32_t* own = sums + row * kPanelSums + first;
        float* target = products[row] + left + first;
        JAXACLNN_UNROLL
        for (int v = 0; v < kAtOnce; v++) {
          const Floats exact = __builtin_convertvector(Load<Ints>(own + v * kLanes), Floats);
          const Floats earlier = is_first ? Floats{} : Load(target + v * kLanes);
          Store(target + v * kLanes, MultiplyAdd(exact, scales[v], earlier));
        }
      }
    }
    if (weights_.offset) AddOffsets(job, slab, left, products);
  }

  void AddOffsets(const Job& job, Span slab, int64_t left, Products products) const {
    const int64_t rows = job.rows.size(), columns = encoding_.columns;
    alignas(kLineBytes) float factors[kPanelSums];
    ReadByColumn(weights_.offset, FirstScale(job, slab), job.columns.start + left, factors);
    for (int64_t row = 0; row < rows; row++) {
      const Floats x_sum = Splat(x_sums_[row]);
      float* target = products[row] + left;
      for (int64_t i = 0; i < columns; i += kLanes) {
        Store(target + i, MultiplyAdd(x_sum, Load(factors + i), Load(target + i)));
      }
    }
  }

  void Finish(const Job& job, Products products) const {
    const int64_t count = job.columns.size();
    for (int64_t row = 0; row < job.rows.size(); row++) {
      float* own = products[row];
      for (int64_t i = 0; i < count; i += encoding_.columns)
        ToColumnOrder(encoding_.columns, own + i);
      if (!bias_) continue;
      const float* bias = bias_.as<float>() + job.expert * problem_.columns + job.columns.start;
      for (int64_t i = 0; i < count; i++) own[i] += bias[i];
    }
    weights_.ApplyFactors(job, products);
  }

  const Problem& problem_;
  const Packed weights_;
  const Array& bias_;
  const Encoding encoding_;
  const int64_t pitch_;  // of the weights, in bytes
  const int64_t group_size_;
  Buffer<PackedRow> x_;
  Buffer<int32_t> x_sums_;  // of each row, over the group so far
  Buffer<int32_t> sums_;
  Buffer<Bytes> panels_;
};

}  // namespace

void IntegerProduct(const Problem& problem) {
  const Packed weights(problem.call);
  const int64_t columns = Encoding(weights.has_nibbles, weights.has_integers).columns;
  const int64_t most_sums = (kVectorBytes == 64 ? 96 : 48) * 1024;  // AVX-512 comes with more cache
  const Appetite appetite = {columns,
                             kStreamedRows - bool(problem.call.array("bias")),
                             64 * columns,
                             most_sums,
                             kCyclesALine / columns,
                             0.25 / kLanes};
  RunJobs<IntegerWorker>(problem, problem.Cut(appetite));
}

}  // namespace jaxaclnn
