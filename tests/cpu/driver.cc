// Runs an operator's kernels without XLA, on calls that driver.py sends to stdin.
//
// Each array is an allocation of exactly its size, so that a sanitizer sees any access beyond it.

#include <cstring>
#include <iostream>
#include <memory>
#include <set>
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
  std::set<std::string> names;
  auto next_name = [&] { return std::string_view(*names.insert(Next<std::string>()).first); };
  for (jaxaclnn::Call call; !(call.pass = next_name()).empty(); call = {}) {
    std::cin >> call.pool.threads;
    for (int left = Next<int>(); left > 0; left--) {
      const std::string_view name = next_name();
      call.options.emplace_back(name, Next<double>());
    }
    std::vector<std::unique_ptr<char[]>> memory;
    std::vector<jaxaclnn::Array> outputs;
    for (int left = Next<int>(); left > 0; left--) {
      const std::string_view name = next_name();
      jaxaclnn::Array array = {jaxaclnn::Type(Next<int>()), call.array(name).data, {}};
      for (int axes = Next<int>(); axes > 0; axes--) array.shape.push_back(Next<int64_t>());
      const bool in_place = array.data;  // an output with an input's name
      if (!in_place) array.data = memory.emplace_back(new char[BytesOf(array)]).get();
      call.arrays.emplace_back(name, array);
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
