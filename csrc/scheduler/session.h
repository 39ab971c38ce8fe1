// One video or live stream. Converts its planner's windows to tasks, and their outputs to results.
#pragma once

#include <memory>
#include <vector>

#include "scheduler/frame_store.h"
#include "scheduler/planner.h"

namespace occjepa {

// Not thread-safe: Scheduler serializes the calls, and documents those that it forwards.
class Session {
 public:
  Session(SessionId id, int window, const Geometry& geometry, const SessionOptions& options);
  Session(const Session&) = delete;  // the planner holds a reference to queue_
  Session& operator=(const Session&) = delete;

  // Returns the objects that have expired.
  std::vector<ObjectId> push_frames(const FrameBatch& frames);
  void retire_object(ObjectId object_id, std::optional<ObjectId> successor_id);
  void finish_input() { planner_->finish_input(); }
  bool can_accept_frames() const { return planner_->can_accept_frames(); }
  FrameIndex get_finalized_end() const { return planner_->get_finalized_end(); }
  Progress pop_results();
  WindowQueue& window_queue() { return queue_; }

  // Removes the highest-priority window from the queue, and returns its task.
  Task pop_task();
  // Appends the task's slots to `slots`, and adds its frames and masks to `staging`.
  void append_slots(const Task& task, StagingLayout& staging, std::vector<Slot>& slots) const;
  // Stores the task's `slot_boxes` [window]. Returns whether this pass may be the last, in which
  // case its logits must be copied out.
  bool complete_task(const Task& task, const SlotBoxes* slot_boxes);
  // Appends the copies from the job's logits to the window's buffer. `logit_bytes` is per frame.
  void append_output_copies(const Task& task, std::size_t first_slot, std::size_t logit_bytes,
                            std::vector<Copy>& copies) const;
  void commit_logits(const Task& task) { queue_.commit_logits(task.window_id, task.pass); }

 private:
  std::size_t get_slot_index(const Window& window, FrameIndex frame) const;

  const SessionId id_;
  const std::size_t window_length_;
  const bool recrop_;
  const Geometry geometry_;
  FrameStore frames_;
  WindowQueue queue_;
  std::unique_ptr<Planner> planner_;
};

}  // namespace occjepa
