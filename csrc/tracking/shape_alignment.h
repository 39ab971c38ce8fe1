// Aligns keyframe shapes to another frame by fitting them to its visible mask.
#pragma once

#include <cmath>
#include <vector>

#include "tracking/distance_field.h"

namespace occjepa {

// A keyframe's shape, with the estimated (y, x) shift and scale from that keyframe to this frame.
struct KeyframeShape {
  const SignedDistanceField* shape;
  Vec2 shift, scale;
  double weight;
};

// A shape that is translated by `shift`, then scaled about `pivot` in the target frame.
struct TransformedShape {
  const SignedDistanceField* shape;
  Vec2 shift, pivot;
  Vec2 scale{1, 1};

  double get_mean_scale() const { return std::sqrt(scale[0] * scale[1]); }
  // Maps `position` along `axis` from the target frame to the keyframe.
  double to_source(std::size_t axis, double position) const {
    return (position - pivot[axis]) / scale[axis] + pivot[axis] - shift[axis];
  }
  // Adds `weight` times the signed distance to `values` [grid_size, grid_size], which cover
  // `region`. `grid_size` must be at most SignedDistanceField::kGridSize.
  void accumulate(const Crop& region, int grid_size, float* values, float weight) const;
};

// The result of align_shapes. It points to the input shapes, which must outlive it.
struct ShapeAlignment {
  std::vector<TransformedShape> shapes;
  std::vector<double> weights;  // one per shape; they sum to 1
  double size;                  // of the object: approximately the side of its box
  Box bounds;                   // encloses the regions of all shapes
};

// Scales `shapes` about `center`, and fits each to the contour of `visible` unless that is null.
ShapeAlignment align_shapes(const std::vector<KeyframeShape>& shapes, const Vec2& center,
                            const SignedDistanceField* visible);

// An amodal mask as logits over `prediction.crop`.
struct FusedMask {
  Prediction prediction;
  int size;
  std::vector<float> logits;  // [size, size]
};

// Returns `logits` [size, size] over `region`, with the bounding boxes of the positive ones.
FusedMask make_fused_mask(const Geometry& geometry, const Crop& region, int size,
                          std::vector<float> logits);

}  // namespace occjepa
