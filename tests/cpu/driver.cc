// Runs an operator's kernels without XLA, on calls that driver.py sends to stdin.
//
// Each array is an allocation of exactly its size, so that a sanitizer sees any access beyond it.

#include <cstring>
#include <iostream>
#include <memory>
#include <thread>

#include "ffi/cpu/call.h"

namespace {

template <class T>
T Next() {
  T value{};
  std::cin >> value;
  return value;
}

int64_t BytesOf(const jaxaclnn::Array& array) { return array.size() * array.element_bytes(); }

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  jaxaclnn::Crew crew{};
  for (jaxaclnn::Call call; std::cin >> call.pass >> call.pool.threads; call = {}) {
    for (int left = Next<int>(); left > 0; left--) {
      double& value = call.options[Next<std::string>()];
      std::cin >> value;
    }
    std::vector<std::unique_ptr<char[]>> memory;
    std::vector<jaxaclnn::Array> outputs;
    for (int left = Next<int>(); left > 0; left--) {
      jaxaclnn::Array& array = call.arrays[Next<std::string>()];
      array.type = jaxaclnn::Type(Next<int>());
      array.shape.resize(Next<int>());
      for (int64_t& length : array.shape) std::cin >> length;
      const bool in_place = array.data;  // an output with an input's name
      if (!in_place) array.data = memory.emplace_back(new char[BytesOf(array)]).get();
      if (Next<char>() == '<') {
        std::cin.read(array.as<char>(), BytesOf(array));
      } else {
        if (!in_place) std::memset(array.data, 0xFF, BytesOf(array));  // NaN in every float type
        outputs.push_back(array);
      }
    }
    std::vector<std::thread> threads;
    call.pool.schedule = [&](std::function<void()> task) { threads.emplace_back(std::move(task)); };
    call.pool.crew = &crew;
    jaxaclnn::Run(call);
    // Before the threads are joined, which would hide a write that `Run` did not wait for.
    for (const auto& array : outputs) std::cout.write(array.as<char>(), BytesOf(array));
    for (std::thread& thread : threads) thread.join();
    std::cout << 'k' << std::flush;
  }
}
