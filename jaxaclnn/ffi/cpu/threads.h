// Shares work among the caller and the threads of XLA's pool.

#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "ffi/cpu/call.h"
#include "ffi/cpu/primitives.h"

namespace jaxaclnn {

template <class Condition>
void WaitUntil(Condition holds) {
  for (int64_t tries = 0; !holds(); tries++) {
    if (tries < 64) {
      Pause();
    } else {
      std::this_thread::yield();  // the thread that is awaited may need this core
    }
  }
}

// What the cost of a job counts for each line that comes from memory.
constexpr double kCyclesALine = 12;

// How many threads are worth calling for `items` that take about `cycles` in all.
inline int64_t ThreadsFor(const ThreadPool& pool, int64_t items, double cycles) {
  constexpr double kLeastShare = 10000;
  double most = std::min(pool.threads, items);
  return std::max(std::min(most, cycles / kLeastShare), 1.0);
}

// The threads that run one call's `work`.
struct Team {
  void Work() {
    // Subnormal numbers are slow, and a result must not depend on its thread's mode.
    const uint64_t mode = FloatMode();
    SetFloatMode(mode | kFlushToZero);
    Attempt(work);
    SetFloatMode(mode);
  }

  template <class Task>
  void Attempt(const Task& task) {
    try {
      task();
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  }

  const std::function<void()>& work;
  std::atomic<int32_t> helpers_done{0};
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;
};

// Null if no seat is free.
inline Team* TakeSeat(Crew& crew) {
  for (int i = 0; i < Crew::kMostTeams; i++) {
    if (crew.seats[i] > 0 && crew.seats[i]-- > 0) return crew.teams[i];
  }
  return nullptr;
}

// A helper stays for a moment after its work. The kernels of a decoding step follow one another
// that closely, and waking a thread takes a good part of one.
inline void Help(Crew& crew) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kPatience(150);
  for (;;) {
    Team* team = nullptr;
    const auto deadline = Clock::now() + kPatience;
    WaitUntil([&] { return (team = TakeSeat(crew)) || Clock::now() > deadline; });
    if (!team) {
      crew.helpers--;
      if (!(team = TakeSeat(crew))) return;  // a call may just have counted on this thread
      crew.helpers++;
    }
    team->Work();
    team->helpers_done++;
  }
}

// Gives `team` a place among the crew's, or -1 if all are taken.
inline int TakePlace(Crew& crew, Team& team) {
  for (int place = 0; place < Crew::kMostTeams; place++) {
    Team* none = nullptr;
    if (crew.teams[place].compare_exchange_strong(none, &team)) return place;
  }
  return -1;
}

// Schedules as many helpers as the crew lacks once `more` are wanted.
inline void CallHelpers(const ThreadPool& pool, int32_t more) {
  Crew& crew = *pool.crew;
  const int64_t wanted = std::min<int64_t>(crew.wanted += more, pool.threads);
  for (int64_t missing = wanted - crew.helpers; missing > 0; missing--) {
    pool.schedule([&crew] { Help(crew); });
    crew.helpers++;
  }
}

// Runs `work` on the caller, and on up to `threads - 1` others if they start before it is done.
// Nobody waits for a thread to start, so a busy pool costs time but cannot deadlock.
inline void RunTogether(const ThreadPool& pool, int64_t threads,
                        const std::function<void()>& work) {
  Team team{work};
  Crew& crew = *pool.crew;
  const int place = threads > 1 ? TakePlace(crew, team) : -1;
  if (place < 0) {
    team.Work();
  } else {
    const int32_t helpers = threads - 1;
    crew.seats[place] = helpers;
    team.Attempt([&] { CallHelpers(pool, helpers); });
    team.Work();
    const int32_t joined = helpers - std::max(crew.seats[place].exchange(0), 0);
    crew.wanted -= helpers;
    WaitUntil([&] { return team.helpers_done == joined; });
    crew.teams[place] = nullptr;
  }
  if (team.failure) std::rethrow_exception(team.failure);
}

}  // namespace jaxaclnn
