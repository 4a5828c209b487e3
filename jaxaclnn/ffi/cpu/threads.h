// Shares work among the caller and the threads of XLA's pool.

#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "ffi/cpu/call.h"
#include "ffi/cpu/primitives.h"

namespace jaxaclnn {

// Hands out a list's items, in order. Whoever waits for an earlier item thus waits for one that a
// running thread has.
template <class Item>
class Queue {
 public:
  Queue(std::vector<Item> items, int64_t threads) : items_(std::move(items)), threads_(threads) {}

  int64_t size() const { return items_.size(); }

  // Null when none is left.
  const Item* Take() {
    int64_t number = taken_++;
    return number < size() ? &items_[number] : nullptr;
  }

  // For a thread that is still busy, and wants to fetch ahead. Null if another might go idle.
  const Item* TakeEarly() { return taken_ + 2 * (threads_ - 1) < size() ? Take() : nullptr; }

 private:
  std::vector<Item> items_;
  int64_t threads_;
  std::atomic<int64_t> taken_{0};
};

template <class Condition>
void WaitUntil(Condition holds) {
  for (int64_t tries = 0; !holds(); tries++) {
    if (tries < 1000) {
      Pause();
    } else {
      std::this_thread::yield();  // the thread that is awaited may need this core
    }
  }
}

// How many threads are worth waking for `items` that take about `cycles` in all.
inline int64_t ThreadsFor(const ThreadPool& pool, int64_t items, double cycles) {
  constexpr double kCyclesToWake = 40000;
  double most = std::min(pool.threads, items);
  return std::max(std::min(most, cycles / kCyclesToWake), 1.0);
}

// Runs `work` on the caller, and on up to `threads - 1` others if they start before it is done.
// Nobody waits for a thread to start, so a busy pool costs time but cannot deadlock.
inline void RunTogether(const ThreadPool& pool, int64_t threads,
                        const std::function<void()>& work) {
  struct Team {
    std::atomic<int> working{0};
    std::atomic<bool> closed{false};
    std::mutex mutex;
    std::exception_ptr failure;

    void Attempt(const std::function<void()>& task) {
      // Subnormal numbers are slow, and a result must not depend on its thread's mode.
      uint64_t mode = FloatMode();
      SetFloatMode(mode | kFlushToZero);
      try {
        task();
      } catch (...) {
        std::lock_guard<std::mutex> lock(mutex);
        failure = std::current_exception();
      }
      SetFloatMode(mode);
    }
  };
  auto team = std::make_shared<Team>();  // a late helper outlives this call
  team->Attempt([&] {
    for (int64_t helper = 1; helper < threads; helper++) {
      pool.schedule([team, work = &work] {
        team->working++;
        if (!team->closed) team->Attempt(*work);
        team->working--;
      });
    }
    work();
  });
  team->closed = true;
  WaitUntil([&] { return team->working == 0; });
  if (team->failure) std::rethrow_exception(team->failure);
}

}  // namespace jaxaclnn
