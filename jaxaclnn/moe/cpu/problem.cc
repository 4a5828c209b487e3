#include "moe/cpu/problem.h"

namespace jaxaclnn {

Problem::Problem(const Call& call)
    : call(call),
      x(call.array("x")),
      out(call.array("out")),
      depth(x.shape[1]),
      columns(out.shape.back()) {
  const Array offsets = call.array("offsets");
  for (int64_t i = 1; i < offsets.size(); i++) {
    experts.push_back(
        {live_rows, std::clamp<int64_t>(offsets.as<int32_t>()[i], live_rows, x.shape[0])});
    live_rows = experts.back().stop;
  }
  if (const Array& first = call.array("first_expert")) {
    const int64_t others = call.array("weights").shape[0] - experts.size();
    first_expert = std::clamp<int64_t>(*first.as<int32_t>(), 0, others);
  }
}

Plan Problem::Cut(const Appetite& appetite) const {
  constexpr int64_t kMostRows = 192, kRowStep = 6;
  // A job's sums stay in the second cache, of which processors with AVX-512 have twice as much.
  constexpr int64_t kMostSums = (kVectorBytes == 64 ? 96 : 48) * 1024;
  std::vector<Job> chunks;
  auto cycles_of = [&](const Job& job) {
    return (appetite.cycles_a_weight + job.rows.size() * appetite.cycles_a_product) * depth *
           columns;
  };
  double cycles = 0;
  for (int64_t expert = 0; expert < int64_t(experts.size()); expert++) {
    const Span own = experts[expert];
    const int64_t height = EvenSize(own.size(), kMostRows, kRowStep);
    for (int64_t top = own.start; top < own.stop; top += height) {
      const Span rows = {top, std::min(top + height, own.stop)};
      chunks.push_back({first_expert + expert,
                        rows,
                        {},
                        int64_t(chunks.size()),
                        rows.size() <= appetite.most_streamed_rows});
      cycles += cycles_of(chunks.back());
    }
  }

  Plan plan;
  plan.stripe = RoundUp(std::min<int64_t>(CeilDiv(columns, 4 * call.pool.threads), 256),
                        appetite.column_step);
  plan.threads = ThreadsFor(call.pool, chunks.size() * CeilDiv(columns, plan.stripe), cycles);
  for (Job job : chunks) {
    // Whole rows of weights are read fastest, but the last jobs must be short enough to share out.
    const double share =
        plan.threads == 1 ? 1 : std::min(cycles / plan.threads / cycles_of(job), 1.0);
    cycles -= cycles_of(job);
    int64_t width = std::min<int64_t>(share * columns + 1, kMostSums / job.rows.size());
    if (job.streams) width = std::min(width, appetite.most_streamed_columns);
    width = EvenSize(columns, std::max(width, plan.stripe), plan.stripe);
    plan.most_rows = std::max(plan.most_rows, job.rows.size());
    plan.most_sums = std::max(plan.most_sums, (job.rows.size() + 1) * PitchFor(width));
    for (int64_t left = 0; left < columns; left += width) {
      job.columns = {left, std::min(left + width, columns)};
      plan.jobs.push_back(job);
    }
  }
  return plan;
}

void Run(const Call& call) {
  const Problem problem(call);
  AskForLargePages(problem.out);
  if (call.pass == "weight_gradient") return WeightGradient(problem);
  ZeroFrom(call.pool, problem.out, call.array("row_index") ? 0 : problem.live_rows);
  (problem.x.type == Type::kByte ? IntegerProduct : FloatProduct)(problem);
}

}  // namespace jaxaclnn
