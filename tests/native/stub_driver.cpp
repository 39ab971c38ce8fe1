#include "stub_driver.h"

#include <dlfcn.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <string>
#include <thread>

namespace {

constexpr int kInvalidContext = 201, kNotReady = 600, kIllegalAddress = 700;

std::atomic<int> max_delay_us{0}, launches_until_fault{-1}, live_objects{0}, total_memory{0};
std::atomic<void (*)(void*, void*, void*)> copy_hook{nullptr};
std::atomic<bool> faulted{false};
thread_local int context_depth = 0;

int get_status() { return faulted ? kIllegalAddress : context_depth > 0 ? 0 : kInvalidContext; }

class Stream {
 public:
  ~Stream() {
    enqueue_work(nullptr);
    thread_.join();
  }

  void enqueue_work(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    changed_.notify_all();
  }

  void synchronize() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return queue_.empty(); });
  }

 private:
  void run() {
    std::minstd_rand random;
    for (std::unique_lock lock(mutex_);; changed_.notify_all()) {
      changed_.wait(lock, [&] { return !queue_.empty(); });
      const auto work = queue_.front();
      if (!work) return;
      lock.unlock();
      if (const int max_delay = max_delay_us; max_delay > 0) {
        std::this_thread::sleep_for(std::chrono::microseconds(random() % unsigned(max_delay)));
      }
      work();
      lock.lock();
      queue_.pop_front();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::thread thread_{[this] { run(); }};
};

using Event = std::atomic<int>;  // the number of pending cuEventRecord calls

int enqueue(void* stream, std::function<void()> work) {
  if (const int error = get_status()) return error;
  static_cast<Stream*>(stream)->enqueue_work(std::move(work));
  if (max_delay_us < 0) static_cast<Stream*>(stream)->synchronize();
  return 0;
}

}  // namespace

extern "C" {

void* stubCreateStream() { return new Stream; }
void stubDestroyStream(void* stream) { delete static_cast<Stream*>(stream); }
void stubDrain(void* stream) { static_cast<Stream*>(stream)->synchronize(); }
void stubSetDelay(int microseconds) { max_delay_us = microseconds; }
void stubSetMemory(int bytes) { total_memory = bytes; }
void stubSetCopyHook(void (*hook)(void*, void*, void*)) { copy_hook = hook; }
int stubLiveObjects() { return live_objects; }
void stubFaultAfter(int launches) {
  launches_until_fault = launches;
  faulted = false;
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int) {
  return std::strncpy(name, "Stub GPU", size_t(size)), 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == 75 ? 8 : 9, 0;
}
int cuDeviceTotalMem_v2(std::size_t* bytes, int) { return *bytes = std::size_t(total_memory), 0; }
int cuStreamCreateWithPriority(void** stream, unsigned, int) {
  return *stream = new Stream, get_status();
}
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &max_delay_us, 0; }
int cuCtxSetCurrent(void* context) { return context_depth = context != nullptr, 0; }
int cuCtxPushCurrent_v2(void*) { return ++context_depth, 0; }
int cuCtxPopCurrent_v2(void**) { return --context_depth, 0; }
int cuGetErrorName(int error, const char** name) {
  return *name = error == kIllegalAddress ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr, 0;
}

int cuMemcpyAsync(unsigned long long target_address, unsigned long long source_address,
                  std::size_t bytes, void* stream) {
  void *destination = reinterpret_cast<void*>(target_address),
       *source = reinterpret_cast<void*>(source_address);
  if (const auto hook = copy_hook.load()) hook(destination, source, stream);
  return enqueue(stream, [=] { std::memcpy(destination, source, bytes); });
}

int cuGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long) {
  return *executable = graph, ++live_objects, get_status();
}
int cuGraphExecDestroy(void*) { return --live_objects, 0; }
int cuGraphUpload(void*, void*) { return get_status(); }
int cuGraphLaunch(void* graph, void* stream) {
  if (launches_until_fault >= 0 && launches_until_fault-- == 0) faulted = true;
  return enqueue(stream, [work = *static_cast<StubGraph*>(graph)] { work.run(work.argument); });
}

int cuEventCreate(void** event, unsigned) { return *event = new Event(0), ++live_objects, 0; }
int cuEventDestroy_v2(void* event) { return delete static_cast<Event*>(event), --live_objects, 0; }
int cuEventRecord(void* event, void* stream) {
  ++*static_cast<Event*>(event);
  return enqueue(stream, [=] { --*static_cast<Event*>(event); });
}
int cuEventQuery(void* event) {
  if (const int error = get_status()) return error;
  return *static_cast<Event*>(event) ? kNotReady : 0;
}
int cuStreamSynchronize(void* stream) { return stubDrain(stream), get_status(); }

// cuda-bindings resolves every function through this, by its unversioned name.
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  return 0;
}
}
