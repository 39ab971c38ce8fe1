// Fuses aligned keyframe shapes with each other and with the model's prediction.
#pragma once

#include "tracking/shape_alignment.h"

namespace occjepa {

// What the current frame contributes to fuse_shapes.
struct FusionInputs {
  const SignedDistanceField* visible;  // null if the object is fully occluded
  std::optional<LogitsView> predicted;
  double model_weight;   // the weight of `predicted`, in [0, 1]
  double min_thickness;  // of an occluded part, as a fraction of the object's size
};

// Returns the weighted mean of the aligned shapes as logits, blended with `inputs.predicted` if
// that is set. The result then has the prediction's crop and resolution.
FusedMask fuse_shapes(const Geometry& geometry, const ShapeAlignment& alignment,
                      const FusionInputs& inputs);

}  // namespace occjepa
