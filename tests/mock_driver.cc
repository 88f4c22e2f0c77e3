// Stands in for the NVIDIA driver, so that the real launcher can be tested on the CPU backend.
// It prints each call that matters as a line of JSON.

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "xla/ffi/api/c_api.h"

namespace {
XLA_FFI_Handler *initialize, *execute;
int context_depth;
const CUstream kStream = reinterpret_cast<CUstream>(0x57);

CUresult Needs(bool holds) { return holds ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

template <typename T>
void PrintList(const char* name, const T* values, size_t count) {
  std::printf(", \"%s\": [", name);
  for (size_t i = 0; i < count; ++i) std::printf("%s%llu", i ? ", " : "", 0ull + values[i]);
  std::printf("]");
}

CUresult EndLine() {
  std::puts("}");
  std::fflush(stdout);
  return Needs(context_depth == 1);
}
}  // namespace

extern "C" {

void set_launcher(XLA_FFI_Handler* first, XLA_FFI_Handler* second) {
  initialize = first, execute = second;
}

// The CPU backend has no streams and no stage of initialization, so this handler supplies both.
XLA_FFI_Error* launch_with_stream(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = kStream;
    return nullptr;
  };
  XLA_FFI_CallFrame lent = *frame;
  lent.api = &api;
  if (frame->extension_start) return execute(&lent);  // XLA only asks for the handler's traits
  lent.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = initialize(&lent)) return error;
  std::puts("{\"call\": \"initialized\"}");
  lent.stage = frame->stage;
  return execute(&lent);
}

CUresult cuGetErrorName(CUresult, const char** name) {
  *name = "CUDA_ERROR_INVALID_VALUE";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** meaning) {
  *meaning = "invalid argument";
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(0xc0);
  return Needs(stream == kStream);
}

CUresult cuCtxPushCurrent(CUcontext) { return Needs(++context_depth == 1); }
CUresult cuCtxPopCurrent(CUcontext*) { return Needs(--context_depth == 0); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = reinterpret_cast<CUmodule>(0x30);
  std::printf("{\"call\": \"load\", \"format\": \"%.3s\"", static_cast<const char*>(image) + 1);
  return EndLine();
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(0xf0);
  std::printf("{\"call\": \"find\", \"name\": \"%s\"", name);
  return EndLine();
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute attribute, int bytes) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || bytes > 227 * 1024) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  std::printf("{\"call\": \"allow_shared\", \"bytes\": %d", bytes);
  return EndLine();
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  std::memset(reinterpret_cast<void*>(address), value, bytes);
  std::printf("{\"call\": \"memset\", \"address\": %llu, \"bytes\": %zu", address, bytes);
  return stream == kStream ? EndLine() : CUDA_ERROR_INVALID_VALUE;
}

// The descriptor is its buffer's address, repeated.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* shape, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (reinterpret_cast<size_t>(map) % 64) return CUDA_ERROR_INVALID_VALUE;
  for (auto& word : map->opaque) word = reinterpret_cast<size_t>(address);
  std::printf("{\"call\": \"encode\", \"type\": %d, \"swizzle\": %d", type, swizzle);
  PrintList("shape", shape, rank);
  PrintList("strides", strides, rank - 1);
  PrintList("box", box, rank);
  PrintList("steps", steps, rank);
  return EndLine();
}

// Every test kernel's struct starts with its own size.
CUresult cuLaunchKernel(CUfunction, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                        unsigned, unsigned shared_bytes, CUstream stream, void** arguments,
                        void**) {
  if (threads > 1024 || stream != kStream) return CUDA_ERROR_INVALID_VALUE;
  const auto* words = static_cast<const cuuint64_t*>(arguments[0]);
  const unsigned sizes[] = {blocks, threads, shared_bytes};
  std::printf("{\"call\": \"launch\"");
  PrintList("sizes", sizes, 3);
  PrintList("words", words, words[0] / 8);
  return EndLine();
}

}  // extern "C"
