// The CUDA driver calls that the dispatcher needs, loaded at run time so that the build needs no
// CUDA toolkit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace occjepa {

// A non-owning handle: a context, stream, event, executable graph or unified address.
using Handle = std::uintptr_t;

// Thrown when the driver cannot be loaded or a call fails.
struct DriverError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Wraps libcuda. Every method except synchronize_stream throws DriverError on failure.
class CudaDriver {
 public:
  explicit CudaDriver(const std::string& library_path);

  void set_current_context(Handle context) const;
  void copy_async(Handle destination, Handle source, std::size_t bytes, Handle stream) const;
  void launch_graph(Handle graph, Handle stream) const;
  void record_event(Handle event, Handle stream) const;
  bool is_event_complete(Handle event) const;
  // Blocks until `stream` is idle. Errors are ignored, because no work is pending after a fault.
  void synchronize_stream(Handle stream) const;

 private:
  template <typename Function>
  void load_symbol(Function*& function, const char* name);
  void check_status(int status, const char* function_name) const;

  struct LibraryCloser {
    void operator()(void* handle) const;
  };
  std::unique_ptr<void, LibraryCloser> library_;
  int (*error_name_)(int, const char**);
  int (*set_context_)(void*);
  int (*copy_)(unsigned long long, unsigned long long, std::size_t, void*);
  int (*launch_)(void*, void*);
  int (*record_)(void*, void*);
  int (*query_)(void*);
  int (*synchronize_)(void*);
};

}  // namespace occjepa
