// The native thread that executes the scheduler's jobs as CUDA graphs. It never calls Python.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "cuda/driver.h"
#include "scheduler/scheduler.h"

namespace occjepa {

// A device buffer and its pinned host copy.
struct MirroredBuffer {
  Handle device, host;
};

// The executable graphs for one WindowMode.
struct JobGraphs {
  std::map<std::size_t, Handle> prepare;  // by batch size: token selection and cropping
  // By batch size, then token bucket: the networks and the boxes.
  std::map<std::size_t, std::map<int, Handle>> infer;
};

// The buffers and graphs that one in-flight job uses.
struct ExecutionContext {
  MirroredBuffer slots, token_counts, slot_boxes;
  Handle logits;
  Handle event;
  JobGraphs full_window_graphs;
  JobGraphs single_frame_graphs, subwindow_graphs;  // empty if the mode runs as a full window
};

// The CUDA resources that a Dispatcher uses but does not own.
struct DispatchConfig {
  std::string library_path;
  Handle context;
  Handle io_stream;       // staging copies, prepare graphs and output copies
  Handle compute_stream;  // infer graphs, which share one memory pool
  Handle staging;
  std::vector<ExecutionContext> execution_contexts;
};

// Runs one job per ExecutionContext concurrently. A CUDA error stops the scheduler.
class Dispatcher {
 public:
  // Starts the thread. `scheduler` and every resource in `config` must outlive join. Throws
  // DriverError if the driver cannot be loaded.
  Dispatcher(Scheduler& scheduler, DispatchConfig config);
  ~Dispatcher();
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  // Stops the scheduler, and blocks until the device has finished all launched work.
  void join();

 private:
  enum class Phase { kPreparing, kInferring, kCopyingOutput };

  struct InFlightJob {
    Job job;
    Phase phase;
    JobRecord record;
  };

  void run();
  void start_job(const ExecutionContext& execution, std::optional<InFlightJob>& in_flight, Job job);
  void advance_job(const ExecutionContext& execution, std::optional<InFlightJob>& in_flight);

  Scheduler& scheduler_;
  const DispatchConfig config_;
  const CudaDriver driver_;
  std::thread thread_;
};

}  // namespace occjepa
