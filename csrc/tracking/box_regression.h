// Estimates an object's amodal box in one frame by Gaussian-process regression on its boxes in
// other frames. A Kalman filter mistakes the last pose change before a gap for velocity. This model
// separates transient pose changes from lasting changes of direction.
#pragma once

#include <vector>

#include "tracking/kalman_filter.h"

namespace occjepa {

// One frame's input to the regression.
struct BoxSample {
  double time;  // in frames, relative to the query frame
  Measurement visible;
  Vec2 low, high;  // the amodal box, or the visible box if there is none
};

struct BoxEstimate {
  Vec2 center, size;
};

// Returns the box at time 0. `samples` must be sorted by time. The filter's `prior_box` and amodal
// `area` are the fallback if no sample shows the unoccluded object.
BoxEstimate regress_amodal_box(const std::vector<BoxSample>& samples, const BoxEstimate& prior_box,
                               double area);

}  // namespace occjepa
