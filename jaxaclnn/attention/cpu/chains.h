// The order in which the backward pass's jobs add to the gradients of keys and values.
//
// The jobs of one sequence and key head form a chain, from its last rows to its first. Each adds to
// a block only after the job before it, so the sums are the same on every run. The first to reach a
// block stores instead of adding, and the last rounds the sum to the output's type.

#pragma once

#include "attention/cpu/blocks.h"
#include "ffi/cpu/threads.h"

namespace jaxaclnn {

struct Link {
  bool IsFirstAt(int64_t block) const { return block < first_before; }
  bool IsLastAt(int64_t block) const { return block >= last_from; }

  Job job;
  int64_t number;                   // in the queue
  int64_t before = -1;              // the number of the job before it
  Span blocks;                      // together, a chain's jobs visit every block of their sequence
  int64_t first_before, last_from;  // where it is the first, and the last, to visit a block
};

inline std::vector<Link> Chains(const Problem& problem, const std::vector<Job>& jobs,
                                int64_t size) {
  std::vector<Link> links;
  std::vector<int64_t> latest(problem.key_heads);
  for (const Job& job : jobs) {
    Link link = {job, int64_t(links.size()), -1, BlocksOf(job.keys, size), INT64_MAX, 0};
    if (job.rows.start == 0) link.blocks.start = 0;
    if (job.rows.stop == job.sequence->queries * problem.group) {
      link.blocks.stop = CeilDiv(job.sequence->keys, size);
    } else {
      Link& before = links[link.before = latest[job.key_head]];
      link.blocks.start = std::min(link.blocks.start, before.blocks.start);
      link.blocks.stop = std::clamp(link.blocks.stop, before.blocks.start, before.blocks.stop);
      link.first_before = before.blocks.start;
      before.last_from = link.blocks.stop;
    }
    latest[job.key_head] = link.number;
    links.push_back(link);
  }
  return links;
}

// How far each job has come.
class Progress {
 public:
  explicit Progress(int64_t jobs) : next_block_(jobs) {}

  // Runs `add` when it is the turn of `link` at `block`.
  template <class Add>
  void AtBlock(const Link& link, int64_t block, Add add) {
    if (!link.IsFirstAt(block)) WaitUntil([&] { return next_block_[link.before] > block; });
    add();
    next_block_[link.number].store(block + 1, std::memory_order_release);
  }

  // Runs `add` after all earlier jobs have run theirs. Any two may share entries of a bias.
  template <class Add>
  void InTurn(const Link& link, Add add) {
    WaitUntil([&] { return turn_ == link.number; });
    add();
    turn_++;
  }

 private:
  std::vector<std::atomic<int64_t>> next_block_;
  std::atomic<int64_t> turn_{0};
};

}  // namespace jaxaclnn
