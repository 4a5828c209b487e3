// A call as a kernel sees it. Nothing of XLA's is here, so a plain program can run a kernel too.
//
// Shapes and types come from our Python code and are trusted. What the arrays hold is not.

#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace jaxaclnn {

enum class Type { kAbsent, kByte, kWord, kFloat16, kBfloat16, kFloat32 };

// A call's description takes next to nothing from the heap, which is slow once weights have passed
// through the caches.
class Shape {
 public:
  void push_back(int64_t length) {
    if (rank_ == kMostAxes) throw std::length_error("an array has too many axes");
    lengths_[rank_++] = length;
  }

  size_t size() const { return rank_; }
  int64_t operator[](int64_t axis) const { return lengths_[axis]; }
  int64_t back() const { return lengths_[rank_ - 1]; }
  const int64_t* begin() const { return lengths_; }
  const int64_t* end() const { return lengths_ + rank_; }

 private:
  static constexpr int kMostAxes = 6;
  int64_t rank_ = 0, lengths_[kMostAxes] = {};
};

// Dense, with the last axis contiguous.
struct Array {
  Type type = Type::kAbsent;
  void* data = nullptr;
  Shape shape;

  explicit operator bool() const { return type != Type::kAbsent; }

  int64_t size() const {
    int64_t elements = 1;
    for (int64_t length : shape) elements *= length;
    return elements;
  }

  int64_t element_bytes() const {
    return type == Type::kByte ? 1 : type == Type::kWord || type == Type::kFloat32 ? 4 : 2;
  }

  char* address(int64_t element) const { return as<char>() + element * element_bytes(); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

struct Team;

// Where calls offer work to the threads that wait for some. It starts as zeros.
struct Crew {
  static constexpr int kMostTeams = 64;  // any further call runs alone

  std::atomic<int32_t> seats[kMostTeams];  // each team's free ones, if positive
  std::atomic<int32_t> wanted, helpers;    // by all teams; scheduled, waiting or at work
  std::atomic<Team*> teams[kMostTeams];
};
static_assert(sizeof(Crew) <= 1024, "kernels.py allocates it");

struct ThreadPool {
  int64_t threads = 1;
  Crew* crew = nullptr;
  float* loads = nullptr;  // if set, gets the cycles that each thread is expected to work
  std::function<void(std::function<void()>)> schedule;
};

template <class Value>
using Named = std::vector<std::pair<std::string_view, Value>>;

struct Call {
  std::string_view pass;
  Named<Array> arrays;  // inputs and outputs; one that is both comes twice
  Named<double> options;
  ThreadPool pool;

  const Array& array(std::string_view name) const {
    static constexpr Array kAbsent{};
    for (const auto& [own_name, array] : arrays) {
      if (own_name == name) return array;
    }
    return kAbsent;
  }

  double option(std::string_view name) const {
    for (const auto& [own_name, value] : options) {
      if (own_name == name) return value;
    }
    throw std::out_of_range("no option " + std::string(name));
  }
};

// Each operator's library defines this once.
void Run(const Call& call);

}  // namespace jaxaclnn
