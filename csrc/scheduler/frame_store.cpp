#include "scheduler/frame_store.h"

#include <stdexcept>
#include <string>

namespace occjepa {

void FrameStore::add_frames(const FrameBatch& frames) {
  for (const auto& [object_id, frame, box, address, area] : frames.observations) {
    if (frame < frame_count() || frame >= frame_count() + frames.frame_count() || box.y0 < 0 ||
        box.x0 < 0 || box.y1 > geometry_.height() || box.x1 > geometry_.width()) {
      using std::to_string;
      throw std::invalid_argument(
          "an observation must be within frames [" + to_string(frame_count()) + ", " +
          to_string(frame_count() + frames.frame_count()) + ") of " +
          to_string(geometry_.height()) + " x " + to_string(geometry_.width()) +
          " pixels, got frame " + to_string(frame) + ", box (" + to_string(box.y0) + ", " +
          to_string(box.x0) + ", " + to_string(box.y1) + ", " + to_string(box.x1) + ")");
    }
  }
  for (std::size_t i = 0; i < frames.camera_shift.size(); ++i) {
    frames_.push_back(
        {{frames.pixels + i * get_frame_bytes(), frames.pixels}, frames.camera_shift[i], {}});
  }
  for (const auto& [object_id, frame, box, address, area] : frames.observations) {
    if (box.empty()) continue;
    frames_[static_cast<std::size_t>(frame - first_frame_)].masks[object_id] = {
        box, {address, frames.masks}};
  }
}

void FrameStore::copy_masks(ObjectId source_id, ObjectId target_id) {
  for (StoredFrame& frame : frames_) {
    if (const auto it = frame.masks.find(source_id); it != frame.masks.end())
      frame.masks.emplace(target_id, it->second);
  }
}

bool FrameStore::evict_before(FrameIndex frame) {
  if (frame == first_frame_) return false;
  frames_.erase(frames_.begin(), frames_.begin() + (frame - first_frame_));
  first_frame_ = frame;
  return true;
}

Box FrameStore::get_visible_box(ObjectId object_id, FrameIndex frame) const {
  return find_mask(object_id, frame).box;
}

void FrameStore::stage_frame(FrameIndex frame, StagingLayout& staging, Slot& slot) const {
  slot.height = geometry_.height();
  slot.width = geometry_.width();
  slot.frame_offset = staging.add_source(at(frame).pixels, get_frame_bytes());
}

void FrameStore::stage_mask(ObjectId object_id, FrameIndex frame, StagingLayout& staging,
                            Slot& slot) const {
  const auto [box, source] = find_mask(object_id, frame);
  if (box.empty()) return;
  slot.mask_y = box.y0;
  slot.mask_x = box.x0;
  slot.mask_height = box.height();
  slot.mask_width = box.width();
  slot.mask_offset =
      staging.add_source(source, static_cast<std::size_t>(box.height() * box.width()));
}

FrameStore::StoredMask FrameStore::find_mask(ObjectId object_id, FrameIndex frame) const {
  const auto& masks = at(frame).masks;
  const auto it = masks.find(object_id);
  return it == masks.end() ? StoredMask{} : it->second;
}

std::size_t FrameStore::get_frame_bytes() const {
  return static_cast<std::size_t>(geometry_.height() * geometry_.width() * 3);
}

}  // namespace occjepa
