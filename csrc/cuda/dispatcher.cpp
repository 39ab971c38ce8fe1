#include "cuda/dispatcher.h"

#include <algorithm>
#include <cstring>
#include <utility>

#ifdef __linux__
#include <sys/prctl.h>
#endif

namespace occjepa {
namespace {

// Polling lets one thread serve every execution context. This interval costs little latency or
// power.
constexpr std::chrono::microseconds kPollInterval(20);

template <typename Value>
Value* get_host_pointer(const MirroredBuffer& buffer) {
  return reinterpret_cast<Value*>(buffer.host);
}

const JobGraphs& select_graphs(const Job& job, const ExecutionContext& execution) {
  const WindowMode mode = job.tasks.front().get_mode();
  const JobGraphs& graphs =
      mode == WindowMode::kSingleFrame ? execution.single_frame_graphs : execution.subwindow_graphs;
  return mode == WindowMode::kFullWindow || graphs.prepare.empty() ? execution.full_window_graphs
                                                                   : graphs;
}

}  // namespace

Dispatcher::Dispatcher(Scheduler& scheduler, DispatchConfig config)
    : scheduler_(scheduler),
      config_(std::move(config)),
      driver_(config_.library_path),
      thread_([this] { run(); }) {}

Dispatcher::~Dispatcher() { join(); }

void Dispatcher::join() {
  scheduler_.stop("the engine is closed");
  if (thread_.joinable()) thread_.join();
}

void Dispatcher::run() {
#ifdef __linux__
  // In nanoseconds; the default would more than triple kPollInterval.
  prctl(PR_SET_TIMERSLACK, 1000);
#endif
  std::vector<std::optional<InFlightJob>> in_flight_jobs(config_.execution_contexts.size());
  try {
    driver_.set_current_context(config_.context);
    while (!scheduler_.is_stopped()) {
      bool made_progress = false;
      for (std::size_t i = 0; i < in_flight_jobs.size(); ++i) {
        if (in_flight_jobs[i] && driver_.is_event_complete(config_.execution_contexts[i].event)) {
          advance_job(config_.execution_contexts[i], in_flight_jobs[i]);
          made_progress = true;
        }
        if (in_flight_jobs[i]) continue;
        const bool is_idle =
            std::none_of(in_flight_jobs.begin(), in_flight_jobs.end(),
                         [](const auto& in_flight) { return in_flight.has_value(); });
        if (auto job = scheduler_.pop_job(Seconds(is_idle ? 60 : 0))) {
          start_job(config_.execution_contexts[i], in_flight_jobs[i], std::move(*job));
          made_progress = true;
        }
      }
      if (!made_progress) std::this_thread::sleep_for(kPollInterval);
    }
  } catch (const std::exception& error) {
    // A CUDA fault corrupts the whole context, so every pending result is invalid.
    scheduler_.stop(std::string("the GPU failed: ") + error.what());
  }
  driver_.synchronize_stream(config_.io_stream);
  driver_.synchronize_stream(config_.compute_stream);
  for (const auto& in_flight : in_flight_jobs) {
    if (in_flight) scheduler_.fail_job(in_flight->job, "stopped");
  }
}

void Dispatcher::start_job(const ExecutionContext& execution, std::optional<InFlightJob>& in_flight,
                           Job job) {
  JobRecord record{job.tasks, {}, get_monotonic_seconds(), 0, 0};
  in_flight = InFlightJob{std::move(job), Phase::kPreparing, std::move(record)};
  const std::size_t batch_size = in_flight->job.tasks.size();
  const std::size_t slot_bytes = in_flight->job.slots.size() * sizeof(Slot);
  const Handle stream = config_.io_stream;
  std::memcpy(get_host_pointer<Slot>(execution.slots), in_flight->job.slots.data(), slot_bytes);
  driver_.copy_async(execution.slots.device, execution.slots.host, slot_bytes, stream);
  for (const Copy& copy : in_flight->job.copies) {
    driver_.copy_async(config_.staging + copy.offset, copy.address, copy.bytes, stream);
  }
  driver_.launch_graph(select_graphs(in_flight->job, execution).prepare.at(batch_size), stream);
  driver_.copy_async(execution.token_counts.host, execution.token_counts.device,
                     batch_size * sizeof(std::int32_t), stream);
  driver_.record_event(execution.event, stream);
}

// A phase starts only after the host has seen the previous one finish, which also orders the two
// streams.
void Dispatcher::advance_job(const ExecutionContext& execution,
                             std::optional<InFlightJob>& in_flight) {
  const std::size_t batch_size = in_flight->job.tasks.size();
  JobRecord& record = in_flight->record;
  switch (in_flight->phase) {
    case Phase::kPreparing: {
      const auto* token_counts = get_host_pointer<std::int32_t>(execution.token_counts);
      record.token_counts.assign(token_counts, token_counts + batch_size);
      record.prepare_end_time = get_monotonic_seconds();
      const auto& graphs = select_graphs(in_flight->job, execution).infer.at(batch_size);
      const int max_count = *std::max_element(token_counts, token_counts + batch_size);
      const auto graph = graphs.lower_bound(max_count);
      if (graph == graphs.end()) {
        throw DriverError("the token count must fit in the largest bucket, got " +
                          std::to_string(max_count));
      }
      driver_.launch_graph(graph->second, config_.compute_stream);
      driver_.copy_async(execution.slot_boxes.host, execution.slot_boxes.device,
                         in_flight->job.slots.size() * sizeof(SlotBoxes), config_.compute_stream);
      driver_.record_event(execution.event, config_.compute_stream);
      in_flight->phase = Phase::kInferring;
      break;
    }
    case Phase::kInferring: {
      record.infer_end_time = get_monotonic_seconds();
      scheduler_.log_job(std::move(record));
      in_flight->phase = Phase::kCopyingOutput;
      const auto output_copies = scheduler_.complete_job(
          in_flight->job, get_host_pointer<SlotBoxes>(execution.slot_boxes));
      if (output_copies.empty()) return in_flight.reset();
      for (const Copy& copy : output_copies) {
        driver_.copy_async(copy.address, execution.logits + copy.offset, copy.bytes,
                           config_.io_stream);
      }
      driver_.record_event(execution.event, config_.io_stream);
      break;
    }
    case Phase::kCopyingOutput:
      scheduler_.commit_job(in_flight->job);
      in_flight.reset();
      break;
  }
}

}  // namespace occjepa
