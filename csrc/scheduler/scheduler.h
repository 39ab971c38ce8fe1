// Multiplexes sessions onto one executor. It holds no tensors and invokes no callbacks, so any
// thread may call it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "scheduler/session.h"

namespace occjepa {

using Seconds = std::chrono::duration<double>;

// Returns the time on the clock that Python's time.monotonic reads.
inline double get_monotonic_seconds() {
  return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Thrown when a session cannot produce results: it failed, was closed, or the scheduler stopped.
struct SessionError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The timing of one job, in seconds on the monotonic clock.
struct JobRecord {
  std::vector<Task> tasks;
  std::vector<std::int32_t> token_counts;  // the context tokens of each task
  double start_time, prepare_end_time, infer_end_time;
};

// Thread-safe. Producer methods throw SessionError for a failed or closed session, except
// get_busy_seconds, close_session and is_in_use.
class Scheduler {
 public:
  // `window` is in frames and `crop_size` in pixels. `staging_bytes` must be at least kSlotBytes
  // per frame of a window. Throws std::invalid_argument for a value out of range.
  Scheduler(int window, int crop_size, std::size_t max_batch_size, std::size_t staging_bytes);

  // Producer interface. open_session returns the id that the other methods take.
  SessionId open_session(const Geometry& geometry, const SessionOptions& options);
  // Returns the objects that have expired in a live stream.
  std::vector<ObjectId> push_frames(SessionId session_id, const FrameBatch& frames);
  // Creates windows for the remaining frames.
  void finish_input(SessionId session_id);
  // Call after push_frames or finish_input. Returns the capacity, in frames, of the logits buffer
  // that each new window needs. The session is blocked until assign_buffers provides them. Each
  // buffer is returned in its WindowResult.
  std::vector<FrameIndex> get_buffer_requests(SessionId session_id);
  void assign_buffers(SessionId session_id, const std::vector<Address>& buffers);
  // Removes an object from a live stream, or merges its history into `successor_id`.
  void retire_object(SessionId session_id, ObjectId object_id,
                     std::optional<ObjectId> successor_id);
  // Sets the priority of the object's future windows. Higher values run first.
  void set_priority(SessionId session_id, ObjectId object_id, int priority);
  // Returns false while the producer should wait before it pushes more frames.
  bool can_accept_frames(SessionId session_id);
  // Blocks until frame `finalized_end` is finalized or, if `or_accepting_frames`, until the session
  // can accept frames. Returns false on timeout.
  bool wait_for_progress(SessionId session_id, FrameIndex finalized_end, bool or_accepting_frames,
                         Seconds timeout);
  // Returns the results that were finished since the last call.
  Progress pop_results(SessionId session_id);
  // Returns the executor time spent on the session, including a running job.
  double get_busy_seconds(SessionId session_id);
  // Cancels the remaining work. A running job may access the session's memory while is_in_use
  // returns true.
  void close_session(SessionId session_id);
  bool is_in_use(SessionId session_id);

  // Executor interface: pop_job, then either complete_job and possibly commit_job, or fail_job.
  // pop_job blocks for at most `timeout`, and not at all after stop.
  std::optional<Job> pop_job(Seconds timeout);
  // Returns false once no session waits for the job, which may then be aborted with fail_job.
  bool is_job_active(const Job& job);
  // `slot_boxes` is [tasks, window]. Returns the copies to make from the job's fp32 logits [tasks,
  // window, S, S]. If there are any, call commit_job once they have finished.
  std::vector<Copy> complete_job(const Job& job, const SlotBoxes* slot_boxes);
  void commit_job(const Job& job);
  // Fails every session in `job` with `reason`.
  void fail_job(const Job& job, const std::string& reason);
  // Fails all current and future sessions, and wakes all waiters. The first `reason` is kept.
  void stop(const std::string& reason);
  bool is_stopped();

  // Job records are stored only between start_log and stop_log.
  void start_log();
  std::vector<JobRecord> stop_log();
  // Adds the job's duration to its sessions' busy time, and stores the record if logging.
  void log_job(JobRecord record);

 private:
  struct SessionEntry {
    std::unique_ptr<Session> session;
    std::int64_t last_served = 0;
    double busy_seconds = 0;
    double busy_since = 0;  // while a job runs: the start of the uncounted busy time
    std::optional<std::string> error{};
  };

  Session& get_session(SessionId session_id);
  Session* find_active_session(SessionId session_id);
  std::size_t count_runnable() const;
  Task pop_round_robin();
  void release_job(const Job& job);

  const int window_length_;
  const std::size_t logit_bytes_;  // per frame
  const std::size_t max_batch_size_, staging_bytes_;
  std::mutex mutex_;
  std::condition_variable work_available_, progress_made_;
  std::map<SessionId, SessionEntry> sessions_;
  std::map<SessionId, int> running_task_counts_;
  SessionId next_session_id_ = 0;
  std::int64_t serve_counter_ = 0;
  double last_infer_end_time_ = 0;
  std::optional<std::string> stop_reason_;
  std::optional<std::vector<JobRecord>> log_;
};

}  // namespace occjepa
