// The speed of memory: a plain loop that reads every input once, on XLA's threads.

#include "ffi/cpu/queue.h"

namespace jaxaclnn {

void Run(const Call& call) {
  constexpr int64_t kPiece = 256 * 1024;
  struct Piece {
    const char* first;
    int64_t bytes;  // in whole vectors
  };
  std::vector<Piece> pieces;
  for (const auto& [name, array] : call.arrays) {
    const int64_t bytes = name == "sum" ? 0 : array.size() * array.element_bytes();
    for (int64_t start = 0; start < bytes; start += kPiece) {
      pieces.push_back({array.as<char>() + start, std::min(kPiece, bytes - start)});
    }
  }
  Queue<Piece> queue(call.pool, std::move(pieces), [](const Piece& piece) { return piece.bytes; });
  std::atomic<uint32_t> total{0};
  queue.Share([&](auto& taker) {
    Words sum = {};
    while (const Piece* piece = taker.Take()) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < piece->bytes; i += kVectorBytes) sum += Load<Words>(piece->first + i);
    }
    total += Fold(sum)[0];
  });
  *call.array("sum").as<uint32_t>() = total;
}

}  // namespace jaxaclnn
