// Each expert's rows of x, transposed, times those of the result's gradient.

#include "ffi/cpu/factors.h"
#include "ffi/cpu/queue.h"
#include "moe/cpu/problem.h"

namespace jaxaclnn {
namespace {

// A block's sums stay in the second cache. No result depends on its height or width.
constexpr int64_t kSlab = 128, kHeight = 192, kWidth = kLanes == 16 ? 256 : 192;

// Of one expert's gradient.
struct Block {
  Span SlabFrom(int64_t top) const { return {top, std::min(top + kSlab, terms.stop)}; }

  int64_t first;  // element of its matrix
  Span terms;     // the expert's rows of x
  Span rows, columns;
};

std::vector<Block> BlocksOf(const Problem& problem) {
  const int64_t rows = problem.depth, columns = problem.columns, experts = problem.experts.size();
  const int64_t across = experts * CeilDiv(columns, kWidth);
  const bool are_few = across * CeilDiv(rows, kHeight) < 8 * (problem.call.pool.threads - 1);
  const int64_t height = are_few ? 32 : kHeight;
  std::vector<Block> blocks;
  for (int64_t expert = 0; expert < experts; expert++) {
    for (int64_t top = 0; top < rows; top += height) {
      for (int64_t left = 0; left < columns; left += kWidth) {
        blocks.push_back({expert * rows * columns,
                          problem.experts[expert],
                          {top, std::min(top + height, rows)},
                          {left, std::min(left + kWidth, columns)}});
      }
    }
  }
  // The busiest experts come first, so that threads end together.
  std::stable_sort(blocks.begin(), blocks.end(),
                   [](const Block& a, const Block& b) { return a.terms.size() > b.terms.size(); });
  return blocks;
}

void Work(const Problem& problem, Queue<Block>::Taker& blocks) {
  const Array &x = problem.x, &d_rows = problem.call.array("d_rows");
  const bool paired = PairsFor(x.type) && PairsFor(d_rows.type);
  const Matrix left(kSlab, PitchFor(kHeight), paired), right(kSlab, PitchFor(kWidth), paired);
  const Matrix sums(kHeight, PitchFor(kWidth));
  Prefetcher prefetcher;
  auto fetch = [&](const Block& block, int64_t top) {
    prefetcher.Add(RegionOf(x, 0, block.SlabFrom(top), block.rows));
    prefetcher.Add(RegionOf(d_rows, 0, block.SlabFrom(top), block.columns));
  };
  while (const Block* block = blocks.Take()) {
    const auto [first, terms, rows, columns] = *block;
    if (terms.empty()) sums.Zero({0, rows.size()});
    for (Span slab = block->SlabFrom(terms.start); !slab.empty();
         slab = block->SlabFrom(slab.stop)) {
      ReadDown(x, 0, slab, rows, left);
      ReadDown(d_rows, 0, slab, columns, right);
      prefetcher.Clear();
      if (slab.stop < terms.stop) {
        fetch(*block, slab.stop);
      } else {
        if (const Block* next = blocks.TakeEarly()) fetch(*next, next->terms.start);
        prefetcher.Add(RegionOf(problem.out, first, rows, columns));
      }
      prefetcher.SpreadOver(StepsOf(rows.size(), columns.size(), slab.size(), paired));
      Multiply({left.Down(0, 0), right.Down(0, 0), rows.size(), columns.size(), slab.size(),
                slab.start == terms.start ? Mode::kStore : Mode::kAdd, sums[0], sums.pitch()},
               prefetcher);
    }
    for (int64_t row = rows.start; row < rows.stop; row++) {
      WriteRow(problem.out, first + row * problem.columns + columns.start, columns.size(),
               [from = sums[row - rows.start]](int64_t i) { return Load(from + i); });
    }
  }
}

}  // namespace

void WeightGradient(const Problem& problem) {
  Queue<Block> queue(problem.call.pool, BlocksOf(problem), [](const Block& block) {
    return (1 + 0.5 * block.terms.size() / kLanes) * block.rows.size() * block.columns.size();
  });
  queue.Share([&](auto& taker) { Work(problem, taker); });
}

}  // namespace jaxaclnn
