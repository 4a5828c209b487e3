// A stand-in for CANN, with its C signatures, written from its public documents and source.
//
// It is as unforgiving as the real thing is known to be: work runs only when the stream is
// awaited, fresh memory holds NaN, spare rows stay unwritten, and 0 x NaN is NaN.

#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

using i64 = int64_t;
using u64 = uint64_t;
using Shape = std::vector<i64>;

enum aclDataType : int {
  F32 = 0,
  F16 = 1,
  INT8 = 2,
  INT32 = 3,
  UINT8 = 4,
  INT64 = 9,
  BOOL = 12,
  BF16 = 27,
  E5M2 = 35,
  E4M3 = 36,
  E8M0 = 37,
};

// x to the nearest float16 or bfloat16; other types leave it as it is.
float Round(float x, aclDataType type);

struct aclTensor {
  Shape shape, strides;
  i64 offset, storage;  // in elements
  aclDataType type;
  char* data;

  i64 size() const;
  i64 width() const;  // of an element, in bytes

  template <typename... Index>
  char* At(Index... index) const {
    i64 place = offset, axis = 0;
    ((place += index * strides[axis++]), ...);
    return data + place * width();
  }
  template <typename Element, typename... Index>
  Element& As(Index... index) const {
    return *reinterpret_cast<Element*>(At(index...));
  }

  float Load(const char* element) const;
  void Store(char* element, float x) const;
};

struct aclIntArray {
  std::vector<i64> values;
};

struct aclOpExecutor {
  std::string name;
  std::vector<aclTensor> outputs;
  std::function<void()> work;
};

using T = const aclTensor*;
using I = const aclIntArray*;

struct Refusal {
  int status;
  std::string text;
};

#define REQUIRE(condition)           \
  if (!(condition)) throw Refusal {  \
      161002, "expected " #condition \
    }

// Refuses a tensor that is null, destroyed, or of another type or shape.
aclTensor Expect(const char* name, T tensor, aclDataType type, const Shape& shape);
aclTensor Given(const char* name, T tensor);
std::vector<i64> Given(const char* name, I list);

// Records something that would corrupt memory or results on a device, with no error.
void Violation(const std::string& what);

// The first phase: `plan` validates, adds to the log's line, and returns the work.
int Plan(const char* name, u64* size, aclOpExecutor** executor,
         const std::function<aclOpExecutor(std::string& log)>& plan);
int Enqueue(const char* name, void* workspace, u64 size, aclOpExecutor* executor);

#define SECOND_PHASE(name)                                                         \
  extern "C" int name(void* workspace, u64 size, aclOpExecutor* executor, void*) { \
    return Enqueue(#name, workspace, size, executor);                              \
  }
