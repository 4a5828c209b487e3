// A call as a kernel sees it. Nothing of XLA's is here, so a plain program can run a kernel too.
//
// Shapes and types come from our Python code and are trusted. What the arrays hold is not.

#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace jaxaclnn {

enum class Type { kAbsent, kByte, kWord, kFloat16, kBfloat16, kFloat32 };

// Dense, with the last axis contiguous.
struct Array {
  Type type = Type::kAbsent;
  void* data = nullptr;
  std::vector<int64_t> shape;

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
  static constexpr int kMostTeams = 4;

  std::atomic<int32_t> seats[kMostTeams];  // each team's free ones, if positive
  std::atomic<int32_t> wanted, helpers;    // by all teams; scheduled, waiting or at work
  std::atomic<Team*> teams[kMostTeams];
};
static_assert(sizeof(Crew) <= 64, "kernels.py allocates it");

struct ThreadPool {
  int64_t threads = 1;
  Crew* crew = nullptr;
  float* loads = nullptr;  // if set, gets the cycles that each thread is expected to work
  std::function<void(std::function<void()>)> schedule;
};

struct Call {
  std::string pass;
  std::map<std::string, Array> arrays;  // inputs and outputs
  std::map<std::string, double> options;
  ThreadPool pool;

  const Array& array(const std::string& name) const {
    static const Array absent;
    auto found = arrays.find(name);
    return found == arrays.end() ? absent : found->second;
  }

  double option(const std::string& name) const { return options.at(name); }
};

// Each operator's library defines this once.
void Run(const Call& call);

}  // namespace jaxaclnn
