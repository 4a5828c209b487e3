// A grouped matmul, and the jobs that it is cut into.

#pragma once

#include "ffi/cpu/matrix.h"

namespace jaxaclnn {

// Some of an expert's rows times some columns of its matrix. No result depends on the cut.
struct Job {
  int64_t expert;  // its place in the weights
  Span rows, columns;
  int64_t chunk;  // the number of those rows, among all that are cut so
  bool streams;   // few rows, so that memory sets the pace
  double cycles;
};

// A job's rows times its columns, before any factor of a row.
struct Products {
  float* operator[](int64_t row) const { return data + row * pitch; }

  float* data;
  int64_t pitch;
};

// What suits a kernel.
struct Appetite {
  int64_t column_step;
  int64_t most_streamed_rows;
  int64_t most_streamed_columns;  // so that a slab and the next stay in the second cache
  int64_t most_sums;              // of a job, which stay there too
  double cycles_a_weight, cycles_a_product;
};

struct Plan {
  std::vector<Job> jobs;  // chunk after chunk
  int64_t stripe = 1;     // a job's columns start at a multiple of this
  int64_t most_rows = 0, most_sums = 0;
};

struct Problem {
  explicit Problem(const Call& call);

  Plan Cut(const Appetite& appetite) const;

  const Call& call;
  const Array &x, &out;
  const int64_t depth, columns;
  std::vector<Span> experts;  // their rows
  int64_t live_rows = 0;
  int64_t first_expert = 0;  // in weights that hold several layers
};

void IntegerProduct(const Problem& problem);
void FloatProduct(const Problem& problem);
void WeightGradient(const Problem& problem);

}  // namespace jaxaclnn
