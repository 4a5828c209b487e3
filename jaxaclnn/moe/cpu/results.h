// Takes the jobs' products to the output, through the combine if there is one.

#pragma once

#include <map>
#include <mutex>

#include "moe/cpu/problem.h"

namespace jaxaclnn {

// A token's terms must be added in the order of their rows, which is kept for each stripe of
// columns. A job that ends before its turn leaves a copy here, and whichever thread ends the job
// before it adds that too, so that none waits.
class Results {
 public:
  Results(const Problem& problem, const Plan& plan)
      : out_(problem.out),
        x_scale_(problem.call.array("x_scale")),
        row_index_(problem.call.array("row_index")),
        routing_weights_(problem.call.array("routing_weights")),
        width_(plan.stripe),
        stripes_(row_index_ ? CeilDiv(problem.columns, plan.stripe) : 0) {}

  void Deliver(const Job& job, Products products) {
    if (!row_index_) return Write(job.rows, job.columns, products);
    for (int64_t left = job.columns.start; left < job.columns.stop; left += width_) {
      const Span columns = {left, std::min(left + width_, job.columns.stop)};
      Combine(job, columns, {products.data + (left - job.columns.start), products.pitch});
    }
  }

 private:
  struct Early {
    Span rows;
    std::unique_ptr<float[]> products;
  };

  struct Stripe {
    std::mutex mutex;
    int64_t turn = 0;  // the chunk to be added next
    std::map<int64_t, Early> early;
  };

  void Combine(const Job& job, Span columns, Products products) {
    Stripe& stripe = stripes_[columns.start / width_];
    const int64_t count = columns.size();
    std::lock_guard<std::mutex> lock(stripe.mutex);
    if (job.chunk != stripe.turn) {
      std::unique_ptr<float[]> copy(new float[job.rows.size() * count]);
      for (int64_t i = 0; i < job.rows.size(); i++)
        std::copy_n(products[i], count, &copy[i * count]);
      stripe.early.emplace(job.chunk, Early{job.rows, std::move(copy)});
      return;
    }
    Write(job.rows, columns, products);
    while (auto next = stripe.early.extract(++stripe.turn)) {
      Write(next.mapped().rows, columns, {next.mapped().products.get(), count});
    }
  }

  void Write(Span rows, Span columns, Products products) const {
    const int64_t count = columns.size();
    for (int64_t row = rows.start; row < rows.stop; row++) {
      const int64_t token = row_index_ ? row_index_.as<int32_t>()[row] : row;
      if (token < 0 || token >= out_.shape[0]) continue;
      const float scale = x_scale_ ? x_scale_.as<float>()[row] : 1;
      const float weight = routing_weights_ ? routing_weights_.as<float>()[row] : 1;
      const float* __restrict source = products[row - rows.start];
      float* __restrict target = out_.as<float>() + token * out_.shape[1] + columns.start;
      if (row_index_) {
        for (int64_t i = 0; i < count; i++) target[i] += source[i] * scale * weight;
      } else {
        for (int64_t i = 0; i < count; i++) target[i] = source[i] * scale;
      }
    }
  }

  const Array &out_, &x_scale_, &row_index_, &routing_weights_;
  const int64_t width_;
  std::vector<Stripe> stripes_;
};

}  // namespace jaxaclnn
