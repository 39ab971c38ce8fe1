// A session's unfinished windows: their execution order, and the frames that they keep pinned.
#pragma once

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "scheduler/crop_rule.h"

namespace occjepa {

// One object over the input range `frames`. Its results are used only for `output_frames`.
struct Window {
  enum class State { kBlocked, kQueued, kRunning, kDone };

  ObjectId object_id;
  FrameRange frames, output_frames;
  FrameIndex buffer_capacity;  // the maximum size that output_frames can reach
  Address logits = 0;
  int priority = 0;
  int pass = 1;
  int shed_flags = 0;
  int finished_pass = 0;   // the pass that produced `predictions`
  int committed_pass = 0;  // the pass whose output is in `logits`
  State state = State::kBlocked;
  Crops crops{};
  // Per frame, if the first-pass crops came from the trajectory.
  std::vector<Box> tracked_boxes{};
  std::vector<Prediction> predictions{};

  bool has_started() const { return pass != 1 || state > State::kQueued; }
};

// A priority queue of windows, which also collects their results. Not thread-safe.
class WindowQueue {
 public:
  // Adds a window, which is blocked until enqueue provides its crops.
  WindowId add_window(ObjectId object_id, const FrameRange& frames, const FrameRange& output_frames,
                      FrameIndex buffer_capacity);
  void enqueue(WindowId window_id, Crops crops);
  // Enqueues the second pass, or finishes the window if no crop moves by more than `tolerance`.
  void start_second_pass(WindowId window_id, Crops crops, double tolerance);
  // Changes the frame ranges of a window that has not started. Its queue position is unchanged.
  void move_window(WindowId window_id, const FrameRange& frames, const FrameRange& output_frames);
  // Drops a window that has not started, and emits a skipped result for it.
  void skip(WindowId window_id);
  // Emits a skipped result for `frames` of one object.
  void skip(ObjectId object_id, const FrameRange& frames);
  // Sets the priority of the object's future windows. Higher values run first.
  void set_priority(ObjectId object_id, int priority);

  // Returns the capacity, in frames, of each logits buffer that is needed. No window runs until all
  // are assigned.
  std::vector<FrameIndex> get_buffer_requests() const;
  // Assigns one buffer per request, in order. Throws std::invalid_argument for another count.
  void assign_buffers(const std::vector<Address>& buffers);

  std::size_t count_runnable() const { return awaiting_buffer_.empty() ? ready_.size() : 0; }
  bool is_idle() const { return ready_.empty() && running_count_ == 0; }
  // Returns the highest-priority window, which is running until requeue or finish_pass.
  WindowId pop();
  void requeue(WindowId window_id);
  void finish_pass(WindowId window_id);
  // Records that the logits of `pass` are in the window's buffer. Does nothing if the window has
  // since finished another pass or was removed.
  void commit_logits(WindowId window_id, int pass);
  // Returns the results that were emitted since the last call.
  std::vector<WindowResult> pop_results();

  Window& at(WindowId window_id) { return windows_.at(window_id); }
  const Window& at(WindowId window_id) const { return windows_.at(window_id); }
  std::vector<ObjectId> get_object_ids() const;
  // Returns the object's windows, oldest first.
  const std::vector<WindowId>& get_window_ids(ObjectId object_id) const;
  // These return the earliest input or output frame of any window, capped at `limit`.
  FrameIndex get_first_input_frame(FrameIndex limit) const;
  FrameIndex get_first_output_frame(FrameIndex limit) const;

 private:
  using PriorityKey = std::tuple<int, std::int64_t, WindowId>;  // the smallest runs first

  PriorityKey get_priority_key(WindowId window_id) const;
  void emit_if_complete(WindowId window_id);
  void emit_result(WindowId window_id);
  void pin_frames(const Window& window);
  void unpin_frames(const Window& window);

  std::map<WindowId, Window> windows_;
  std::map<ObjectId, std::vector<WindowId>> window_ids_;
  std::map<ObjectId, int> priorities_;
  WindowId next_window_id_ = 0;
  std::set<WindowId> awaiting_buffer_;
  std::set<PriorityKey> ready_;
  std::multiset<FrameIndex> input_begins_, output_begins_;
  int running_count_ = 0;
  std::vector<WindowResult> results_;
};

}  // namespace occjepa
