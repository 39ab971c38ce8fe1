#include "scheduler/load_shedding.h"

#include <algorithm>

namespace occjepa {

std::optional<WindowId> find_unstarted_window(const WindowQueue& queue, ObjectId object_id) {
  const auto& window_ids = queue.get_window_ids(object_id);
  if (window_ids.empty() || queue.at(window_ids.back()).has_started()) return std::nullopt;
  return window_ids.back();
}

void move_to_newest(WindowQueue& queue, WindowId window_id, const FrameRange& newest_frames,
                    FrameIndex output_end) {
  Window& window = queue.at(window_id);
  const FrameRange output_frames = window.output_frames;
  if (output_frames.begin < newest_frames.begin)
    queue.skip(window.object_id,
               {output_frames.begin, std::min(newest_frames.begin, output_frames.end)});
  queue.move_window(window_id, newest_frames,
                    {std::max(output_frames.begin, newest_frames.begin), output_end});
  window.shed_flags |= kWideStride;
}

void skip_stale_windows(WindowQueue& queue, const FrameRange& newest_frames) {
  for (const ObjectId object_id : queue.get_object_ids()) {
    const auto window_id = find_unstarted_window(queue, object_id);
    if (window_id && queue.at(*window_id).output_frames.end <= newest_frames.begin)
      queue.skip(*window_id);
  }
}

bool shed_second_pass(WindowQueue& queue, WindowId window_id) {
  Window& window = queue.at(window_id);
  const bool is_late =
      window.shed_flags || queue.get_window_ids(window.object_id).back() != window_id;
  if (is_late) window.shed_flags |= kSinglePass;
  return is_late;
}

}  // namespace occjepa
