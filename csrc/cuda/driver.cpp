#include "cuda/driver.h"

#include <dlfcn.h>

namespace occjepa {
namespace {

constexpr int kNotReady = 600;  // CUDA_ERROR_NOT_READY

void* to_pointer(Handle handle) { return reinterpret_cast<void*>(handle); }

}  // namespace

void CudaDriver::LibraryCloser::operator()(void* handle) const { dlclose(handle); }

template <typename Function>
void CudaDriver::load_symbol(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(library_.get(), name));
  if (!function) throw DriverError(std::string("the CUDA driver does not export ") + name);
}

CudaDriver::CudaDriver(const std::string& library_path)
    : library_(dlopen(library_path.c_str(), RTLD_NOW)) {
  if (!library_) throw DriverError(std::string("cannot open the CUDA driver: ") + dlerror());
  load_symbol(error_name_, "cuGetErrorName");
  load_symbol(set_context_, "cuCtxSetCurrent");
  load_symbol(copy_, "cuMemcpyAsync");
  load_symbol(launch_, "cuGraphLaunch");
  load_symbol(record_, "cuEventRecord");
  load_symbol(query_, "cuEventQuery");
  load_symbol(synchronize_, "cuStreamSynchronize");
}

void CudaDriver::set_current_context(Handle context) const {
  check_status(set_context_(to_pointer(context)), "cuCtxSetCurrent");
}

void CudaDriver::copy_async(Handle destination, Handle source, std::size_t bytes,
                            Handle stream) const {
  check_status(copy_(destination, source, bytes, to_pointer(stream)), "cuMemcpyAsync");
}

void CudaDriver::launch_graph(Handle graph, Handle stream) const {
  check_status(launch_(to_pointer(graph), to_pointer(stream)), "cuGraphLaunch");
}

void CudaDriver::record_event(Handle event, Handle stream) const {
  check_status(record_(to_pointer(event), to_pointer(stream)), "cuEventRecord");
}

bool CudaDriver::is_event_complete(Handle event) const {
  const int status = query_(to_pointer(event));
  if (status == kNotReady) return false;
  check_status(status, "cuEventQuery");
  return true;
}

void CudaDriver::synchronize_stream(Handle stream) const { synchronize_(to_pointer(stream)); }

void CudaDriver::check_status(int status, const char* function_name) const {
  if (status == 0) return;
  const char* name = nullptr;
  error_name_(status, &name);
  throw DriverError(std::string(function_name) + " failed with " +
                    (name ? name : std::to_string(status)));
}

}  // namespace occjepa
