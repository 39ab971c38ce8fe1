// A small convolutional network that predicts, from masks only, which parts of the keyframe shapes
// are occluded now. It serves frames that have no model prediction. training/refiner/network.py is
// its PyTorch reference.
#pragma once

#include "tracking/shape_alignment.h"

namespace occjepa {

// The network's input planes over `region`: the mean aligned shape, kShapeCount other shapes, the
// distance to the frame border, and kScalarCount constants.
struct RefinerInput {
  static constexpr int kGridSize = 32, kShapeCount = 9, kScalarCount = 5,
                       kPlaneCount = kShapeCount + kScalarCount + 2;

  Crop region;
  std::array<float, kPlaneCount * kGridSize * kGridSize> planes;

  // Each of `shapes` has its shift to this frame. The first is the visible mask; the others may be
  // null.
  static RefinerInput create(
      const Geometry& geometry, const ShapeAlignment& alignment,
      const std::array<std::pair<const SignedDistanceField*, Vec2>, kShapeCount>& shapes,
      const std::array<float, kScalarCount>& scalars);
};

class Refiner {
 public:
  // `weights` holds each layer's kernel [y, x, input, output], then its biases. Throws
  // std::invalid_argument for the wrong count.
  explicit Refiner(std::vector<float> weights);
  // Returns logits [kGridSize, kGridSize] over `input.region`.
  std::vector<float> operator()(const RefinerInput& input) const;

 private:
  std::vector<float> weights_;
};

}  // namespace occjepa
