// Hands out a list's items to threads, in order. Whoever waits for an earlier item thus waits for
// one that a running thread has.

#pragma once

#include "ffi/cpu/threads.h"

namespace jaxaclnn {

template <class Item>
class Queue {
 public:
  // One thread's access to the queue.
  class Taker {
   public:
    explicit Taker(Queue& queue) : queue_(queue) {}
    Taker(const Taker&) = delete;

    // The item that was taken early, or else the queue's next. Null when none is left.
    const Item* Take() {
      was_early_ = early_;
      return early_ ? std::exchange(early_, nullptr) : queue_.Take();
    }

    // At most once for each `Take`, to fetch ahead. Null if another thread might go idle.
    const Item* TakeEarly() { return early_ = queue_.HasSpare() ? queue_.Take() : nullptr; }

    // Whether the latest `Take` gave an item that was taken early.
    bool was_early() const { return was_early_; }

   private:
    Queue& queue_;
    const Item* early_ = nullptr;
    bool was_early_ = false;
  };

  template <class Cycles>
  Queue(const ThreadPool& pool, std::vector<Item> items, Cycles cycles_of)
      : pool_(pool), items_(std::move(items)) {
    double cycles = 0;
    for (const Item& item : items_) cycles += cycles_of(item);
    threads_ = ThreadsFor(pool, size(), cycles);
    for (int64_t i = 0; pool.loads && i < size(); i++)
      *std::min_element(pool.loads, pool.loads + threads_) += cycles_of(items_[i]);
  }

  int64_t size() const { return items_.size(); }

  // Runs `work(taker)` on as many threads as the items are worth.
  template <class Work>
  void Share(Work work) {
    RunTogether(pool_, threads_, [&] {
      Taker taker(*this);
      work(taker);
    });
  }

 private:
  const Item* Take() {
    int64_t number = taken_++;
    return number < size() ? &items_[number] : nullptr;
  }

  bool HasSpare() const { return taken_ + 2 * (threads_ - 1) < size(); }

  const ThreadPool& pool_;
  std::vector<Item> items_;
  int64_t threads_;
  std::atomic<int64_t> taken_{0};
};

}  // namespace jaxaclnn
