// Converts an object's boxes to a window's crops. A model's config names the rule that it was
// trained with.
#pragma once

#include <vector>

#include "scheduler/box_history.h"
#include "scheduler/job.h"

namespace occjepa {

enum class CropRule {
  kPaper,  // each frame's own crop request
  // Temporally smoothed crops. Constant velocity and growth are preserved exactly, and each crop
  // still contains its frame's box with a margin.
  kSmoothed,
  // Smoothed crops around the estimated amodal box, as large as that box requires.
  kRemembered,
};

// Returns the box to crop around: `visible`, widened toward the amodal box of `state` as the
// visible fraction falls. While most of an object is visible, a pose change is indistinguishable
// from occlusion, so the visible box is more reliable.
Box select_crop_box(const TrackState& state, const Box& visible);

using Crops = std::vector<Crop>;  // one per frame of a window

// Applies a CropRule.
struct CropGenerator {
  Geometry geometry;
  CropRule rule;

  // Returns one entry per frame, ignoring boxes at or after `horizon`. The range must contain a
  // box.
  Crops operator()(const BoxHistory& boxes, const FrameRange& frames,
                   FrameIndex horizon = kNoHorizon) const;
};

}  // namespace occjepa
