// A compact host-side representation of a mask, as a signed distance field.
#pragma once

#include <array>
#include <optional>

#include "common/types.h"

namespace occjepa {

// Logits are clamped to this magnitude when they are fused.
inline constexpr float kMaxAbsLogit = 4;

// A visible mask at full resolution: one byte per pixel of `box`.
struct MaskView {
  const std::uint8_t* pixels;
  Box box;
};

// The model's `values` [size, size] over `crop`, and the bounding box of the positive ones.
struct LogitsView {
  const float* values;
  int size;
  Crop crop;
  Box box;

  // Returns the interpolated logit at working pixel (y, x), or -kMaxAbsLogit outside the crop.
  float sample(double y, double x) const;
};

// Signed distances in working pixels, positive inside the mask, at the cell centers of a grid over
// `region`.
struct SignedDistanceField {
  static constexpr int kGridSize = 64;
  using Grid = std::array<float, kGridSize * kGridSize>;

  Crop region;
  double area = 0;
  Grid distance;

  // Returns the field of the union of `visible` and `predicted`. At least one is required.
  static SignedDistanceField create(const Geometry& geometry,
                                    const std::optional<MaskView>& visible,
                                    const std::optional<LogitsView>& predicted);
  // Returns the interpolated distance at working pixel (y, x), which may be outside `region`.
  float sample(double y, double x) const;
};

// Areas in working pixels. `occluded` is the predicted mask outside the visible mask.
// `true_positive` sums the probabilities inside that part, and `false_negative` those outside both
// masks.
struct ConfidenceAreas {
  double visible = 0, occluded = 0, true_positive = 0, false_negative = 0;
};

// Returns the areas from which confidence is computed, with probability sigmoid(sharpness * logit).
ConfidenceAreas compute_confidence_areas(const Geometry& geometry,
                                         const std::optional<MaskView>& visible,
                                         const LogitsView& predicted, float sharpness);

}  // namespace occjepa
