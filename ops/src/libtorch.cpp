// What tch lacks of libtorch: calling an operator by name, and streams. libtorch.rs has the Rust
// side. Each function returns null, or an error that is valid until the thread's next call.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>

namespace {

// The layout of `RawArgument`.
struct Argument {
  enum Tag : int32_t { None, Tensor, KindOf, Int, Float, Bool } tag;
  union {
    const at::Tensor* tensor;
    int64_t integer;
    double number;
    bool flag;
  };
};

c10::IValue value_of(const Argument& argument) {
  switch (argument.tag) {
    case Argument::Tensor: return *argument.tensor;
    case Argument::KindOf: return argument.tensor->scalar_type();
    case Argument::Int: return argument.integer;
    case Argument::Float: return argument.number;
    case Argument::Bool: return argument.flag;
    default: return {};
  }
}

template <typename Work>
const char* catching(Work work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

c10::Stream stream_of(const at::Tensor* near, int64_t id) {
  return c10::Stream(c10::Stream::UNSAFE, near->device(), id);
}

}  // namespace

extern "C" {

// `name` may end in an overload, as `aten::add_.Tensor` does. Arguments that are left out take their
// defaults. The first results must be tensors.
const char* arc_call(const char* name, const Argument* arguments, size_t argument_count,
                     at::Tensor** results, size_t result_count) {
  return catching([&] {
    const char* dot = std::strchr(name, '.');
    std::string base = dot ? std::string(name, dot) : std::string(name);
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(base.c_str(), dot ? dot + 1 : "");
    std::vector<c10::IValue> stack;
    for (size_t i = 0; i < argument_count; ++i) stack.push_back(value_of(arguments[i]));
    op.schema().checkAndNormalizeInputs(stack);
    // Triton launches on the thread's current GPU.
    c10::DeviceGuard guard(stack.at(0).toTensor().device());
    op.callBoxed(stack);
    for (size_t i = 0; i < result_count; ++i) *results[i] = stack.at(i).toTensor();
  });
}

// The thread's current stream on that tensor's device, and another one.
const char* arc_streams(const at::Tensor* near, int64_t* current, int64_t* other) {
  return catching([&] {
    c10::impl::VirtualGuardImpl device(near->device().type());
    *current = device.getStream(near->device()).id();
    *other = device.getNewStream(near->device()).id();
  });
}

const char* arc_set_stream(const at::Tensor* near, int64_t id) {
  return catching([&] {
    c10::impl::VirtualGuardImpl(near->device().type()).exchangeStream(stream_of(near, id));
  });
}

// Later work on `waiting` starts after the work that `awaited` has now. The host does not wait.
const char* arc_wait_stream(const at::Tensor* near, int64_t waiting, int64_t awaited) {
  return catching([&] {
    if (waiting == awaited) return;  // a CPU has one stream, and no events
    c10::Event event(near->device().type());
    event.record(stream_of(near, awaited));
    event.block(stream_of(near, waiting));
  });
}
}
