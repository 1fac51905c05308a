// The parts of libtorch that tch does not expose: calling an operator by name, and streams.
// libtorch.rs has the Rust side. Each exported function returns null on success, or else an error
// message that stays valid until the same thread's next call.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>

namespace {

// One argument of an operator. The layout must match `RawArgument` in libtorch.rs.
struct Argument {
  enum Tag : int32_t { None, Tensor, KindOf, Int, Float, Bool } tag;
  union {
    const at::Tensor* tensor;
    int64_t integer;
    double number;
    bool flag;
  };
};

c10::IValue to_ivalue(const Argument& argument) {
  switch (argument.tag) {
    case Argument::Tensor: return *argument.tensor;
    case Argument::KindOf: return argument.tensor->scalar_type();
    case Argument::Int: return argument.integer;
    case Argument::Float: return argument.number;
    case Argument::Bool: return argument.flag;
    default: return {};
  }
}

// Runs `work`, and returns null or the message of the exception that it threw.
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

c10::Stream stream_with_id(const at::Tensor* on_device, int64_t id) {
  return c10::Stream(c10::Stream::UNSAFE, on_device->device(), id);
}

}  // namespace

extern "C" {

// Calls the operator `name`, which may end in an overload, as `aten::add_.Tensor` does. Trailing
// arguments that are left out take their defaults. The first argument and the first `result_count`
// results must be tensors.
const char* arc_call(const char* name, const Argument* arguments, size_t argument_count,
                     at::Tensor** results, size_t result_count) {
  return catching([&] {
    const char* dot = std::strchr(name, '.');
    std::string base_name = dot ? std::string(name, dot) : std::string(name);
    const char* overload = dot ? dot + 1 : "";
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(base_name.c_str(), overload);

    std::vector<c10::IValue> stack;
    for (size_t i = 0; i < argument_count; ++i) {
      stack.push_back(to_ivalue(arguments[i]));
    }
    op.schema().checkAndNormalizeInputs(stack);

    // Triton launches on the thread's current GPU, so make the first argument's device current.
    c10::DeviceGuard guard(stack.at(0).toTensor().device());
    op.callBoxed(stack);

    // The call has replaced the arguments on the stack with the results.
    for (size_t i = 0; i < result_count; ++i) {
      *results[i] = stack.at(i).toTensor();
    }
  });
}

// In the functions below, the tensor `on_device` serves only to name a device.

// Writes the ids of the thread's current stream and of a second stream.
const char* arc_streams(const at::Tensor* on_device, int64_t* current, int64_t* other) {
  return catching([&] {
    c10::impl::VirtualGuardImpl backend(on_device->device().type());
    *current = backend.getStream(on_device->device()).id();
    *other = backend.getNewStream(on_device->device()).id();
  });
}

// Makes the stream `id` the thread's current stream.
const char* arc_set_stream(const at::Tensor* on_device, int64_t id) {
  return catching([&] {
    c10::impl::VirtualGuardImpl backend(on_device->device().type());
    backend.exchangeStream(stream_with_id(on_device, id));
  });
}

// Makes later work on the stream `waiting` start after all the work already queued on the stream
// `awaited`. The host does not wait.
const char* arc_wait_stream(const at::Tensor* on_device, int64_t waiting, int64_t awaited) {
  return catching([&] {
    if (waiting == awaited) {
      return;  // A CPU has only one stream, and no events.
    }
    c10::Event event(on_device->device().type());
    event.record(stream_with_id(on_device, awaited));
    event.block(stream_with_id(on_device, waiting));
  });
}

}  // extern "C"
