// The records that the scheduler exchanges with its producers and its executor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/slot.h"
#include "common/types.h"

namespace occjepa {

inline constexpr int kMaxWindowLength = 64;  // the bits in Task::output_slot_mask
// Staging bytes per slot: the largest working frame in RGB, plus a mask that covers it.
inline constexpr std::size_t kSlotBytes = std::size_t{kMaxWorkingSide} * kMaxWorkingSide * 4;

using SessionId = std::int64_t;
// Identifies one object's window; ids increase in creation order.
using WindowId = std::int64_t;

// An object's visible mask in one frame, at working resolution.
struct Observation {
  ObjectId object_id;
  FrameIndex frame;
  Box box;                // tight; empty if the mask vanishes when downscaled
  Address mask;           // one byte per pixel of `box`
  std::int64_t area = 0;  // the number of nonzero pixels
};

// Consecutive frames, contiguous at `pixels`. All of their masks are in the allocation at `masks`.
struct FrameBatch {
  Address pixels, masks;
  std::vector<Vec2> camera_shift;         // per frame: the background's shift since frame 0
  std::vector<Observation> observations;  // in frame order for each object

  int frame_count() const { return static_cast<int>(camera_shift.size()); }
};

// A copy between `address` in a session's memory and one of the executor's buffers.
struct Copy {
  Address address;
  std::size_t offset;  // into the executor's buffer
  std::size_t bytes;
};

// Returns the subwindow length for a window of `window` frames. If all used outputs fit in one
// subwindow, a lightweight model encodes only its frames.
inline constexpr int get_subwindow_length(int window) { return window / 6 * 2; }

// How much of a window the executor computes.
enum class WindowMode { kFullWindow, kSingleFrame, kSubwindow };

// One pass over one object's window.
struct Task {
  SessionId session;
  ObjectId object_id;
  WindowId window_id;
  int pass;
  FrameIndex first_frame;
  int length;                      // frames in the window; later slots repeat the last frame
  std::uint64_t output_slot_mask;  // one bit per slot whose output is used
  int subwindow_start = -1;        // first slot of a subwindow that covers the used slots, or -1

  WindowMode get_mode() const {
    return length == 1           ? WindowMode::kSingleFrame
           : subwindow_start < 0 ? WindowMode::kFullWindow
                                 : WindowMode::kSubwindow;
  }
};

// A batch of tasks that the executor runs together.
struct Job {
  std::vector<Task> tasks;   // the count is a power of two; all have the same mode
  std::vector<Slot> slots;   // [tasks, window]
  std::vector<Copy> copies;  // these fill the staging buffer that the slots index
};

// Bit flags for the load shedding that was applied to a result.
enum ShedFlag : int { kWideStride = 1, kSinglePass = 2, kSkipped = 4 };

// The final results for a range of one object's frames.
struct WindowResult {
  ObjectId object_id;
  FrameRange frames;
  int shed_flags = 0;
  std::vector<Prediction> predictions;  // one per frame; empty if skipped
  Address logits = 0;  // the assigned logits buffer, fp32 [predictions, S, S], or 0
};

// The return value of Scheduler::pop_results.
struct Progress {
  std::vector<WindowResult> results;
  FrameIndex finalized_end = 0;  // all results for earlier frames have been returned
  FrameIndex released_end = 0;   // no job will read earlier frames again
};

}  // namespace occjepa
