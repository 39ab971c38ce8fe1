#include "scheduler/scheduler.h"

#include <algorithm>
#include <utility>

namespace occjepa {
namespace {

bool has_overflow(const Task& task, const SlotBoxes* slot_boxes, int window) {
  for (int slot = 0; slot < window; ++slot) {
    if ((task.output_slot_mask >> slot & 1) && slot_boxes[slot].has_overflow()) return true;
  }
  return false;
}

// Modes may be computed differently, and no result may depend on the other tasks in its job.
bool have_same_mode(const std::vector<Task>& tasks) {
  const auto has_first_mode = [&](const Task& task) {
    return task.get_mode() == tasks.front().get_mode();
  };
  return std::all_of(tasks.begin(), tasks.end(), has_first_mode);
}

}  // namespace

Scheduler::Scheduler(int window, int crop_size, std::size_t max_batch_size,
                     std::size_t staging_bytes)
    : window_length_(window),
      logit_bytes_(static_cast<std::size_t>(crop_size * crop_size) * sizeof(float)),
      max_batch_size_(max_batch_size),
      staging_bytes_(staging_bytes) {
  using std::to_string;
  if (window < 1 || window > kMaxWindowLength) {
    throw std::invalid_argument("window must be in [1, " + to_string(kMaxWindowLength) + "], got " +
                                to_string(window));
  }
  if (crop_size < 1 || max_batch_size < 1) {
    throw std::invalid_argument("crop_size and max_batch_size must be at least 1, got " +
                                to_string(crop_size) + " and " + to_string(max_batch_size));
  }
  if (const auto min_bytes = static_cast<std::size_t>(window) * kSlotBytes;
      staging_bytes < min_bytes) {
    throw std::invalid_argument("staging_bytes must be at least " + to_string(min_bytes) +
                                " to hold one window, got " + to_string(staging_bytes));
  }
}

SessionId Scheduler::open_session(const Geometry& geometry, const SessionOptions& options) {
  const std::lock_guard lock(mutex_);
  if (stop_reason_) throw SessionError(*stop_reason_);
  sessions_.emplace(next_session_id_, SessionEntry{std::make_unique<Session>(
                                          next_session_id_, window_length_, geometry, options)});
  return next_session_id_++;
}

std::vector<ObjectId> Scheduler::push_frames(SessionId session_id, const FrameBatch& frames) {
  const std::lock_guard lock(mutex_);
  work_available_.notify_all();
  progress_made_.notify_all();
  return get_session(session_id).push_frames(frames);
}

void Scheduler::finish_input(SessionId session_id) {
  const std::lock_guard lock(mutex_);
  get_session(session_id).finish_input();
  work_available_.notify_all();
  progress_made_.notify_all();
}

std::vector<FrameIndex> Scheduler::get_buffer_requests(SessionId session_id) {
  const std::lock_guard lock(mutex_);
  return get_session(session_id).window_queue().get_buffer_requests();
}

void Scheduler::retire_object(SessionId session_id, ObjectId object_id,
                              std::optional<ObjectId> successor_id) {
  const std::lock_guard lock(mutex_);
  get_session(session_id).retire_object(object_id, successor_id);
}

void Scheduler::assign_buffers(SessionId session_id, const std::vector<Address>& buffers) {
  const std::lock_guard lock(mutex_);
  get_session(session_id).window_queue().assign_buffers(buffers);
  work_available_.notify_all();
}

void Scheduler::set_priority(SessionId session_id, ObjectId object_id, int priority) {
  const std::lock_guard lock(mutex_);
  get_session(session_id).window_queue().set_priority(object_id, priority);
}

bool Scheduler::can_accept_frames(SessionId session_id) {
  const std::lock_guard lock(mutex_);
  return get_session(session_id).can_accept_frames();
}

bool Scheduler::wait_for_progress(SessionId session_id, FrameIndex finalized_end,
                                  bool or_accepting_frames, Seconds timeout) {
  std::unique_lock lock(mutex_);
  return progress_made_.wait_for(lock, timeout, [&] {
    const Session& session = get_session(session_id);
    return session.get_finalized_end() > finalized_end ||
           (or_accepting_frames && session.can_accept_frames());
  });
}

Progress Scheduler::pop_results(SessionId session_id) {
  const std::lock_guard lock(mutex_);
  return get_session(session_id).pop_results();
}

double Scheduler::get_busy_seconds(SessionId session_id) {
  const std::lock_guard lock(mutex_);
  const auto it = sessions_.find(session_id);
  if (it == sessions_.end()) return 0;
  return it->second.busy_seconds + (running_task_counts_.count(session_id)
                                        ? get_monotonic_seconds() - it->second.busy_since
                                        : 0);
}

void Scheduler::close_session(SessionId session_id) {
  const std::lock_guard lock(mutex_);
  sessions_.erase(session_id);
  progress_made_.notify_all();
}

bool Scheduler::is_in_use(SessionId session_id) {
  const std::lock_guard lock(mutex_);
  return sessions_.count(session_id) || running_task_counts_.count(session_id);
}

std::optional<Job> Scheduler::pop_job(Seconds timeout) {
  std::unique_lock lock(mutex_);
  const auto should_wake = [&] { return stop_reason_ || count_runnable() > 0; };
  if (timeout.count() > 0) work_available_.wait_for(lock, timeout, should_wake);
  const std::size_t available = std::min(count_runnable(), max_batch_size_);
  if (stop_reason_ || available == 0) return std::nullopt;

  std::size_t batch_size = 1;
  while (2 * batch_size <= available) batch_size *= 2;
  Job job;
  while (job.tasks.size() < batch_size) job.tasks.push_back(pop_round_robin());
  while (true) {
    StagingLayout staging;
    job.slots.clear();
    job.slots.reserve(batch_size * static_cast<std::size_t>(window_length_));
    for (const Task& task : job.tasks)
      find_active_session(task.session)->append_slots(task, staging, job.slots);
    if (staging.size() <= staging_bytes_ && have_same_mode(job.tasks)) {
      job.copies = staging.copies();
      break;
    }
    for (batch_size /= 2; job.tasks.size() > batch_size; job.tasks.pop_back()) {
      SessionEntry& entry = sessions_.at(job.tasks.back().session);
      entry.session->window_queue().requeue(job.tasks.back().window_id);
      entry.last_served = 0;
    }
  }
  for (const Task& task : job.tasks) {
    if (running_task_counts_[task.session]++ == 0)
      sessions_.at(task.session).busy_since = get_monotonic_seconds();
    sessions_.at(task.session).last_served = ++serve_counter_;
  }
  return job;
}

bool Scheduler::is_job_active(const Job& job) {
  const std::lock_guard lock(mutex_);
  const auto is_active = [&](const Task& task) {
    return find_active_session(task.session) != nullptr;
  };
  return !stop_reason_ && std::any_of(job.tasks.begin(), job.tasks.end(), is_active);
}

std::vector<Copy> Scheduler::complete_job(const Job& job, const SlotBoxes* slot_boxes) {
  const std::lock_guard lock(mutex_);
  std::vector<Copy> output_copies;
  std::size_t first_slot = 0;
  for (const Task& task : job.tasks) {
    if (Session* session = find_active_session(task.session)) {
      if (has_overflow(task, slot_boxes + first_slot, window_length_)) {
        sessions_.at(task.session).error =
            "the model overflowed and gave no usable mask: use bf16 or fp32";
      } else if (session->complete_task(task, slot_boxes + first_slot)) {
        session->append_output_copies(task, first_slot, logit_bytes_, output_copies);
      }
    }
    first_slot += static_cast<std::size_t>(window_length_);
  }
  if (output_copies.empty()) release_job(job);
  work_available_.notify_all();
  progress_made_.notify_all();
  return output_copies;
}

void Scheduler::commit_job(const Job& job) {
  const std::lock_guard lock(mutex_);
  for (const Task& task : job.tasks) {
    if (Session* session = find_active_session(task.session)) session->commit_logits(task);
  }
  release_job(job);
  progress_made_.notify_all();
}

void Scheduler::fail_job(const Job& job, const std::string& reason) {
  const std::lock_guard lock(mutex_);
  for (const Task& task : job.tasks) {
    if (find_active_session(task.session)) sessions_.at(task.session).error = reason;
  }
  release_job(job);
  progress_made_.notify_all();
}

void Scheduler::stop(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (!stop_reason_) stop_reason_ = reason;
  work_available_.notify_all();
  progress_made_.notify_all();
}

bool Scheduler::is_stopped() {
  const std::lock_guard lock(mutex_);
  return stop_reason_.has_value();
}

void Scheduler::start_log() {
  const std::lock_guard lock(mutex_);
  log_.emplace();
}

std::vector<JobRecord> Scheduler::stop_log() {
  const std::lock_guard lock(mutex_);
  return std::exchange(log_, std::nullopt).value_or(std::vector<JobRecord>{});
}

void Scheduler::log_job(JobRecord record) {
  const std::lock_guard lock(mutex_);
  // Exclude the time that the job spent waiting for the previous job.
  const double seconds = record.infer_end_time - std::max(record.start_time, last_infer_end_time_);
  last_infer_end_time_ = record.infer_end_time;
  for (const Task& task : record.tasks) {
    if (!find_active_session(task.session)) continue;
    sessions_.at(task.session).busy_since = record.infer_end_time;
    sessions_.at(task.session).busy_seconds += seconds / static_cast<double>(record.tasks.size());
  }
  if (log_) log_->push_back(std::move(record));
}

Session& Scheduler::get_session(SessionId session_id) {
  const auto it = sessions_.find(session_id);
  if (stop_reason_) throw SessionError(*stop_reason_);
  if (it == sessions_.end()) throw SessionError("the work was cancelled");
  if (it->second.error) throw SessionError(*it->second.error);
  return *it->second.session;
}

Session* Scheduler::find_active_session(SessionId session_id) {
  const auto it = sessions_.find(session_id);
  return it == sessions_.end() || it->second.error ? nullptr : it->second.session.get();
}

std::size_t Scheduler::count_runnable() const {
  std::size_t count = 0;
  for (const auto& [session_id, entry] : sessions_)
    count += entry.error ? 0 : entry.session->window_queue().count_runnable();
  return count;
}

// Picks the least recently served session, so that a busy stream cannot starve another.
Task Scheduler::pop_round_robin() {
  SessionEntry* oldest = nullptr;
  for (auto& [session_id, entry] : sessions_) {
    if (entry.error || entry.session->window_queue().count_runnable() == 0) continue;
    if (!oldest || entry.last_served < oldest->last_served) oldest = &entry;
  }
  oldest->last_served = ++serve_counter_;
  return oldest->session->pop_task();
}

void Scheduler::release_job(const Job& job) {
  for (const Task& task : job.tasks) {
    const auto count = running_task_counts_.find(task.session);
    if (count != running_task_counts_.end() && --count->second == 0)
      running_task_counts_.erase(count);
  }
}

}  // namespace occjepa
