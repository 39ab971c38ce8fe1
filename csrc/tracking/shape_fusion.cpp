#include "tracking/shape_fusion.h"

#include <functional>

#include "tracking/grid.h"

namespace occjepa {
namespace {

constexpr int kGridSize = SignedDistanceField::kGridSize;
// Makes the model's logits comparable with a shape's.
constexpr float kModelLogitScale = 0.5f;
// As fractions of the object's size: the distance at which a shape's logit saturates, and the
// dilation of a fully occluded shape.
constexpr double kSaturationDistance = 0.08, kOccludedDilation = 0.02;

}  // namespace

FusedMask fuse_shapes(const Geometry& geometry, const ShapeAlignment& alignment,
                      const FusionInputs& inputs) {
  const SignedDistanceField* visible = inputs.visible;
  const auto& predicted = inputs.predicted;
  const double size = alignment.size;
  // A thin rim around the visible mask is alignment error. A real occluded part is thicker.
  const double min_thickness = inputs.min_thickness * size;
  SignedDistanceField mean{make_enclosing_crop(alignment.bounds), 0, {}};
  const auto get_cell_position = [&](int i) {
    return Vec2{get_cell_center(mean.region.y, mean.region.side, i / kGridSize, kGridSize),
                get_cell_center(mean.region.x, mean.region.side, i % kGridSize, kGridSize)};
  };
  double target_area = 0;
  for (std::size_t k = 0; k < alignment.shapes.size(); ++k) {
    const TransformedShape& entry = alignment.shapes[k];
    target_area += alignment.weights[k] * entry.shape->area * entry.scale[0] * entry.scale[1];
    entry.accumulate(mean.region, kGridSize, mean.distance.data(),
                     static_cast<float>(alignment.weights[k]));
  }
  // The mean of shapes that disagree is smaller than each of them, so dilate it to their mean area.
  SignedDistanceField::Grid sorted = mean.distance;
  const auto area_cells =
      static_cast<int>(std::min(1.0, target_area / mean.region.side / mean.region.side) *
                       (kGridSize * kGridSize - 1));
  std::nth_element(sorted.begin(), sorted.begin() + area_cells, sorted.end(), std::greater());
  const double dilation = (visible ? 0 : kOccludedDilation) * size - sorted.data()[area_cells];
  for (int i = 0; i < kGridSize * kGridSize; ++i) {
    double distance = mean.distance.data()[i] + dilation;
    if (visible && distance > -min_thickness && distance < min_thickness) {
      const auto [y, x] = get_cell_position(i);
      distance =
          std::min(distance, distance + std::max(0.0f, -visible->sample(y, x)) - min_thickness);
    }
    mean.distance.data()[i] =
        std::clamp(static_cast<float>(kMaxAbsLogit * distance / (kSaturationDistance * size)),
                   -kMaxAbsLogit, kMaxAbsLogit);
  }
  if (!predicted)
    return make_fused_mask(geometry, mean.region, kGridSize,
                           {mean.distance.begin(), mean.distance.end()});

  const auto& [values, logit_size, crop, box] = *predicted;
  const auto weight = static_cast<float>(inputs.model_weight);
  std::vector<float> logits(static_cast<std::size_t>(logit_size * logit_size));
  // Resample along x first, so that each output row interpolates between two rows.
  std::vector<float> resampled(static_cast<std::size_t>(kGridSize * logit_size));
  for (int x = 0; x < logit_size; ++x) {
    const double frame_x = get_cell_center(crop.x, crop.side, x, logit_size);
    const auto [left, weight_x] =
        compute_bilinear_tap(frame_x - mean.region.x, mean.region.side, kGridSize);
    const bool outside = frame_x < mean.region.x || frame_x > mean.region.x + mean.region.side;
    for (int y = 0; y < kGridSize; ++y) {
      const float* cell = mean.distance.data() + y * kGridSize + left;
      resampled.data()[y * logit_size + x] =
          outside ? -kMaxAbsLogit : cell[0] + (cell[1] - cell[0]) * weight_x;
    }
  }
  for (int y = 0; y < logit_size; ++y) {
    const double region_y = get_cell_center(crop.y, crop.side, y, logit_size) - mean.region.y;
    const auto [top, weight_y] = compute_bilinear_tap(region_y, mean.region.side, kGridSize);
    const float inside = region_y >= 0 && region_y <= mean.region.side;
    const float *upper = resampled.data() + top * logit_size, *model_row = values + y * logit_size;
    float* out = logits.data() + y * logit_size;
    for (int x = 0; x < logit_size; ++x) {
      const float shape_logit =
          inside * (upper[x] + (upper[x + logit_size] - upper[x]) * weight_y + kMaxAbsLogit) -
          kMaxAbsLogit;
      out[x] =
          shape_logit + weight * (std::min(std::max(model_row[x] * kModelLogitScale, -kMaxAbsLogit),
                                           kMaxAbsLogit) -
                                  shape_logit);
    }
  }
  return make_fused_mask(geometry, crop, logit_size, std::move(logits));
}

}  // namespace occjepa
