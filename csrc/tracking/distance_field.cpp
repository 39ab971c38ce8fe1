#include "tracking/distance_field.h"

#include "tracking/grid.h"

namespace occjepa {
namespace {

constexpr int kGridSize = SignedDistanceField::kGridSize;
using Grid = SignedDistanceField::Grid;

float sample_bilinear(const float* values, int grid_size, const Crop& region, double y, double x) {
  const auto [top, weight_y] = compute_bilinear_tap(y - region.y, region.side, grid_size);
  const auto [left, weight_x] = compute_bilinear_tap(x - region.x, region.side, grid_size);
  const float *a = values + top * grid_size + left, *b = a + grid_size;
  const float upper = a[0] + (a[1] - a[0]) * weight_x;
  return upper + (b[0] + (b[1] - b[0]) * weight_x - upper) * weight_y;
}

double compute_distance_outside(const Crop& region, double y, double x) {
  const double half = region.side / 2.0;
  return std::max(
      {0.0, std::abs(y - region.y - half) - half, std::abs(x - region.x - half) - half});
}

// Returns 1 in each cell whose center is inside the mask, and 0 elsewhere.
Grid rasterize_mask(const MaskView& mask, double scale, const Crop& region) {
  Grid grid{};
  const auto to_mask_pixel = [&](int origin, int cell) {
    return static_cast<int>(
        std::floor(get_cell_center(origin, region.side, cell, kGridSize) / scale));
  };
  int columns[kGridSize];
  for (int x = 0; x < kGridSize; ++x) columns[x] = to_mask_pixel(region.x, x) - mask.box.x0;
  for (int y = 0; y < kGridSize; ++y) {
    const int row = to_mask_pixel(region.y, y) - mask.box.y0, width = mask.box.width();
    if (row < 0 || row >= mask.box.height()) continue;
    for (int x = 0; x < kGridSize; ++x) {
      if (columns[x] >= 0 && columns[x] < width && mask.pixels[row * width + columns[x]])
        grid.data()[y * kGridSize + x] = 1;
    }
  }
  return grid;
}

// Returns each cell's distance to the nearest cell equal to `value`, by two chamfer passes.
Grid compute_distance_transform(const Grid& occupancy, float value) {
  Grid out;
  std::transform(occupancy.begin(), occupancy.end(), out.begin(),
                 [&](float cell) { return cell == value ? 0.0f : 2.0f * kGridSize; });
  for (const int direction : {1, -1}) {
    for (int i = 0; i < kGridSize; ++i) {
      float* row = out.data() + (direction > 0 ? i : kGridSize - 1 - i) * kGridSize;
      if (i > 0) {
        const float* previous_row = row - direction * kGridSize;
        for (int x = 0; x < kGridSize; ++x) row[x] = std::min(row[x], previous_row[x] + 1);
        for (int x = 1; x < kGridSize; ++x) row[x] = std::min(row[x], previous_row[x - 1] + 1.414f);
        for (int x = 1; x < kGridSize; ++x)
          row[x - 1] = std::min(row[x - 1], previous_row[x] + 1.414f);
      }
      float* cursor = direction > 0 ? row : row + kGridSize - 1;
      for (int x = 1; x < kGridSize; ++x, cursor += direction)
        cursor[direction] = std::min(cursor[direction], *cursor + 1);
    }
  }
  return out;
}

SignedDistanceField make_distance_field(const Grid& occupancy, const Crop& region) {
  SignedDistanceField shape{region, 0, compute_distance_transform(occupancy, 0)};
  const Grid outside = compute_distance_transform(occupancy, 1);
  const float cell = static_cast<float>(region.side) / kGridSize;
  for (std::size_t i = 0; i < occupancy.size(); ++i) {
    shape.distance[i] = cell * (occupancy[i] > 0 ? shape.distance[i] - 0.5f : 0.5f - outside[i]);
    shape.area += occupancy[i] * cell * cell;
  }
  return shape;
}

}  // namespace

float LogitsView::sample(double y, double x) const {
  return compute_distance_outside(crop, y, x) > 0 ? -kMaxAbsLogit
                                                  : sample_bilinear(values, size, crop, y, x);
}

float SignedDistanceField::sample(double y, double x) const {
  return sample_bilinear(distance.data(), kGridSize, region, y, x) -
         static_cast<float>(compute_distance_outside(region, y, x));
}

SignedDistanceField SignedDistanceField::create(const Geometry& geometry,
                                                const std::optional<MaskView>& visible,
                                                const std::optional<LogitsView>& predicted) {
  const Box visible_bounds = visible ? scale_box(visible->box, geometry.scale()) : Box{};
  const Crop region =
      make_enclosing_crop(predicted ? visible_bounds.union_with(predicted->box) : visible_bounds);
  Grid occupancy = visible ? rasterize_mask(*visible, geometry.scale(), region) : Grid{};
  for (int i = 0; predicted && i < kGridSize * kGridSize; ++i) {
    const double y = get_cell_center(region.y, region.side, i / kGridSize, kGridSize),
                 x = get_cell_center(region.x, region.side, i % kGridSize, kGridSize);
    if (predicted->sample(y, x) > 0) occupancy.data()[i] = 1;
  }
  return make_distance_field(occupancy, region);
}

// Returns the areas from which confidence is computed, with probability sigmoid(sharpness * logit).
ConfidenceAreas compute_confidence_areas(const Geometry& geometry,
                                         const std::optional<MaskView>& visible,
                                         const LogitsView& predicted, float sharpness) {
  const Crop& region = predicted.crop;
  const Grid occupancy = visible ? rasterize_mask(*visible, geometry.scale(), region) : Grid{};
  const double area = std::pow(static_cast<double>(region.side) / kGridSize, 2);
  ConfidenceAreas sums;
  for (int i = 0; i < kGridSize * kGridSize; ++i) {
    if (occupancy.data()[i] > 0) {
      sums.visible += area;
      continue;
    }
    const auto get_logit_index = [&](int cell) {
      return (2 * cell + 1) * predicted.size / (2 * kGridSize);
    };
    const float logit = predicted.values[get_logit_index(i / kGridSize) * predicted.size +
                                         get_logit_index(i % kGridSize)];
    if (logit <= -kMaxAbsLogit) continue;  // otherwise the result would depend on the crop's area
    sums.occluded += logit > 0 ? area : 0;
    (logit > 0 ? sums.true_positive : sums.false_negative) +=
        area / (1 + std::exp(-sharpness * logit));
  }
  return sums;
}

}  // namespace occjepa
