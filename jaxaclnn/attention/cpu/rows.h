// What is known of each row of a job.

#pragma once

#include <limits>

#include "attention/cpu/problem.h"

namespace jaxaclnn {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// A head's rows lie too far apart for the processor to see them coming, so loops ask ahead.
constexpr int64_t kRowsAhead = 8;

struct Rows {
  Rows(const Problem& problem, int64_t most)
      : problem(problem), position(most), head(most), slot(most), start(most), stop(most) {}

  void Describe(const Job& new_job) {
    job = &new_job;
    count = job->rows.size();
    vectors = CeilDiv(count, kLanes);
    int64_t token = job->rows.start / problem.group, member = job->rows.start % problem.group;
    for (int64_t row = 0; row < count; row++) {
      position[row] = token;
      head[row] = job->key_head * problem.group + member;
      slot[row] = (job->sequence->first_query + token) * problem.heads + head[row];
      Span keys = problem.KeysOf(*job->sequence, token);
      start[row] = std::max(keys.start, job->keys.start);
      stop[row] = std::min(keys.stop, job->keys.stop);
      if (++member == problem.group) member = 0, token++;
    }
    // The rows that fill the last vector see nothing.
    for (int64_t row = count; row < vectors * kLanes; row++) start[row] = stop[row] = 0;
  }

  Span Of(Span some_vectors) const {
    return {some_vectors.start * kLanes, std::min(some_vectors.stop * kLanes, count)};
  }

  Span Strip(int64_t first_vector) const {
    return {first_vector, std::min(first_vector + kStripVectors, vectors)};
  }

  // For a loop that has come to `row` of `array`, [Tq, N, size].
  JAXACLNN_INLINE void TouchAhead(const Array& array, int64_t row) const {
    if (row + kRowsAhead < count) TouchRow(array, slot[row + kRowsAhead]);
  }

  // Each row's word of `array`, [N or 1, Tq], or zeros if it is absent.
  template <class T>
  void Gather(const Array& array, const Buffer<T>& target) const {
    std::fill_n(target.data(), vectors * kLanes, T{});
    for (int64_t row = 0; array && row < count; row++) {
      int64_t earlier = array.shape[0] > 1 ? head[row] * problem.tokens : 0;
      target[row] = array.as<T>()[earlier + job->sequence->first_query + position[row]];
    }
  }

  const Problem& problem;
  const Job* job = nullptr;
  int64_t count = 0, vectors = 0;
  Buffer<int64_t> position, head, slot;  // the last is the place among all [Tq, N]
  Buffer<int32_t> start, stop;
};

// A job's queries or cotangents, transposed, with each strip in one piece.
class Strips {
 public:
  Strips(const Problem& problem, int64_t most_rows, int64_t size)
      : height_(RoundUp(size, kLanes)),
        matrix_(most_rows / kStrip * height_, kStrip, problem.paired) {}

  // Takes one vector's rows.
  void Put(int64_t vector, const float* rows, int64_t pitch) {
    auto [top, left] = Corner(vector);
    TransposeRows(rows, 4 * pitch, height_, matrix_[top] + left, kStrip);
    matrix_.ReadyDown({top, top + height_}, {left, left + kLanes});
  }

  // From `vector` to the end of its strip.
  Factor From(int64_t vector) const {
    auto [top, left] = Corner(vector);
    return matrix_.Down(top, left);
  }

 private:
  std::pair<int64_t, int64_t> Corner(int64_t vector) const {
    return {vector / kStripVectors * height_, vector % kStripVectors * kLanes};
  }

  int64_t height_;
  Matrix matrix_;
};

}  // namespace jaxaclnn
