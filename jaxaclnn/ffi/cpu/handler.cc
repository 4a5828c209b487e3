// Hands XLA's custom call to an operator's `Run`. kernels.py builds the call.

#include <algorithm>
#include <exception>
#include <string_view>

#include "ffi/cpu/call.h"
#include "xla/ffi/api/ffi.h"

// kernels.py gives all libraries the same one, since they share the pool's threads.
extern "C" {
__attribute__((visibility("default"))) jaxaclnn::Crew* jaxaclnn_crew;
}

namespace jaxaclnn {
namespace {

namespace ffi = xla::ffi;

Array ArrayOf(const ffi::AnyBuffer& buffer) {
  Type type = ffi::ByteWidth(buffer.element_type()) == 1 ? Type::kByte : Type::kWord;
  if (buffer.element_type() == ffi::F16) type = Type::kFloat16;
  if (buffer.element_type() == ffi::BF16) type = Type::kBfloat16;
  if (buffer.element_type() == ffi::F32) type = Type::kFloat32;
  Array array = {type, buffer.untyped_data(), {}};
  for (int64_t length : buffer.dimensions()) array.shape.push_back(length);
  return array;
}

// `words` holds the name of the pass, then those of the inputs, the outputs and the options, each
// followed by a space.
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                  std::string_view words, ffi::Span<const double> options) try {
  auto next_word = [&words] {
    const std::string_view word = words.substr(0, words.find(' '));
    words = words.substr(word.size() + 1);
    return word;
  };
  Call call;
  call.pass = next_word();
  call.arrays.reserve(inputs.size() + outputs.size());
  call.options.reserve(options.size());
  for (size_t i = 0; i < inputs.size(); i++) {
    call.arrays.emplace_back(next_word(), ArrayOf(*inputs.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < outputs.size(); i++) {
    call.arrays.emplace_back(next_word(), ArrayOf(**outputs.get<ffi::AnyBuffer>(i)));
  }
  for (double value : options) call.options.emplace_back(next_word(), value);
  call.pool.threads = pool.num_threads();
  call.pool.schedule = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
  call.pool.crew = jaxaclnn_crew;
  if (const Array& loads = call.array("loads")) {  // asks how so many threads would share the work
    call.pool.threads = loads.size();
    call.pool.loads = loads.as<float>();
    std::fill_n(call.pool.loads, loads.size(), 0);
  }
  Run(call);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error(ffi::ErrorCode::kInternal, error.what());
}

}  // namespace
}  // namespace jaxaclnn

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxaclnn_handler, jaxaclnn::Handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("words")
                                  .Attr<xla::ffi::Span<const double>>("options"));
#pragma GCC visibility pop
