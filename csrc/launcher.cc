// The one XLA FFI handler, which launches any kernel that takes a single struct.
//
// A call's attributes carry the cubin, the struct's bytes and a list of steps that complete those
// bytes from the call's buffers. jax_flash/cuda/launch.py writes them.

#include <cuda.h>
#include <dlfcn.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

// These mirror launch.py. Raise the version in both when an attribute's meaning changes.
constexpr int64_t kVersion = 1;
constexpr size_t kMaxRank = 5;
constexpr size_t kMaxParamsBytes = 4096;

struct Step {
  enum Kind : uint64_t { kPointer, kTensorMap, kZeroFill } kind;
  uint64_t buffer;  // counts the operands, then the results
  uint64_t offset;  // in the struct
  uint64_t swizzle_bytes;
  uint64_t rank;
  uint64_t shape[kMaxRank];  // innermost axis first
  uint64_t box[kMaxRank];
};

void Require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

// The driver is opened at first use, so that this module loads on machines without one.
void* DriverSymbol(const char* name) {
  static void* const library = [] {
    void* opened = dlopen("libcuda.so.1", RTLD_NOW);
    if (!opened) throw std::runtime_error(std::string("no NVIDIA driver: ") + dlerror());
    return opened;
  }();
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("the NVIDIA driver is too old for ") + name);
  return symbol;
}

// cuda.h renames some functions to their current versions, so `name` is expanded before quoting.
#define QUOTE(text) #text
#define DRIVER_FUNCTION(name)                                                                  \
  [] {                                                                                         \
    static const auto function = reinterpret_cast<decltype(&name)>(DriverSymbol(QUOTE(name))); \
    return function;                                                                           \
  }()
#define DRIVER_CALL(name, ...) Check(DRIVER_FUNCTION(name)(__VA_ARGS__), #name)

void Check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char *name = nullptr, *meaning = nullptr;
  DRIVER_FUNCTION(cuGetErrorName)(result, &name);
  DRIVER_FUNCTION(cuGetErrorString)(result, &meaning);
  throw std::runtime_error(std::string(call) + " returned " +
                           (name ? name : std::to_string(result)) + " (" +
                           (meaning ? meaning : "unknown error") + ")");
}

// Makes a stream's context the thread's current one.
class ContextScope {
 public:
  explicit ContextScope(CUstream stream) {
    DRIVER_CALL(cuStreamGetCtx, stream, &context_);
    DRIVER_CALL(cuCtxPushCurrent, context_);
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() { pop_(&context_); }

  CUcontext context() const { return context_; }

 private:
  decltype(&cuCtxPopCurrent) pop_ = DRIVER_FUNCTION(cuCtxPopCurrent);
  CUcontext context_;
};

// The kernels loaded into one context. They are never unloaded, as CUDA graphs may refer to them.
// Each context has its own lock: loading can wait for a collective that waits for another device.
class LoadedKernels {
 public:
  static LoadedKernels& Of(CUcontext context) {
    static std::mutex mutex;
    static auto& by_context = *new std::map<CUcontext, LoadedKernels>;  // outlives XLA's threads
    std::lock_guard lock(mutex);
    return by_context[context];
  }

  CUfunction Get(std::string_view digest, std::string_view cubin, std::string_view name,
                 uint32_t shared_bytes) {
    std::lock_guard lock(mutex_);
    auto found = kernels_.find(digest);
    if (found == kernels_.end()) found = kernels_.emplace(digest, Kernel{}).first;
    Kernel& kernel = found->second;
    if (!kernel.module) kernel.module = Load(cubin);
    if (!kernel.function) kernel.function = Find(kernel.module, name);
    if (shared_bytes > kernel.shared_limit) {
      DRIVER_CALL(cuFuncSetAttribute, kernel.function,
                  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
      kernel.shared_limit = shared_bytes;
    }
    return kernel.function;
  }

 private:
  struct Kernel {
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    uint32_t shared_limit = 0;
  };

  static CUmodule Load(std::string_view cubin) {
    CUmodule module;
    DRIVER_CALL(cuModuleLoadData, &module, cubin.data());
    return module;
  }

  static CUfunction Find(CUmodule module, std::string_view name) {
    CUfunction function;
    DRIVER_CALL(cuModuleGetFunction, &function, module, std::string(name).c_str());
    return function;
  }

  std::mutex mutex_;
  std::map<std::string, Kernel, std::less<>> kernels_;
};

// Copies need only the element's size, but reductions need its type.
CUtensorMapDataType ElementType(ffi::DataType type) {
  switch (type) {
    case ffi::F16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case ffi::BF16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case ffi::F32: return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case ffi::S32: return CU_TENSOR_MAP_DATA_TYPE_INT32;
    case ffi::U32: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    case ffi::S16:
    case ffi::U16: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    default:
      Require(ffi::ByteWidth(type) == 1, "a tensor map's elements must have 1, 2 or 4 bytes");
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  }
}

CUtensorMapSwizzle Swizzle(uint64_t bytes) {
  switch (bytes) {
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

CUtensorMap EncodeTensorMap(const Step& step, const ffi::AnyBuffer& buffer) {
  Require(step.rank >= 1 && step.rank <= kMaxRank, "a tensor map must have 1 to 5 axes");
  // The driver takes no stride for the innermost axis: `strides[i]` belongs to axis i + 1.
  cuuint64_t shape[kMaxRank], strides[kMaxRank], bytes = ffi::ByteWidth(buffer.element_type());
  cuuint32_t box[kMaxRank], every_element[kMaxRank] = {1, 1, 1, 1, 1};
  for (size_t axis = 0; axis < step.rank; ++axis) {
    shape[axis] = step.shape[axis];
    box[axis] = step.box[axis];
    strides[axis] = bytes *= shape[axis];
  }
  Require(bytes <= buffer.size_bytes(), "a tensor map is larger than its buffer");
  CUtensorMap map;
  DRIVER_CALL(cuTensorMapEncodeTiled, &map, ElementType(buffer.element_type()), step.rank,
              buffer.untyped_data(), shape, strides, box, every_element,
              CU_TENSOR_MAP_INTERLEAVE_NONE, Swizzle(step.swizzle_bytes),
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

// The bytes of a kernel's struct.
class Params {
 public:
  explicit Params(std::string_view image) : size_(image.size()) {
    Require(size_ <= kMaxParamsBytes, "the parameters are too large");
    std::memcpy(bytes_, image.data(), size_);
  }

  template <typename T>
  void Write(uint64_t offset, const T& value) {
    Require(offset <= size_ && sizeof(T) <= size_ - offset, "a field lies outside the parameters");
    std::memcpy(bytes_ + offset, &value, sizeof(T));
  }

  void* data() { return bytes_; }

 private:
  alignas(CUtensorMap) char bytes_[kMaxParamsBytes];
  size_t size_;
};

ffi::AnyBuffer BufferAt(size_t index, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  Require(index < operands.size() + results.size(), "a step refers to a missing buffer");
  if (index < operands.size()) return operands.get<ffi::AnyBuffer>(index).value();
  return *results.get<ffi::AnyBuffer>(index - operands.size()).value();
}

void Perform(const Step& step, const ffi::AnyBuffer& buffer, Params& params, CUstream stream) {
  switch (step.kind) {
    case Step::kPointer: return params.Write(step.offset, buffer.untyped_data());
    case Step::kTensorMap: return params.Write(step.offset, EncodeTensorMap(step, buffer));
    case Step::kZeroFill:
      if (buffer.size_bytes() == 0) return;
      return DRIVER_CALL(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(buffer.untyped_data()), 0,
                         buffer.size_bytes(), stream);
  }
  Require(false, "a step is of an unknown kind");
}

using Stage = ffi::ExecutionStage;

// XLA initializes all of a program's calls before it executes any. Kernels are loaded then, because
// loading one while a collective is running can deadlock in the driver. Executing only enqueues
// work on the stream, so XLA may capture it in a graph.
template <Stage kStage>
ffi::Error Handle(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  int64_t version, std::string_view name, std::string_view cubin,
                  std::string_view digest, std::string_view image, std::string_view steps,
                  uint32_t blocks, uint32_t threads, uint32_t shared_bytes) {
  if (version != kVersion) {
    return ffi::Error::InvalidArgument(
        "This computation was lowered for version " + std::to_string(version) +
        " of jax_flash's launcher, but version " + std::to_string(kVersion) +
        " is installed. Export it again, or reinstall jax_flash.");
  }
  try {
    ContextScope scope(stream);
    CUfunction function = LoadedKernels::Of(scope.context()).Get(digest, cubin, name, shared_bytes);
    if (kStage == Stage::kInitialize) return ffi::Error::Success();
    Params params(image);
    for (; steps.size() >= sizeof(Step); steps.remove_prefix(sizeof(Step))) {
      Step step;
      std::memcpy(&step, steps.data(), sizeof(Step));
      Perform(step, BufferAt(step.buffer, operands, results), params, stream);
    }
    void* arguments[] = {params.data()};
    DRIVER_CALL(cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream,
                arguments, nullptr);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal("jax_flash could not launch " + std::string(name) + " (" +
                                std::to_string(blocks) + " blocks of " + std::to_string(threads) +
                                " threads, " + std::to_string(shared_bytes) +
                                " bytes of shared memory): " + error.what());
  }
}

template <Stage kStage>
auto Signature() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<CUstream>>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<int64_t>("version")
      .template Attr<std::string_view>("name")
      .template Attr<std::string_view>("cubin")
      .template Attr<std::string_view>("digest")
      .template Attr<std::string_view>("params")
      .template Attr<std::string_view>("steps")
      .template Attr<uint32_t>("blocks")
      .template Attr<uint32_t>("threads")
      .template Attr<uint32_t>("shared_bytes");
}

XLA_FFI_DEFINE_HANDLER(kInitialize, Handle<Stage::kInitialize>, Signature<Stage::kInitialize>());
XLA_FFI_DEFINE_HANDLER(kExecute, Handle<Stage::kExecute>, Signature<Stage::kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

NB_MODULE(_launcher, module) {
  module.def("handler", [] {
    nanobind::dict stages;
    stages["initialize"] = nanobind::capsule(reinterpret_cast<void*>(kInitialize));
    stages["execute"] = nanobind::capsule(reinterpret_cast<void*>(kExecute));
    return stages;
  });
}
