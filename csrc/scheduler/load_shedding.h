// Load shedding, for a stream that is faster than the executor. Each affected result carries a
// ShedFlag.
#pragma once

#include <optional>

#include "scheduler/window_queue.h"

namespace occjepa {

// Returns the object's newest window, if it has not started.
std::optional<WindowId> find_unstarted_window(const WindowQueue& queue, ObjectId object_id);

// Moves the window to `newest_frames`. It keeps its queue position and those output frames that the
// new range includes; the others are skipped.
void move_to_newest(WindowQueue& queue, WindowId window_id, const FrameRange& newest_frames,
                    FrameIndex output_end);

// Skips unstarted windows whose output precedes `newest_frames`. An object that has disappeared
// gets no newer window, so its last one could otherwise wait indefinitely.
void skip_stale_windows(WindowQueue& queue, const FrameRange& newest_frames);

// Returns whether the window is late, in which case it is flagged and gets no second pass.
bool shed_second_pass(WindowQueue& queue, WindowId window_id);

}  // namespace occjepa
