#include "tracking/shape_alignment.h"

#include "tracking/grid.h"

namespace occjepa {
namespace {

constexpr int kGridSize = SignedDistanceField::kGridSize;
// Contours within this fraction of the object's size coincide.
constexpr double kContourTolerance = 0.05;
// Shifting or scaling a shape by kPriorScale costs kPriorCost. A point off the contour costs up to
// 1 inside the shape, and up to kOutsideCost outside it.
constexpr double kPriorScale = 0.3, kPriorCost = 0.5;
constexpr float kOutsideCost = 3;
constexpr std::size_t kMaxPoints = 60;

std::vector<Vec2> sample_contour(const SignedDistanceField& shape) {
  const float cell = static_cast<float>(shape.region.side) / kGridSize;
  std::vector<Vec2> points;
  for (int i = 0; i < kGridSize * kGridSize; ++i) {
    if (const float distance = shape.distance.data()[i]; distance > 0 && distance < 0.6f * cell) {
      points.push_back(
          {get_cell_center(shape.region.y, shape.region.side, i / kGridSize, kGridSize),
           get_cell_center(shape.region.x, shape.region.side, i % kGridSize, kGridSize)});
    }
  }
  const std::size_t count = std::min(points.size(), kMaxPoints);
  for (std::size_t i = 0; i < count; ++i) points[i] = points[i * points.size() / count];
  points.resize(count);
  return points;
}

// Returns the sum of the points' costs. This dominates the run time of a fit.
float compute_fit_error(const TransformedShape& transformed, const std::vector<Vec2>& points,
                        double tolerance) {
  const Crop& region = transformed.shape->region;
  const double cell = static_cast<double>(region.side) / kGridSize;
  const Vec2 step{1 / (transformed.scale[0] * cell), 1 / (transformed.scale[1] * cell)};
  const double top = (transformed.to_source(0, 0) - region.y) / cell - 0.5,
               left = (transformed.to_source(1, 0) - region.x) / cell - 0.5;
  const auto unit = static_cast<float>(transformed.get_mean_scale() / tolerance);
  constexpr float kCenter = (kGridSize - 1) / 2.0f, kMaxCoordinate = kGridSize - 1.001f;
  int offsets[kMaxPoints];
  float dy[kMaxPoints], dx[kMaxPoints], outside_distance[kMaxPoints], total = 0;
  for (std::size_t i = 0; i < points.size(); ++i) {
    const auto y = static_cast<float>(top + points[i][0] * step[0]),
               x = static_cast<float>(left + points[i][1] * step[1]);
    const float row = std::min(std::max(y, 0.0f), kMaxCoordinate),
                column = std::min(std::max(x, 0.0f), kMaxCoordinate);
    offsets[i] = static_cast<int>(row) * kGridSize + static_cast<int>(column);
    dy[i] = row - static_cast<float>(static_cast<int>(row));
    dx[i] = column - static_cast<float>(static_cast<int>(column));
    outside_distance[i] =
        std::max(std::max(std::abs(y - kCenter), std::abs(x - kCenter)) - kGridSize / 2, 0.0f);
  }
  for (std::size_t i = 0; i < points.size(); ++i) {
    const float *a = transformed.shape->distance.data() + offsets[i], *b = a + kGridSize;
    const float upper = a[0] + (a[1] - a[0]) * dx[i], lower = b[0] + (b[1] - b[0]) * dx[i];
    const float distance =
        unit * (upper + (lower - upper) * dy[i] - outside_distance[i] * static_cast<float>(cell));
    total += std::abs(std::min(std::max(distance, -kOutsideCost), 1.0f));
  }
  return total;
}

// The visible contour belongs partly to the object, where it should match the shape's contour, and
// partly to an occluder, where it may be anywhere inside the shape. No point should be outside.
TransformedShape fit_to_contour(const TransformedShape& initial, const std::vector<Vec2>& points,
                                double size, double visible_fraction) {
  if (points.empty()) return initial;
  const double tolerance = kContourTolerance * size, shift_scale = kPriorScale * size;
  const auto compute_cost = [&](const TransformedShape& transformed) {
    const double total = compute_fit_error(transformed, points, tolerance);
    const double shift_error = std::hypot(transformed.shift[0] - initial.shift[0],
                                          transformed.shift[1] - initial.shift[1]) /
                               shift_scale;
    const double scale_error = std::log(transformed.scale[0] / initial.scale[0]) / kPriorScale;
    return total / static_cast<double>(points.size()) * std::sqrt(visible_fraction) +
           kPriorCost * (shift_error * shift_error + scale_error * scale_error);
  };
  TransformedShape best = initial;
  double min_cost = compute_cost(best);
  const auto try_candidate = [&](const TransformedShape& source, double dy, double dx,
                                 double growth) {
    const TransformedShape candidate{
        source.shape,
        {source.shift[0] + dy, source.shift[1] + dx},
        source.pivot,
        {source.scale[0] * (1 + growth), source.scale[1] * (1 + growth)}};
    if (const double candidate_cost = compute_cost(candidate); candidate_cost < min_cost)
      min_cost = candidate_cost, best = candidate;
  };
  for (int y = -2; y <= 2; ++y) {
    for (int x = -2; x <= 2; ++x) try_candidate(initial, 0.1 * size * y, 0.1 * size * x, 0);
  }
  for (const double step : {0.05, 0.05, 0.025, 0.025, 0.012}) {
    for (const double delta : {-step, step}) {
      try_candidate(TransformedShape(best), delta * size, 0, 0);
      try_candidate(TransformedShape(best), 0, delta * size, 0);
      try_candidate(TransformedShape(best), 0, 0, 1.5 * delta);
    }
  }
  return best;
}

}  // namespace

void TransformedShape::accumulate(const Crop& target, int grid_size, float* values,
                                  float weight) const {
  const Crop& source = shape->region;
  std::pair<int, float> taps[2][kGridSize];
  float outside[2][kGridSize];
  for (std::size_t axis = 0; axis < 2; ++axis) {
    for (int i = 0; i < grid_size; ++i) {
      const double position =
          to_source(axis, get_cell_center(axis ? target.x : target.y, target.side, i, grid_size)) -
          (axis ? source.x : source.y);
      taps[axis][i] = compute_bilinear_tap(position, source.side, kGridSize);
      outside[axis][i] = static_cast<float>(std::max({0.0, -position, position - source.side}));
    }
  }
  const float gain = weight * static_cast<float>(get_mean_scale());
  for (int y = 0; y < grid_size; ++y) {
    const float* upper = shape->distance.data() + taps[0][y].first * kGridSize;
    float line[kGridSize];
    for (int x = 0; x < kGridSize; ++x)
      line[x] = upper[x] + (upper[x + kGridSize] - upper[x]) * taps[0][y].second;
    for (int x = 0; x < grid_size; ++x) {
      const auto [left, weight_x] = taps[1][x];
      const float distance = line[left] + (line[left + 1] - line[left]) * weight_x -
                             std::max(outside[0][y], outside[1][x]);
      values[y * grid_size + x] += gain * distance;
    }
  }
}

ShapeAlignment align_shapes(const std::vector<KeyframeShape>& shapes, const Vec2& center,
                            const SignedDistanceField* visible) {
  double total_weight = 0, area = 0;
  for (const KeyframeShape& entry : shapes)
    total_weight += entry.weight,
        area += entry.weight * entry.shape->area * entry.scale[0] * entry.scale[1];
  area = std::max(1.0, area / total_weight);
  const double size = std::sqrt(area) * 1.4;

  const std::vector<Vec2> points = visible ? sample_contour(*visible) : std::vector<Vec2>{};
  const double visible_fraction = visible ? std::min(1.0, visible->area / area) : 0;
  ShapeAlignment alignment{{}, {}, size, {}};
  for (const auto& [shape, shift, scale, weight] : shapes) {
    const TransformedShape entry =
        fit_to_contour({shape, shift, center, scale}, points, size, visible_fraction);
    const auto transform_edge = [&](std::size_t i, int coordinate) {
      return static_cast<int>((coordinate + entry.shift[i] - entry.pivot[i]) * entry.scale[i] +
                              entry.pivot[i]);
    };
    const auto& [y, x, side] = shape->region;
    alignment.bounds =
        alignment.bounds.union_with({transform_edge(0, y), transform_edge(1, x),
                                     transform_edge(0, y + side), transform_edge(1, x + side)});
    alignment.shapes.push_back(entry);
    alignment.weights.push_back(weight / total_weight);
  }
  return alignment;
}

// Returns `logits` [size, size] over `region`, with the bounding boxes of the positive ones.
FusedMask make_fused_mask(const Geometry& geometry, const Crop& region, int size,
                          std::vector<float> logits) {
  Box grid_box;
  for (int y = 0; y < size; ++y) {
    const float *row = logits.data() + y * size, *end = row + size;
    const float* first = std::find_if(row, end, [](float logit) { return logit > 0; });
    while (end != first && end[-1] <= 0) --end;
    grid_box =
        grid_box.union_with({y, static_cast<int>(first - row), y + 1, static_cast<int>(end - row)});
  }
  const auto to_frame_box = [&](const Crop& crop) {
    return grid_box.empty() ? Box{}
                            : scale_box(grid_box, static_cast<double>(crop.side) / size)
                                  .translate(crop.y, crop.x);
  };
  return {{region, to_frame_box(region), to_frame_box(geometry.to_full_resolution(region))},
          size,
          std::move(logits)};
}

}  // namespace occjepa
