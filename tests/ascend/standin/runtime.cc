// Descriptors, memory and the stream, and the hooks through which tests watch and break them.

#include <map>
#include <mutex>
#include <set>

#include "cann.h"

namespace {

constexpr u64 kWorkspace = 4096;

struct Queued {
  aclOpExecutor executor;
  void* workspace;
};

std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;
std::map<const void*, std::string> live;
std::map<void*, size_t> allocations;
std::string violations, calls, reply, lacking;
int steps_to_failure = 0;

// Each of XLA's threads has a stream of its own here.
thread_local std::vector<Queued> stream;
thread_local std::set<char*> written;
thread_local std::string message;

int Failure(int status, const std::string& text) {
  message = text;
  return status;
}

bool Sabotaged(const std::string& function) {
  Lock lock(mutex);
  if (steps_to_failure == 0 || --steps_to_failure > 0) return false;
  message = "planted fault in " + function;
  return true;
}

template <typename Thing>
Thing* Track(Thing* thing, const char* kind) {
  Lock lock(mutex);
  live[thing] = kind;
  return thing;
}

bool IsLive(const void* thing, const std::string& kind) {
  Lock lock(mutex);
  auto found = live.find(thing);
  if (found != live.end() && found->second == kind) return true;
  Violation("not a live " + kind);
  return false;
}

template <typename Thing>
int Destroy(const Thing* thing, const char* kind) {
  Lock lock(mutex);
  if (!IsLive(thing, kind)) return 161002;
  live.erase(thing);
  delete thing;
  return 0;
}

const char* Drain(std::string& text) {
  Lock lock(mutex);
  reply = text;
  text.clear();
  return reply.c_str();
}

float FromFloat8Or16(unsigned bits, int exponent_bits, int fraction_bits, bool has_infinity) {
  unsigned top = (1u << exponent_bits) - 1, all = (1u << fraction_bits) - 1;
  unsigned exponent = bits >> fraction_bits & top, fraction = bits & all;
  int lowest = 1 - int(top / 2) - fraction_bits;
  float size = exponent ? std::ldexp(all + 1.0f + fraction, lowest + exponent - 1)
                        : std::ldexp(float(fraction), lowest);
  if (exponent == top && has_infinity) size = fraction ? NAN : INFINITY;
  if (exponent == top && fraction == all) size = NAN;
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

}  // namespace

float Round(float x, aclDataType type) {
  if ((type != F16 && type != BF16) || x == 0 || !std::isfinite(x)) return x;
  int step = type == F16 ? std::max(std::ilogb(x), -14) - 10 : std::max(std::ilogb(x), -126) - 7;
  float rounded = std::ldexp(std::nearbyint(std::ldexp(x, -step)), step);
  return type == F16 && std::fabs(rounded) > 65504 ? x * INFINITY : rounded;
}

i64 aclTensor::size() const {
  i64 count = 1;
  for (i64 length : shape) count *= length;
  return count;
}

i64 aclTensor::width() const {
  return type == INT64 ? 8 : type == F32 || type == INT32 ? 4 : type == F16 || type == BF16 ? 2 : 1;
}

float aclTensor::Load(const char* element) const {
  uint32_t bits = 0;
  std::memcpy(&bits, element, width());
  if (type == F16) return FromFloat8Or16(bits, 5, 10, true);
  if (type == E5M2) return FromFloat8Or16(bits, 5, 2, true);
  if (type == E4M3) return FromFloat8Or16(bits, 4, 3, false);
  if (type == BF16) bits <<= 16;
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}

void aclTensor::Store(char* element, float x) const {
  x = Round(x, type);
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  if (type == BF16) bits = std::isnan(x) ? 0x7FC0 : bits >> 16;
  if (type == F16) {
    float size = std::fabs(x);
    uint32_t magnitude = !std::isfinite(x) ? (std::isnan(x) ? 0x7E00 : 0x7C00)
                         : size < 0x1p-14f ? uint32_t(size * 0x1p24f)
                                           : ((bits & 0x7FFFFFFF) >> 13) - (112 << 10);
    bits = (bits >> 16 & 0x8000) | magnitude;
  }
  std::memcpy(element, &bits, width());
}

void Violation(const std::string& what) {
  Lock lock(mutex);
  violations += what + "\n";
}

aclTensor Given(const char* name, T tensor) {
  if (!tensor || !IsLive(tensor, "tensor")) throw Refusal{161001, name + std::string(" is null")};
  return *tensor;
}

std::vector<i64> Given(const char* name, I list) {
  if (!list || !IsLive(list, "list")) throw Refusal{161001, name + std::string(" is null")};
  return list->values;
}

aclTensor Expect(const char* name, T tensor, aclDataType type, const Shape& shape) {
  aclTensor given = Given(name, tensor);
  if (given.type != type) throw Refusal{161002, name + std::string(" has the wrong type")};
  if (given.shape != shape) throw Refusal{161002, name + std::string(" has the wrong shape")};
  return given;
}

int Plan(const char* name, u64* size, aclOpExecutor** executor,
         const std::function<aclOpExecutor(std::string&)>& plan) {
  if (Sabotaged(name + std::string("GetWorkspaceSize"))) return 561002;
  if (Lock lock(mutex); lacking == name) return Failure(561003, "this chip has no such kernel");
  try {
    std::string line = name;
    *executor = Track(new aclOpExecutor(plan(line)), "executor");
    (*executor)->name = name;
    *size = kWorkspace;
    Lock lock(mutex);
    calls += line + "\n";
    return 0;
  } catch (const Refusal& refusal) {
    return Failure(refusal.status, refusal.text);
  }
}

int Enqueue(const char* name, void* workspace, u64 size, aclOpExecutor* executor) {
  Lock lock(mutex);
  if (!IsLive(executor, "executor")) return Failure(161001, "no first phase, or a second use");
  Queued job{*executor, workspace};
  Destroy(executor, "executor");
  if (job.executor.name != name) return Failure(161002, "another operator's executor");
  bool enough =
      size >= kWorkspace && allocations.count(workspace) && allocations[workspace] >= size;
  if (!enough) return Failure(161002, "the workspace is too small");
  if (Sabotaged(name)) return 561000;
  stream.push_back(job);
  return 0;
}

extern "C" {

aclTensor* aclCreateTensor(const i64* view, u64 rank, aclDataType type, const i64* strides,
                           i64 offset, int format, const i64* storage, u64 storage_rank,
                           void* data) {
  if (Sabotaged("aclCreateTensor")) return nullptr;
  aclTensor tensor{{view, view + rank}, {strides, strides + rank}, offset, 1, type, (char*)data};
  for (u64 axis = 0; axis < storage_rank; ++axis) tensor.storage *= storage[axis];
  i64 last = offset;
  for (u64 axis = 0; axis < rank; ++axis) last += (view[axis] - 1) * strides[axis];
  if (tensor.size() > 0 && (offset < 0 || last >= tensor.storage)) Violation("a view out of range");
  if (format != 2) Violation("a format other than ND");
  return Track(new aclTensor(tensor), "tensor");
}

aclIntArray* aclCreateIntArray(const i64* values, u64 count) {
  if (Sabotaged("aclCreateIntArray")) return nullptr;
  return Track(new aclIntArray{{values, values + count}}, "list");
}

int aclDestroyTensor(T tensor) { return Destroy(tensor, "tensor"); }
int aclDestroyIntArray(I list) { return Destroy(list, "list"); }
int aclDestroyAclOpExecutor(aclOpExecutor* executor) { return Destroy(executor, "executor"); }
const char* aclGetRecentErrMsg() { return message.c_str(); }

int aclrtMalloc(void** memory, size_t size, int policy) {
  if (size == 0 || policy != 0) return Failure(161002, "a size of 0, or an unknown policy");
  if (Sabotaged("aclrtMalloc")) return 207001;
  Lock lock(mutex);
  *memory = Track(std::memset(std::malloc(size), 0xFF, size), "allocation");
  allocations[*memory] = size;
  return 0;
}

int aclrtFree(void* memory) {
  Lock lock(mutex);
  if (!IsLive(memory, "allocation")) return 161002;
  for (const Queued& job : stream) {
    if (job.workspace == memory) Violation("a workspace was freed before its work had run");
  }
  live.erase(memory);
  allocations.erase(memory);
  std::free(memory);
  return 0;
}

int aclrtSynchronizeStream(void*) {
  if (Sabotaged("aclrtSynchronizeStream")) return 361001;
  for (const Queued& job : stream) {
    // XLA's fresh buffers often hold zeros, which would hide a row that nobody wrote.
    for (const aclTensor& output : job.executor.outputs) {
      bool fresh = written.insert(output.data).second;
      if (fresh) std::memset(output.data, 0xFF, output.storage * output.width());
    }
    job.executor.work();
  }
  stream.clear();
  return 0;
}

int aclrtMemcpy(void* to, size_t room, const void* from, size_t size, int kind) {
  if (size > room || kind < 1 || kind > 3) return Failure(161002, "a bad size or direction");
  if (Sabotaged("aclrtMemcpy")) return 361001;
  written.clear();  // a caller fetches its lengths before it starts on new outputs
  std::memcpy(to, from, size);
  return 0;
}

// Makes the `step`-th call from now that can fail do so; 0 plants nothing.
void standin_fail_at(int step) {
  Lock lock(mutex);
  steps_to_failure = step;
}

// Makes the chip one whose libraries have the operator `name`, but that cannot run it.
void standin_lack(const char* name) {
  Lock lock(mutex);
  lacking = name;
}

// A line for each first phase that passed since the last time.
const char* standin_calls() { return Drain(calls); }

// A line for each violation and each leak since the last time.
const char* standin_faults() {
  Lock lock(mutex);
  for (const auto& [thing, kind] : live) violations += "a leaked " + kind + "\n";
  live.clear();
  return Drain(violations);
}

}  // extern "C"
