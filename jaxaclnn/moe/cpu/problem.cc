#include "moe/cpu/problem.h"

#include <cmath>

#include "ffi/cpu/outputs.h"

namespace jaxaclnn {

Problem::Problem(const Call& call)
    : call(call),
      x(call.array("x")),
      out(call.array("out")),
      depth(x.shape[1]),
      columns(out.shape.back()) {
  const Array& offsets = call.array("offsets");
  experts.reserve(offsets.size());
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

// Cuts each expert's rows, to about `wanted_rows` at most. A chunk is a job without columns yet.
static std::vector<Job> ChunksOf(const Problem& problem, const Appetite& appetite,
                                 int64_t wanted_rows) {
  constexpr int64_t kMostRows = 192, kRowStep = 6;
  // Cutting rows makes more jobs read the same weights, which matters less if those are narrow.
  const int64_t least_rows = std::clamp(problem.columns / 8, kRowStep, 4 * kRowStep);
  const int64_t most_rows = std::clamp(wanted_rows, least_rows, kMostRows);
  std::vector<Job> chunks;
  chunks.reserve(problem.experts.size());
  for (int64_t expert = 0; expert < int64_t(problem.experts.size()); expert++) {
    const Span own = problem.experts[expert];
    const int64_t height = EvenSize(own.size(), most_rows, kRowStep);
    for (int64_t top = own.start; top < own.stop; top += height) {
      const Span rows = {top, std::min(top + height, own.stop)};
      const double a_weight = appetite.cycles_a_weight + rows.size() * appetite.cycles_a_product;
      chunks.push_back({problem.first_expert + expert,
                        rows,
                        {},
                        int64_t(chunks.size()),
                        rows.size() <= appetite.most_streamed_rows,
                        a_weight * problem.depth * problem.columns});
    }
  }
  return chunks;
}

Plan Problem::Cut(const Appetite& appetite) const {
  constexpr int64_t kJobsAThread = 4;  // so that threads end together
  const int64_t wanted_jobs = kJobsAThread * call.pool.threads;
  Plan plan;
  plan.stripe =
      std::max<int64_t>(std::min<int64_t>(columns / wanted_jobs, 256) / appetite.column_step, 1) *
      appetite.column_step;
  const int64_t stripes = CeilDiv(columns, plan.stripe);
  const std::vector<Job> chunks = ChunksOf(*this, appetite, live_rows * stripes / wanted_jobs);
  double cycles = 0;
  for (const Job& chunk : chunks) cycles += chunk.cycles;

  const int64_t threads = ThreadsFor(call.pool, chunks.size() * stripes, cycles);
  plan.jobs.reserve(chunks.size() + threads);
  for (const Job& chunk : chunks) {
    int64_t most_columns = appetite.most_sums / chunk.rows.size();
    if (chunk.streams) most_columns = std::min(most_columns, appetite.most_streamed_columns);
    // Whole rows of weights are read fastest, but the last jobs must be short enough to share out.
    const int64_t sharers =
        std::ceil(0.99 * threads * chunk.cycles / std::max(cycles, chunk.cycles));
    cycles -= chunk.cycles;
    const int64_t most_stripes = std::max<int64_t>(most_columns / plan.stripe, 1);
    const int64_t pieces = std::min(RoundUp(CeilDiv(stripes, most_stripes), sharers), stripes);
    const int64_t width = CeilDiv(stripes, pieces) * plan.stripe;
    plan.most_rows = std::max(plan.most_rows, chunk.rows.size());
    plan.most_sums = std::max(plan.most_sums, (chunk.rows.size() + 1) * PitchFor(width));
    for (int64_t piece = 0; piece < pieces; piece++) {
      auto edge = [&](int64_t i) {
        return std::min(CeilDiv(i * stripes, pieces) * plan.stripe, columns);
      };
      Job& job = plan.jobs.emplace_back(chunk);
      job.columns = {edge(piece), edge(piece + 1)};
      job.cycles *= double(job.columns.size()) / columns;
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
