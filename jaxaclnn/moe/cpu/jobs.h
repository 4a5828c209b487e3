// Runs a plan's jobs, each thread with its own `Worker`. That walks down a job's weights a slab of
// rows at a time, and what a slab reads is fetched during the one before.

#pragma once

#include "ffi/cpu/queue.h"
#include "moe/cpu/results.h"

namespace jaxaclnn {

template <class Worker>
void RunJobs(const Problem& problem, Plan plan) {
  Queue<Job> queue(problem.call.pool, std::move(plan.jobs),
                   [](const Job& job) { return job.cycles; });
  Results results(problem, plan);
  queue.Share([&](Queue<Job>::Taker& jobs) {
    Worker worker(problem, plan);
    const Buffer<float> sums(plan.most_sums);
    Prefetcher prefetcher;
    while (const Job* job = jobs.Take()) {
      const Products products = {sums.data(), PitchFor(RoundUp(job->columns.size(), plan.stripe))};
      if (!jobs.was_early()) {  // nothing has asked for its start, and memory is fastest in order
        prefetcher.Clear();
        worker.Fetch(*job, worker.SlabFrom(*job, 0), prefetcher);
        prefetcher.Fetch(prefetcher.lines());
      }
      for (Span slab = worker.SlabFrom(*job, 0); !slab.empty();) {
        const Span following = worker.SlabFrom(*job, slab.stop);
        prefetcher.Clear();
        if (!following.empty()) {
          worker.Fetch(*job, following, prefetcher);
        } else if (const Job* next = jobs.TakeEarly()) {
          worker.Fetch(*next, worker.SlabFrom(*next, 0), prefetcher);
        }
        worker.Step(*job, slab, products, prefetcher);
        slab = following;
      }
      results.Deliver(*job, products);
    }
  });
}

}  // namespace jaxaclnn
