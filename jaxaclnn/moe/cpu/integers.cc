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
        x_(plan.most_rows + 1),
        x_sums_(plan.most_rows + 1),
        sums_(plan.most_sums * kPanelSums / encoding_.columns),
        panels_(kSlabSteps * StepVectors(Form::kNibbles)) {}

  // No slab spans two groups.
  Span SlabFrom(const Job& job, int64_t top) const {
    const int64_t end = std::min(RoundUp(top + 1, weights_.group_size), problem_.depth);
    const int64_t depth = job.streams && !Sweeps(job) ? kStreamedDepth : kSlabDepth;
    return {top, std::min(top + depth, end)};
  }

  void Fetch(const Job& job, Span slab, Prefetcher& prefetcher) const {
    prefetcher.Add({problem_.x.address(job.rows.start * problem_.depth + slab.start),
                    problem_.depth, job.rows.size(), slab.size()});
    const int64_t group = GroupOf(slab);
    if (EndsGroup(slab))
      weights_.FetchScales(job.expert, {group, group + 1}, job.columns, prefetcher);
    if (Sweeps(job))  // which fetch one another
      slab.stop = std::min(slab.start + 4 * LeadSteps(Panels(job)), slab.stop);
    prefetcher.Add(weights_.RegionOf(job.expert, slab, job.columns));
  }

  void Step(const Job& job, Span slab, Products products, Prefetcher& prefetcher) {
    PackRows(job, slab);
    const int64_t whole = PanelsInPlace(job, slab);
    if (whole) {
      const Region lines = weights_.RegionOf(job.expert, slab, job.columns);
      Multiply(job, slab, {0, whole}, lines.first, lines.pitch, products, prefetcher);
    }
    for (int64_t number = whole, panels = Panels(job); number < panels; number++) {
      alignas(kLineBytes) char padded[kSlabDepth * kLineBytes];
      CopyPanel(job, slab, number, padded);
      Multiply(job, slab, {number, number + 1}, padded, kLineBytes, products, prefetcher);
    }
    if (slab.stop == problem_.depth) Finish(job, products);
  }

 private:
  // With CANN's bias the product is that of x - 8, which no byte holds. A row of eights follows the
  // others instead, and its sums are subtracted from theirs.
  int64_t PackedRows(const Job& job) const { return job.rows.size() + bool(bias_); }
  bool Sweeps(const Job& job) const { return PackedRows(job) <= kSweptRows; }
  int64_t Panels(const Job& job) const { return CeilDiv(job.columns.size(), encoding_.columns); }

  int64_t GroupOf(Span slab) const { return slab.start / weights_.group_size; }
  bool IsInFirstGroup(Span slab) const { return slab.start < weights_.group_size; }
  bool StartsGroup(Span slab) const { return slab.start % weights_.group_size == 0; }
  bool EndsGroup(Span slab) const { return slab.stop % weights_.group_size == 0; }

  void PackRows(const Job& job, Span slab) {
    int8_t eights[kSlabDepth];
    std::fill_n(eights, kSlabDepth, 8);
    const int8_t* x = problem_.x.as<int8_t>() + job.rows.start * problem_.depth + slab.start;
    const bool starts_group = StartsGroup(slab);
    for (int64_t row = 0, rows = PackedRows(job); row < rows; row++) {
      const int8_t* bytes = row < job.rows.size() ? x + row * problem_.depth : eights;
      x_sums_[row] =
          (starts_group ? 0 : x_sums_[row]) + x_[row].Pack(bytes, slab.size(), encoding_.zero);
    }
  }

  // How many can be read where they lie. What a line holds past the last column does no harm, as
  // long as it is in the array.
  int64_t PanelsInPlace(const Job& job, Span slab) const {
    if (slab.size() % 4) return 0;
    const char* last = weights_.Row(job.expert, slab.stop - 1) + weights_.ByteOf(job.columns.start);
    const char* end = weights_.Row(weights_.elements.shape[0], 0);
    return std::min<int64_t>(Panels(job), (end - last) / kLineBytes);
  }

  // Pads it with zeros to whole lines and steps.
  void CopyPanel(const Job& job, Span slab, int64_t number, char* target) const {
    const int64_t first = weights_.ByteOf(job.columns.start) + number * kLineBytes;
    const int64_t bytes = std::min<int64_t>(weights_.pitch - first, kLineBytes);
    std::memset(target, 0, RoundUp(slab.size(), 4) * kLineBytes);
    for (int64_t i = 0; i < slab.size(); i++)
      std::memcpy(target + i * kLineBytes, weights_.Row(job.expert, slab.start + i) + first, bytes);
  }

  // The packed rows times some `panels`, whose weights are at `lines`.
  void Multiply(const Job& job, Span slab, Span panels, const char* lines, int64_t pitch,
                Products products, Prefetcher& prefetcher) {
    const bool starts_group = StartsGroup(slab), ends_group = EndsGroup(slab);
    const int64_t rows = PackedRows(job), steps = CeilDiv(slab.size(), 4);
    const bool streams = job.streams && steps == kStreamedSteps;
    const auto loop = Sweeps(job) ? SweepBytes : streams ? StreamBytes : MultiplyBytes;
    // Sums outlive their panel only if a group has several slabs, or sweeps.
    const int64_t sums_pitch = starts_group && ends_group && !Sweeps(job) ? 0 : rows * kPanelSums;
    int32_t* sums = &sums_[panels.start * sums_pitch];
    SlabProduct product = {x_.data(), rows,          steps,        lines,
                           pitch,     panels.size(), encoding_,    panels_.data(),
                           sums,      sums_pitch,    !starts_group};

    auto left_of = [&](int64_t number) { return (panels.start + number) * encoding_.columns; };
    auto add_group = [&](int64_t number, int32_t* panel_sums) {
      AddGroup(job, slab, left_of(number), panel_sums, products);
    };
    auto scaling_of = [&](int64_t number, Scaling& scaling) {
      ReadByColumn(weights_.scale, job, slab, left_of(number), scaling.scales);
      scaling.products = products.data + left_of(number);
      scaling.pitch = products.pitch;
      scaling.is_first = IsInFirstGroup(slab);
    };
    auto add_offsets = [&](int64_t number, int32_t*) {
      AddOffsets(job, slab, left_of(number), products);
    };
    if (ends_group && (encoding_.splits_bytes() || bias_ || loop != MultiplyBytes)) {
      product.finished = std::ref(add_group);
    } else if (ends_group) {
      product.scaling_of = std::ref(scaling_of);
      if (weights_.offset) product.finished = std::ref(add_offsets);
    }
    loop(product, prefetcher);
  }

  // The slab's scales or offsets for the panel that starts `left` columns into the job, in the
  // order of its sums.
  void ReadByColumn(const Array& array, const Job& job, Span slab, int64_t left,
                    float* target) const {
    const int64_t first = weights_.FirstScale(job.expert, GroupOf(slab));
    const int64_t column = job.columns.start + left;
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

  // Makes the sums of whole bytes from those of their two nibbles, in place.
  void JoinPlanes(int64_t rows, int32_t* sums) const {
    for (int64_t row = 0, columns = encoding_.columns; row < rows; row++) {
      int32_t* own = sums + row * kPanelSums;
      const uint32_t eight_x = 8 * x_sums_[row];
      for (int64_t i = 0; i < columns; i += kLanes) {
        Words low = Load<Words>(own + 2 * i), high = Load<Words>(own + 2 * i + kLanes);
        Store(own + i, 16 * high + low - eight_x);
      }
    }
  }

  void SubtractEights(int64_t rows, int32_t* sums) const {
    for (int64_t row = 0, columns = encoding_.columns; row < rows; row++) {
      int32_t *own = sums + row * kPanelSums, *eights = sums + rows * kPanelSums;
      for (int64_t i = 0; i < columns; i += kLanes)
        Store(own + i, Load<Words>(own + i) - Load<Words>(eights + i));
    }
  }

  // Scales a panel's finished `sums`, which are negated, and adds them to the products.
  void AddGroup(const Job& job, Span slab, int64_t left, int32_t* sums, Products products) const {
    const int64_t rows = job.rows.size(), columns = encoding_.columns;
    if (encoding_.splits_bytes()) JoinPlanes(PackedRows(job), sums);
    if (bias_) SubtractEights(rows, sums);
    const bool is_first = IsInFirstGroup(slab);
    alignas(kLineBytes) float factors[kPanelSums];
    ReadByColumn(weights_.scale, job, slab, left, factors);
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
    ReadByColumn(weights_.offset, job, slab, left, factors);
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
