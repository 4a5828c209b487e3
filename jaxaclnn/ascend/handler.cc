// XLA FFI handlers that call CANN's operators.
//
// Nothing of CANN's is included or linked: the declarations below follow its C interface, and the
// symbols are looked up at run time. calls.py describes each handler's operands.

#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define JAXACLNN_EXPORT extern "C" __attribute__((visibility("default")))

struct aclTensor;
struct aclIntArray;
struct aclOpExecutor;

namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;
using Ints = std::vector<int64_t>;
using Stream = void*;
using T = const aclTensor*;
using I = const aclIntArray*;

enum DataType : int { kF32 = 0, kF16 = 1, kI8 = 2, kI32 = 3, kU8 = 4, kI64 = 9, kBool = 12 };
constexpr int kBf16 = 27, kE8M0 = 37, kFormatND = 2, kToHost = 2, kOnDevice = 3;

// ---- Finding CANN ------------------------------------------------------------------------------

// A custom build takes precedence, and newer releases split libopapi.so in three.
constexpr const char* kLibraries[] = {
    "libcust_opapi.so", "libopapi.so",    "libopapi_transformer.so", "libopapi_nn.so",
    "libopapi_math.so", "libnnopbase.so", "libascendcl.so"};

// The packages of custom operators, from the most preferred, where CANN's other callers find them.
std::vector<std::string> CustomPackages() {
  std::vector<std::string> packages;
  auto add = [&](const std::string& parent, const std::string& names, char separator) {
    std::istringstream list(names);
    for (std::string name; std::getline(list, name, separator);) {
      if (!name.empty()) packages.push_back(parent + name);
    }
  };
  if (const char* listed = std::getenv("ASCEND_CUSTOM_OPP_PATH")) add("", listed, ':');
  if (const char* root = std::getenv("ASCEND_OPP_PATH")) {
    const std::string vendors = std::string(root) + "/vendors/", key = "load_priority=";
    std::ifstream settings(vendors + "config.ini");
    for (std::string word; settings >> word;) {
      if (word.rfind(key, 0) == 0) add(vendors, word.substr(key.size()), ',');
    }
  }
  return packages;
}

class Libraries {
 public:
  void Open(const std::string& directory) {
    std::lock_guard<std::mutex> lock(mutex_);
    OpenLocked(directory);
  }

  void* Find(const std::string& symbol) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!opened_) {  // compiled into a plugin, where no Python code has named the directory
      const char* home = std::getenv("ASCEND_TOOLKIT_HOME");
      OpenLocked(home ? std::string(home) + "/lib64" : "");
    }
    for (void* handle : handles_) {
      if (void* address = dlsym(handle, symbol.c_str())) return address;
    }
    return nullptr;
  }

  std::string WhyMissing(const std::string& symbol) {
    std::lock_guard<std::mutex> lock(mutex_);
    std::string what = handles_.empty() ? "no CANN library was loaded from "
                                        : "the symbol " + symbol + " is in no CANN library in ";
    return what + (directory_.empty() ? "the loader's path" : directory_) + failures_;
  }

 private:
  void OpenLocked(const std::string& directory) {
    opened_ = true;
    directory_ = directory;
    handles_.clear();  // never closed, since a call on another thread may be inside one
    failures_.clear();
    for (const std::string& package : CustomPackages()) {
      Add(package + "/op_api/lib/libcust_opapi.so", true);
    }
    for (std::string name : kLibraries) {
      Add(directory.empty() ? name : directory + "/" + name, name.find('_') != std::string::npos);
    }
  }

  void Add(const std::string& path, bool optional) {
    if (void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
      return handles_.push_back(handle);
    }
    std::string error = dlerror();
    bool absent = error.rfind(path + ": cannot open", 0) == 0;
    if (!optional || !absent) failures_ += "; " + error;
  }

  std::mutex mutex_;
  bool opened_ = false;
  std::string directory_, failures_;
  std::vector<void*> handles_;
};

Libraries& Cann() {
  static Libraries* libraries = new Libraries;  // outlives the threads that run at exit
  return *libraries;
}

template <typename Function>
Function* Symbol(const std::string& name) {
  if (void* address = Cann().Find(name)) return reinterpret_cast<Function*>(address);
  throw std::runtime_error(Cann().WhyMissing(name));
}

// What every operator needs. It is all found up front, so that cleaning up cannot fail.
struct Runtime {
#define JAXACLNN_SYMBOL(name, ...) std::add_pointer_t<__VA_ARGS__> name = Symbol<__VA_ARGS__>(#name)
  JAXACLNN_SYMBOL(aclCreateTensor, aclTensor*(const int64_t*, uint64_t, int, const int64_t*,
                                              int64_t, int, const int64_t*, uint64_t, void*));
  JAXACLNN_SYMBOL(aclCreateIntArray, aclIntArray*(const int64_t*, uint64_t));
  JAXACLNN_SYMBOL(aclDestroyTensor, int(T));
  JAXACLNN_SYMBOL(aclDestroyIntArray, int(I));
  JAXACLNN_SYMBOL(aclGetRecentErrMsg, const char*());
  JAXACLNN_SYMBOL(aclrtMalloc, int(void**, size_t, int));
  JAXACLNN_SYMBOL(aclrtFree, int(void*));
  JAXACLNN_SYMBOL(aclrtSynchronizeStream, int(Stream));
  JAXACLNN_SYMBOL(aclrtMemcpy, int(void*, size_t, const void*, size_t, int));
#undef JAXACLNN_SYMBOL

  Stream stream;

  explicit Runtime(Stream on) : stream(on) {}

  [[noreturn]] void Fail(const std::string& what) const {
    const char* text = aclGetRecentErrMsg();
    throw std::runtime_error(what + ": " + (text && *text ? text : "CANN gave no message"));
  }

  void Check(const std::string& function, int status) const {
    if (status != 0) Fail(function + " failed with status " + std::to_string(status));
  }

  void Wait() const { Check("aclrtSynchronizeStream", aclrtSynchronizeStream(stream)); }

  void Copy(void* to, const void* from, size_t bytes, int kind) const {
    Wait();  // the source may still be being written
    Check("aclrtMemcpy", aclrtMemcpy(to, bytes, from, bytes, kind));
  }
};

// ---- One call of an operator -------------------------------------------------------------------

int TypeOf(const Buffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return kF32;
    case ffi::F16:
      return kF16;
    case ffi::BF16:
      return kBf16;
    case ffi::S8:
      return kI8;
    case ffi::S32:
      return kI32;
    case ffi::U8:
      return kU8;
    case ffi::PRED:
      return kBool;
    case ffi::U32:
      return kI64;  // a last axis of two words, since JAX may lack int64
    default:
      throw std::runtime_error("an operand has a type that the handler does not know");
  }
}

// A box inside a buffer. A buffer with no elements stands for an absent argument.
struct View {
  void* data;
  int type;
  Ints storage, dims, strides;
  int64_t offset = 0;

  View(const Buffer& buffer) : data(buffer.untyped_data()), type(TypeOf(buffer)) {
    storage.assign(buffer.dimensions().begin(), buffer.dimensions().end());
    if (type == kI64 && !storage.empty()) storage.pop_back();
    dims = storage;
    strides.assign(dims.size(), 1);
    for (size_t axis = dims.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * dims[axis];
  }

  bool absent() const { return std::count(storage.begin(), storage.end(), 0) > 0; }

  View As(int64_t other) const {
    View view = *this;
    view.type = static_cast<int>(other);
    return view;
  }

  View Slice(size_t axis, int64_t first, int64_t count) const {
    if (first < 0 || count < 0 || first + count > dims.at(axis)) {
      throw std::runtime_error("the sequence lengths reach past the end of an array");
    }
    View view = *this;
    view.offset += first * strides[axis];
    view.dims[axis] = count;
    return view;
  }
};

// Owns what one call needs, and gives it back however the call ends.
class Launch {
 public:
  explicit Launch(const Runtime& runtime) : acl_(runtime) {}
  Launch(const Launch&) = delete;

  ~Launch() {
    if (queued_) acl_.aclrtSynchronizeStream(acl_.stream);  // the work may use the workspace
    if (unused_ && destroy_executor_) destroy_executor_(unused_);
    if (workspace_) acl_.aclrtFree(workspace_);
    for (T tensor : tensors_) acl_.aclDestroyTensor(tensor);
    for (I list : lists_) acl_.aclDestroyIntArray(list);
  }

  aclTensor* Tensor(const View& v) {
    aclTensor* tensor =
        acl_.aclCreateTensor(v.dims.data(), v.dims.size(), v.type, v.strides.data(), v.offset,
                             kFormatND, v.storage.data(), v.storage.size(), v.data);
    if (!tensor) acl_.Fail("aclCreateTensor failed");
    tensors_.push_back(tensor);
    return tensor;
  }

  T Optional(const View& view) { return view.absent() ? nullptr : Tensor(view); }

  // For an output that is never written, but of which CANN's own binding passes a descriptor.
  T Placeholder(View like) {
    like.storage = like.dims = {0};
    like.strides = {1};
    return Tensor(like);
  }

  I List(const Ints& values) {
    I list = acl_.aclCreateIntArray(values.data(), values.size());
    if (!list) acl_.Fail("aclCreateIntArray failed");
    lists_.push_back(list);
    return list;
  }

  void* Allocate(size_t bytes) {
    void* memory = nullptr;
    acl_.Check("aclrtMalloc of " + std::to_string(bytes) + " bytes",
               acl_.aclrtMalloc(&memory, bytes, 0));
    return workspace_ = memory;
  }

  // Runs both phases. `Planner` is the type of the first.
  template <typename Planner, typename... Arguments>
  void Run(const std::string& name, Arguments... arguments) {
    auto* plan = Symbol<Planner>(name + "GetWorkspaceSize");
    auto* enqueue = Symbol<int(void*, uint64_t, aclOpExecutor*, Stream)>(name);
    uint64_t bytes = 0;
    aclOpExecutor* executor = nullptr;
    acl_.Check(name + "GetWorkspaceSize", plan(arguments..., &bytes, &executor));
    unused_ = executor;
    if (bytes > 0) Allocate(bytes);
    unused_ = nullptr;  // the second phase consumes it
    queued_ = true;
    acl_.Check(name, enqueue(workspace_, bytes, executor, acl_.stream));
    acl_.Wait();
    queued_ = false;
  }

 private:
  using Destroy = int(aclOpExecutor*);

  const Runtime& acl_;
  Destroy* destroy_executor_ = reinterpret_cast<Destroy*>(Cann().Find("aclDestroyAclOpExecutor"));
  std::vector<T> tensors_;
  std::vector<I> lists_;
  aclOpExecutor* unused_ = nullptr;
  void* workspace_ = nullptr;
  bool queued_ = false;
};

// ---- Attention ---------------------------------------------------------------------------------

struct Piece {
  int32_t first_query, queries, first_key, keys, pre_tokens, next_tokens, prefix, start_shift;
};

// Neighbouring pieces that one call can serve.
struct Batch {
  Piece first;
  int64_t first_sequence, longest_queries = 0, longest_keys = 0;
  Ints query_ends = {}, key_ends = {}, prefixes = {};

  int64_t size() const { return query_ends.size(); }
  int64_t queries() const { return size() ? query_ends.back() : 0; }
  int64_t keys() const { return size() ? key_ends.back() : 0; }
  View QueryRows(const View& view) const { return view.Slice(0, first.first_query, queries()); }
  View KeyRows(const View& view) const { return view.Slice(0, first.first_key, keys()); }

  void Add(const Piece& piece) {
    query_ends.push_back(queries() + piece.queries);
    key_ends.push_back((key_ends.empty() ? 0 : key_ends.back()) + piece.keys);
    prefixes.push_back(piece.prefix);
    longest_queries = std::max<int64_t>(longest_queries, piece.queries);
    longest_keys = std::max<int64_t>(longest_keys, piece.keys);
  }
};

// The arguments that the two passes share.
struct Attention {
  View query, key, value, shift, drop_mask, mask;
  Buffer pieces;
  double scale, keep_prob;
  int64_t sparse_mode, pse_type, inner_precise;
  bool backward = false;

  static bool BySequence(const View& table) { return table.dims.size() > 1 && table.dims[0] > 1; }

  bool Joins(const Batch& batch, const Piece& piece, int64_t sequence) const {
    const Piece& first = batch.first;
    bool next = sequence == batch.first_sequence + batch.size();
    if (BySequence(shift) && !next) return false;
    if (batch.size() == 2048) return false;  // CANN's limit, which segments can pass
    // The backward operator takes no packed mask, but one sequence's corner of it is a plain one.
    if (backward && sparse_mode <= 1 && !mask.absent() && mask.dims.size() == 2) return false;
    // CANN addresses a mask for each sequence or head correctly only if the lengths are equal.
    if (mask.dims.size() == 4 && mask.dims[0] * mask.dims[1] > 1) {
      bool alike = piece.queries == first.queries && piece.keys == first.keys;
      if (!BySequence(mask) || !next || !alike) return false;
    }
    return piece.first_query == first.first_query + batch.queries() &&
           piece.first_key == first.first_key + batch.keys() &&
           piece.pre_tokens == first.pre_tokens && piece.next_tokens == first.next_tokens &&
           piece.start_shift == first.start_shift;
  }

  // CANN reads the lengths on the host, so they have to come back from the device.
  std::vector<Batch> Batches(const Runtime& acl) const {
    std::vector<Piece> table(pieces.size_bytes() / sizeof(Piece));
    acl.Copy(table.data(), pieces.untyped_data(), table.size() * sizeof(Piece), kToHost);
    std::vector<Batch> batches;
    for (int64_t sequence = 0; sequence < static_cast<int64_t>(table.size()); ++sequence) {
      const Piece& piece = table[sequence];
      if (piece.queries == 0 && piece.keys == 0) continue;
      if (batches.empty() || !Joins(batches.back(), piece, sequence)) {
        batches.push_back({piece, sequence});
      }
      batches.back().Add(piece);
    }
    if (batches.size() > 1 && !drop_mask.absent()) {
      throw std::runtime_error("these lengths need several calls, which cannot share a drop mask");
    }
    auto idle = [](const Batch& batch) { return batch.queries() == 0 || batch.keys() == 0; };
    batches.erase(std::remove_if(batches.begin(), batches.end(), idle), batches.end());
    return batches;
  }

  static View Own(const View& table, const Batch& batch) {
    return BySequence(table) ? table.Slice(0, batch.first_sequence, batch.size()) : table;
  }

  View Shift(const Batch& batch) const {
    View own = Own(shift, batch);
    return own.dims.size() == 4 ? own.Slice(3, 0, batch.longest_keys) : own;
  }

  View Mask(const Batch& batch) const {
    if (mask.absent() || sparse_mode > 1) return mask;
    if (mask.dims.size() == 2) {
      return batch.QueryRows(mask).Slice(1, batch.first.first_key, batch.keys());
    }
    return Own(mask, batch).Slice(2, 0, batch.longest_queries).Slice(3, 0, batch.longest_keys);
  }

  // Calls `operate` with the five lists and nine scalars that both operators take in a row.
  template <typename Operate>
  void WithOptions(Launch& call, const Batch& batch, Operate operate) const {
    char layout[] = "TND";
    int64_t ahead = batch.first.start_shift;
    operate(sparse_mode == 6 ? call.List(batch.prefixes) : nullptr, call.List(batch.query_ends),
            call.List(batch.key_ends), call.List({std::max<int64_t>(ahead, 0)}),
            call.List({std::max<int64_t>(-ahead, 0)}), scale, keep_prob, batch.first.pre_tokens,
            batch.first.next_tokens, query.dims.at(1), layout, inner_precise, sparse_mode,
            pse_type);
  }
};

#define JAXACLNN_OPTIONS \
  I, I, I, I, I, double, double, int64_t, int64_t, int64_t, char*, int64_t, int64_t, int64_t
using Forward = int(T, T, T, T, T, T, T, JAXACLNN_OPTIONS, T, T, T, T, uint64_t*, aclOpExecutor**);
using Backward = int(T, T, T, T, T, T, T, T, T, T, T, T, JAXACLNN_OPTIONS, T, T, T, T, uint64_t*,
                     aclOpExecutor**);

void AttentionForward(Stream stream, Buffer query, Buffer key, Buffer value, Buffer shift,
                      Buffer drop_mask, Buffer mask, Buffer pieces, double scale, double keep_prob,
                      int64_t sparse_mode, int64_t pse_type, int64_t inner_precise, Output max,
                      Output sum, Output out) {
  Runtime acl(stream);
  Attention a{query,  key,   value,     shift,       drop_mask, mask,
              pieces, scale, keep_prob, sparse_mode, pse_type,  inner_precise};
  for (const Batch& batch : a.Batches(acl)) {
    Launch call(acl);
    auto rows = [&](const View& view) { return call.Tensor(batch.QueryRows(view)); };
    auto keys = [&](const View& view) { return call.Tensor(batch.KeyRows(view)); };
    a.WithOptions(call, batch, [&](auto... options) {
      call.Run<Forward>("aclnnFlashAttentionVarLenScoreV2", rows(query), keys(key), keys(value),
                        call.Optional(a.Shift(batch)), call.Optional(drop_mask), nullptr,
                        call.Optional(a.Mask(batch)), options..., rows(*max), rows(*sum),
                        call.Placeholder(query), rows(*out));
    });
  }
}

void AttentionBackward(Stream stream, Buffer query, Buffer key, Buffer value, Buffer shift,
                       Buffer drop_mask, Buffer mask, Buffer pieces, double scale, double keep_prob,
                       int64_t sparse_mode, int64_t pse_type, int64_t inner_precise, Buffer dy,
                       Buffer max, Buffer sum, Buffer out, Output dq, Output dk, Output dv) {
  Runtime acl(stream);
  Attention a{query,  key,   value,     shift,       drop_mask, mask,
              pieces, scale, keep_prob, sparse_mode, pse_type,  inner_precise};
  a.backward = true;
  for (const Batch& batch : a.Batches(acl)) {
    Launch call(acl);
    auto rows = [&](const View& view) { return call.Tensor(batch.QueryRows(view)); };
    auto keys = [&](const View& view) { return call.Tensor(batch.KeyRows(view)); };
    a.WithOptions(call, batch, [&](auto... options) {
      call.Run<Backward>("aclnnFlashAttentionUnpaddingScoreGradV2", rows(query), keys(key),
                         keys(value), rows(dy), call.Optional(a.Shift(batch)),
                         call.Optional(drop_mask), nullptr, call.Optional(a.Mask(batch)), rows(max),
                         rows(sum), call.Placeholder(query), rows(out), options..., rows(*dq),
                         keys(*dk), keys(*dv), call.Placeholder(query));
    });
  }
}

// ---- The matmuls and the probe -----------------------------------------------------------------

// CANN overwrites x, so it gets `spent_x`, the output that shares x's memory.
void GroupedMatmul(Stream stream, Buffer /*x*/, Buffer w, Buffer scale, Buffer bias,
                   Buffer pertoken_scale, Buffer group_list, Buffer shared_input, Buffer logit,
                   Buffer row_index, Output y, Output spent_x) {
  using Planner = int(T, aclTensor*, T, T, T, T, T, T, T, int64_t, float, int64_t, bool, bool,
                      int64_t, aclTensor*, uint64_t*, aclOpExecutor**);
  constexpr int64_t kFloat32Result = 0, kSharedOffset = 0, kCounts = 1;
  Runtime acl(stream);
  Launch call(acl);
  call.Run<Planner>("aclnnGroupedMatmulFinalizeRouting", call.Tensor(*spent_x), call.Tensor(w),
                    call.Tensor(scale), call.Tensor(bias), call.Tensor(pertoken_scale),
                    call.Tensor(group_list), call.Tensor(shared_input), call.Tensor(logit),
                    call.Tensor(row_index), kFloat32Result, 1.0f, kSharedOffset, false, false,
                    kCounts, call.Tensor(*y));
}

void MxMatmul(Stream stream, Buffer x1, Buffer x2, Buffer x1_scale, Buffer x2_scale, Buffer /*y*/,
              int64_t x1_type, int64_t x2_type, Output y) {
  using Planner = int(T, T, T, T, aclTensor*, bool, bool, int64_t, uint64_t*, aclOpExecutor**);
  constexpr int64_t kGroupSize = 32 | 1 << 16 | int64_t{1} << 32;
  Runtime acl(stream);
  Launch call(acl);
  call.Run<Planner>("aclnnQuantBatchMatmulInplaceAdd", call.Tensor(View(x1).As(x1_type)),
                    call.Tensor(View(x2).As(x2_type)), call.Tensor(View(x1_scale).As(kE8M0)),
                    call.Tensor(View(x2_scale).As(kE8M0)), call.Tensor(*y), true, false,
                    kGroupSize);
}

// Finds an operator's two phases, and copies `sent` to `echo` through memory from CANN.
void Probe(Stream stream, Buffer sent, std::string_view name, Output echo) {
  Runtime acl(stream);
  for (const char* phase : {"GetWorkspaceSize", ""}) Symbol<void()>(std::string(name) + phase);
  Launch call(acl);
  void* memory = call.Allocate(sent.size_bytes());
  acl.Copy(memory, sent.untyped_data(), sent.size_bytes(), kOnDevice);
  acl.Copy(echo->untyped_data(), memory, echo->size_bytes(), kOnDevice);
}

// ---- Bindings ----------------------------------------------------------------------------------

template <auto Body>
struct Entry;

template <typename... Arguments, void (*Body)(Stream, Arguments...)>
struct Entry<Body> {
  static ffi::Error OnDevice(Stream stream, Arguments... arguments) {
    try {
      Body(stream, arguments...);
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      return ffi::Error(ffi::ErrorCode::kInternal, error.what());
    }
  }

  // XLA's CPU client has no stream to bind.
  static ffi::Error OnHost(Arguments... arguments) { return OnDevice(nullptr, arguments...); }
};

#define ARG .Arg<Buffer>()
#define RET .Ret<Buffer>()
#define ATTENTION_ARGUMENTS                         \
  ARG ARG ARG ARG ARG ARG ARG.Attr<double>("scale") \
      .Attr<double>("keep_prob")                    \
      .Attr<int64_t>("sparse_mode")                 \
      .Attr<int64_t>("pse_type")                    \
      .Attr<int64_t>("inner_precise")
#define JAXACLNN_HANDLER(name, body, binding)                                                 \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, Entry<body>::OnDevice,                                  \
                                ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>() binding); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name##_on_host, Entry<body>::OnHost, ffi::Ffi::Bind() binding)

}  // namespace

JAXACLNN_HANDLER(jaxaclnn_attention, AttentionForward, ATTENTION_ARGUMENTS RET RET RET);
JAXACLNN_HANDLER(jaxaclnn_attention_grad, AttentionBackward,
                 ATTENTION_ARGUMENTS ARG ARG ARG ARG RET RET RET);
JAXACLNN_HANDLER(jaxaclnn_grouped_matmul, GroupedMatmul,
                 ARG ARG ARG ARG ARG ARG ARG ARG ARG RET RET);
JAXACLNN_HANDLER(jaxaclnn_mx_matmul, MxMatmul,
                 ARG ARG ARG ARG ARG.Attr<int64_t>("x1_type").Attr<int64_t>("x2_type") RET);
JAXACLNN_HANDLER(jaxaclnn_probe, Probe, ARG.Attr<std::string_view>("name") RET);

struct JaxaclnnTarget {
  const char* name;
  XLA_FFI_Handler* on_device;
  XLA_FFI_Handler* on_host;
};

// Every target, then a null name. A plugin that compiles this file in registers `on_device`.
JAXACLNN_EXPORT const JaxaclnnTarget* jaxaclnn_targets() {
#define TARGET(name)            \
  {                             \
    #name, name, name##_on_host \
  }
  static const JaxaclnnTarget targets[] = {
      TARGET(jaxaclnn_attention), TARGET(jaxaclnn_attention_grad), TARGET(jaxaclnn_grouped_matmul),
      TARGET(jaxaclnn_mx_matmul), TARGET(jaxaclnn_probe),          {nullptr, nullptr, nullptr}};
  return targets;
}

// Loads CANN's libraries from `directory`, or from the loader's path if it is empty.
JAXACLNN_EXPORT void jaxaclnn_open_cann(const char* directory) { Cann().Open(directory); }
